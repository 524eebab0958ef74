"""The few collectives that recovery makes. They go over the script's default process group."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from gradsync._compat import c10d_calls

_T = TypeVar("_T")
_CHUNK_BYTES = 64 * 2**20
_ADVICE = (
    "With --recover, the ranks take snapshots together, between the items of loop(). So every rank "
    "must make the Resumable, and take the same number of optimizer steps in the same loops."
)


def _labelled() -> AbstractContextManager[None]:
    return c10d_calls.made_for("the agreement on a snapshot, for --recover", _ADVICE)


class Channel:
    """In a job of one rank it needs no process group."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self._has_cpu = world_size == 1 or "cpu" in dist.get_backend_config()

    @property
    def _device(self) -> torch.device:
        if self._has_cpu:
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    def greatest(self, numbers: Sequence[float]) -> list[float]:
        """Each number's maximum over the ranks."""
        if self.world_size == 1 or not numbers:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.float64, device=self._device)
        with _labelled():
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.tolist()

    def from_first(self, value: _T) -> _T:
        """Rank 0's value."""
        box = [value]
        if self.world_size > 1:
            with _labelled():
                dist.broadcast_object_list(box, 0, device=self._device)
        return box[0]

    def from_all(self, value: _T) -> list[_T]:
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with _labelled():
                dist.all_gather_object(values, value)
        return cast(list[_T], values)

    def exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        """Moves flat tensors on the CPU to and from the ranks that are the keys."""
        longest = max(map(len, [*sends.values(), *receives.values()]), default=0)
        for start in range(0, longest, _CHUNK_BYTES):
            span = slice(start, start + _CHUNK_BYTES)
            calls = [
                dist.P2POp(call, whole[span].to(self._device), peer)
                for call, tensors in ((dist.isend, sends), (dist.irecv, receives))
                for peer, whole in tensors.items()
                if start < len(whole)
            ]
            with _labelled():
                for work in dist.batch_isend_irecv(calls):
                    work.wait()
            for call in calls:
                if call.op is dist.irecv and not self._has_cpu:
                    receives[call.peer][span].copy_(call.tensor)
