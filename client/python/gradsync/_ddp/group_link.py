"""Allocates buckets from PyTorch, and has the script's own process group reduce them.

The class ProcessGroup, in client/transport/process_group.h, gives the contracts.
native/process_group.cc reads the members of a GroupLink by name.
"""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from gradsync._base.load import native
from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private

_TORCH_DTYPES = {ours: theirs for theirs, ours in tensor_views.DTYPES.items() if theirs}
_POLL_INTERVAL = timedelta(milliseconds=50)


def link_for(group: dist.ProcessGroup, backend: native.Backend, ordinal: int) -> "GroupLink | None":
    """Returns the link for tensors with this placement, or None if `group` cannot move them."""
    is_cpu = backend is native.Backend.CPU
    device = torch.device("cpu") if is_cpu else torch.device("cuda", ordinal)
    name = tensor_views.backends_of(group).get(device.type)
    return None if name is None else GroupLink(group, device, name)


class GroupLink:
    """A `flat` argument is a contiguous tensor of one dimension, of any dtype.

    Native code calls these methods from gradient hooks, where compiled autograd would trace them.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, backend: str) -> None:
        self._group, self._device, self.backend = group, device, backend
        self.current_stream = None if device.type == "cpu" else private.stream_of(device.index)
        self._all_reduces = {
            each: private.unseen_all_reduce(group, device, getattr(dist.ReduceOp, each.name))
            for each in native.Reduction
        }

    @private.never_compiled_when_called_natively
    def allocate(self, dtype: native.DType, count: int) -> Tensor:
        # A model may be wrapped in inference mode, and a tensor made there cannot be written later.
        with torch.inference_mode(False):
            return torch.zeros(count, dtype=_TORCH_DTYPES[dtype], device=self._device)

    @private.never_compiled_when_called_natively
    def all_reduce(
        self, flat: Tensor, dtype: native.DType, count: int, reduction: native.Reduction
    ) -> dist.Work:
        tensor = _front(flat, _TORCH_DTYPES[dtype], count)
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        return self._all_reduces[reduction](tensor)

    @private.never_compiled_when_called_natively
    def broadcast(self, flat: Tensor, size: int, root: int) -> dist.Work:
        options = dist.BroadcastOptions()
        options.rootRank = root
        tensors = [_front(flat, torch.uint8, size)]
        return private.call_unseen(self._group.broadcast, tensors, options)

    @private.never_compiled_when_called_natively
    def all_gather(self, flat: Tensor, size: int) -> dist.Work:
        parts = list(_front(flat, torch.uint8, size * self._group.size()).split(size))
        own = parts[self._group.rank()].clone()
        return private.call_unseen(self._group.allgather, [parts], [own])

    @private.never_compiled_when_called_natively
    def wait(self, work: dist.Work) -> bool:
        # Gloo blocks the host and cannot be aborted, so the caller must get turns to see a stop.
        # Other backends take a timeout as the order to block the host, or as the work's failure.
        if self.backend == "gloo":
            try:
                return private.plain_wait(work, _POLL_INTERVAL)
            except RuntimeError:
                if not work.is_completed():
                    return False
        private.plain_wait(work)
        return True


def _front(flat: Tensor, dtype: torch.dtype, count: int) -> Tensor:
    """Views the first bytes of `flat` as `count` elements of `dtype`."""
    if flat.dtype is dtype and flat.numel() == count:
        return flat
    return flat.view(torch.uint8)[: count * dtype.itemsize].view(dtype)
