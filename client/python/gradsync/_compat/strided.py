"""Gives PyTorch's backends the contiguous tensors that they assume.

Gloo moves a strided tensor's memory as if the tensor were contiguous, which silently gives wrong
values. NCCL refuses most strided tensors, but moves a channels_last tensor as raw memory. That is
right only if all ranks use one layout, and would be wrong if only one end of a call made a copy. So
every tensor that is not contiguous is copied, on every rank and for every backend.
"""

import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private
from gradsync._compat.c10d_calls import Operator, tensors_in
from gradsync._errors import UnsupportedError


def _needs_copy(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or not private.is_plain(tensor):
        return False
    return not (tensor.is_contiguous() and tensor_views.is_raw(tensor))


def store(result: Tensor, tensor: Tensor) -> None:
    """Copies the result of a collective into the caller's `tensor`.

    In an expanded tensor, several elements share one location in memory. Raises UnsupportedError if
    the result gives such elements different values.
    """
    whole = result
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if stride == 0 and size > 1:
            tensor, result = tensor.narrow(dim, 0, 1), result.narrow(dim, 0, 1)
    if result is not whole:
        spread = result.expand_as(whole)
        if not ((spread == whole) | (spread.isnan() & whole.isnan())).all():
            raise UnsupportedError(
                f"the result of a collective does not fit its expanded tensor {list(whole.shape)}, "
                "whose elements share memory; pass a clone()"
            )
    tensor.copy_(result)


class ContiguousArguments:
    """One call's arguments, with a substitute for each tensor that a backend would get wrong.

    Pass `arguments` to the backend. Once the call has completed, `store_results` copies the results
    from the substitutes into the caller's tensors.
    """

    def __init__(self, operator: Operator, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        # From the id of a substitute to the caller's tensor.
        self._originals: dict[int, Tensor] = {}
        # Each substitute that takes a result, with the tensor into which it is still to be copied.
        self._unstored: list[tuple[Tensor, Tensor]] = []
        self._lock = threading.Lock()
        self._stored_on_gpu: torch.cuda.Event | None = None
        names = {operator.reads, operator.writes} & arguments.keys()
        tensors = [tensor for name in names for tensor in tensors_in(arguments[name])]
        # Gloo compares the shapes of a call's tensors, although only their numbers of elements
        # matter. So if a call mixes scalars with other tensors, all of them are flattened.
        self._flatten = any(t.dim() == 0 for t in tensors) and any(t.dim() for t in tensors)
        if not (self._flatten or any(map(_needs_copy, tensors))):
            return
        self.arguments = dict(arguments)
        for name in names:
            self.arguments[name] = self._replace(arguments[name], name == operator.writes)

    @classmethod
    def combine(cls, calls: list["ContiguousArguments"]) -> "ContiguousArguments":
        """Returns one object for calls that complete together. It keeps their substitutes alive."""
        combined = cls(Operator("coalesced"), {"calls": calls})
        for call in calls:
            combined._unstored += call._unstored
        return combined

    def _replace(self, value: Any, is_written: bool) -> Any:
        if not isinstance(value, Tensor):
            return [self._replace(item, is_written) for item in value]
        substitute = value.detach()
        if _needs_copy(value):
            substitute = substitute.resolve_conj().resolve_neg().contiguous()
            if is_written:
                self._unstored.append((substitute, value.data))
        elif not (self._flatten and value.layout is torch.strided):
            return value
        if self._flatten:
            substitute = substitute.view(-1)
        self._originals[id(substitute)] = value
        return substitute

    @property
    def has_results(self) -> bool:
        """Whether any result still has to be copied into the caller's tensors."""
        return bool(self._unstored)

    def store_results(self) -> None:
        """Copies the results into the caller's tensors. The collective must have completed.

        Any thread may call this, any number of times. After `store_after`, it makes the current
        stream wait for that copy.
        """
        if self._stored_on_gpu is not None:
            self._stored_on_gpu.wait()
        if not self._unstored:
            return
        with self._lock, torch.inference_mode():
            for result, tensor in self._unstored:
                store(result, tensor)
            self._unstored = []

    def store_after(self, work: dist.Work, stream: torch.cuda.Stream) -> None:
        """Queues the copy of the results on `stream`, to run when `work` is done."""
        for pair in self._unstored:
            for tensor in pair:
                tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            work.wait()
            self.store_results()
        self._stored_on_gpu = stream.record_event()

    def restore(self, returned: Any) -> Any:
        """Returns the operator's result, with the caller's tensors in place of the substitutes."""
        if not self._originals:
            return returned
        if isinstance(returned, (list, tuple)):
            return type(returned)(map(self.restore, returned))
        return self._originals.get(id(returned), returned)
