"""Uncaught errors."""

import signal
import sys
import time
from contextlib import suppress
from types import TracebackType

from gradsync._base import frames, launch_environment
from gradsync._errors import GradsyncError, JobStoppedError
from gradsync._session import rank_session

_SECONDS_FOR_SIGTERM = 1.0


def install() -> None:
    """Tells the coordinator at once, however long the process then takes to exit.

    An error that only follows from a finding gets one line, so that it does not bury the cause.
    """
    show = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        is_rank = launch_environment.is_launched_rank()
        if is_rank and isinstance(error, JobStoppedError):
            where = "".join(f", at {frame}" for frame in frames.raised_at(error)[:1])
            print(f"gradsync.{kind.__name__}: the job was stopped{where}", file=sys.stderr)
        else:
            show(kind, error, trace)
        # A prompt or a debugger shows errors this way too, and then goes on.
        if is_rank and not (sys.flags.inspect or hasattr(sys, "ps1")):
            with suppress(GradsyncError, ValueError):
                if rank_session.client() is not None and error is getattr(sys, "last_value", None):
                    rank_session.end(error)
        launch_environment.note_handling_stop(False)
        if is_rank and isinstance(error, JobStoppedError):
            _await_sigterm()

    sys.excepthook = report


def _await_sigterm() -> None:
    """The stop reaches a rank before the launcher's signal does, and its handler may save work."""
    if callable(signal.getsignal(signal.SIGTERM)):
        with suppress(SystemExit):
            time.sleep(_SECONDS_FOR_SIGTERM)
