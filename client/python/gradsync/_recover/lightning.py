"""Recovery for Lightning's `Trainer.fit`, with no change to the script.

The snapshot holds Lightning's own checkpoint, so the hooks of modules, callbacks and data modules
run as for any other. Lightning would begin a resumed epoch's data anew. So the loops are not told
that they restart: they begin the epoch as usual, and are then moved to the saved batch.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from unittest.mock import patch

from gradsync._recover import link
from gradsync._recover.run import Run
from gradsync._recover.state.cursor import Cursor
from gradsync._recover.state.registry import Registry

MODULES = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"

# The optimizers are registered by themselves, and the script gives the hyperparameters again.
_LEFT_OUT = "optimizer_states", "hyper_parameters", "hparams_type", "datamodule_hyper_parameters"


def install(module: ModuleType) -> None:
    fit = module._FitLoop.run
    fetchers = sys.modules[module.__name__.replace("fit_loop", "fetchers")]

    @functools.wraps(fit)
    def fit_with_recovery(loop: Any) -> None:
        if "DeepSpeed" in type(loop.trainer.strategy).__name__:
            link.current().warn("deepspeed", "--recover cannot take snapshots under DeepSpeed.")
            fit(loop)
            return
        with ExitStack() as patches:
            _Fit(loop, fetchers._DataFetcher, patches)
            fit(loop)

    module._FitLoop.run = fit_with_recovery


def _set_progress(loop: Any, state: dict[str, Any], prefix: str = "") -> None:
    """Like the loop's `load_state_dict`, but leaves it unaware that it has been restored."""
    loop._load_from_state_dict(state, prefix)
    for name, inner in vars(loop).items():
        if hasattr(type(inner), "_load_from_state_dict") and hasattr(inner, "restarting"):
            _set_progress(inner, state, f"{prefix}{name}.")


class _Fit:
    """One run of the fit loop. Its `state_dict` is Lightning's checkpoint, and the logged sums."""

    def __init__(self, loop: Any, fetcher_class: Any, patches: ExitStack) -> None:
        self._loop, self._trainer, self._run = loop, loop.trainer, Run()
        self._results = loop.epoch_loop._results
        self._cursor: Cursor | None = None
        self._unlogged: dict[str, Any] = {}  # Saved sums of metrics that were not yet logged again.

        def surround(owner: Any, name: str, around: Callable[..., Any]) -> None:
            method = getattr(owner, name)
            patched = lambda *args, **kwargs: around(method, *args, **kwargs)  # noqa: E731
            patches.enter_context(patch.object(owner, name, patched))

        surround(fetcher_class, "__iter__", self._begin_pass)
        surround(loop.epoch_loop, "advance", self._advance)
        surround(self._results, "update_metrics", self._log)
        model, optimizers = self._trainer.lightning_module, list(self._trainer.optimizers)
        self._run.register(Registry({"checkpoint": self, "model": model, "optimizers": optimizers}))
        self._run.is_training = True
        patches.callback(setattr, self._run, "is_training", False)

    def _begin_pass(self, begin: Callable[[Any], Any], fetcher: Any) -> Any:
        if fetcher is not self._loop._data_fetcher:
            return begin(fetcher)
        # A pass on the way to the saved position is thrown away.
        on_item = lambda item: None if self._run.is_resuming else self._run.note_item(item)  # noqa: E731
        self._cursor = Cursor(fetcher.combined_loader, on_item)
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
        elif self._cursor is not None and self._loop.epoch_loop.batch_progress.current.ready:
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
        vars(self._results[key]).update(self._unlogged.pop(key, {}))
        update(key, *args)

    def state_dict(self) -> dict[str, Any]:
        # A strategy would gather a sharded optimizer's state from all ranks.
        with patch.object(self._trainer.strategy, "optimizer_state", lambda _: {}):
            checkpoint = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        sums = {
            key: {n: v for n, v in vars(metric).items() if n in ("value", "cumulated_batch_size")}
            for key, metric in self._results.items()
            if metric.is_tensor and metric.meta.on_epoch
        }
        return {
            "checkpoint": {k: v for k, v in checkpoint.items() if not k.endswith(_LEFT_OUT)},
            "sums": self._unlogged | sums,
            "metrics": dict(self._trainer._logger_connector._callback_metrics),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        connector, checkpoint = self._trainer._checkpoint_connector, state["checkpoint"]
        with patch.object(connector, "_loaded_checkpoint", checkpoint):
            self._trainer.lightning_module.on_load_checkpoint(checkpoint)
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            connector.restore_lr_schedulers()
        _set_progress(self._loop, checkpoint["loops"]["fit_loop"])
        self._unlogged = state["sums"]
        self._trainer._logger_connector._callback_metrics.update(state["metrics"])
