"""Runs the command of `gradsync exec`, which gets each signal exactly once."""

import ctypes
import os
import resource
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial

from gradsync._launch.termination import has_signal_in

_PASSED_ON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)
_PR_SET_PDEATHSIG = 1
# A scheduler that signals a job's processes one by one has reached them all after this long.
_SECONDS_FOR_BROADCAST = 0.1


class _Witness:
    """An idle process in our process group, which shows whether a signal went to the whole group.

    Ctrl-C, mpirun and Slurm signal all processes, so the command has such a signal already. A
    second one could interrupt a script that is saving. The witness blocks the signals, so they stay
    pending.
    """

    def __init__(self) -> None:
        block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, _PASSED_ON)
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", "read line"], stdin=subprocess.PIPE, preexec_fn=block
        )

    def has_seen(self, number: int) -> bool:
        return has_signal_in(self._process.pid, "ShdPnd", number)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class Command:
    """A running command. The constructor raises OSError if it cannot be started.

    The command stays in this process's group, so that it keeps the terminal. It inherits open
    files, such as MPI's sockets, and is killed if this process is.
    """

    def __init__(self, words: list[str]) -> None:
        self._received: list[int] = []
        for number in _PASSED_ON:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda received, _: self._received.append(received))
        die_with_parent = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
        self.process = subprocess.Popen(words, close_fds=False, preexec_fn=die_with_parent)
        self._witness = _Witness()

    def take_signals(self) -> list[int]:
        """Returns the signals that this process has received since the last call."""
        taken = []
        while self._received:
            taken.append(self._received.pop(0))
        return taken

    def pass_on(self, numbers: list[int]) -> None:
        """Sends the command those of the signals that it has not got already."""
        time.sleep(_SECONDS_FOR_BROADCAST)
        seen = [number for number in numbers if self._witness.has_seen(number)]
        if seen:
            self._witness.close()
            self._witness = _Witness()
        for number in numbers:
            if number not in seen:
                self.process.send_signal(number)

    def close(self) -> None:
        self._witness.close()


def exit_like(returncode: int) -> int:
    """Returns the exit status for `Popen.returncode`, or dies of the signal that it names."""
    if returncode >= 0:
        return returncode
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core would overwrite the command's.
    with suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(-returncode, signal.SIG_DFL)
    os.kill(os.getpid(), -returncode)
    return 128 - returncode  # A container's first process cannot be killed from inside.
