"""Reports a rank's uncaught exception to the coordinator."""

import signal
import sys
import time
from contextlib import suppress
from types import TracebackType

from gradsync._base import frames, launch_environment
from gradsync._errors import GradsyncError, JobStoppedError, describe_trust
from gradsync._session import joining, rank_session

_SECONDS_FOR_SIGTERM = 1.0


def install() -> None:
    """Installs a `sys.excepthook` that reports at once, however long the process takes to exit.

    A JobStoppedError is printed as one line. Its finding has been printed already, and a traceback
    from every rank would bury that.
    """
    show = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        is_launched = launch_environment.is_launched_rank()
        is_rank = is_launched or joining.has_joined()
        if is_rank and isinstance(error, JobStoppedError):
            where = "".join(f", at {frame}" for frame in frames.raised_at(error)[:1])
            trust = describe_trust(error.weights_trusted)
            print(f"gradsync.{kind.__name__}: the job was stopped{where}. {trust}", file=sys.stderr)
        else:
            show(kind, error, trace)
        # An interactive prompt or a debugger also calls the hook, and then carries on. So the
        # session is ended only for the error that is really ending the process.
        if is_rank and not (sys.flags.inspect or hasattr(sys, "ps1")):
            with suppress(GradsyncError, ValueError):
                if rank_session.client() is not None and error is getattr(sys, "last_value", None):
                    rank_session.end(error)
        launch_environment.note_handling_stop(False)
        if is_launched and isinstance(error, JobStoppedError):
            _await_sigterm()

    sys.excepthook = report


def _await_sigterm() -> None:
    """Waits briefly for the launcher's SIGTERM, if the script has a handler for that signal.

    A rank learns of a stop before the launcher signals it. Without this wait, the rank could exit
    before its handler had the chance to save work.
    """
    if callable(signal.getsignal(signal.SIGTERM)):
        with suppress(SystemExit):
            time.sleep(_SECONDS_FOR_SIGTERM)
