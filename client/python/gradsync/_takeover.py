"""What `gradsync run` changes in a process, besides the wrapper's class."""

import functools
import sys
from contextlib import suppress
from types import TracebackType
from typing import Any

from torch import nn

from gradsync import _collectives, _frames, _job, _rendezvous, _session
from gradsync import _torch_private as private
from gradsync._errors import GradsyncError, JobStoppedError


def take_over() -> None:
    _collectives.check_from_now_on()
    watch_data_parallel()
    # A rank that is stuck before its first collective then has a stack to show.
    private.on_default_group(created=_rendezvous.launched_session)
    _report_uncaught_errors()


@functools.cache
def watch_data_parallel() -> None:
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
        is_rank = _job.is_launched_rank()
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

    sys.excepthook = report
