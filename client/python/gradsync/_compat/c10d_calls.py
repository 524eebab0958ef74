"""Reads the arguments of c10d's operators: what a call moves, and what its peers must match."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_Counts = Callable[[Any, Sequence[int], int], list[int]]


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


# The elements in an argument, given its splits and the group's size: none, one count for every
# member, or a count for each.


def _total(value: Any, splits: Sequence[int], size: int) -> list[int]:
    return [sum(tensor.numel() for tensor in tensors_in(value))]


def _equal_parts(value: Any, splits: Sequence[int], size: int) -> list[int]:
    return [_total(value, splits, size)[0] // size]


def _per_tensor(value: Any, splits: Sequence[int], size: int) -> list[int]:
    return [tensor.numel() for tensor in tensors_in(value)]


def _by_splits(value: Any, splits: Sequence[int], size: int) -> list[int]:
    if not splits:
        return _equal_parts(value, splits, size)
    row = value.shape[1:].numel()
    return [max(rows, 0) * row for rows in splits]


@dataclass(frozen=True)
class Operator:
    kind: str
    """Operators of one kind can meet each other."""
    reads: str = ""
    sends: _Counts = _total
    writes: str = ""
    receives: _Counts = _total
    root_only: str = ""
    """The argument that only the root uses."""


_IN, _INS, _OUT, _OUTS = "input_tensor", "input_tensors", "output_tensor", "output_tensors"
OPERATORS = {
    "allreduce_": Operator("all_reduce", "tensors", _total, "tensors"),
    "allreduce_coalesced_": Operator("all_reduce_coalesced", "tensors", _total, "tensors"),
    "broadcast_": Operator("broadcast", "tensors", _total, "tensors"),
    "reduce_": Operator("reduce", "tensors", _total, "tensors"),
    "allgather_": Operator("all_gather", _INS, _total, _OUTS, _per_tensor),
    "_allgather_base_": Operator("all_gather", _IN, _total, _OUT, _equal_parts),
    "allgather_coalesced_": Operator(
        "all_gather_coalesced", "input_list", _total, "output_lists", _equal_parts
    ),
    "allgather_into_tensor_coalesced_": Operator(
        "all_gather_coalesced", "inputs", _total, "outputs", _equal_parts
    ),
    "gather_": Operator("gather", _INS, _total, _OUTS, _per_tensor, root_only=_OUTS),
    "gather_into_tensor_": Operator("gather", _IN, _total, _OUT, _equal_parts, root_only=_OUT),
    "scatter_": Operator("scatter", _INS, _per_tensor, _OUTS, root_only=_INS),
    "reduce_scatter_": Operator("reduce_scatter", _INS, _per_tensor, _OUTS),
    "_reduce_scatter_base_": Operator("reduce_scatter", _IN, _equal_parts, _OUT),
    "reduce_scatter_tensor_coalesced_": Operator(
        "reduce_scatter_coalesced", "inputs", _equal_parts, "outputs"
    ),
    "alltoall_": Operator("all_to_all", _INS, _per_tensor, _OUTS, _per_tensor),
    "alltoall_base_": Operator("all_to_all", "input", _by_splits, "output", _by_splits),
    "send": Operator("send", reads="tensors"),
    "recv_": Operator("recv", writes="tensors"),
    "recv_any_source_": Operator("recv", writes="tensors"),
}
_REDUCTIONS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def operator_named(name: str) -> Operator:
    """Of one that is not listed, such as a barrier, only the name is compared."""
    return OPERATORS.get(name) or Operator(name.strip("_"))


def device_of(arguments: dict[str, Any]) -> torch.device:
    return next((t.device for t in tensors_in(list(arguments.values()))), torch.device("cpu"))


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def describe_tensors(tensors: list[Tensor]) -> str:
    if not tensors:
        return ""
    first = f"{_dtype_name(tensors[0])} {list(tensors[0].shape)}"
    return f" of {first}" if len(tensors) == 1 else f" of {len(tensors)} tensors, first {first}"


@dataclass
class Call:
    """A collective, with the fields of the protocol's FrameworkCollective."""

    description: str
    signature: str
    dtype: str
    sends: list[int]
    receives: list[int]
    common_shape: list[int] | None
    advice: str = ""


_purpose = threading.local()


@contextmanager
def made_for(description: str, advice: str) -> Iterator[None]:
    """Has findings explain the collectives that gradsync itself makes inside, on this thread."""
    _purpose.texts = description, advice
    try:
        yield
    finally:
        del _purpose.texts


def describe(
    operator: Operator, arguments: dict[str, Any], function: str, ranks: list[int], member: int
) -> Call:
    """`function` is the one of `torch.distributed` that the script called, if known."""
    root = arguments.get("root_rank")
    details = ""
    if "reduce_op" in arguments:
        details += f" ({_REDUCTIONS.get(arguments['reduce_op'].op(), 'custom')})"
    if root is not None and 0 <= root < len(ranks):
        details += f" with root {ranks[root]}"

    def side(name: str, counts: _Counts, splits: str) -> tuple[list[Tensor], list[int]]:
        if name not in arguments or (name == operator.root_only and root != member):
            return [], []
        found = counts(arguments[name], arguments.get(splits, ()), len(ranks))
        if len(found) not in (1, len(ranks)):  # PyTorch is about to raise.
            found = []
        return list(tensors_in(arguments[name])), found[:1] if len(set(found)) == 1 else found

    read, sends = side(operator.reads, operator.sends, "input_split_sizes")
    written, receives = side(operator.writes, operator.receives, "output_split_sizes")
    moved = [tensor for tensor in read + written if tensor.numel()]
    gathers_equal_shapes = operator is OPERATORS["allgather_"] and (
        len({tensor.shape for tensor in read + written}) == 1
    )
    name = function or operator.kind
    if "_object" in name or not name.startswith(operator.kind):
        name = f"{function}'s {operator.kind}"
    purpose, advice = getattr(_purpose, "texts", ("", ""))
    return Call(
        description=purpose or f"{name}{details}{describe_tensors(read or written)}",
        signature=purpose or operator.kind + details,
        advice=advice,
        dtype=_dtype_name(moved[0]) if moved else "",
        sends=sends,
        receives=receives,
        common_shape=list(read[0].shape) if gathers_equal_shapes else None,
    )
