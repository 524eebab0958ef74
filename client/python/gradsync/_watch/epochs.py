"""Notices a shuffling DistributedSampler that is never told the epoch, and so repeats its order."""

import functools
import weakref
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass

from torch.utils.data import DistributedSampler

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._watch.watcher import Watcher

# A pass is for training once this many of its batches have been followed by a backward. Samplers
# for evaluation shuffle too by default, and their order does not matter.
_TRAINING_BATCHES = 2


@dataclass
class _Pass:
    order: tuple[int, int]
    """The sampler's seed and epoch."""
    backwards: int
    """How many backwards the rank had made when it took the latest batch."""
    repeats: bool
    """The pass before was for training, covered half of the data or more, and had this order."""
    training_batches: int = 0
    batches: int = 1


_passes: MutableMapping[object, _Pass] = weakref.WeakKeyDictionary()
# The samplers that have been told an epoch, or have been reported.
_settled: "weakref.WeakSet[object]" = weakref.WeakSet()


@functools.cache
def install() -> None:
    def set_epoch(sampler: object, call: Callable[[], None]) -> None:
        if isinstance(sampler, Hashable):
            _settled.add(sampler)
        call()

    private.surround_method(DistributedSampler, "set_epoch", set_epoch)


def note_batch(watcher: Watcher, iterator: object) -> None:
    sampler = private.sampler_of(iterator)
    # A subclass with an order of its own may well change it by itself.
    if getattr(type(sampler), "__iter__", None) is not DistributedSampler.__iter__:
        return
    assert isinstance(sampler, DistributedSampler)
    if not sampler.shuffle or not isinstance(sampler, Hashable) or sampler in _settled:
        return
    current, order = _passes.get(sampler), (sampler.seed, sampler.epoch)
    if current is None or private.batches_taken(iterator) == 1:
        repeats = (
            current is not None
            and current.order == order
            and current.training_batches >= _TRAINING_BATCHES
            and current.batches >= len(iterator) // 2  # type: ignore[arg-type]
        )
        _passes[sampler] = _Pass(order, watcher.backwards, repeats)
        return
    current.batches += 1
    current.training_batches += watcher.backwards > current.backwards
    current.backwards = watcher.backwards
    if current.repeats and current.training_batches >= _TRAINING_BATCHES:
        _settled.add(sampler)
        native.send_repeated_order(watcher.session.client, frames.caller()[0])
