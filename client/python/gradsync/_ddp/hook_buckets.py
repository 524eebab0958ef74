"""The buckets that a communication hook is given, laid out as DDP would lay them out."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsync._compat import tensor_views
from gradsync._ddp.parameter_set import ParameterSet

_Key = tuple[str, torch.Size, torch.dtype]


class Bucket:
    """Has the methods of `dist.GradBucket`, which Python cannot construct."""

    def __init__(self, index: int, is_last: bool, parameters: list[Tensor]) -> None:
        self._index, self._is_last, self._parameters = index, is_last, parameters
        dtype = tensor_views.gradient_dtype(parameters[0])
        self._pair = (2,) if dtype.is_complex else ()
        self._lengths = [each.numel() * (2 if self._pair else 1) for each in parameters]
        self.length = sum(self._lengths)
        self._buffer = torch.empty(self.length, dtype=dtype.to_real(), device=parameters[0].device)

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def parameters(self) -> list[Tensor]:
        return list(self._parameters)

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def gradients(self) -> list[Tensor]:
        return self.split(self._buffer)

    def split(self, flat: Tensor) -> list[Tensor]:
        """A view for each parameter. That of a complex one ends in a dimension of two."""
        pieces = zip(flat.split(self._lengths), self._parameters, strict=True)
        return [piece.view((*parameter.shape, *self._pair)) for piece, parameter in pieces]


@dataclass(frozen=True)
class Sizing:
    limits: Sequence[int]
    """The bytes at which each of a dtype's buckets closes. The last is for all that follow."""
    by_definition: bool
    """Follow the order in which the module defines its parameters, not that of their arrival."""


class Layout:
    """Buckets are only ever added, because a hook may keep state by their index."""

    def __init__(self, sizing: Sizing) -> None:
        self._sizing = sizing
        self._keys: list[list[_Key]] = []
        self._revision = -1
        self.buckets: list[list[int]] = []
        """Indices of parameters, as of the latest `follow`."""
        self.position_of: dict[int, int] = {}

    def follow(self, parameters: ParameterSet, may_shrink: bool) -> str:
        """Finds the parameters again. Returns the name of one that is gone, unless `may_shrink`."""
        if self._revision == parameters.revision:
            return ""
        index_of = {_key(parameters, index): index for index in range(len(parameters.names))}
        gone = [key[0] for bucket in self._keys for key in bucket if key not in index_of]
        if gone and not may_shrink:
            return gone[0]
        kept = ([index_of[key] for key in bucket if key in index_of] for bucket in self._keys)
        self._adopt(parameters, list(filter(None, kept)))
        return ""

    def cover(
        self, parameters: ParameterSet, used: Collection[int], arrived: Iterable[int]
    ) -> None:
        """Adds buckets for those of `used` that have none. Then it is an operation of the group."""
        if all(index in self.position_of for index in used):
            return
        is_first = parameters.torch_group.rank() == 0
        proposal = json.dumps(self._propose(parameters, set(used), arrived)) if is_first else ""
        self._adopt(parameters, self.buckets + json.loads(parameters.group.exchange(proposal)[0]))

    def _adopt(self, parameters: ParameterSet, buckets: list[list[int]]) -> None:
        self.buckets, self._revision = buckets, parameters.revision
        self._keys = [[_key(parameters, index) for index in bucket] for bucket in buckets]
        self.position_of = {index: at for at, bucket in enumerate(buckets) for index in bucket}

    def _propose(
        self, parameters: ParameterSet, wanted: set[int], arrived: Iterable[int]
    ) -> list[list[int]]:
        values = [tracked.parameter for tracked in parameters.tracked]
        index_of = {id(value): index for index, value in enumerate(values)}
        defined = [index_of[id(p)] for p in parameters.module.parameters() if id(p) in index_of]
        if self._sizing.by_definition:
            order = [*defined, *sorted(wanted)]
            wanted |= {i for i in defined if values[i].requires_grad and not _has_rows(values[i])}
        else:
            order = [*arrived, *reversed(defined), *sorted(wanted)]
        order = [i for i in dict.fromkeys(order) if i in wanted and i not in self.position_of]
        buckets = _fill(order, values, self._sizing.limits)
        if self._sizing.by_definition:
            place = {index: at for at, index in enumerate(order)}
            buckets.sort(key=lambda bucket: place[bucket[0]], reverse=True)
        return buckets


def _key(parameters: ParameterSet, index: int) -> _Key:
    parameter = parameters.tracked[index].parameter
    return parameters.names[index], parameter.shape, tensor_views.gradient_dtype(parameter)


def _has_rows(parameter: Tensor) -> bool:
    return parameter.grad is not None and parameter.grad.is_sparse


def _fill(order: list[int], values: list[Tensor], limits: Sequence[int]) -> list[list[int]]:
    """In the order in which they close."""
    closed = []
    filling: dict[torch.dtype, tuple[list[int], int, int]] = {}
    for index in order:
        dtype = tensor_views.gradient_dtype(values[index])
        bucket, size, number = filling.get(dtype, ([], 0, 0))
        bucket.append(index)
        size += values[index].numel() * dtype.itemsize
        if size >= limits[min(number, len(limits) - 1)]:
            closed.append(bucket)
            bucket, size, number = [], 0, number + 1
        filling[dtype] = bucket, size, number
    return closed + [bucket for bucket, _, _ in filling.values() if bucket]
