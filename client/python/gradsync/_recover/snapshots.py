"""Takes one snapshot together with the other ranks, into the memory of the node's launcher.

1. The ranks compare hashes of their tensors. Those that all have alike are *replicated*.
2. They reserve memory and look for NaN, and go on only if all of them can.
3. Each copies its own tensors, and its share of the node's one copy of the replicated ones.
4. Once the copies are done, each sends a small part of its own to another node, and tells its
   launcher that it has finished.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsync._recover import health
from gradsync._recover.channel import Channel
from gradsync._recover.link import Link
from gradsync._recover.state import hashes
from gradsync._recover.state.encoding import Encoder
from gradsync._recover.storage import parts
from gradsync._recover.storage.parts import Layout, Part

# The ranks' own parts also go to another node if none is larger than this.
_SMALL_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Request:
    """What the ranks have agreed on for a snapshot."""

    name: str
    keep: str
    """The snapshot that must stay whole meanwhile."""
    write: bool
    """Whether the launchers write it to the directory."""
    saved_step: int


class Place:
    """A rank's place among the nodes, which are given as lists of ranks."""

    def __init__(self, rank: int, nodes: list[list[int]]) -> None:
        index = next(i for i, ranks in enumerate(nodes) if rank in ranks)
        self.local_rank, self.local_size = nodes[index].index(rank), len(nodes[index])
        after, before = nodes[(index + 1) % len(nodes)], nodes[index - 1]
        self.backup = after[self.local_rank % len(after)] if len(nodes) > 1 else None
        """The rank on the next node that keeps a copy of this rank's part."""
        self.backed_up = before[self.local_rank :: self.local_size] if len(nodes) > 1 else []

    def share_of(self, tensors: dict[str, Tensor]) -> Iterator[tuple[str, int, int]]:
        """This rank's equal share of all the tensors' bytes, as keys with ranges."""
        total = sum(tensor.nbytes for tensor in tensors.values())
        first, last = (total * (self.local_rank + i) // self.local_size for i in (0, 1))
        offset = 0
        for key, tensor in tensors.items():
            size = tensor.element_size()
            start, end = (
                min(max(0, at - offset), tensor.nbytes) // size * size for at in (first, last)
            )
            if start < end:
                yield key, start, end
            offset += tensor.nbytes


class Snapshot:
    """Call `begin` on all ranks at one point, and if that returns true, later `finish` likewise."""

    def __init__(self, request: Request, link: Link, channel: Channel, place: Place) -> None:
        self.request = request
        self.is_asynchronous = False
        """Some rank's copies are only queued on a GPU, and `finish` would wait for them."""
        self.seconds_reserving = 0.0
        self._link, self._channel, self._place = link, channel, place
        self._events: list[tuple[Any, Any]] = []

    def find_replicated(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A collective. The result has the same order on all ranks."""
        own = hashes.hash_each(tensors) if self._channel.world_size > 1 else dict.fromkeys(tensors)
        first = self._channel.from_first(own)
        differs = self._channel.greatest([own.get(key, 0) != value for key, value in first.items()])
        return {key: tensors[key] for key, odd in zip(first, differs, strict=True) if not odd}

    def begin(
        self,
        header: dict[str, Any],
        encoder: Encoder,
        replicated: dict[str, Tensor],
        weights: set[str],
        can_go_on: bool,
    ) -> bool:
        """`weights` are the keys of the tensors that must be free of NaN."""
        own = {key: tensor for key, tensor in encoder.tensors.items() if key not in replicated}
        self._own, self._shared = Layout(Part(header, own)), Layout(Part({}, replicated))
        shares = list(self._place.share_of(replicated))
        gpus = {tensor.device for tensor in encoder.tensors.values() if tensor.is_cuda}
        can_go_on = can_go_on and self._is_healthy(own, shares, weights)
        refuses, has_gpus, largest = self._channel.greatest(
            [not can_go_on, bool(gpus), self._own.size]
        )
        self.is_asynchronous = bool(has_gpus)
        if refuses or not self._reserve(int(largest), pin=bool(gpus)):
            return False

        # The copies are queued behind the training stream's work and ahead of its next, so no
        # kernel can change a tensor while it is being read.
        starts = [_event_on(gpu) for gpu in gpus]
        self._own.write_tensors(self._memories[parts.rank_part(self._channel.rank)])
        for key, start, end in shares:
            self._shared.write_tensor(key, self._memories[parts.REPLICATED], start, end)
        self._events = [(start, _event_on(gpu)) for start, gpu in zip(starts, gpus, strict=True)]
        if self._place.local_rank == 0:
            self._shared.write_header(self._memories[parts.REPLICATED])
        # The header still needs the tensors' shapes, but must not keep old gradients alive.
        self._own.part.tensors = {key: torch.empty_like(t, device="meta") for key, t in own.items()}
        del self._shared
        return True

    def _is_healthy(
        self, own: dict[str, Tensor], shares: list[tuple[str, int, int]], weights: set[str]
    ) -> bool:
        replicated = self._shared.part.tensors
        checked = own | {
            key: parts.bytes_of(replicated[key])[start:end].view(replicated[key].dtype)
            for key, start, end in shares
        }
        spoiled = health.first_spoiled({key: t for key, t in checked.items() if key in weights})
        if spoiled is not None:
            self._link.warn(
                "spoiled",
                f"no snapshot is taken while {spoiled} holds NaN or infinity, as it does on rank "
                f"{self._channel.rank} at step {parts.step_of(self.request.name)}.",
            )
        return spoiled is None

    def _reserve(self, largest: int, pin: bool) -> bool:
        began, place = time.perf_counter(), self._place
        self._backup_bytes = largest if place.backup is not None and largest <= _SMALL_BYTES else 0
        sizes = {
            parts.REPLICATED: self._shared.size,
            parts.rank_part(self._channel.rank): self._backup_bytes or self._own.size,
            **{parts.rank_part(rank): largest for rank in place.backed_up if self._backup_bytes},
        }
        self._memories: dict[str, Tensor] = {}
        for part, size in sizes.items():
            writers = place.local_size if part == parts.REPLICATED else 1
            names = {"snapshot": self.request.name, "keep": self.request.keep}
            memory = self._link.reserve(part, pin, size=size, writers=writers, **names)
            if memory is not None:
                self._memories[part] = memory
        (lacks_memory,) = self._channel.greatest([len(self._memories) < len(sizes)])
        self.seconds_reserving = time.perf_counter() - began
        return not lacks_memory

    def note_next_item(self, digest: str) -> None:
        self._own.part.header["next_item"] = digest

    def finish(self) -> float:
        """Returns the seconds for which the copies kept a GPU from training."""
        for _, end in self._events:
            end.synchronize()
        own = self._memories[parts.rank_part(self._channel.rank)]
        self._own.write_header(own)
        if (size := self._backup_bytes) and self._place.backup is not None:
            copies = {r: self._memories[parts.rank_part(r)][:size] for r in self._place.backed_up}
            self._channel.exchange({self._place.backup: own[:size]}, copies)
        request = self.request
        self._link.ask(
            "finish",
            snapshot=request.name,
            written=list(self._memories),
            write=request.write,
            saved_step=request.saved_step,
        )
        return float(
            max((start.elapsed_time(end) for start, end in self._events), default=0) / 1000
        )


def _event_on(gpu: torch.device) -> Any:
    return torch.cuda.current_stream(gpu).record_event(torch.cuda.Event(enable_timing=True))
