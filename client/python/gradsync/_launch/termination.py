"""Ends the surviving ranks of a failed job, while giving each the chance to save its work."""

import os
import re
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from gradsync._base.launch_environment import Launch

# A rank without a handler for SIGTERM gets this long to raise JobStoppedError before it is
# signalled.
SECONDS_TO_RAISE = 2.0
_POLL_SECONDS = 0.02


def end_ranks(
    launch: Launch,
    grace_seconds: float,
    running: Callable[[], Mapping[int, int]],
    failed: Callable[[], list[int]],
) -> set[int]:
    """Sends SIGTERM to each rank when it is due, and SIGKILL to those that outlast the grace.

    A rank with a handler for SIGTERM is signalled at once, and a rank without one after a short
    wait. Neither is signalled while its script is handling a JobStoppedError, with one exception:
    once a rank has failed by itself, torchrun would signal, so ranks with a handler are signalled.

    `running` gives the pid of each rank that has not exited, and `failed` the ranks that have
    exited with an error. Returns the ranks that were sent SIGTERM.
    """
    began = time.monotonic()
    signalled: set[int] = set()
    while (ranks := running()) and (waited := time.monotonic() - began) < (
        SECONDS_TO_RAISE + grace_seconds
    ):
        torchrun_would_signal = not signalled.issuperset(failed())
        for rank, pid in ranks.items():
            if rank in signalled:
                continue
            is_saving = launch.handling_marker(pid).exists()
            if has_signal_in(pid, "SigCgt", signal.SIGTERM):
                is_due = torchrun_would_signal or not is_saving
            else:
                is_due = waited >= SECONDS_TO_RAISE and not is_saving
            if is_due:
                signalled.add(rank)
                _send(pid, signal.SIGTERM)
                # A process that has been suspended does not act on SIGTERM until it is continued.
                _send(pid, signal.SIGCONT)
        time.sleep(_POLL_SECONDS)
    for pid in running().values():
        _send(pid, signal.SIGKILL)
    return signalled


def has_signal_in(pid: int, mask: str, number: int) -> bool:
    """Whether the signal is in one of the process's masks: SigCgt if caught, ShdPnd if pending."""
    status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    found = re.search(rf"^{mask}:\s*(\w+)", status, re.M)
    return found is not None and bool(int(found[1], 16) >> (number - 1) & 1)


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, number)
