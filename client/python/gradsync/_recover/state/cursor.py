"""A position in one pass over an iterable, which another process can reach again."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from gradsync._compat import torch_private as private
from gradsync._recover.state import generators, passes
from gradsync._recover.state.passes import Pass

END = "the end of the loop"
_PASSES_KEPT = 8


def has_own_state(iterable: object) -> bool:
    """Accelerate's loaders have the two methods whether or not they work."""
    has_methods = hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")
    return has_methods and getattr(iterable, "use_stateful_dataloader", True)


class Cursor(Iterator[Any]):
    """Make one just before `iter(iterable)`, and then call `begin` or `resume`.

    `on_item` is called with each item as it is fetched, or with END.
    """

    fetching = 0
    """How many cursors are inside a fetch."""

    def __init__(
        self, iterable: Any, on_item: Callable[[object], None], began: Pass | None = None
    ) -> None:
        """`began` is for a cursor that is made only after `iter(iterable)`."""
        self.taken = 0
        self._iterable, self._on_item = iterable, on_item
        self._entry = began.loader_state if began else generators.loader_state(iterable)
        # A sampler may shuffle only at the first fetch, and a loader may read one item ahead. So
        # the global generators are also kept as they were before the first and the latest fetch.
        self._generators = {"entry": began.global_state if began else generators.global_state()}
        # The same for the last few fetches that began a DataLoader's pass, with their positions.
        self._shuffles: list[tuple[int, dict[str, Any]]] = []

    def begin(self, iterator: Iterator[Any], recount: bool = False) -> "Cursor":
        """With `recount`, the caller has told the iterable its epoch since the cursor was made."""
        self._iterator = iterator
        if recount:
            self._entry["counters"] = generators.loader_state(self._iterable)["counters"]
        return self

    def __next__(self) -> Any:
        self._generators["latest"] = generators.global_state()
        self._generators.setdefault("first", self._generators["latest"])
        passes_before, Cursor.fetching = passes.begun, Cursor.fetching + 1
        try:
            item = next(self._iterator)
        except StopIteration:
            self._on_item(END)
            raise
        finally:
            Cursor.fetching -= 1
        if passes.begun != passes_before:
            self._shuffles = [*self._shuffles, (self.taken, self._generators["latest"])][
                -_PASSES_KEPT:
            ]
        self.taken += 1
        self._on_item(item)
        return item

    def state(self, is_current: bool = True) -> dict[str, Any]:
        """Unless `is_current`, the latest item is unfinished, so a loader's own state is no use."""
        has_own = is_current and has_own_state(self._iterable)
        return {
            "taken": self.taken,
            "entry": self._entry,
            "generators": self._generators,
            "shuffles": self._shuffles,
            "now": generators.loader_state(self._iterable),
            "own": [self._iterable.state_dict()] if has_own else [],
        }

    def resume(self, state: dict[str, Any], needs_item: bool = False) -> Any:
        """Goes to the position of `state`. If `needs_item`, returns the last item before it.

        Raises ValueError if the iterable ends sooner. The caller must set the global generators.
        """
        self.taken, self._entry = state["taken"], state["entry"]
        self._generators, self._shuffles = state["generators"], state["shuffles"]
        if state["own"]:
            self._iterable.load_state_dict(state["own"][0])
        generators.set_loader_state(self._iterable, self._entry)
        generators.set_global_state(self._generators["entry"])
        self._iterator = iter(self._iterable)
        item = None if state["own"] else self._skip(needs_item)
        generators.set_loader_state(self._iterable, state["now"])
        return item

    def _skip(self, needs_item: bool) -> Any:
        # Generators inside workers cannot be read, so a loader with workers must load everything.
        is_plain = getattr(type(self._iterable), "__iter__", None) is DataLoader.__iter__
        skipper = private.sample_skipper(self._iterator) if is_plain and not needs_item else None
        skip = skipper or self._iterator.__next__
        item = None
        ends = {self.taken - 1: self._generators.get("latest"), 0: self._generators.get("first")}
        known = dict(self._shuffles) | ends
        for index in range(self.taken):
            if (state := known.get(index)) is not None:
                generators.set_global_state(state)
            try:
                item = skip()
            except StopIteration:
                raise ValueError(
                    f"its loop had taken {self.taken} items, but this one has only {index}"
                ) from None
        return item
