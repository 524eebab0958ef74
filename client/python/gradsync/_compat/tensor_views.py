"""Describes PyTorch's tensors to the native client, and refuses those that it cannot handle.

The native client does not link against PyTorch, so it sees a tensor as an address and a layout.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._errors import UnsupportedError

View = tuple[str, int, native.DType, Sequence[int], Sequence[int]]
"""A tensor's name, address, dtype, shape and strides. A view does not keep its tensor alive."""
Placement = tuple[native.Backend, int]
"""The backend that moves a model's tensors, and the index of their GPU (0 on the CPU)."""

DTYPES: dict[torch.dtype | None, native.DType] = {
    getattr(torch, dtype.name): dtype for dtype in native.DType
}
_INTEGER_OF_SIZE = {
    1: native.DType.uint8,
    2: native.DType.int16,
    4: native.DType.int32,
    8: native.DType.int64,
}
API = native.TensorApi(Tensor, torch.strided, private.version_of, private.hooks_of)
"""The Python objects through which native code inspects tensors."""


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def view(name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> View:
    """Describes `tensor`, with `dtype` in place of its own if that is given.

    A dtype that the client does not know, such as float8, is described as an integer of the same
    size. That is safe because such tensors are only ever copied, never averaged.
    """
    dtype = dtype or tensor.dtype
    known = DTYPES.get(dtype) or _INTEGER_OF_SIZE[dtype.itemsize]
    return name, tensor.data_ptr(), known, tensor.shape, tensor.stride()


def strides(tensor: Tensor) -> Sequence[int]:
    """Returns the strides for the native client, which takes an empty sequence as contiguous."""
    return () if tensor.is_contiguous() else tensor.stride()


def is_raw(tensor: Tensor) -> bool:
    """Whether the tensor is dense, and its memory holds its values with no lazy conj or neg."""
    return tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())


def as_numbers(destination: Tensor, gradient: Tensor) -> Tensor:
    """Views `destination`, which holds real numbers, as complex if `gradient` is complex."""
    return torch.view_as_complex(destination) if gradient.is_complex() else destination


def check_supported(what: str, tensor: Tensor) -> None:
    """Raises UnsupportedError if the client cannot handle `tensor`. `what` names the tensor."""
    if torch.nn.parameter.is_lazy(tensor):
        problem = "is uninitialized; run a forward pass before wrapping"
    elif not private.is_plain(tensor):
        problem = f"is a {type(tensor).__name__}, and tensor subclasses are not supported"
    elif private.is_local_shard(tensor):
        problem = "is the shard of a DTensor, and tensor parallelism is not supported"
    elif tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        problem = "is not a plain dense tensor; list it in _ddp_params_and_buffers_to_ignore"
    elif tensor.device.type not in ("cpu", "cuda"):
        problem = f"is on the {tensor.device.type} device; only cpu and cuda are supported"
    elif tensor.requires_grad and tensor.is_leaf and gradient_dtype(tensor) not in DTYPES:
        problem = f"has {gradient_dtype(tensor)} gradients, which cannot be averaged"
    else:
        return
    raise UnsupportedError(f"{what} {problem}")


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """Returns the backend of `group` for each type of device, such as {"cuda": "nccl"}."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device: backend for device, _, backend in pairs}


def uses_nccl(group: dist.ProcessGroup) -> bool:
    """Whether `group` moves GPU tensors with NCCL, which PyTorch offers under several names."""
    return "nccl" in backends_of(group).get("cuda", "")


def placement(device: torch.device, group: dist.ProcessGroup) -> Placement:
    if device.type == "cpu":
        return native.Backend.CPU, 0
    return (native.Backend.NCCL if uses_nccl(group) else native.Backend.STAGED), device.index


def current_stream(device: torch.device) -> int:
    """Returns the address of the current CUDA stream of `device`, or 0 for the CPU."""
    return 0 if device.type == "cpu" else private.stream_of(device.index)()


class Borrowed:
    """Tensors that are lent to the native client, which may overwrite them through `views`.

    A tensor that is on another device, or whose memory does not hold its plain values, is lent as a
    copy. `give_back` writes those copies to the originals.
    """

    def __init__(self, tensors: Iterable[tuple[str, Tensor]], device: torch.device) -> None:
        self.views: list[View] = []
        self._pairs: list[tuple[Tensor, Tensor]] = []
        for name, original in tensors:
            check_supported(name, original)
            reachable = original
            if original.device != device or not is_raw(original):
                reachable = original.detach().to(device).resolve_conj().resolve_neg()
            self._pairs.append((original, reachable))
            self.views.append(view(name, reachable))

    def give_back(self) -> None:
        for original, reachable in self._pairs:
            if reachable is not original:
                original.data.copy_(reachable)


def dtype_name(tensor: Tensor) -> str:
    """Such as `float32`."""
    return str(tensor.dtype).removeprefix("torch.")
