"""Writes snapshots from the node's memory to the directory, on a thread of its own."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from gradsync._recover.node.slots import Memory, Slot
from gradsync._recover.storage import parts
from gradsync._recover.storage.directory import Directory

# Routine writes keep the disk busy for 1% of the time, within these limits on the pause.
_PAUSE_PER_SECOND_WRITTEN = 100
_LONGEST_PAUSE_SECONDS = 300


@dataclass(frozen=True)
class Order:
    slot: Slot
    memories: dict[str, Memory]
    """The parts to write."""
    saved_step: int | None = None
    """See `Directory.prune`. None after a failure, when the snapshot may lack parts for good."""
    is_fallback: bool = False
    """The write is needless if the directory has a newer whole snapshot by then."""


class Writer:
    """`lock` guards the slots, and the caller of any method but `join` must hold it."""

    def __init__(
        self,
        directory: Directory,
        lock: threading.RLock,
        shortest_pause: float,
        warn: Callable[[str, str], None],
    ) -> None:
        self.saved_step = -1
        """The step of the newest snapshot that this node has written at the ranks' request."""
        self._directory, self._lock, self._warn = directory, lock, warn
        self._shortest_pause, self._next_write = shortest_pause, 0.0
        self._orders: queue.Queue[Order] = queue.Queue()
        threading.Thread(target=self._run, name="gradsync-writer", daemon=True).start()

    @property
    def is_due(self) -> bool:
        return not self._orders.unfinished_tasks and time.monotonic() >= self._next_write

    def submit(self, order: Order) -> None:
        order.slot.readers += 1
        self._orders.put(order)

    def join(self) -> None:
        self._orders.join()

    def _run(self) -> None:
        while True:
            self._carry_out(self._orders.get())
            self._orders.task_done()

    def _carry_out(self, order: Order) -> None:
        began, snapshot = time.monotonic(), order.slot.snapshot
        try:
            self._write(order)
        except OSError as error:
            self._warn(
                "disk",
                f"cannot write the snapshot of step {parts.step_of(snapshot)} to "
                f"{self._directory.path}: {error}. Snapshots in memory still cover a rank's "
                "failure, but not the end of this launch.",
            )
        pause = _PAUSE_PER_SECOND_WRITTEN * (time.monotonic() - began)
        pause = max(self._shortest_pause, min(pause, _LONGEST_PAUSE_SECONDS))
        with self._lock:
            order.slot.readers -= 1
            self._next_write = time.monotonic() + pause

    def _write(self, order: Order) -> None:
        directory, snapshot = self._directory, order.slot.snapshot
        if order.is_fallback and any(
            name > snapshot and directory.is_whole(present)
            for name, present in directory.snapshots().items()
        ):
            return
        saved_step = -1 if order.saved_step is None else order.saved_step
        directory.prune(saved_step)
        for name, memory in order.memories.items():
            directory.write(snapshot, name, parts.unpack(memory.map()))
        if order.saved_step is not None:
            self.saved_step = parts.step_of(snapshot)
        directory.prune(saved_step)
