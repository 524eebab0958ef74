"""The ranks that have announced themselves to `gradsync exec`; see _base/exec_link.py."""

import json
import os
import secrets
import selectors
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gradsync._base import exec_link
from gradsync._base.load import native
from gradsync._errors import GradsyncError
from gradsync._launch.termination import SECONDS_TO_RAISE
from gradsync._session.job_identity import Job
from gradsync._session.launcher_connection import LauncherConnection
from gradsync._session.notifier import Notifier

# How long the coordinator gets to explain a failure after the last local rank has gone.
_SECONDS_FOR_FINDING = 3.0
# How long a rank of a stopped job gets to save its work, as under torchrun.
_SECONDS_OF_GRACE = 30.0


@dataclass
class _Rank:
    pid: int
    unread: bytes = b""
    job: "LocalJob | None" = None
    is_handling_stop: bool = False
    was_signalled: bool = False
    has_left: bool = False


@dataclass
class LocalJob:
    """The part of one job that runs under this launcher."""

    connections: list[LauncherConnection] = field(default_factory=list)
    ranks: dict[int, _Rank] = field(default_factory=dict)
    unreported_child: tuple[int, LauncherConnection] | None = None
    """The rank that is the command itself, whose exit status this launcher will get."""
    failed_at: float | None = None
    """When a rank last died, or left with an error."""
    stopped_at: float | None = None
    finding: native.Finding | None = None
    speaks_for_job: bool = False

    def running(self) -> list[_Rank]:
        return [rank for rank in self.ranks.values() if not rank.has_left]

    @property
    def awaits_finding(self) -> bool:
        return (
            self.finding is None
            and self.failed_at is not None
            and time.monotonic() - self.failed_at < _SECONDS_FOR_FINDING
        )

    def check(self) -> None:
        """Looks for a stop, and ends the ranks that do not end by themselves after one."""
        findings = (connection.client.finding() for connection in self.connections)
        self.finding = self.finding or next(filter(None, findings), None)
        if self.finding is None:
            return
        self.stopped_at = self.stopped_at or time.monotonic()
        waited = time.monotonic() - self.stopped_at
        for rank in self.running():
            with suppress(ProcessLookupError):
                if waited >= SECONDS_TO_RAISE + _SECONDS_OF_GRACE:
                    os.kill(rank.pid, signal.SIGKILL)
                elif waited >= SECONDS_TO_RAISE and not (
                    rank.is_handling_stop or rank.was_signalled
                ):
                    rank.was_signalled = True
                    os.kill(rank.pid, signal.SIGTERM)
                    os.kill(rank.pid, signal.SIGCONT)  # A suspended process ignores SIGTERM.

    def close(self) -> None:
        for connection in self.connections:
            self.speaks_for_job = connection.speaks_for_job(self.ranks)
            self.finding = connection.close() or self.finding


class LocalRanks:
    """Listens for ranks, and stays attached to each job's coordinator while it has any here."""

    def __init__(self, notifier: Notifier) -> None:
        self.name = f"gradsync-exec-{secrets.token_hex(12)}"
        self.command_pid = 0
        self.latest: LocalJob | None = None
        self._notifier = notifier
        self._jobs: dict[Job, LocalJob] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    @property
    def has_failure_in_progress(self) -> bool:
        """Whether a finding may be about to come, or a stopped job still has ranks here."""
        return any(
            job.awaits_finding or (job.finding and job.running()) for job in self._jobs.values()
        )

    def serve(self, seconds: float) -> None:
        """Handles what the ranks have sent, after waiting up to `seconds` for anything."""
        while events := self._selector.select(seconds):
            seconds = 0
            for key, _ in events:
                assert isinstance(key.fileobj, socket.socket)
                self._accept() if key.data is None else self._read(key.fileobj, key.data)
        for identity, job in list(self._jobs.items()):
            job.check()
            if not job.running() and not job.awaits_finding:
                self._jobs.pop(identity).close()

    def report_shutdown(self, signal_number: int) -> None:
        """Tells the coordinator that the ranks are being ended through no fault of theirs."""
        for job in self._jobs.values():
            for connection in job.connections:
                connection.client.report_shutdown(signal_number)
                connection.client.flush()

    def report_exit(self, returncode: int) -> None:
        """Tells the coordinator how the command ended, if the command was itself a rank."""
        for job in self._jobs.values():
            if job.unreported_child is not None:
                (rank, connection), job.unreported_child = job.unreported_child, None
                connection.client.report_exit(rank, max(returncode, 0), max(-returncode, 0))

    def close(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].close()

    def _accept(self) -> None:
        link, _ = self._listener.accept()
        # A process in another pid namespace may show as 0, to which no signal must be sent.
        if pid := exec_link.peer_of(link):
            self._selector.register(link, selectors.EVENT_READ, _Rank(pid))
        else:
            link.close()

    def _read(self, link: socket.socket, rank: _Rank) -> None:
        received = b""
        with suppress(OSError):
            received = link.recv(65536)
        *lines, rank.unread = (rank.unread + received).split(b"\n")
        for message in map(json.loads, lines):
            if "job" in message:
                self._attach(rank, message)
                with suppress(OSError):
                    link.send(b"\n")
            elif "is_handling" in message:
                rank.is_handling_stop = message["is_handling"]
            else:
                self._note_departure(rank, message["has_failed"])
        if not received:
            self._note_departure(rank, has_failed=True)
            self._selector.unregister(link)
            link.close()

    def _note_departure(self, rank: _Rank, has_failed: bool) -> None:
        if rank.job is not None and has_failed and not rank.has_left:
            rank.job.failed_at = time.monotonic()
        rank.has_left = True

    def _attach(self, rank: _Rank, message: dict[str, Any]) -> None:
        identity, number = Job(**message["job"]), message["rank"]
        self.latest = rank.job = job = self._jobs.setdefault(identity, LocalJob())
        job.ranks[number] = rank
        # A connection names its ranks as it opens, so the command's rank needs one of its own.
        pids = {number: rank.pid} if rank.pid == self.command_pid else {}
        if job.connections and not pids:
            return
        # The rank is refused for the same reason, and raises the error.
        with suppress(GradsyncError, ValueError):
            connection = LauncherConnection(identity, message["world_size"], pids, self._notifier)
            job.connections.append(connection)
            if pids:
                job.unreported_child = number, connection
