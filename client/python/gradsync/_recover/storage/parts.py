"""The parts of a snapshot, and how a part is laid out in memory.

A snapshot has one part for each rank, and one for the tensors that all ranks have alike. In memory,
a part is the offset and the length of its header, the tensors' bytes, and then the header as JSON.
"""

import json
import re
import struct
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsync._compat.tensor_views import dtype_name

REPLICATED = "replicated"
SNAPSHOT_NAME = re.compile(r"step-(\d{9,})-[0-9a-f]{8}")

_PREFIX = struct.Struct("<QQ")
_ALIGNMENT = 64
# A part's size is fixed before the last few fields of its header are known.
_SPARE_HEADER_BYTES = 1024


def snapshot_name(step: int, token: str) -> str:
    """`token` differs for each start of the ranks, so that the parts of two starts never mix."""
    return f"step-{step:09}-{token}"


def step_of(snapshot: str) -> int:
    return int(snapshot.split("-")[1])


def rank_part(rank: int) -> str:
    return f"rank-{rank}"


def all_parts(world_size: int) -> list[str]:
    return [REPLICATED, *map(rank_part, range(world_size))]


@dataclass
class Part:
    header: dict[str, Any]
    """Only what JSON can hold."""
    tensors: dict[str, Tensor]
    """Each is dense: some order of its dimensions is contiguous."""


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view with the dimensions sorted by stride. It is contiguous if `tensor` is dense."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def bytes_of(dense: Tensor) -> Tensor:
    """A flat view of the memory of a dense tensor."""
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


class Layout:
    """Where each tensor of a part lies. Parts with like tensors have the same offsets."""

    def __init__(self, part: Part) -> None:
        self.part, self.offsets, end = part, {}, _PREFIX.size
        for key, tensor in part.tensors.items():
            self.offsets[key] = -(-end // _ALIGNMENT) * _ALIGNMENT
            end = self.offsets[key] + tensor.nbytes
        self._header_offset = end
        self.size = end + len(self._header()) + _SPARE_HEADER_BYTES

    def _header(self) -> bytes:
        table = {
            key: [dtype_name(t), t.shape, t.stride(), self.offsets[key]]
            for key, t in self.part.tensors.items()
        }
        return json.dumps([self.part.header, table]).encode()

    def write_tensor(self, key: str, memory: Tensor, start: int, end: int) -> None:
        """Copies a range of one tensor's bytes. From a GPU, this only queues the copy."""
        offset, source = self.offsets[key], bytes_of(self.part.tensors[key])
        memory[offset + start : offset + end].copy_(source[start:end], non_blocking=True)

    def write_tensors(self, memory: Tensor) -> None:
        for key, tensor in self.part.tensors.items():
            self.write_tensor(key, memory, 0, tensor.nbytes)

    def write_header(self, memory: Tensor) -> None:
        header = self._header()
        prefix = _PREFIX.pack(self._header_offset, len(header))
        for offset, text in (0, prefix), (self._header_offset, header):
            source = torch.frombuffer(bytearray(text), dtype=torch.uint8)
            memory[offset : offset + len(text)].copy_(source)


def pack(part: Part) -> Tensor:
    """Lays out a part whose tensors are on the CPU."""
    layout = Layout(part)
    memory = torch.zeros(layout.size, dtype=torch.uint8, device="cpu")
    layout.write_tensors(memory)
    layout.write_header(memory)
    return memory


def unpack(memory: Any) -> Part:
    """Reads a part from a writable buffer. Each tensor has a storage of its own, within that."""
    offset, length = _PREFIX.unpack_from(memory)
    header, table = json.loads(bytes(memory[offset : offset + length]))
    tensors = {}
    for key, (name, shape, strides, start) in table.items():
        dtype, count = getattr(torch, name), torch.Size(shape).numel()
        flat = (
            torch.frombuffer(memory, dtype=dtype, count=count, offset=start)
            if count
            else torch.empty(0, dtype=dtype, device="cpu")
        )
        tensors[key] = flat.as_strided(shape, strides)
    return Part(header, tensors)
