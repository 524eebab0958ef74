"""Keeps one node's snapshots across the restarts of its ranks, and reports on recovery."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradsync._base.load import native
from gradsync._errors import GradsyncError
from gradsync._recover.node.claim import Claim
from gradsync._recover.node.server import Reply, Server
from gradsync._recover.node.slots import Memory, Slots
from gradsync._recover.node.writer import Order, Writer
from gradsync._recover.schedule import fixed_interval
from gradsync._recover.storage import messages, parts
from gradsync._recover.storage.directory import Directory

_SHORTEST_PAUSE_SECONDS = 5.0


@dataclass(frozen=True)
class Node:
    """This node's place in one start of the job."""

    index: int
    count: int
    ranks: list[int]
    world_size: int


class Keeper:
    """Lasts as long as the launcher. A rank's request calls the method `_on_<its kind>`."""

    def __init__(self, path: str, report: Callable[[str, int, int], None]) -> None:
        """`report` passes a finding to the coordinator, as `report_recovery` does."""
        self.objection = ""
        """Why the ranks must not be started again. Empty if they may be."""
        self.may_stand_by = False
        """Training is under way, and the script would work in a process that has PyTorch loaded."""
        self._path, self._report = path, report
        self._pause = min(_SHORTEST_PAUSE_SECONDS, 5 * fixed_interval(_SHORTEST_PAUSE_SECONDS))
        self._claim = Claim(Path(path))
        self._lock = threading.RLock()
        self._slots = Slots()
        self._writer: Writer | None = None
        self._server: Server | None = None
        self._warned: set[str] = set()
        self._starts_plainly: bool | None = None  # None until a rank has attached.
        self._is_closing = self._is_resuming = False
        self._last_failure: object = None
        self._last_step_at = 0.0

    def claim(self, is_restart: bool) -> None:
        """Call on the first node before `start`. Raises GradsyncError if another job is live."""
        try:
            self._claim.take()
        except GradsyncError:
            # After a restart, the lock may be with another node of this job, or with a lost one.
            if not is_restart:
                raise
        except OSError as error:
            self._warn(
                "lock",
                f"cannot lock a file in {self._path} ({error}), so a second job that uses that "
                "directory would go unnoticed.",
            )

    def start(self, node: Node) -> str:
        """Call before each start of the ranks. Returns the name of the socket for them."""
        with self._lock:
            if self._writer is None:
                self._directory = Directory(self._path, node.world_size)
                self._directory.check()
                self._writer = Writer(self._directory, self._lock, self._pause, self._warn)
            elif node.world_size != self._node.world_size:
                raise GradsyncError(
                    f"the job's world size has changed from {self._node.world_size} to "
                    f"{node.world_size}, and --recover can resume only with the same size"
                )
            if self._server is not None:
                self._server.close()
            self._node: Node = node
            self._progress = Memory()
            self._progress.grow(len(node.ranks) * messages.PROGRESS.size)
            self._server, self._started_at = Server(self._answer), time.time()
            self.may_stand_by = False
            return self._server.name

    def note_failure(self, finding: native.Finding | None, has_signal: bool) -> None:
        """Call once a failed job's ranks have ended. `has_signal`: the first to fail was killed."""
        self.save_newest()
        with self._progress.map() as memory:
            size = len(self._node.ranks) * messages.PROGRESS.size
            step, self._last_step_at = max(messages.PROGRESS.iter_unpack(memory[:size]))
        kind, ranks = (finding.kind, finding.ranks) if finding else ("", [])
        is_training = self._last_step_at > 0
        failure = step, is_training, kind, ranks
        is_repeat, self._last_failure = failure == self._last_failure, failure
        # All of start-up counts as one step, and two kills in that long a time need not be related.
        is_related = is_training or (kind in ("", "rank-left") and not has_signal)
        if kind == "aborted":
            self.objection = "an operator stopped the job, so it is not restarted"
        elif is_repeat and is_related and not self.objection:
            when = f"after step {step}" if is_training else "before training began"
            self.objection = f"the same failure came twice {when}, so the job is not restarted"

    def save_newest(self, is_last: bool = False) -> None:
        """Begins to write the newest snapshot. If `is_last`, the ranks can begin no other."""
        with self._lock:
            self._is_closing |= is_last
            if self._writer is None:
                return
            # Another node may lack the newest snapshot, so the one before may be needed too.
            for age, slot in enumerate(self._slots.newest_first()):
                memories = slot.whole_parts()
                if self._node.count == 1 and not self._directory.is_whole(list(memories)):
                    continue
                if self._node.index > 1:  # The second node stands in for a first that is lost.
                    memories.pop(parts.REPLICATED, None)
                self._writer.submit(Order(slot, memories, is_fallback=age > 0))

    def close(self, finished: bool) -> None:
        """Waits until the snapshots are written. `finished` means that the job has succeeded."""
        try:
            if not finished:
                self.save_newest(is_last=True)
            if self._writer is not None:
                self._writer.join()
            if finished and self._starts_plainly is None:
                self._warn(*messages.NOTHING_TO_SAVE)
            elif finished and self._is_resuming:
                self.objection = (
                    f"the script ended without reaching the loop in which the snapshot in "
                    f"{self._path} was taken, so it has not done the rest of its training. Wrap "
                    "the outer loops in loop() too."
                )
            elif finished:
                self._directory.write_manifest(finished=True)
        except OSError as error:
            self._warn("finish", f"cannot mark {self._path} as finished: {error}.")
        finally:
            self._claim.release()

    def _warn(self, topic: str, text: str) -> None:
        """Warns once for each topic."""
        with self._lock:
            if topic in self._warned:
                return
            self._warned.add(topic)
        sys.stderr.write(f"\n[gradsync] warning (recovery): {text}\n")
        self._report(text, -1, 0)

    # The ranks' requests

    def _answer(self, request: dict[str, Any]) -> Reply:
        with self._lock:
            return getattr(self, f"_on_{request.pop('kind')}")(**request) or ({}, None)

    def _on_attach(self, starts_plainly: bool) -> Reply:
        # Later starts may come from standby processes, which cannot tell.
        if self._starts_plainly is None:
            self._starts_plainly = starts_plainly
        held = {slot.snapshot: list(slot.whole_parts()) for slot in self._slots.newest_first()}
        return {"directory": self._path, "held": held, "ranks": self._node.ranks}, self._progress

    def _on_open(self, snapshot: str, part: str) -> Reply:
        slot = self._slots.find(snapshot)
        return {}, slot.whole_parts()[part] if slot else None

    def _on_status(self) -> Reply:
        assert self._writer is not None
        return {"is_write_due": self._writer.is_due, "saved_step": self._writer.saved_step}, None

    def _on_reserve(self, snapshot: str, keep: str, part: str, size: int, writers: int) -> Reply:
        try:
            if not self._is_closing:
                return {}, self._slots.reserve(snapshot, keep, part, size, writers)
        except OSError as error:
            self._warn(
                "memory",
                f"there is too little memory for a snapshot: {error}. Training goes on, and a "
                "failure costs all the work since the last snapshot.",
            )
        return {}, None

    def _on_finish(self, snapshot: str, written: list[str], write: bool, saved_step: int) -> None:
        if (slot := self._slots.find(snapshot)) is None:
            return
        for part in written:
            slot.unfinished[part] -= 1
        self.may_stand_by = bool(self._starts_plainly) and len(self._slots.newest_first()) > 1
        if (write or self._is_closing) and not any(slot.unfinished.values()):
            assert self._writer is not None
            own = [parts.REPLICATED] * (self._node.index == 0)
            own += map(parts.rank_part, self._node.ranks)
            self._writer.submit(Order(slot, {p: slot.memories[p] for p in own}, saved_step))

    def _on_warn(self, topic: str, text: str) -> None:
        self._warn(topic, text)

    def _on_refuse(self, text: str) -> None:
        self.objection = text

    def _on_resuming(self, is_resuming: bool) -> None:
        self._is_resuming = is_resuming

    def _on_resumed(self, step: int, taken_at: float, restoring: float) -> None:
        now = time.time()
        lost = max(0.0, now - taken_at)
        text = f"the job resumed from step {step}, and lost {lost:.1f} s"
        if self._last_step_at:  # Otherwise this launcher has not seen the failure.
            stopped_at = max(taken_at, self._last_step_at)
            text += (
                f": {stopped_at - taken_at:.1f} s of work to redo, "
                f"{self._started_at - stopped_at:.1f} s to detect the failure and end the "
                f"ranks, {now - self._started_at - restoring:.1f} s to start them, and "
                f"{restoring:.1f} s to restore"
            )
        sys.stderr.write(f"\n[gradsync] note (recovery): {text}.\n")
        self._report(f"{text}.", step, round(lost * 1000))
