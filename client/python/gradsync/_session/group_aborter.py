"""Frees a rank that is blocked in PyTorch's communication when its job has failed.

A GPU that waits for a dead peer waits until the process group is aborted. But an aborted collective
looks complete, and it can also complete its peers' collectives with invalid data. So all ranks keep
to one timetable after a failure. First their GPUs get a while to complete what is queued, and only
an update that completes in that time is trusted. Well after that, every rank aborts.
"""

import ctypes
import signal
import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from gradsync._base import launch_environment
from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._compat.tensor_views import backends_of
from gradsync._session.queued_updates import QueuedUpdates

_LEAST_SECONDS_TO_COMPLETE = 0.25
_MOST_SECONDS_TO_COMPLETE = 10.0
# Ranks hear of a stop at slightly different times, and measure slightly different steps.
_SECONDS_OF_MARGIN = 0.75
_POLL_SECONDS = 0.005
# An abort can block, and the process must still be able to end.
_SECONDS_FOR_ABORT = 10.0


class GroupAborter:
    """`training_thread` returns the id of the thread that runs the script's loop."""

    def __init__(
        self,
        client: native.CoordinatorClient,
        rank: int,
        updates: QueuedUpdates,
        training_thread: Callable[[], int | None],
    ) -> None:
        self.has_aborted = False
        self._client, self._rank = client, rank
        self._updates, self._training_thread = updates, training_thread
        self._thread: threading.Thread | None = None
        self._judged = threading.Event()
        self._completed_in_time = False
        # Held while the error is made, so that the script gets it once: raised or injected.
        self._delivery = threading.RLock()
        self._was_raised = False
        self._injected_into: int | None = None

    def watch(self, group: dist.ProcessGroup) -> None:
        """Call this for each group that the rank uses."""
        if self._thread is None and _can_be_aborted(group):
            self._thread = threading.Thread(target=self._run, name="gradsync", daemon=True)
            self._thread.start()

    def await_abort(self) -> None:
        """If the job has failed, waits until the groups have been aborted.

        Call it before they are destroyed. NCCL can hang if some ranks abort and others destroy.
        """
        if self._thread is not None and self._client.has_failed():
            self._thread.join()

    def judge_weights(self, found: native.Finding) -> bool:
        """See `weight_judges` in _errors.py."""
        if self._thread is not None:
            self._judged.wait()
        if threading.current_thread() is not self._thread:
            with self._delivery:
                self._was_raised = True
                if self._injected_into is not None:
                    _raise_in_thread(self._injected_into, None)
        if self._updates.updating:
            return False
        if self._thread is None or self._updates.gpu is None:
            return True
        # A rank that was frozen has not kept to the timetable.
        was_frozen = found.kind == "rank-silent" and self._rank in found.ranks
        return self._completed_in_time and not was_frozen and self._updates.are_complete()

    def _run(self) -> None:
        try:
            if not self._client.await_failure():
                return
            began = time.monotonic()
            # The host may be two steps ahead of the GPU.
            seconds = _LEAST_SECONDS_TO_COMPLETE + 2 * self._updates.usual_step_seconds()
            seconds = min(seconds, _MOST_SECONDS_TO_COMPLETE)
            if not self._updates.is_gpu_idle():
                launch_environment.note_handling_stop(True)  # The launcher must wait for the abort.
            self._completed_in_time = self._await_updates(began + seconds)
        finally:
            self._judged.set()
        time.sleep(max(0, began + 1.5 * seconds + _SECONDS_OF_MARGIN - time.monotonic()))
        self._completed_in_time &= self._updates.are_complete()  # Later updates count too.
        with self._delivery:
            if not self._was_raised and not self._inject_error():
                launch_environment.note_handling_stop(False)
        self._abort()

    def _await_updates(self, deadline: float) -> bool:
        if (gpu := self._updates.gpu) is None or self._updates.are_known_complete:
            return True
        # Where no update is seen, as under FSDP, any queued work may be one.
        is_done = (
            self._updates.are_complete if self._updates.has_marks else self._updates.is_gpu_idle
        )
        while not is_done():
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        # PyTorch's watchdog aborts a group that has failed, which also completes the events.
        return not any(private.has_failed(group, gpu) for group in private.all_groups())

    def _inject_error(self) -> bool:
        """If the GPU is blocked, has the training thread raise as soon as it runs Python again.

        Otherwise that thread would go on with invalid results, and might save them.
        """
        thread = self._training_thread()
        if thread is None or self._updates.is_gpu_idle():
            return False
        try:
            self._client.raise_if_failed()
        except Exception as error:
            # A handler for SIGTERM is about to run, and must be left to save good weights.
            has_handler = callable(signal.getsignal(signal.SIGTERM))
            if not (has_handler and getattr(error, "weights_trusted", False)):
                self._injected_into = thread
                _raise_in_thread(thread, error)
        return self._injected_into is not None

    def _abort(self) -> None:
        # Each group gets a thread, because one communicator's abort can wait for another's.
        self.has_aborted = True
        threads = [
            threading.Thread(target=group.abort, name="gradsync", daemon=True)
            for group in filter(_can_be_aborted, private.all_groups())
        ]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + _SECONDS_FOR_ABORT
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


def _can_be_aborted(group: dist.ProcessGroup) -> bool:
    """Gloo ignores an abort, and MPI would end the process, which may be saving its work."""
    backends = set(backends_of(group).values())
    return bool(backends - {"gloo"}) and "mpi" not in backends


def _raise_in_thread(thread: int, error: Exception | None) -> None:
    """Makes a thread raise `error` before its next instruction. None withdraws such an error."""
    # Python takes only a class here, and calls it to get the exception.
    maker = None if error is None else type("", (type(error),), {"__new__": lambda *_: error})
    pointer = ctypes.py_object() if maker is None else ctypes.py_object(maker)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), pointer)
