"""Gives PyTorch's backends the contiguous tensors that they assume.

Gloo moves a strided tensor's memory as if it were contiguous, and NCCL refuses one.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from gradsync import _tensors
from gradsync import _torch_private as private
from gradsync._calls import Operator, tensors_in
from gradsync._errors import UnsupportedError


def _needs_copy(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or not private.is_plain(tensor):
        return False
    return not (tensor.is_contiguous() and _tensors.is_raw(tensor))


def _store(result: Tensor, tensor: Tensor) -> None:
    """An expanded tensor holds one value for many places, which the result must then share."""
    whole = result
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if stride == 0 and size > 1:
            tensor, result = tensor.narrow(dim, 0, 1), result.narrow(dim, 0, 1)
    if result is not whole and whole.is_cpu:
        spread = result.expand_as(whole)
        if not ((spread == whole) | (spread.isnan() & whole.isnan())).all():
            raise UnsupportedError(
                f"the result of a collective does not fit its expanded tensor {list(whole.shape)}, "
                "whose elements share memory; pass a clone()"
            )
    tensor.copy_(result)


class Contiguous:
    """One call's arguments, with stand-ins for the tensors that a backend would get wrong."""

    def __init__(self, operator: Operator, arguments: dict[str, Any], may_write: bool) -> None:
        """Without `may_write`, the tensors that the call writes are left as they are."""
        self.arguments = arguments
        self._originals: dict[int, Tensor] = {}
        self._unstored: list[tuple[Tensor, Tensor]] = []
        self._lock = threading.Lock()
        names = {operator.reads, operator.writes} & arguments.keys()
        tensors = [tensor for name in names for tensor in tensors_in(arguments[name])]
        # Gloo compares the shapes of a call's tensors, where their sizes are all that matters.
        self._flatten = any(t.dim() == 0 for t in tensors) and any(t.dim() for t in tensors)
        if not (self._flatten or any(map(_needs_copy, tensors))):
            return
        self.arguments = dict(arguments)
        for name in names:
            if may_write or name != operator.writes:
                self.arguments[name] = self._replace(arguments[name], name == operator.writes)

    def _replace(self, value: Any, is_written: bool) -> Any:
        if not isinstance(value, Tensor):
            return [self._replace(item, is_written) for item in value]
        stand_in = value.detach()
        if _needs_copy(value):
            stand_in = stand_in.resolve_conj().resolve_neg().contiguous()
            if is_written:
                self._unstored.append((stand_in, value.data))
        elif not (self._flatten and value.layout is torch.strided):
            return value
        if self._flatten:
            stand_in = stand_in.view(-1)
        self._originals[id(stand_in)] = value
        return stand_in

    @property
    def has_results(self) -> bool:
        return bool(self._unstored)

    def store_results(self) -> None:
        """Once the call has completed. Any thread may call it, any number of times."""
        if not self._unstored:
            return
        with self._lock, torch.inference_mode():
            for result, tensor in self._unstored:
                _store(result, tensor)
            self._unstored = []

    def restore(self, returned: Any) -> Any:
        """What the operator returned, with the caller's tensors in place of the stand-ins."""
        if not self._originals:
            return returned
        if isinstance(returned, (list, tuple)):
            return type(returned)(map(self.restore, returned))
        return self._originals.get(id(returned), returned)
