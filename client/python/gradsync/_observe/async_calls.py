"""Tracks asynchronous `torch.distributed` calls until the script has waited for them.

The wait is reported to the coordinator. If the call wrote to contiguous substitutes, the results
are copied into the script's tensors before the script can see that the call has completed.
"""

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
from gradsync._compat.c10d_calls import tensors_in
from gradsync._compat.strided import ContiguousArguments
from gradsync._observe.waiting import PendingCall, waiting_for

# The calls for which `Work.wait` has not returned yet, by their handle.
_unfinished: MutableMapping[dist.Work, tuple[PendingCall | None, ContiguousArguments]]
_unfinished = weakref.WeakKeyDictionary()
# The futures that `Work.get_future` gives the script, which complete once the results are stored.
# The backend's own future would wake its waiters before running the callback that stores them.
_futures_after_store: MutableMapping[dist.Work, "torch.futures.Future[Any]"] = (
    weakref.WeakKeyDictionary()
)
# Holds each thread's latest handle. A handle passes through native code on its way to the script,
# and comes out as the same Python object, the key of the tables above, only if that object is
# alive.
_latest = threading.local()
# The latest functional collectives, by the address of a result's storage. Native code may never
# wait for a result in a way that is seen here, so only a few are kept.
_by_result: dict[int, PendingCall] = {}
_RESULTS_KEPT = 64


@functools.cache
def install() -> object:
    """Installs the hooks. The cache keeps the result alive, which keeps the kernels in place."""
    private.surround_wait(_around_wait)
    private.on_completion_seen(_store_results)
    private.substitute_futures(_futures_after_store)
    return private.intercept_functional_waits(_around_functional_wait)


def release_latest_handle() -> None:
    """Drops the reference that `track` took to this thread's latest handle."""
    _latest.work = None


def track(
    work: dist.Work,
    pending: PendingCall | None,
    contiguous: ContiguousArguments,
    group: dist.ProcessGroup,
    device: torch.device,
    is_transfer: bool,
) -> None:
    """Starts tracking a call, so that its results are stored however the script waits for it.

    `is_transfer` is true for sends, receives and coalesced calls. The rank must not be made to wait
    for those here, because the peer may first need a later call of this rank's.
    """
    if contiguous.has_results and device.type == "cpu":

        def store(done: "torch.futures.Future[Any]") -> Any:
            outputs = done.wait()
            contiguous.store_results()
            return contiguous.restore(outputs)

        # A script can wait on the call's future, and never call `Work.wait`. Some calls have no
        # future, and for those `get_future` raises.
        with suppress(RuntimeError):
            _futures_after_store[work] = work.get_future().then(store)
    elif contiguous.has_results and device.type == "cuda" and not is_transfer:
        # Native code can wait for a call without passing through the hooks here. So the copy is
        # queued at once on the current stream, ahead of whatever reads the result.
        contiguous.store_after(work, torch.cuda.current_stream(device))
    elif contiguous.has_results and _waits_on_stream(group, device):
        # The copy gets a new stream. Blocking the current stream could deadlock, because the peer
        # may first need something that the current stream has yet to send.
        contiguous.store_after(work, torch.cuda.Stream(device))
    elif contiguous.has_results and not is_transfer:
        work.wait()
        contiguous.store_results()
    _unfinished[work] = pending, contiguous
    _latest.work = work


def _addresses_of(value: object) -> list[int]:
    return [t.untyped_storage().data_ptr() for t in tensors_in(value) if t.layout is torch.strided]


def track_results(results: object, pending: PendingCall) -> None:
    """Notes the tensors that a call from native code writes, so that a wait for them is seen."""
    _by_result.update(dict.fromkeys(_addresses_of(results), pending))
    for address in list(_by_result)[:-_RESULTS_KEPT]:
        _by_result.pop(address, None)


def _around_functional_wait(awaited: object, wait: Callable[[], Any]) -> Any:
    calls = [_by_result.pop(address, None) for address in _addresses_of(awaited)]
    with waiting_for(next(filter(None, reversed(calls)), None)):
        return wait()


def _waits_on_stream(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether `Work.wait` blocks only a CUDA stream, as under NCCL, and not the calling thread."""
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
