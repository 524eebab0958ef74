"""Runs a command against a deadline, and sees to it that nothing it started is left."""

import os
import shlex
import signal
import subprocess
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from one_host import LOOPBACK

# Ranks and coordinators start sessions of their own, so only the environment tells whose they are.
_MARK = "GPU_CHECK_RUN"
_SECONDS_TO_FOLLOW = 10
_POLL_SECONDS = 0.05


@dataclass
class Ending:
    code: int | None
    """The exit code, or None if the command ran out of time."""
    output: str
    leftovers: list[str]

    def problem(self):
        """Empty if the command succeeded, and everything ended with it."""
        if self.code is None:
            return "ran out of time"
        if self.code != 0:
            return f"exit status {self.code}: {self.last_line()}"
        return f"left running: {self.leftovers}" if self.leftovers else ""

    def last_line(self):
        lines = [line for line in self.output.splitlines() if any(map(str.isalpha, line))]
        return lines[-1].strip() if lines else "no output"


class Runner:
    def __init__(self, log, deadline):
        self._log, self._deadline = log, deadline

    def has_time(self):
        return time.monotonic() < self._deadline

    def run(self, *words):
        """Appends the command's output to the log."""
        command, mark = list(map(str, words)), uuid.uuid4().hex
        with self._log.open("ab", buffering=0) as log:
            log.write(f"\n$ {shlex.join(command)}\n".encode())
            start = log.tell()
            process = subprocess.Popen(
                command, env=_environment(mark), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        code, leftovers = None, {}
        try:
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(max(0, self._deadline - time.monotonic()))
                leftovers = _await_end(mark)
        finally:
            process.kill()
            process.wait()
            _await_end(mark, kill=True)
        output = self._log.read_bytes()[start:].decode(errors="replace")
        return Ending(code, output, list(leftovers.values()))


def _environment(mark):
    """The user's gradsync settings are left out: a check must never join a shared coordinator."""
    inherited = {k: v for k, v in os.environ.items() if not k.lstrip("_").startswith("GRADSYNC_")}
    # Over Gloo, a rehearsal has buckets and plans too. These jobs are not the user's history.
    inherited.update(GRADSYNC_SHARED_MEMORY="0", GRADSYNC_HISTORY="off")
    defaults = {"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    return {**defaults, **inherited, **LOOPBACK, _MARK: mark}


def _marked(mark):
    """Returns the command line of each process that carries `mark`, by pid."""
    found = {}
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"{_MARK}={mark}".encode() in (directory / "environ").read_bytes():
                found[int(directory.name)] = (directory / "cmdline").read_text().replace("\0", " ")
    return found


def _await_end(mark, kill=False):
    """Returns the marked processes that did not end. Polls, because sandboxes lack pidfds."""
    deadline = time.monotonic() + _SECONDS_TO_FOLLOW
    while (running := _marked(mark)) and time.monotonic() < deadline:
        for pid in running if kill else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
    return running
