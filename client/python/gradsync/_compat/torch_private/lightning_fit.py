"""The private parts of Lightning's fit loop that recovery needs."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from unittest.mock import patch

MODULES = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"


class FitLoop:
    """One run of the loop. Each `surround_` method's patch lasts until `patches` is closed."""

    def __init__(self, loop: Any, fetcher_class: type, patches: ExitStack) -> None:
        self.trainer, self.patches = loop.trainer, patches
        self.results = loop.epoch_loop._results
        """The metrics that training has logged in this epoch, by key."""
        self._loop, self._fetcher_class = loop, fetcher_class

    def _surround(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        method = getattr(owner, name)

        def surrounded(*args: Any, **kwargs: Any) -> Any:
            return around(method, *args, **kwargs)

        self.patches.enter_context(patch.object(owner, name, surrounded))

    def surround_passes(self, around: Callable[[Callable[[Any], Any], Any], Any]) -> None:
        """Each pass over the training data begins through `around(begin, fetcher)`."""

        def if_training(begin: Callable[[Any], Any], fetcher: Any) -> Any:
            return around(begin, fetcher) if fetcher is self._loop._data_fetcher else begin(fetcher)

        self._surround(self._fetcher_class, "__iter__", if_training)

    def surround_batches(self, around: Callable[[Callable[[Any], Any], Any], Any]) -> None:
        """Each batch is fetched and trained on through `around(advance, fetcher)`."""
        self._surround(self._loop.epoch_loop, "advance", around)

    def surround_logging(self, around: Callable[..., None]) -> None:
        """Each logged value is added to its metric through `around(update, key, ...)`."""
        self._surround(self.results, "update_metrics", around)

    @property
    def has_begun_epoch(self) -> bool:
        return bool(self._loop.epoch_loop.batch_progress.current.ready)

    @property
    def callback_metrics(self) -> dict[str, Any]:
        """Unlike the trainer's property, this computes nothing, and so makes no collective."""
        metrics: dict[str, Any] = self.trainer._logger_connector._callback_metrics
        return metrics

    def checkpoint(self) -> dict[str, Any]:
        """Its optimizers' states are empty, because a strategy would gather sharded ones."""
        with patch.object(self.trainer.strategy, "optimizer_state", lambda _: {}):
            return dict(self.trainer._checkpoint_connector.dump_checkpoint(weights_only=False))

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Restores all but the weights and the optimizers. The loops are not told of a restart."""
        connector = self.trainer._checkpoint_connector
        with patch.object(connector, "_loaded_checkpoint", checkpoint):
            self.trainer.lightning_module.on_load_checkpoint(checkpoint)
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            connector.restore_lr_schedulers()
        _set_progress(self._loop, checkpoint["loops"]["fit_loop"])


def _set_progress(loop: Any, state: dict[str, Any], prefix: str = "") -> None:
    loop._load_from_state_dict(state, prefix)
    for name, inner in vars(loop).items():
        if hasattr(type(inner), "_load_from_state_dict") and hasattr(inner, "restarting"):
            _set_progress(inner, state, f"{prefix}{name}.")


def on_fit(module: ModuleType, callback: Callable[[FitLoop], object]) -> None:
    """Calls `callback` before each run of the fit loop. `module` is one of MODULES."""
    fit = module._FitLoop.run
    fetchers = sys.modules[module.__name__.replace("fit_loop", "fetchers")]

    @functools.wraps(fit)
    def run(loop: Any) -> None:
        with ExitStack() as patches:
            callback(FitLoop(loop, fetchers._DataFetcher, patches))
            fit(loop)

    module._FitLoop.run = run
