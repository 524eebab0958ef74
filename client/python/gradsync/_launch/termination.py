"""Ends the surviving ranks of a job that has failed, so that none loses what it could save."""

import os
import re
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from gradsync._base.launch_environment import Launch

# A rank that would simply die of SIGTERM first gets this long to raise the error of the stop.
_SECONDS_TO_RAISE = 2.0
_POLL_SECONDS = 0.02


def end_ranks(
    launch: Launch,
    grace_seconds: float,
    running: Callable[[], Mapping[int, int]],
    failed: Callable[[], list[int]],
) -> set[int]:
    """Sends SIGTERM to each rank when it is due, and SIGKILL to those that outlast the grace.

    `running` gives the pid of each rank that has not exited, and `failed` the ranks that have
    exited with an error. Returns the ranks that were sent SIGTERM.
    """
    began = time.monotonic()
    signalled: set[int] = set()
    while (ranks := running()) and (waited := time.monotonic() - began) < (
        _SECONDS_TO_RAISE + grace_seconds
    ):
        torchrun_would_signal = not signalled.issuperset(failed())
        for rank, pid in ranks.items():
            if rank in signalled:
                continue
            is_saving = launch.handling_marker(pid).exists()
            if _catches_sigterm(pid):
                is_due = torchrun_would_signal or not is_saving
            else:
                is_due = waited >= _SECONDS_TO_RAISE and not is_saving
            if is_due:
                signalled.add(rank)
                _send(pid, signal.SIGTERM)
                _send(pid, signal.SIGCONT)  # A stopped process acts on no other signal until then.
        time.sleep(_POLL_SECONDS)
    for pid in running().values():
        _send(pid, signal.SIGKILL)
    return signalled


def _catches_sigterm(pid: int) -> bool:
    caught = re.search(rb"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.M)
    return caught is not None and bool(int(caught[1], 16) >> (signal.SIGTERM - 1) & 1)


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, number)
