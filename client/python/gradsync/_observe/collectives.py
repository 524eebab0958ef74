"""Intercepts each `torch.distributed` call, to check it against the other ranks' calls.

A call is announced to the coordinator, its tensors are made contiguous, and then PyTorch's own
backend moves the data.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from gradsync._base import frames
from gradsync._compat import c10d_calls
from gradsync._compat import torch_private as private
from gradsync._compat.strided import ContiguousArguments
from gradsync._observe import async_calls, bucket_order
from gradsync._observe.announcements import announce
from gradsync._observe.waiting import waiting_for

# By the name of the group. When threads make asynchronous calls in one group, the lock makes the
# coordinator and PyTorch see those calls in the same order.
_order_locks: dict[str, threading.RLock] = defaultdict(threading.RLock)
# By the name of the group, while it is coalescing: the calls that its backend has collected.
_coalesced: dict[str, list[ContiguousArguments]] = {}


@functools.cache
def install() -> object:
    """Installs the hooks. The cache keeps the result alive, which keeps the kernels in place."""
    async_calls.install()
    frames.record_thread_origins()
    private.surround_coalescing(_start_coalescing, _end_coalescing)
    return private.intercept_collectives(_around_call, c10d_calls.OPERATORS)


def _around_call(
    name: str,
    torch_group: dist.ProcessGroup,
    arguments: dict[str, Any],
    run: Callable[[dict[str, Any]], Any],
) -> Any:
    """Handles one call of the c10d operator `name`. `run(arguments)` passes it to the backend."""
    async_calls.release_latest_handle()
    operator, device = c10d_calls.operator_named(name), c10d_calls.device_of(arguments)
    call_site, function = frames.caller(name_framework=True)
    is_transfer, batch = operator.kind in ("send", "recv"), _coalesced.get(torch_group.group_name)
    buckets = bucket_order.before_call(torch_group, device, is_transfer, batch is not None)
    call = operator, torch_group, arguments, device, call_site, function, buckets

    # A coalesced call does not run until `_end_coalescing`, which stores its results.
    if batch is not None:
        announce(*call)
        batch.append(contiguous := ContiguousArguments(operator, arguments))
        return contiguous.restore(run(contiguous.arguments))

    # A blocking call is waited for here, so that its results can be stored before it returns.
    if not arguments.get("async_op", True) or name == "monitored_barrier_":
        pending = announce(*call)
        contiguous = ContiguousArguments(operator, arguments)
        with waiting_for(pending):
            returned = run(contiguous.arguments)
            if (work := private.work_in(returned)) is not None:
                work.wait()
        contiguous.store_results()
        return contiguous.restore(returned)

    with nullcontext() if is_transfer else _order_locks[torch_group.group_name]:
        pending = announce(*call)
        contiguous = ContiguousArguments(operator, arguments)
        with waiting_for(pending) if device.type == "cpu" else nullcontext():
            returned = run(contiguous.arguments)
    # `function` is empty for a call that did not come through the Python API, as from native code.
    # The script never waits on that call's handle, so there is usually nothing to track. It may
    # wait on the result, if the call is a functional collective.
    if pending is not None and not function:
        async_calls.track_results(arguments.get(operator.writes), pending)
    needs_tracking = function or contiguous.has_results or is_transfer
    if needs_tracking and (work := private.work_in(returned)) is not None:
        async_calls.track(work, pending, contiguous, torch_group, device, is_transfer)
    return contiguous.restore(returned)


def _start_coalescing(
    group: dist.ProcessGroup, device: torch.device, start: Callable[[], None]
) -> None:
    bucket_order.before_coalescing(group, device)
    start()
    _coalesced[group.group_name] = []


def _end_coalescing(
    group: dist.ProcessGroup, device: torch.device, end: Callable[[], dist.Work | None]
) -> dist.Work | None:
    calls = ContiguousArguments.combine(_coalesced.pop(group.group_name, []))
    if (work := end()) is None:
        calls.store_results()
    else:
        async_calls.track(work, None, calls, group, device, is_transfer=True)
    return work
