"""Looks into a DataLoader's worker processes, for their time per batch and their stacks."""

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

from gradsync._base import memory_file
from gradsync._compat import torch_private as private

STACK_SIGNAL = signal.SIGRTMIN + 11
"""The signal on which faulthandler dumps the stacks of a rank or of a DataLoader's worker."""
_STACK_FILE = "gradsync-worker-stacks"
_WORKERS_SHOWN = 3
_SECONDS_FOR_STACKS = 0.25
_POLL_SECONDS = 0.02


class _WorkerStatus(ctypes.Structure):
    """What one worker tells its rank, through shared memory. Only the worker writes here."""

    _fields_ = (
        ("pid", ctypes.c_int),
        ("stack_file", ctypes.c_int),
        ("is_fetching", ctypes.c_bool),
        ("batches", ctypes.c_int64),
        ("seconds", ctypes.c_double),
    )


class Workers:
    """The worker processes of one DataLoader iterator.

    The rank creates this object, and gives it to the DataLoader as `worker_init_fn`. So `__call__`
    runs in each worker, and the other methods run in the rank.
    """

    def __init__(self, count: int, script_init: Callable[[int], object] | None) -> None:
        self.count = count
        self._statuses = multiprocessing.RawArray(_WorkerStatus, count)
        self._script_init = script_init

    def __call__(self, worker_id: int) -> None:
        """Sets up timing and stack dumps in a worker, and calls the script's `worker_init_fn`."""
        status = self._statuses[worker_id]
        status.stack_file = memory_file.create(_STACK_FILE)
        fcntl.fcntl(status.stack_file, fcntl.F_SETFL, os.O_APPEND)
        # A forked worker inherits the rank's handler, which would write to the rank's file.
        faulthandler.unregister(STACK_SIGNAL)
        faulthandler.register(STACK_SIGNAL, status.stack_file)
        # The script's `worker_init_fn` counts as fetching, so that a hang there is shown too.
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
        """Returns how many batches all workers have made so far, and the seconds that took."""
        return sum(status.batches for status in self._statuses), sum(
            status.seconds for status in self._statuses
        )

    def stacks(self) -> list[tuple[int, str]]:
        """Returns the pid and faulthandler's dump of a few workers that are making a batch.

        Those that have made the fewest batches are chosen. A dump is empty if the worker did not
        answer the signal in time.
        """
        busy = sorted(
            (status for status in self._statuses if status.is_fetching), key=attrgetter("batches")
        )
        files = {
            status.pid: Path(f"/proc/{status.pid}/fd/{status.stack_file}")
            for status in busy[:_WORKERS_SHOWN]
        }
        for pid, file in files.items():
            with suppress(OSError):
                # If the worker has exited, its pid may belong to another process by now.
                if _STACK_FILE in os.readlink(file):
                    os.truncate(file, 0)
                    os.kill(pid, STACK_SIGNAL)

        # Nothing marks the end of a dump, so read until the dumps stop changing.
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
"""The DataLoaders from which the training thread is taking a batch, outermost first.

An entry is None for a DataLoader without known workers. There are several entries when a data set
itself reads from a DataLoader.
"""
