"""The node's snapshots in memory: two slots, so that one is whole while the other is written.

Each part is a file in memory that has no name. The kernel frees it with the last process that has
it open, however that process ends.
"""

import mmap
import os
import weakref
from dataclasses import dataclass, field

from gradsync._base import memory_file
from gradsync._recover.node.free_memory import free_bytes

_MIB = 2**20
# Training's own use of memory varies, so a snapshot must leave this much free.
_SPARE_BYTES = 256 * _MIB


class Memory:
    """One file in memory, which is closed with this object."""

    def __init__(self) -> None:
        self.file, self.size = memory_file.create("gradsync-snapshot"), 0
        weakref.finalize(self, os.close, self.file).atexit = False

    def grow(self, size: int) -> None:
        """Allocates the pages now, so that a lack of memory is an OSError and not a kill."""
        if size <= self.size:
            return
        size = -(-size // _MIB) * _MIB
        if size - self.size > (free := max(0, free_bytes() - _SPARE_BYTES)):
            needed = (size - self.size) // _MIB
            raise OSError(f"it needs {needed} MiB more, and {free // _MIB} MiB can be spared")
        os.posix_fallocate(self.file, 0, size)
        self.size = size

    def map(self) -> mmap.mmap:
        return mmap.mmap(self.file, self.size)


@dataclass(eq=False)
class Slot:
    snapshot: str = ""
    memories: dict[str, Memory] = field(default_factory=dict)
    """By the name of the part. They are kept for the slot's next snapshot."""
    unfinished: dict[str, int] = field(default_factory=dict)
    """For each part of the snapshot, how many of its writers have yet to finish."""
    readers: int = 0
    """How many writes to the directory are using the slot, or are waiting to."""

    def whole_parts(self) -> dict[str, Memory]:
        return {name: self.memories[name] for name, left in self.unfinished.items() if left == 0}


class Slots:
    """Not thread-safe."""

    def __init__(self) -> None:
        self._slots = [Slot(), Slot()]

    def find(self, snapshot: str) -> Slot | None:
        return next((slot for slot in self._slots if slot.snapshot == snapshot), None)

    def newest_first(self) -> list[Slot]:
        used = [slot for slot in self._slots if slot.whole_parts()]
        return sorted(used, key=lambda slot: slot.snapshot, reverse=True)

    def reserve(self, snapshot: str, keep: str, part: str, size: int, writers: int) -> Memory:
        """Returns the memory for a part. The snapshot `keep` stays whole. Raises OSError."""
        if (slot := self.find(snapshot)) is None:
            spare = (each for each in self._slots if not keep or each.snapshot != keep)
            slot = min(spare, key=lambda each: each.snapshot)
            if slot.readers:  # A slow disk keeps the old memory, and must not delay the ranks.
                self._slots.remove(slot)
                self._slots.append(slot := Slot())
            slot.memories = {name: slot.memories[name] for name in slot.unfinished}
            slot.snapshot, slot.unfinished = snapshot, {}
        memory = slot.memories.get(part) or Memory()
        memory.grow(size)
        slot.memories[part] = memory
        slot.unfinished.setdefault(part, writers)
        return memory
