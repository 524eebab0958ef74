"""Sends each rank's value to every rank. Tensors travel as raw bytes, and the rest is pickled."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Each tensor starts at a multiple of the largest element size, so its bytes can be viewed in place.
_ALIGNMENT = 16


class _Packer(pickle.Pickler):
    """Pickles a value without its tensors' data, which goes into one buffer of `size` bytes.

    `pieces` has each tensor's offset in that buffer, and its bytes.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.pieces: list[tuple[int, Tensor]] = []
        self.size = 0

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        value = value.detach()
        if value.is_nested:
            return "nested", list(value.unbind())
        if type(value) is not Tensor or value.is_meta:
            raise TypeError(f"a {'meta tensor' if value.is_meta else type(value)} has no values")
        if value.is_quantized:
            value = value.dequantize()
        elif value.is_mkldnn:
            value = value.to_dense()
        elif value.layout is not torch.strided:
            value = value.to_sparse_coo().coalesce()
            return "sparse", value.indices(), value.values(), tuple(value.shape)
        flat = value.resolve_conj().resolve_neg().reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        offset = self.size
        self.pieces.append((offset, flat.view(torch.uint8)))
        self.size += -(-flat.nbytes // _ALIGNMENT) * _ALIGNMENT
        return "dense", offset, value.dtype, tuple(value.shape), value.is_cuda


class _Unpacker(pickle.Unpickler):
    """Reverses `_Packer`. `data` is the buffer, and tensors that were on a GPU go to `gpu`."""

    def __init__(self, pickled: bytes, data: Tensor, gpu: torch.device | None) -> None:
        super().__init__(io.BytesIO(pickled))
        self._data, self._gpu = data, gpu

    def persistent_load(self, description: Any) -> Tensor:
        kind, *parts = description
        if kind == "nested":
            return torch.nested.as_nested_tensor(parts[0])
        if kind == "sparse":
            indices, values, shape = parts
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
        offset, dtype, shape, was_on_gpu = parts
        size = torch.Size(shape).numel() * dtype.itemsize
        value = self._data[offset : offset + size].view(dtype).view(shape)
        return value.to(self._gpu if was_on_gpu and self._gpu is not None else "cpu")


def exchange(make: Callable[[], Any], group: dist.ProcessGroup | None) -> dict[int, Any]:
    """Calls `make` on each member of `group`, and returns all the results by global rank.

    If `make` or the pickling fails on any member, all members raise ValueError, so that none hangs.
    """
    if not dist.is_initialized():
        ranks, me = [0], 0
    elif dist.get_rank(group) < 0:
        raise ValueError(f"gather: rank {dist.get_rank()} is not a member of the group")
    else:
        ranks, me = dist.get_process_group_ranks(group or dist.group.WORLD), dist.get_rank()

    file = io.BytesIO()
    packer, failure = _Packer(file), None
    try:
        packer.dump(make())
    except Exception as error:
        failure = error
    headers = [(file.getvalue(), packer.size, failure and repr(failure))] * len(ranks)
    if len(ranks) > 1:
        dist.all_gather_object(headers, headers[0], group)
    for rank, (_, _, problem) in zip(ranks, headers, strict=True):
        if problem:
            raise ValueError(f"gather: cannot send rank {rank}'s results: {problem}") from failure

    gpu = next((piece.device for _, piece in packer.pieces if piece.is_cuda), None)
    is_gpu_only = len(ranks) > 1 and "cpu:" not in dist.get_backend_config(group)
    if gpu is None and (is_gpu_only or torch.cuda.is_initialized()):
        gpu = torch.device("cuda", torch.cuda.current_device())
    values = {}
    for rank, (pickled, size, _) in zip(ranks, headers, strict=True):
        data = torch.zeros(size, dtype=torch.uint8, device=gpu if is_gpu_only else "cpu")
        for offset, piece in packer.pieces if rank == me else ():
            data[offset : offset + len(piece)] = piece
        if size and len(ranks) > 1:
            dist.broadcast(data, rank, group)
        values[rank] = _Unpacker(pickled, data, gpu).load()
    return values
