"""A rank's link to its coordinator, with the thread that gives its stack and runs callbacks."""

import faulthandler
import functools
import os
import signal
import threading
import traceback
from datetime import timedelta

from gradsync import _callbacks, _devices, _frames
from gradsync._errors import finding_from
from gradsync._job import Job
from gradsync._load import native

_STACK_SIGNAL = signal.SIGRTMIN + 11
_SECONDS_FOR_CALLBACKS = 5


@functools.cache
def _stack_file(pid: int) -> int:
    """One for each `pid`."""
    file = os.memfd_create("gradsync-stacks")
    faulthandler.register(_STACK_SIGNAL, file, all_threads=True)
    return file


class Connection:
    def __init__(self, job: Job, world_size: int, rank: int, timeout: timedelta) -> None:
        self.place = job, world_size, rank
        file, libraries = _stack_file(os.getpid()), _frames.library_prefixes()
        self._service = native.Service.create(_STACK_SIGNAL, file, libraries)
        self.link = native.Link.for_rank(job, world_size, rank, timeout, self._service)
        self._thread = threading.Thread(target=self._serve, name="gradsync", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while not self._service.done:
            self._service.wait()
            if (found := self._service.take()) is not None:
                _callbacks.tell(finding_from(found))

    def close(self, error: BaseException | None) -> None:
        self.link.close(_describe(error), _devices.problem_behind(error))
        self._service.close()
        if threading.current_thread() is not self._thread:
            self._thread.join(_SECONDS_FOR_CALLBACKS)


def _describe(error: BaseException | None) -> str:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return ""
    message = "".join(traceback.format_exception_only(error)).strip().splitlines()[:8]
    return _frames.as_text("\n".join([*message, *(f"at {f}" for f in _frames.raised_at(error))]))
