"""Asynchronous calls."""

import functools
import threading
import weakref
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private
from gradsync._compat.strided import ContiguousArguments
from gradsync._observe.waiting import PendingCall, waiting_for

_unfinished: MutableMapping[dist.Work, tuple[PendingCall | None, ContiguousArguments]]
_unfinished = weakref.WeakKeyDictionary()
# A backend's future wakes its waiters before it runs the callback that stores the results.
_futures_after_store: MutableMapping[dist.Work, "torch.futures.Future[Any]"] = (
    weakref.WeakKeyDictionary()
)
# A handle keeps its identity on its way to the script only while something holds it.
_latest = threading.local()


@functools.cache
def install() -> None:
    private.surround_wait(_around_wait)
    private.on_completion_seen(_store_results)
    private.substitute_futures(_futures_after_store)


def release_latest_handle() -> None:
    _latest.work = None


def track(
    work: dist.Work,
    pending: PendingCall | None,
    contiguous: ContiguousArguments,
    group: dist.ProcessGroup,
    device: torch.device,
    is_transfer: bool,
) -> None:
    """Sees that an asynchronous call's results are in place however the script waits for them."""
    if contiguous.has_results and device.type == "cpu":

        def store(done: "torch.futures.Future[Any]") -> Any:
            outputs = done.wait()
            contiguous.store_results()
            return contiguous.restore(outputs)

        # Not everything that waits for a call does so through `Work.wait`.
        with suppress(RuntimeError):  # Some calls have no future.
            _futures_after_store[work] = work.get_future().then(store)
    elif contiguous.has_results and device.type == "cuda" and not is_transfer:
        # Native code may wait for the call unseen, so the current stream waits now.
        contiguous.store_after(work, torch.cuda.current_stream(device))
    elif contiguous.has_results and _waits_on_stream(group, device):
        # The peer may first need what the current stream is about to send.
        contiguous.store_after(work, torch.cuda.Stream(device))
    elif contiguous.has_results and not is_transfer:
        work.wait()
        contiguous.store_results()
    _unfinished[work] = pending, contiguous
    _latest.work = work


def _waits_on_stream(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether `Work.wait` holds up only a stream, and not the host."""
    return device.type == "cuda" and tensor_views.backends_of(group).get("cuda") != "gloo"


def _store_results(work: dist.Work) -> None:
    if (unfinished := _unfinished.get(work)) is not None:
        unfinished[1].store_results()


def _around_wait(work: dist.Work, wait: Callable[[], bool], has_own_timeout: bool) -> bool:
    if (unfinished := _unfinished.get(work)) is None:
        return wait()
    pending, contiguous = unfinished
    if pending is not None:
        pending.has_own_timeout |= has_own_timeout
        pending.session.client.raise_if_stopped()
    with waiting_for(pending):
        completed = wait()
    contiguous.store_results()
    _unfinished.pop(work, None)
    release_latest_handle()
    return completed
