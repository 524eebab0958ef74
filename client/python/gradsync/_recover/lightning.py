"""Recovery for Lightning's `Trainer.fit`, with no change to the script.

The snapshot holds Lightning's own checkpoint, so the hooks of modules, callbacks and data modules
run as for any other. Lightning would begin a resumed epoch's data anew. So the loops are not told
that they restart: they begin the epoch as usual, and are then moved to the saved batch.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gradsync._compat.torch_private import lightning_fit
from gradsync._recover import link
from gradsync._recover.run import Run
from gradsync._recover.state.cursor import Cursor
from gradsync._recover.state.registry import Registry

# The optimizers are registered by themselves, and the script gives the hyperparameters again.
_LEFT_OUT = "optimizer_states", "hyper_parameters", "hparams_type"


def install(module: ModuleType) -> None:
    """`module` is one of `lightning_fit.MODULES`."""
    lightning_fit.on_fit(module, _adapt)


def _adapt(loop: lightning_fit.FitLoop) -> None:
    if "DeepSpeed" in type(loop.trainer.strategy).__name__:
        link.current().warn("deepspeed", "--recover cannot take snapshots under DeepSpeed.")
    else:
        _Fit(loop)


class _Fit:
    """One run of the fit loop. Its `state_dict` is Lightning's checkpoint, and the logged sums."""

    def __init__(self, loop: lightning_fit.FitLoop) -> None:
        self._loop, self._run = loop, Run()
        self._cursor: Cursor | None = None
        self._unlogged: dict[str, Any] = {}  # Saved sums of metrics that were not yet logged again.
        loop.surround_passes(self._begin_pass)
        loop.surround_batches(self._advance)
        loop.surround_logging(self._log)
        model, optimizers = loop.trainer.lightning_module, list(loop.trainer.optimizers)
        self._run.register(Registry({"checkpoint": self, "model": model, "optimizers": optimizers}))
        self._run.is_training = True
        loop.patches.callback(setattr, self._run, "is_training", False)

    def _note_item(self, item: object) -> None:
        if not self._run.is_resuming:  # A pass on the way to the saved position is thrown away.
            self._run.note_item(item)

    def _begin_pass(self, begin: Callable[[Any], Any], fetcher: Any) -> Any:
        self._cursor = Cursor(fetcher.combined_loader, self._note_item)
        result = begin(fetcher)
        fetcher.iterator = self._cursor.begin(fetcher.iterator)
        return result

    def _advance(self, advance: Callable[[Any], Any], fetcher: Any) -> Any:
        if self._run.is_resuming and self._cursor is not None:
            saved = self._run.saved_position()
            with self._run.restoring():
                item = self._cursor.resume(saved["cursor"], needs_item=True)
            fetcher.fetched, fetcher.done = saved["fetched"], saved["done"]
            if saved["reads_ahead"]:
                fetcher.batches = [item]
            self._run.arrive()
        elif self._cursor is not None and self._loop.has_begun_epoch:
            self._run.between_items(functools.partial(self._position, self._cursor, fetcher))
        return advance(fetcher)

    @staticmethod
    def _position(cursor: Cursor, fetcher: Any) -> dict[str, Any]:
        return {
            "cursor": cursor.state(),
            "fetched": fetcher.fetched,
            "done": fetcher.done,
            "reads_ahead": bool(getattr(fetcher, "batches", ())),
        }

    def _log(self, update: Callable[..., None], key: str, *args: Any) -> None:
        vars(self._loop.results[key]).update(self._unlogged.pop(key, {}))
        update(key, *args)

    def state_dict(self) -> dict[str, Any]:
        checkpoint = self._loop.checkpoint()
        sums = {
            key: {n: v for n, v in vars(metric).items() if n in ("value", "cumulated_batch_size")}
            for key, metric in self._loop.results.items()
            if metric.is_tensor and metric.meta.on_epoch
        }
        return {
            "checkpoint": {k: v for k, v in checkpoint.items() if not str(k).endswith(_LEFT_OUT)},
            "sums": self._unlogged | sums,
            "metrics": dict(self._loop.callback_metrics),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loop.restore(state["checkpoint"])
        self._unlogged = state["sums"]
        self._loop.callback_metrics.update(state["metrics"])
