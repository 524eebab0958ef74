"""A rank's link to its coordinator, with the threads that give its stack and run callbacks."""

import faulthandler
import functools
import os
import threading
import traceback
from datetime import timedelta

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import devices, loader_workers
from gradsync._compat.loader_workers import STACK_SIGNAL
from gradsync._errors import finding_from
from gradsync._session import callbacks
from gradsync._session.job_identity import Job

_SECONDS_FOR_CALLBACKS = 5


@functools.cache
def _stack_file(pid: int) -> int:
    """One for each `pid`."""
    file = os.memfd_create("gradsync-stacks")
    faulthandler.register(STACK_SIGNAL, file, all_threads=True)
    return file


class Connection:
    def __init__(self, job: Job, world_size: int, rank: int, timeout: timedelta) -> None:
        self.place = job, world_size, rank
        file, libraries = _stack_file(os.getpid()), frames.library_prefixes()
        self._service = native.PythonMailbox.create(STACK_SIGNAL, file, libraries)
        self.link = native.CoordinatorClient.for_rank(job, world_size, rank, timeout, self._service)
        self._thread = threading.Thread(target=self._run_callbacks, name="gradsync", daemon=True)
        self._thread.start()
        self._stacks = threading.Thread(target=self._give_stacks, name="gradsync", daemon=True)
        self._stacks.start()

    def _run_callbacks(self) -> None:
        while (found := self._service.next_finding()) is not None:
            callbacks.tell(finding_from(found))

    def _give_stacks(self) -> None:
        while self._service.await_stack_request():
            loaders = list(loader_workers.awaited)
            wants_workers = self._service.dump_stack()
            workers = loaders[-1] if loaders and wants_workers else None
            self._service.answer(bool(loaders), workers.stacks() if workers else [])

    def close(self, error: BaseException | None) -> None:
        self.link.close(_describe(error), devices.problem_behind(error))
        self._service.close()
        self._stacks.join()
        if threading.current_thread() is not self._thread:
            self._thread.join(_SECONDS_FOR_CALLBACKS)


def _describe(error: BaseException | None) -> str:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return ""
    message = "".join(traceback.format_exception_only(error)).strip().splitlines()[:8]
    return frames.as_text("\n".join([*message, *(f"at {f}" for f in frames.raised_at(error))]))
