"""Looks into a DataLoader's worker processes: how long they need for a batch, and their stacks."""

import ctypes
import faulthandler
import fcntl
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

from gradsync._compat import torch_private as private

STACK_SIGNAL = signal.SIGRTMIN + 11
_STACK_FILE = "gradsync-worker-stacks"
_WORKERS_SHOWN = 3
_SECONDS_FOR_STACKS = 0.25
_POLL_SECONDS = 0.02


class _WorkerStatus(ctypes.Structure):
    """Written by one worker, in memory that it shares with its rank."""

    _fields_ = (
        ("pid", ctypes.c_int),
        ("stack_file", ctypes.c_int),
        ("is_fetching", ctypes.c_bool),
        ("batches", ctypes.c_int64),
        ("seconds", ctypes.c_double),
    )


class Workers:
    """The workers of one iterator. It is also their `worker_init_fn`, and calls the script's."""

    def __init__(self, count: int, script_init: Callable[[int], object] | None) -> None:
        self.count = count
        self._statuses = multiprocessing.RawArray(_WorkerStatus, count)
        self._script_init = script_init

    def __call__(self, worker_id: int) -> None:
        status = self._statuses[worker_id]
        status.stack_file = os.memfd_create(_STACK_FILE)
        fcntl.fcntl(status.stack_file, fcntl.F_SETFL, os.O_APPEND)
        faulthandler.unregister(STACK_SIGNAL)  # A forked worker has its rank's.
        faulthandler.register(STACK_SIGNAL, status.stack_file)
        status.pid, status.is_fetching = os.getpid(), True

        def timed(fetch: Callable[[], Any]) -> Any:
            began, status.is_fetching = time.perf_counter(), True
            try:
                batch = fetch()
            finally:
                status.is_fetching = False
            status.seconds += time.perf_counter() - began
            status.batches += 1
            return batch

        private.surround_fetch(timed)
        if self._script_init is not None:
            self._script_init(worker_id)
        status.is_fetching = False

    def totals(self) -> tuple[int, float]:
        """The batches that all workers have made so far, and the seconds that those took."""
        return sum(status.batches for status in self._statuses), sum(
            status.seconds for status in self._statuses
        )

    def stacks(self) -> list[tuple[int, str]]:
        """The pid and faulthandler's dump of a few busy workers. Empty for one that is blocked."""
        busy = sorted(
            (status for status in self._statuses if status.is_fetching), key=attrgetter("batches")
        )
        files = {
            status.pid: Path(f"/proc/{status.pid}/fd/{status.stack_file}")
            for status in busy[:_WORKERS_SHOWN]
        }
        for pid, file in files.items():
            with suppress(OSError):
                if _STACK_FILE in os.readlink(file):  # The pid is still that worker's.
                    os.truncate(file, 0)
                    os.kill(pid, STACK_SIGNAL)

        dumps = dict.fromkeys(files, "")
        deadline = time.monotonic() + _SECONDS_FOR_STACKS
        while files and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            before, dumps = dumps, {pid: _read_dump(file) for pid, file in files.items()}
            if dumps == before and all(dumps.values()):
                break
        return list(dumps.items())


def _read_dump(file: Path) -> str:
    with suppress(OSError):
        if _STACK_FILE in os.readlink(file):
            return file.read_text(errors="replace")
    return ""


awaited: list[Workers | None] = []
"""For each DataLoader that the training thread is inside, outermost first: its workers, if any."""
