"""One run of training: the objects of one `Resumable`, or one call of a framework's trainer.

A script may have several runs in a row. A snapshot holds only the run in which it was taken, so a
resumed job does the earlier runs again in full.
"""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from gradsync._compat import torch_private as private
from gradsync._ddp.parameter_set import ParameterSet
from gradsync._observe import loaders
from gradsync._recover import link, member, plans
from gradsync._recover.state import generators, hashes, optimizers, passes
from gradsync._recover.state.cursor import Cursor
from gradsync._recover.state.encoding import Decoder, Encoder
from gradsync._recover.state.registry import Registry
from gradsync._recover.storage import messages, parts
from gradsync._watch import optimizer_steps

_UPDATES_UNTIL_WARNING = 10

_numbers = itertools.count()
_updates_outside_loops = itertools.count(1)
_has_persistent_workers = False
latest: "Callable[[], Run | None]" = lambda: None  # noqa: E731


@functools.cache
def install() -> None:
    passes.install()
    optimizer_steps.install()
    optimizer_steps.after_update.append(_after_update)
    loaders.listeners.append(_note_loader)


def _after_update(optimizer: Optimizer) -> None:
    if (run := latest()) is not None and run.is_training:
        run.note_update(optimizer)
    elif next(_updates_outside_loops) == _UPDATES_UNTIL_WARNING and not Run.has_trained:
        link.current().warn(*messages.NOTHING_TO_SAVE)


def _note_loader(iterator: object, _: object) -> None:
    global _has_persistent_workers
    _has_persistent_workers |= private.has_persistent_workers(iterator)
    if not Cursor.fetching and (run := latest()) is not None and run.is_training:
        run.note_outside_batch(iterator)


class Run:
    """Making one is a collective. Then call `register`, and `between_items` from the loop.

    If `is_resuming`, the loop must first go to `saved_position()`, and call `arrive` there.
    """

    has_trained = False

    def __init__(self) -> None:
        global latest
        self.member = member.current()
        self.is_training = False
        """Whether one of the run's loops is under way."""
        self._number, latest = next(_numbers), weakref.ref(self)
        found = self.member.found
        self.is_resuming = found is not None and found.header["run"] == self._number
        self._expected_item: str | None = None
        self._has_updated = self._has_seen_update = False
        self._items = 0
        # For each unregistered optimizer: the item in which it first stepped, or -1 once reported.
        self._strangers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        # For each DataLoader's iterator that no loop reads: the item in which it was last read.
        self._outside: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        if found is not None and self._number == 0 and not self.is_resuming:
            self._warn_once_for_job(
                "earlier runs",
                f"the snapshot is from training run {found.header['run'] + 1} of this script, "
                "so the runs before that are done again in full.",
            )

    def _warn_once_for_job(self, topic: str, text: str) -> None:
        if self.member.rank == 0:
            self.member.link.warn(topic, text)

    def register(self, registry: Registry) -> None:
        """Restores the objects at once, so that the script may read them before its loop."""
        self._registry = registry
        self._optimizers = registry.optimizers()
        self._versions = self._sum_of_versions()
        if self.is_resuming:
            with self.restoring() as found:
                if difference := registry.first_difference(found.header["state"]):
                    raise ValueError(difference)
                registry.restore(found.header["state"], found.tensors, is_final=False)

    # Resuming

    @contextmanager
    def restoring(self) -> Iterator[Any]:
        """Times the block, and refuses the snapshot if the block raises ValueError."""
        began = time.perf_counter()
        try:
            yield self.member.found
        except ValueError as error:
            raise self.member.link.refuse(
                f"the snapshot in {self.member.directory} is from another model or script: "
                f"{str(error).strip()}. To start anew, delete that directory or give --recover "
                "another."
            ) from error
        self.member.seconds_restoring += time.perf_counter() - began

    def saved_position(self) -> Any:
        with self.restoring() as found:
            return Decoder(found.tensors, []).decode(found.header["position"])

    def arrive(self) -> None:
        """Restores everything, which undoes what the script has done on its way to the position."""
        with self.restoring() as found:
            header = found.header
            self._registry.restore(header["state"], found.tensors, is_final=True)
            unasked = Decoder(found.tensors, []).decode(header["unasked"])
            plans.restore(unasked["planners"])
            generators.set_global_state(unasked["generators"])
        self.is_resuming, self.member.found = False, None
        self.member.step, self.member.drift.is_accepted = header["step"], header["drifts"]
        self._expected_item, self._versions = header.get("next_item"), self._sum_of_versions()
        self.member.link.note_progress(self.member.step)
        self.member.link.ask("resuming", is_resuming=False)
        if self.member.rank == 0:
            self.member.link.ask(
                "resumed",
                step=parts.step_of(found.name),
                taken_at=header["taken_at"],
                restoring=self.member.seconds_restoring,
            )
        reasons = list(plans.inexact_hooks())
        if unasked["has_persistent_workers"]:
            reasons.append(
                "the random generators in a DataLoader's persistent workers cannot be saved"
            )
        for reason in reasons:
            self._warn_once_for_job(reason, f"the job may not end with the same bits: {reason}.")

    # Training

    def note_item(self, item: object) -> None:
        """Call with each item that the loop fetches, but for those that it skips."""
        Run.has_trained = True
        self.member.note_item(item)
        expected, self._expected_item = self._expected_item, None
        if expected is not None and expected != hashes.hash_item(item):
            self.member.link.warn(
                "first batch",
                f"rank {self.member.rank}'s first batch after resuming is not the one that it had "
                "before, so the job will not end with the same bits. Look for data that has "
                "changed, or for an order or a transform that depends on state which is not saved.",
            )

    def note_outside_batch(self, iterator: object) -> None:
        """Warns of a pass that spans several items, because no snapshot has its position."""
        before, self._outside[iterator] = self._outside.get(iterator, self._items), self._items
        is_continued = before != self._items and private.batches_taken(iterator) > 1
        if is_continued and not self.is_resuming and not self._registry.has_loader:
            self._warn_once_for_job(
                "outside loader",
                "the training loop takes batches from a DataLoader that loop() does not see, so a "
                "resumed job would read it from its start. Give loop() the loader, or a generator "
                "that reads it.",
            )

    def note_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers = self._registry.optimizers()
        if optimizer not in self._optimizers:
            # An optimizer that is made anew for each item has no state to lose.
            if 0 <= self._strangers.setdefault(optimizer, self._items) < self._items:
                self._strangers[optimizer] = -1
                self.member.link.warn(
                    "unregistered",
                    f"an optimizer ({type(optimizer).__name__}) steps that was not given to "
                    "Resumable, so its state would be lost in a failure.",
                )
        elif not optimizers.inner_optimizers(optimizer):  # A wrapper's step is its inner one's.
            self._has_updated = self._has_seen_update = True
            self._count_step()

    def _count_step(self) -> None:
        self.member.step += 1
        self.member.link.note_progress(self.member.step)

    def _sum_of_versions(self) -> int:
        groups = (group for each in self._optimizers for group in each.param_groups)
        return sum(private.version_of(p) for group in groups for p in group["params"])

    def between_items(self, position: Callable[[], Any], is_innermost: bool = True) -> None:
        """Call before each fetch but a loop's first. `position()` must describe the loops.

        A snapshot is taken only after an item in which an optimizer has stepped. Frameworks hold
        gradients and counters out of reach in the middle of an accumulation.
        """
        self._items += 1
        has_updated, self._has_updated = self._has_updated, False
        if not self._optimizers:
            has_updated = is_innermost
        elif not self._has_seen_update:
            # A compiled optimizer runs no hooks, but it does change its parameters' versions.
            versions, self._versions = self._versions, self._sum_of_versions()
            has_updated = versions != self._versions
        if has_updated and not self._has_seen_update:
            self._count_step()
        # Inside join() the ranks take different numbers of steps, so the outer loop must serve.
        if any(each.join_depth for each in ParameterSet.live()):
            self._has_updated = has_updated
        elif has_updated and self.member.found is None:
            self.member.between_steps(functools.partial(self._capture, position))

    def _capture(self, position: Callable[[], Any]) -> tuple[dict[str, Any], Encoder, set[str]]:
        encoder = Encoder(self._registry.meshes)
        unasked = {
            "generators": generators.global_state(),
            "planners": plans.save(),
            "has_persistent_workers": _has_persistent_workers,
        }
        header = {
            "run": self._number,
            "state": self._registry.encode(encoder),
            "position": encoder.encode(position(), "position:"),
            "unasked": encoder.encode(unasked, "unasked:"),
        }
        return header, encoder, set(filter(None, map(encoder.key_of, self._registry.weights())))
