"""A rank's connection to the coordinator, with the Python threads that serve it."""

import faulthandler
import functools
import os
import threading
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from gradsync._base import frames, memory_file
from gradsync._base.load import native
from gradsync._compat import devices, loader_workers
from gradsync._compat.loader_workers import STACK_SIGNAL
from gradsync._errors import UnsupportedError, finding_from
from gradsync._session import callbacks
from gradsync._session.address_book import AddressBook
from gradsync._session.job_identity import Job

_SECONDS_FOR_CALLBACKS = 5
_SECONDS_FOR_OTHER_CLAIMS = 2


@functools.cache
def _stack_file(pid: int) -> int:
    """Returns the in-memory file to which faulthandler dumps all stacks on STACK_SIGNAL.

    `pid` is only the key of the cache, so that a forked child makes a file of its own.
    """
    file = memory_file.create("gradsync-stacks")
    faulthandler.register(STACK_SIGNAL, file, all_threads=True)
    return file


class Connection:
    """Owns the native coordinator client and two daemon threads, until `close` is called.

    One thread runs the script's `on_finding` callbacks. The other answers the coordinator's
    requests for this rank's stack. Both get their work from the client through a `PythonMailbox`.
    """

    def __init__(self, job: Job, world_size: int, rank: int, timeout: timedelta) -> None:
        self.identity = job, world_size, rank
        self._timeout = timeout
        self._address_book: AddressBook | None = None
        file, libraries = _stack_file(os.getpid()), frames.library_prefixes()
        self._mailbox = native.PythonMailbox.create(STACK_SIGNAL, file, libraries)
        self.client = native.CoordinatorClient.for_rank(
            job, world_size, rank, timeout, self._mailbox
        )
        self._callback_thread = threading.Thread(
            target=self._run_callbacks, name="gradsync", daemon=True
        )
        self._callback_thread.start()
        self._stack_thread = threading.Thread(
            target=self._serve_stack_requests, name="gradsync", daemon=True
        )
        self._stack_thread.start()

    def join_vote(self, store: dist.Store) -> None:
        """Lets the job's other ranks find this one. All must give the same `store`."""
        job, _, rank = self.identity
        self._address_book = AddressBook(self.client, store, job, rank)

    def _run_callbacks(self) -> None:
        while (found := self._mailbox.next_finding()) is not None:
            callbacks.run_callbacks(finding_from(found))

    def _serve_stack_requests(self) -> None:
        while self._mailbox.await_stack_request():
            loaders = list(loader_workers.awaited)
            wants_workers = self._mailbox.dump_stack()
            workers = loaders[-1] if loaders and wants_workers else None
            self._mailbox.answer(bool(loaders), workers.stacks() if workers else [])

    def _look_for_shared_gpu(self, device: torch.device) -> None:
        """Claims the GPU of an NCCL group that could not be made, and awaits any finding briefly.

        NCCL refuses ranks that share a GPU as the group is made, before there is a session.
        """
        ranks = range(self.identity[1])
        devices.claim_gpu(native.Group.open(self.client, "failed", ranks, self._timeout), device)
        deadline = time.monotonic() + _SECONDS_FOR_OTHER_CLAIMS
        while self.client.finding() is None and time.monotonic() < deadline:
            time.sleep(0.02)

    def close(self, error: BaseException | None) -> None:
        """Tells the coordinator that this rank is leaving, because of `error` if that is not None.

        Callbacks get a few seconds to handle the findings that have already arrived.
        """
        if (device := devices.gpu_of_failed_creation(error)) is not None:
            self._look_for_shared_gpu(device)
        is_refusal = isinstance(error, UnsupportedError)
        self.client.close(_describe_error(error), devices.missing_gpu_problem(error), is_refusal)
        if self._address_book is not None:
            self._address_book.close()
        self._mailbox.close()
        self._stack_thread.join()
        if threading.current_thread() is not self._callback_thread:
            self._callback_thread.join(_SECONDS_FOR_CALLBACKS)


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _describe_error(error: BaseException | None) -> str:
    """Returns the message of `error` and where it was raised. Empty for a normal exit."""
    if error is None or not is_failure(error):
        return ""
    # torch.multiprocessing catches a rank's error, and calls sys.exit(1) while it handles that.
    if isinstance(error, SystemExit) and isinstance(error.code, int) and error.__context__:
        error = error.__context__
    message = "".join(traceback.format_exception_only(error)).strip().splitlines()[:8]
    return frames.as_text("\n".join([*message, *(f"at {f}" for f in frames.raised_at(error))]))
