"""Recovery for the Trainer of Hugging Face's Transformers, with no change to the script.

Trainer resumes its epochs and steps by itself, from a checkpoint that holds only its
`trainer_state.json`. The snapshot then supplies the weights, the optimizer, the sums for logging,
the random generators, and the position in the loader.
"""

import dataclasses
import functools
import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from gradsync._compat.torch_private import hf_trainer
from gradsync._recover import link
from gradsync._recover.run import Run
from gradsync._recover.state.cursor import Cursor, has_own_state
from gradsync._recover.state.registry import Registry


def install(module: ModuleType) -> None:
    """`module` is `hf_trainer.MODULE`."""
    hf_trainer.on_train(module, _adapt)


def _adapt(trainer: Any, patches: ExitStack, arguments: dict[str, Any]) -> dict[str, Any]:
    if trainer.is_deepspeed_enabled:
        link.current().warn("deepspeed", "--recover cannot take snapshots under DeepSpeed.")
        return arguments
    return _Training(trainer, patches).adapt(arguments)


class _Training:
    """One call of `train`. Its `state_dict` is what Trainer keeps outside of its big objects."""

    def __init__(self, trainer: Any, patches: ExitStack) -> None:
        self._trainer, self._patches, self._run = trainer, patches, Run()
        self._saved = self._run.saved_position() if self._run.is_resuming else None
        self._skips_batches = False
        self._cursor: Cursor | None = None
        self._is_new_epoch = False

    def adapt(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Patches the trainer, and returns the arguments for its training loop."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        self._after(handler, "on_train_begin", self._on_train_begin)
        self._after(handler, "on_epoch_begin", self._on_epoch_begin)
        fetch = functools.partial(self._get_batch_samples, trainer.get_batch_samples)
        self._patches.enter_context(patch.object(trainer, "get_batch_samples", fetch))
        if self._saved is None:
            is_resumed = arguments.get("resume_from_checkpoint") is not None
            self._skips_batches = is_resumed and not trainer.args.ignore_data_skip
            return arguments
        folder = self._patches.enter_context(tempfile.TemporaryDirectory())
        Path(folder, "trainer_state.json").write_text(self._saved["trainer_state"])
        for name in hf_trainer.LOADERS:
            self._patches.enter_context(patch.object(trainer, name, lambda *_: None, create=True))
        self._patches.enter_context(patch.object(trainer.args, "ignore_data_skip", False))
        return {**arguments, "resume_from_checkpoint": folder}

    def _after(self, owner: Any, name: str, callback: Callable[[], None]) -> None:
        method = getattr(owner, name)

        def call_both(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            callback()
            return result

        self._patches.enter_context(patch.object(owner, name, call_both))

    def _on_train_begin(self) -> None:
        trainer = self._trainer
        state = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "callbacks": list(filter(has_own_state, trainer.callback_handler.callbacks)),
            "trainer": self,
        }
        self._run.register(Registry(state))
        self._run.is_training = True
        self._patches.callback(setattr, self._run, "is_training", False)

    def _on_epoch_begin(self) -> None:
        self._loader = self._trainer.callback_handler.train_dataloader
        self._cursor, self._is_new_epoch = Cursor(self._loader, self._run.note_item), True

    def _get_batch_samples(
        self, fetch: Callable[..., Any], iterator: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        assert self._cursor is not None
        is_new_epoch, self._is_new_epoch = self._is_new_epoch, False
        if self._run.is_resuming and self._saved is not None:
            with self._run.restoring():
                self._cursor.resume(self._saved["cursor"])
            self._run.arrive()
        else:
            if is_new_epoch:
                self._cursor.begin(iterator, recount=True).taken = self._batches_skipped()
            self._run.between_items(self._position)
        return fetch(self._cursor, *args, **kwargs)

    def _batches_skipped(self) -> int:
        """What Trainer skips in its first epoch, if the script resumes from its own checkpoint."""
        skips, self._skips_batches = self._skips_batches, False
        if not skips:
            return 0
        per_step, steps = (
            self._trainer.args.gradient_accumulation_steps,
            self._trainer.state.global_step,
        )
        if sys.modules["transformers.trainer_utils"].has_length(self._loader):
            steps %= math.ceil(len(self._loader) / per_step)
        return int(steps * per_step)

    def _position(self) -> dict[str, Any]:
        assert self._cursor is not None
        state = json.dumps(dataclasses.asdict(self._trainer.state), default=float)
        return {"cursor": self._cursor.state(), "trainer_state": state}

    def _exportable_callbacks(self) -> list[Any]:
        exportable = sys.modules["transformers.trainer_callback"].ExportableState
        return [c for c in self._trainer.callback_handler.callbacks if isinstance(c, exportable)]

    def state_dict(self) -> dict[str, Any]:
        sums = vars(self._trainer)
        return {
            "sums": {name: sums[name] for name in hf_trainer.SUMS if name in sums},
            "callbacks": [each.state()["attributes"] for each in self._exportable_callbacks()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._trainer).update(state["sums"])
        for callback, attributes in zip(
            self._exportable_callbacks(), state["callbacks"], strict=True
        ):
            vars(callback).update(attributes)
        assert self._saved is not None
        # With `eval_on_start`, the resumed trainer has logged an evaluation too many.
        self._trainer.state.log_history = json.loads(self._saved["trainer_state"])["log_history"]
