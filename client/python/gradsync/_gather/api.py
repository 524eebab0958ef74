"""`gradsync.gather`: joins the ranks' nested results, once `exchange` has delivered them."""

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from gradsync._gather import exchange


def gather(
    results: Any, *, indices: Iterable[int] | None = None, group: dist.ProcessGroup | None = None
) -> Any:
    """Joins the `results` of all the ranks of `group`, in rank order, and returns them on each.

    Dicts, tuples, and lists that hold tensors or arrays keep their form. Inside them, tensors and
    arrays are joined along their first dimension, and other lists end to end. Any other value,
    such as a number, becomes a list of the ranks' values. `None` and empty containers add nothing.

    `indices` gives the index in the data set of each of this rank's rows; a `DistributedSampler`
    will do. The rows are then sorted by index, and a row that the sampler repeated appears once.

    Raises ValueError on every rank if the results do not fit together.
    """

    def local_value() -> tuple[Any, list[int] | None]:
        return _picklable(results), None if indices is None else list(map(operator.index, indices))

    everyone = exchange.exchange(local_value, group)
    indices_by_rank = {rank: given for rank, (_, given) in everyone.items() if given is not None}
    parts = {rank: value for rank, (value, _) in everyone.items()}
    if indices_by_rank and (
        unindexed := [r for r in parts if r not in indices_by_rank and not _is_empty(parts[r])]
    ):
        raise ValueError(
            f"gather: rank {unindexed[0]} gave no indices, but rank {min(indices_by_rank)} did"
        )
    return _join(parts, "results", _RowOrder(indices_by_rank) if indices_by_rank else None)


def _is_array(value: object) -> bool:
    """Whether `value` is a NumPy array. NumPy is optional, so this does not import it."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def _holds_arrays(value: object) -> bool:
    """Whether `value` is a tensor or an array, or contains one at any depth."""
    if isinstance(value, Mapping):
        return any(map(_holds_arrays, value.values()))
    if isinstance(value, (list, tuple)):
        return any(map(_holds_arrays, value))
    return isinstance(value, Tensor) or _is_array(value)


def _picklable(value: Any) -> Any:
    """Turns mappings into plain dicts, because some, such as a defaultdict, may not pickle."""
    if isinstance(value, Mapping):
        return {key: _picklable(item) for key, item in value.items()}
    if isinstance(value, tuple) or (isinstance(value, list) and _holds_arrays(value)):
        return _same_type_as(value, [_picklable(item) for item in value])
    return value


def _same_type_as(example: Any, items: list[Any]) -> Any:
    """Returns `items` as a list, a tuple or a named tuple, whichever `example` is."""
    if isinstance(example, list):
        return items
    return type(example)(*items) if hasattr(example, "_fields") else tuple(items)


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, (dict, list, tuple)) and not value)


@dataclass
class _RowOrder:
    """Which of the joined rows to keep, and in what order, given each rank's `indices`."""

    indices_by_rank: dict[int, list[int]]
    rows: list[int] = field(init=False)

    def __post_init__(self) -> None:
        first: dict[int, int] = {}
        for row, index in enumerate(itertools.chain.from_iterable(self.indices_by_rank.values())):
            first.setdefault(index, row)
        self.rows = [first[index] for index in sorted(first)]

    def check(self, lengths: dict[int, int], path: str) -> None:
        """Raises ValueError unless each rank has as many rows as it gave indices."""
        for rank in sorted({*self.indices_by_rank, *lengths}):
            rows, given = lengths.get(rank, 0), len(self.indices_by_rank.get(rank, ()))
            if rows != given:
                raise ValueError(
                    f"gather: {path} has {rows} rows on rank {rank}, which gave {given} indices"
                )


def _kind(value: object) -> str:
    """Describes the form of `value`. Values can be joined only if their descriptions are equal."""
    if isinstance(value, Tensor) or _is_array(value):
        noun = "tensor" if isinstance(value, Tensor) else "NumPy array"
        return f"a {noun}" if cast(Any, value).ndim else f"a {noun} without dimensions"
    if isinstance(value, dict):
        return "a dict"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if isinstance(value, list):
        return f"a list of {len(value)} that holds tensors" if _holds_arrays(value) else "a list"
    return "a single value"


def _require_alike(
    parts: dict[int, Any], describe: Callable[[Any], object], path: str, advice: str = ""
) -> None:
    """Raises ValueError unless `describe` gives the same for the part of every rank."""
    (first, expected), *rest = ((rank, describe(part)) for rank, part in parts.items())
    for rank, found in rest:
        if found != expected:
            raise ValueError(
                f"gather: {path} is {expected} on rank {first}, but {found} on rank {rank}{advice}"
            )


def _join(everyone: dict[int, Any], path: str, order: _RowOrder | None) -> Any:
    """Joins the ranks' values at `path`, such as "results['logits']", recursing into containers."""
    parts = {rank: part for rank, part in everyone.items() if not _is_empty(part)}
    if not parts:
        return next((part for part in everyone.values() if part is not None), None)
    first = next(iter(parts.values()))
    has_batches = isinstance(first, list) and _holds_arrays(first)
    advice = ". Join a rank's batches first, with torch.cat or torch.stack." if has_batches else ""
    _require_alike(parts, _kind, path, advice)

    if isinstance(first, dict):
        keys = dict.fromkeys(key for part in parts.values() for key in part)
        return {
            key: _join({r: part.get(key) for r, part in parts.items()}, f"{path}[{key!r}]", order)
            for key in keys
        }
    if isinstance(first, tuple) or has_batches:
        items = [
            _join({rank: part[i] for rank, part in parts.items()}, f"{path}[{i}]", order)
            for i in range(len(first))
        ]
        return _same_type_as(first, items)
    if isinstance(first, Tensor) or _is_array(first):
        if first.ndim == 0:
            return _join_rows({rank: part[None] for rank, part in parts.items()}, path, None)
    elif not isinstance(first, list):
        return list(parts.values())
    return _join_rows(parts, path, order)


def _length(part: Any) -> int:
    return part.size(0) if isinstance(part, Tensor) else len(part)


def _join_rows(everyone: dict[int, Any], path: str, order: _RowOrder | None) -> Any:
    """Concatenates tensors, arrays or lists. Rows of unequal shapes are returned as a list."""
    if order is not None:
        order.check({rank: _length(part) for rank, part in everyone.items()}, path)
    # A part without rows is left out, so that `torch.empty(0)` fits any dtype and shape.
    parts = {rank: part for rank, part in everyone.items() if _length(part)}
    if not parts:
        return next(iter(everyone.values()))
    values = list(parts.values())
    first = values[0]
    if isinstance(first, Tensor):
        _require_alike(parts, lambda part: part.dtype, path)
    is_ragged = isinstance(first, list) or any(
        getattr(part, "is_nested", False) or part.shape[1:] != first.shape[1:] for part in values
    )
    if is_ragged:
        rows = [row for p in values for row in (p.unbind() if isinstance(p, Tensor) else p)]
        return rows if order is None else [rows[row] for row in order.rows]
    if not isinstance(first, Tensor):
        joined = sys.modules["numpy"].concatenate(values)
        return joined if order is None else joined[order.rows]

    is_sparse = all(part.is_sparse for part in values)
    values = values if is_sparse else [part.to_dense() for part in values]
    joined = torch.cat([part.to(first.device) for part in values])
    if order is not None:
        joined = joined.index_select(0, torch.tensor(order.rows, device=joined.device))
    return joined.coalesce() if is_sparse else joined
