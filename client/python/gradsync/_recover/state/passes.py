"""Notes the passes that DataLoaders begin where `loop` cannot see it.

`enumerate(loader)` begins one before `loop` gets it, and a generator may begin any number.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from torch.utils.data import DataLoader

from gradsync._compat import torch_private as private
from gradsync._recover.state import generators


@dataclass(frozen=True)
class Pass:
    """A DataLoader's pass, with the state from which it began."""

    loader: Any
    """A persistent iterator belongs to its loader, so this keeps both until the next pass."""
    loader_state: dict[str, Any]
    global_state: dict[str, Any]


# Only the latest pass is kept, and for no longer than its iterator.
_latest: weakref.WeakKeyDictionary[object, Pass] = weakref.WeakKeyDictionary()

begun = 0
"""How many passes this process has begun."""


@functools.cache
def install() -> None:
    def note_pass(loader: Any, begin: Callable[[], Any]) -> Any:
        global begun
        begun += 1
        began = loader, generators.loader_state(loader), generators.global_state()
        iterator = begin()
        _latest.clear()
        _latest[iterator] = Pass(*began)
        return iterator

    private.surround_method(DataLoader, "__iter__", note_pass)


def look_into(iterable: object) -> tuple[Pass, Any, int] | None:
    """For an unused `enumerate(loader, start)`, returns the pass, its iterator and `start`."""
    if type(iterable) is not enumerate:
        return None
    iterator, start = cast(Any, iterable.__reduce__())[1]
    began = next((each for known, each in _latest.items() if known is iterator), None)
    return None if began is None or private.batches_taken(iterator) else (began, iterator, start)
