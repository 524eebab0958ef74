"""The nested loops of a `Resumable`, and how a resumed job finds its way back into them.

The script runs again from its start. A loop that had finished gives no items, and a loop that was
under way skips to its unfinished item. So the code before an inner loop runs again, with the random
generators as they were then, and whatever it does to the registered objects is undone afterwards.
"""

import gc
import weakref
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gradsync._recover.run import Run
from gradsync._recover.state import generators, passes
from gradsync._recover.state.cursor import Cursor


@dataclass(eq=False)
class _Level:
    """A loop that is under way, or the script itself."""

    cursor: Cursor | None
    ordinal: int = 0
    """How many loops came before this one within the enclosing item."""
    inner_loops: int = 0
    """How many loops the present item has begun."""
    generators: dict[str, Any] = field(default_factory=dict)
    """The global generators when the item began or, after that, when its last inner loop ended."""
    first_number: int | None = None
    """Set if the script gave `enumerate(loader)`, in which case the cursor is over the loader."""

    def numbered(self, item: object) -> object:
        if self.first_number is None or self.cursor is None:
            return item
        return self.first_number + self.cursor.taken - 1, item


class Loops:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._levels = [_Level(None)]
        self._begun: weakref.WeakSet[Iterator[Any]] = weakref.WeakSet()
        # By depth and ordinal, each inner loop's `loader_state` when it last ended.
        self._ended: dict[str, Any] = {}
        self._saved: list[dict[str, Any]] = []
        if run.is_resuming:
            position = run.saved_position()
            self._saved, self._ended = position["levels"], position["ended"]
        self._unrestored = set(self._ended)

    def iterate(self, iterable: Iterable[Any]) -> Iterator[Any]:
        items = self._loop(iterable)
        if self._run.is_resuming:
            self._begun.add(items)
        return items

    def _loop(self, iterable: Iterable[Any]) -> Generator[Any, None, None]:
        run, outer, depth = self._run, self._levels[-1], len(self._levels)
        ordinal, outer.inner_loops = outer.inner_loops, outer.inner_loops + 1
        if run.is_resuming and ordinal < self._saved[depth]["ordinal"]:
            outer.generators = self._saved[depth - 1]["generators"]
            generators.set_global_state(outer.generators)
            return
        began, iterator, first_number = passes.look_into(iterable) or (None, None, None)
        iterable = began.loader if began else iterable
        key = f"{depth}/{ordinal}/{type(iterable).__name__}"
        if key in self._unrestored:
            self._unrestored.remove(key)
            _restore_ended(iterable, self._ended[key])
            if began:  # That pass began from the wrong state.
                generators.set_global_state(began.global_state)
                began = iterator = None
        cursor = Cursor(iterable, run.note_item, began)
        level = _Level(cursor, ordinal, first_number=first_number)
        self._levels.append(level)
        run.is_training = True
        try:
            if run.is_resuming:
                yield from self._resume(level, cursor, self._saved[depth])
            else:
                cursor.begin(iter(iterable) if iterator is None else iterator)
            yield from self._items(level, cursor, depth)
        finally:
            if level in self._levels:
                del self._levels[depth:]
                run.is_training, outer.generators = depth > 1, generators.global_state()
                if depth > 1:
                    self._ended[key] = generators.loader_state(iterable)

    def _items(self, level: _Level, cursor: Cursor, depth: int) -> Iterator[Any]:
        is_first = level.inner_loops == 0
        while True:
            if level not in self._levels:
                raise self._run.member.link.refuse(
                    "the loops of a Resumable must nest. To take items from two loaders in turn, "
                    "use loop(zip(first, second))."
                )
            del self._levels[depth + 1 :]  # The script has left those loops unfinished.
            if not is_first:
                self._run.between_items(self._position, is_innermost=level.inner_loops == 0)
            try:
                item = next(cursor)
            except StopIteration:
                return
            is_first, level.inner_loops, level.generators = False, 0, generators.global_state()
            yield level.numbered(item)

    def _resume(self, level: _Level, cursor: Cursor, saved: dict[str, Any]) -> Iterator[Any]:
        """Goes to the saved position. An outer loop then gives its unfinished item again."""
        is_innermost = saved is self._saved[-1]
        with self._run.restoring():
            item = cursor.resume(saved["cursor"], needs_item=not is_innermost)
        if is_innermost:
            self._run.arrive()
            self._warn_of_numbering()
            return
        # If the item had finished some inner loops, the last of those sets the generators.
        level.generators = saved["generators"]
        generators.set_global_state(level.generators)
        yield level.numbered(item)
        if self._run.is_resuming:
            with self._run.restoring():
                raise ValueError("an item ended without the inner loop that the snapshot was in")

    def _warn_of_numbering(self) -> None:
        if any(isinstance(each, enumerate) for each in gc.get_referrers(*self._begun)):
            self._run.member.link.warn(
                "enumerate",
                "enumerate(state.loop(...)) counts from zero again after resuming, so the job may "
                "not end with the same bits. Write state.loop(enumerate(...)).",
            )

    def _position(self) -> dict[str, Any]:
        levels = [
            {
                "ordinal": level.ordinal,
                "generators": level.generators,
                "cursor": level.cursor and level.cursor.state(is_current=level is self._levels[-1]),
            }
            for level in self._levels
        ]
        return {"levels": levels, "ended": self._ended}


def _restore_ended(iterable: object, state: dict[str, Any]) -> None:
    """Restores what a loader carries from pass to pass, but for the epoch that the script sets."""
    counters = {
        path: {name: count for name, count in each.items() if name != "epoch"}
        for path, each in state["counters"].items()
    }
    before = generators.global_state()
    generators.set_loader_state(iterable, {**state, "counters": counters})
    generators.set_global_state(before)
