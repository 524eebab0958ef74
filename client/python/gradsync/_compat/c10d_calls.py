"""Describes a `torch.distributed` call, so that it can be compared with the other ranks' calls.

Every such call reaches PyTorch's dispatcher as an operator in the `c10d` namespace. This module
knows which arguments each operator reads and writes, and how many elements go to each member.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradsync._base.load import native
from gradsync._compat.tensor_views import dtype_name

_Counts = Callable[[Any, Sequence[int], int], list[int]]


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yields the tensors in `value`, which may be a tensor, or nested lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


# Each function below counts the elements that an argument sends or receives, given the call's split
# sizes and the group's size. A result of one count applies to every member of the group; otherwise
# there is a count for each member.


def _total(value: Any, splits: Sequence[int], size: int) -> list[int]:
    """Every member gets all of the argument, as in all_reduce."""
    return [sum(tensor.numel() for tensor in tensors_in(value))]


def _equal_parts(value: Any, splits: Sequence[int], size: int) -> list[int]:
    """The argument is divided equally among the members, as in reduce_scatter_tensor."""
    return [_total(value, splits, size)[0] // size]


def _per_tensor(value: Any, splits: Sequence[int], size: int) -> list[int]:
    """The argument is a list with a tensor for each member, as in scatter."""
    return [tensor.numel() for tensor in tensors_in(value)]


def _by_splits(value: Any, splits: Sequence[int], size: int) -> list[int]:
    """`splits` gives each member's number of rows, as in all_to_all_single."""
    if not splits:
        return _equal_parts(value, splits, size)
    row = value.shape[1:].numel()
    return [max(rows, 0) * row for rows in splits]


@dataclass(frozen=True)
class Operator:
    """How one c10d operator uses its arguments."""

    kind: str
    """Ranks may call different operators and still match, if those have the same kind."""
    reads: str = ""
    """The name of the argument whose tensors are sent. `sends` counts their elements."""
    sends: _Counts = _total
    writes: str = ""
    """The name of the argument that takes the result. `receives` counts its elements."""
    receives: _Counts = _total
    root_only: str = ""
    """The name of an argument that is ignored on every rank but the root."""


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
    """Looks up an operator. One that is not listed, such as barrier, is compared only by name."""
    return OPERATORS.get(name) or Operator(name.strip("_"))


def device_of(arguments: dict[str, Any]) -> torch.device:
    """Returns the device of the call's first tensor, or the CPU if the call has no tensor."""
    return next((t.device for t in tensors_in(list(arguments.values()))), torch.device("cpu"))


def describe_tensors(tensors: list[Tensor]) -> str:
    """Returns text such as " of float32 [8]", to follow the name of a call."""
    if not tensors:
        return ""
    first = f"{dtype_name(tensors[0])} {list(tensors[0].shape)}"
    return f" of {first}" if len(tensors) == 1 else f" of {len(tensors)} tensors, first {first}"


@dataclass
class Call:
    """A collective as the coordinator sees it.

    FrameworkCollective in operation.proto documents the fields. coordinator_bindings.cc reads them
    by name.
    """

    description: str
    signature: str
    dtype: str
    sends: list[int]
    receives: list[int]
    common_shape: list[int] | None
    advice: str = ""
    contents: native.Contents | None = None


_purpose = threading.local()


@contextmanager
def made_for(description: str, advice: str) -> Iterator[None]:
    """Labels the collectives that gradsync itself makes in this block, on this thread.

    A finding then shows `description` and `advice`, in place of a call that the user never wrote.
    """
    _purpose.texts = description, advice
    try:
        yield
    finally:
        del _purpose.texts


def is_own_call() -> bool:
    """Whether this thread is inside `made_for`."""
    return hasattr(_purpose, "texts")


def describe(
    operator: Operator, arguments: dict[str, Any], function: str, ranks: list[int], member: int
) -> Call:
    """Describes one call of `operator`.

    `function` is the function of `torch.distributed` that the script called, or empty if unknown.
    `ranks` are the group's ranks, and `member` is this rank's index among them.
    """
    root = arguments.get("root_rank")
    details = ""
    if "reduce_op" in arguments:
        details += f" ({_REDUCTIONS.get(arguments['reduce_op'].op(), 'custom')})"
    if root is not None and 0 <= root < len(ranks):
        details += f" with root {ranks[root]}"

    def side(name: str, counts: _Counts, splits: str) -> tuple[list[Tensor], list[int]]:
        """Returns the tensors in the argument `name`, and their counts of elements."""
        if name not in arguments or (name == operator.root_only and root != member):
            return [], []
        found = counts(arguments[name], arguments.get(splits, ()), len(ranks))
        # A list of the wrong length is an error that PyTorch is about to raise by itself.
        if len(found) not in (1, len(ranks)):
            found = []
        return list(tensors_in(arguments[name])), found[:1] if len(set(found)) == 1 else found

    read, sends = side(operator.reads, operator.sends, "input_split_sizes")
    written, receives = side(operator.writes, operator.receives, "output_split_sizes")
    moved = [tensor for tensor in read + written if tensor.numel()]
    gathers_equal_shapes = operator is OPERATORS["allgather_"] and (
        len({tensor.shape for tensor in read + written}) == 1
    )
    name = function or operator.kind
    # A function such as all_gather_object makes several collectives, so the name has both the
    # function and the collective.
    if "_object" in name or not name.startswith(operator.kind):
        name = f"{function}'s {operator.kind}"
    purpose, advice = getattr(_purpose, "texts", ("", ""))
    return Call(
        description=purpose or f"{name}{details}{describe_tensors(read or written)}",
        signature=purpose or operator.kind + details,
        advice=advice,
        dtype=dtype_name(moved[0]) if moved else "",
        sends=sends,
        receives=receives,
        common_shape=list(read[0].shape) if gathers_equal_shapes else None,
    )
