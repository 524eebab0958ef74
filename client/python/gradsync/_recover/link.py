"""A rank's connection to its launcher, which owns the memory of the node's snapshots."""

import functools
import mmap
import os
import time
from typing import Any

import torch
from torch import Tensor

from gradsync._base import launch_environment
from gradsync._compat.pinned_memory import Pinned
from gradsync._errors import GradsyncError
from gradsync._recover.storage import messages, parts


class _Mapping:
    def __init__(self, file: int) -> None:
        self.identity = _identity_of(file)
        memory = mmap.mmap(file, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self.pinned: Pinned | None = None


def _identity_of(file: int) -> tuple[int, int]:
    status = os.fstat(file)
    return status.st_ino, status.st_size


class Link:
    def __init__(self, socket_name: str) -> None:
        self._connection = messages.new_socket()
        self._connection.connect(f"\0{socket_name}")
        self._mappings: dict[str, list[_Mapping]] = {}  # By part, for the two slots.

    def _exchange(self, kind: str, **fields: Any) -> tuple[dict[str, Any], int | None]:
        try:
            messages.send(self._connection, {"kind": kind, **fields})
            return messages.receive(self._connection)
        except ConnectionError as error:
            raise GradsyncError(
                "this rank's launcher has gone, and its snapshots with it. Run the same command "
                "again, to go on from the newest snapshot in the directory."
            ) from error

    def ask(self, kind: str, **fields: Any) -> dict[str, Any]:
        """Calls the method `_on_<kind>` of the launcher's Keeper."""
        return self._exchange(kind, **fields)[0]

    def warn(self, topic: str, text: str) -> None:
        """The launcher gives one warning for each topic."""
        self.ask("warn", topic=topic[:200], text=text[:2000])

    def refuse(self, text: str) -> GradsyncError:
        """Keeps the job from being restarted, and returns the error to raise."""
        self.ask("refuse", text=text[:2000])
        return GradsyncError(text)

    def attach(self, rank: int, starts_plainly: bool) -> dict[str, Any]:
        """Returns the directory, the parts in memory, and the node's `ranks`."""
        node, file = self._exchange("attach", starts_plainly=starts_plainly)
        self._progress = _map_and_close(file)
        self._progress_offset = node["ranks"].index(rank) * messages.PROGRESS.size
        return node

    def note_progress(self, step: int) -> None:
        messages.PROGRESS.pack_into(self._progress, self._progress_offset, step, time.time())

    def read(self, snapshot: str, part: str) -> parts.Part:
        """The tensors stay valid only until the second snapshot from now is begun."""
        file = self._exchange("open", snapshot=snapshot, part=part)[1]
        return parts.unpack(_map_and_close(file))

    def reserve(self, part: str, pin: bool, **request: Any) -> Tensor | None:
        """Returns the bytes in which to write a part, or None if the launcher has none to give."""
        if (file := self._exchange("reserve", part=part, **request)[1]) is None:
            return None
        try:
            known, identity = self._mappings.get(part, []), _identity_of(file)
            mapping = next((m for m in known if m.identity == identity), None) or _Mapping(file)
        except OSError as error:
            self.warn("memory", f"cannot map the memory for a snapshot: {error}. Training goes on.")
            return None
        finally:
            os.close(file)
        self._mappings[part] = [*(m for m in known if m is not mapping), mapping][-2:]
        if pin and mapping.pinned is None:
            mapping.pinned = Pinned(mapping.bytes)
        return mapping.bytes


def _map_and_close(file: int | None) -> mmap.mmap:
    assert file is not None
    try:
        return mmap.mmap(file, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    finally:
        os.close(file)


@functools.cache
def current() -> Link:
    """Only for a rank of a launch with `--recover`."""
    launch = launch_environment.current()
    assert launch is not None
    return Link(launch.recovery_socket)
