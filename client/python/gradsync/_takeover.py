"""What `gradsync run` changes in a process, besides the wrapper's class."""

import functools
import signal
import sys
import time
from contextlib import suppress
from types import TracebackType
from typing import Any

from torch import nn

from gradsync import (
    _collectives,
    _frames,
    _launch,
    _loaders,
    _process_groups,
    _rendezvous,
    _session,
)
from gradsync import _torch_private as private
from gradsync._errors import GradsyncError, JobStoppedError

_SECONDS_FOR_SIGTERM = 1.0


def watch_pytorch() -> None:
    """Installs the hooks that a job needs whether or not it wraps a model. Harmless to repeat."""
    _collectives.check_from_now_on()
    _process_groups.follow_from_now_on()
    _loaders.follow_from_now_on()
    _watch_data_parallel()


def take_over() -> None:
    watch_pytorch()
    private.surround_rendezvous(_rendezvous.with_fresh_keys)
    # A rank that is stuck before its first collective then has a stack to show.
    private.on_default_group(created=_rendezvous.launched_session)
    _report_uncaught_errors()


@functools.cache
def _watch_data_parallel() -> None:
    initialise = nn.DataParallel.__init__

    @functools.wraps(initialise)
    def initialise_and_tell(self: "nn.DataParallel[Any]", *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        wrapper = nn.parallel.DistributedDataParallel
        is_synchronised = any(isinstance(module, wrapper) for module in self.modules())
        if not is_synchronised and (link := _session.link()) is not None:
            link.note_data_parallel(_frames.caller()[0])

    nn.DataParallel.__init__ = initialise_and_tell  # type: ignore[method-assign]


def _report_uncaught_errors() -> None:
    """Tells the coordinator at once, however long the process then takes to exit.

    An error that only follows from a finding gets one line, so that it does not bury the cause.
    """
    show = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        is_rank = _launch.is_launched_rank()
        if is_rank and isinstance(error, JobStoppedError):
            where = "".join(f", at {frame}" for frame in _frames.raised_at(error)[:1])
            print(f"gradsync.{kind.__name__}: the job was stopped{where}", file=sys.stderr)
        else:
            show(kind, error, trace)
        # A prompt or a debugger shows errors this way too, and then goes on.
        if is_rank and not (sys.flags.inspect or hasattr(sys, "ps1")):
            with suppress(GradsyncError, ValueError):
                if _session.link() is not None and error is getattr(sys, "last_value", None):
                    _session.end(error)
        _launch.note_handling_stop(False)
        if is_rank and isinstance(error, JobStoppedError):
            _await_sigterm()

    sys.excepthook = report


def _await_sigterm() -> None:
    """The stop reaches a rank before the launcher's signal does, and its handler may save work."""
    if callable(signal.getsignal(signal.SIGTERM)):
        with suppress(SystemExit):
            time.sleep(_SECONDS_FOR_SIGTERM)
