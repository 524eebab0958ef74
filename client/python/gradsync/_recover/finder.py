"""Finds the newest snapshot whose parts all still exist, and brings each rank its parts.

A part comes from the node's memory, or else from the directory, or else from another node.
"""

from dataclasses import dataclass
from typing import Any

import torch

from gradsync._errors import GradsyncError
from gradsync._recover.channel import Channel
from gradsync._recover.link import Link
from gradsync._recover.storage import parts
from gradsync._recover.storage.directory import Directory


@dataclass(frozen=True)
class Holdings:
    """What one node can read."""

    ranks: list[int]
    parts: dict[str, list[str]]
    """By snapshot. Those of `whole` are left out, to keep the message short."""
    whole: list[str]

    def has(self, snapshot: str, part: str) -> bool:
        return snapshot in self.whole or part in self.parts.get(snapshot, ())


@dataclass(frozen=True)
class Found:
    name: str
    header: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    """The rank's own and the replicated ones."""


def newest_whole(nodes: list[Holdings], world_size: int) -> str | None:
    present: dict[str, set[str]] = {}
    for node in nodes:
        for snapshot, names in node.parts.items():
            present.setdefault(snapshot, set()).update(names)
    needed = set(parts.all_parts(world_size))
    whole = [snapshot for snapshot, names in present.items() if names >= needed]
    return max([*whole, *(snapshot for node in nodes for snapshot in node.whole)], default=None)


class Finder:
    """Making one is a collective. `node` is the launcher's answer to `Link.attach`."""

    def __init__(self, link: Link, channel: Channel, node: dict[str, Any]) -> None:
        self._link, self._channel, self._in_memory = link, channel, node["held"]
        self._directory = Directory(node["directory"], channel.world_size)
        own = self._holdings(node["ranks"]) if channel.rank == node["ranks"][0] else None
        self.nodes = [each for each in channel.from_all(own) if each is not None]

    def _holdings(self, ranks: list[int]) -> Holdings:
        on_disk = self._directory.snapshots()
        whole = [name for name, present in on_disk.items() if self._directory.is_whole(present)]
        partial = {
            name: [*on_disk.get(name, ()), *self._in_memory.get(name, ())]
            for name in {*on_disk, *self._in_memory}.difference(whole)
        }
        return Holdings(ranks, partial, whole)

    def load(self) -> Found | None:
        """A collective. Returns None if there is no whole snapshot."""
        rank = self._channel.rank
        if (snapshot := newest_whole(self.nodes, self._channel.world_size)) is None:
            if rank == 0 and (partial := [name for node in self.nodes for name in node.parts]):
                self._link.warn(
                    "partial",
                    f"the job starts over, because its snapshot of step "
                    f"{parts.step_of(max(partial))} lacks some ranks' parts, and no whole one is "
                    f"left. To survive the loss of a node, {self._directory.path} must be on a "
                    "file system that all nodes share.",
                )
            return None
        received = {}
        # All ranks go through the transfers in one order, so that none waits for ever.
        for node in self.nodes:
            for taker in node.ranks:
                for part in parts.REPLICATED, parts.rank_part(taker):
                    if node.has(snapshot, part):
                        continue
                    giver = next(each for each in self.nodes if each.has(snapshot, part)).ranks[0]
                    if rank == giver:
                        self._send(self._read(snapshot, part), taker)
                    elif rank == taker:
                        received[part] = self._receive(giver)
        own, replicated = (
            received.get(part) or self._read(snapshot, part)
            for part in (parts.rank_part(rank), parts.REPLICATED)
        )
        return Found(snapshot, own.header, replicated.tensors | own.tensors)

    def _read(self, snapshot: str, part: str) -> parts.Part:
        if part in self._in_memory.get(snapshot, ()):
            return self._link.read(snapshot, part)
        try:
            return self._directory.read(snapshot, part)
        except GradsyncError as error:
            raise self._link.refuse(str(error)) from error

    def _send(self, part: parts.Part, taker: int) -> None:
        packed = parts.pack(part)
        for tensor in torch.tensor([len(packed)], device="cpu"), packed:
            self._channel.exchange({taker: tensor}, {})

    def _receive(self, giver: int) -> parts.Part:
        size = torch.tensor([0], device="cpu")
        self._channel.exchange({}, {giver: size})
        memory = bytearray(int(size))
        self._channel.exchange({}, {giver: torch.frombuffer(memory, dtype=torch.uint8)})
        return parts.unpack(memory)
