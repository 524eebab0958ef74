"""Checks each `torch.distributed` call against the other ranks'. PyTorch still moves the data."""

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import c10d_calls, tensor_views
from gradsync._compat import torch_private as private
from gradsync._compat.strided import Contiguous
from gradsync._observe.waiting import PendingCall
from gradsync._session import rendezvous
from gradsync._session.rank_session import Group

listeners: list[Callable[[], None]] = []
"""Each is called when the script makes a `torch.distributed` call, before anything else is done."""


def _waiting(begun: PendingCall | None) -> AbstractContextManager[None]:
    return nullcontext() if begun is None else begun.waiting()


_unfinished: MutableMapping[dist.Work, tuple[PendingCall | None, Contiguous]]
_unfinished = weakref.WeakKeyDictionary()
# A backend's future wakes its waiters before it runs the callback that stores the results.
_once_stored: MutableMapping[dist.Work, "torch.futures.Future[Any]"] = weakref.WeakKeyDictionary()
# A handle keeps its identity on its way to the script only while something holds it.
_latest = threading.local()
# Threads that race in a group must be announced in the order in which PyTorch gets their calls.
_in_order: dict[str, threading.RLock] = defaultdict(threading.RLock)
# By the name of the group: the calls that its backend is putting off until coalescing ends.
_coalesced: dict[str, list[Contiguous]] = {}


@functools.cache
def install() -> object:
    private.surround_wait(_around_wait)
    private.on_completion_seen(_store_results)
    private.surround_coalescing(_start_coalescing, _end_coalescing)
    private.substitute_futures(_once_stored)
    return private.intercept_collectives(_around_call, c10d_calls.OPERATORS)


def _around_call(
    name: str,
    torch_group: dist.ProcessGroup,
    arguments: dict[str, Any],
    run: Callable[[dict[str, Any]], Any],
) -> Any:
    for listener in listeners:
        listener()
    _latest.work = None
    operator, device = c10d_calls.operator_named(name), c10d_calls.device_of(arguments)
    call_site, function = frames.caller()

    if (batch := _coalesced.get(torch_group.group_name)) is not None:
        _announce(operator, torch_group, arguments, device, call_site, function)
        batch.append(contiguous := Contiguous(operator, arguments))
        return contiguous.restore(run(contiguous.arguments))

    if not arguments.get("async_op", True) or name == "monitored_barrier_":
        begun = _announce(operator, torch_group, arguments, device, call_site, function)
        contiguous = Contiguous(operator, arguments)
        with _waiting(begun):
            returned = run(contiguous.arguments)
            if (work := private.work_in(returned)) is not None:
                work.wait()
        contiguous.store_results()
        return contiguous.restore(returned)

    is_transfer = operator.kind in ("send", "recv")
    with nullcontext() if is_transfer else _in_order[torch_group.group_name]:
        begun = _announce(operator, torch_group, arguments, device, call_site, function)
        contiguous = Contiguous(operator, arguments)
        with _waiting(begun) if device.type == "cpu" else nullcontext():
            returned = run(contiguous.arguments)
    # The handle of a call that native code makes never reaches the script.
    is_followed = function or contiguous.has_results or is_transfer
    if is_followed and (work := private.work_in(returned)) is not None:
        _follow(work, begun, contiguous, torch_group, device, is_transfer)
    return contiguous.restore(returned)


def _start_coalescing(group: dist.ProcessGroup) -> None:
    _coalesced[group.group_name] = []


def _end_coalescing(
    group: dist.ProcessGroup, device: torch.device, end: Callable[[], dist.Work | None]
) -> dist.Work | None:
    calls = Contiguous.joined(_coalesced.pop(group.group_name, []))
    if (work := end()) is None:
        calls.store_results()
    else:
        _follow(work, None, calls, group, device, is_transfer=True)
    return work


def _announce(
    operator: c10d_calls.Operator,
    torch_group: dist.ProcessGroup,
    arguments: dict[str, Any],
    device: torch.device,
    call_site: str,
    function: str,
) -> PendingCall | None:
    """Waits for the other ranks' calls if this one would wait on the CPU anyway."""
    session = rendezvous.launched_session()
    if session is None or (group := session.group(torch_group, device)) is None:
        return None
    session.link.raise_if_stopped()
    if len(group.ranks) == 1:
        return None
    session.note_threads()
    on_cpu = device.type == "cpu"
    if device.type == "cuda" and operator.reads + operator.writes:
        session.use_gpu(group, torch_group, device)
    where = f" ({call_site})" if call_site else ""

    if operator.kind in ("send", "recv"):
        description, transfer = _note_transfer(operator, group, arguments, on_cpu, call_site)
        begun = PendingCall(session, group.link, description + where, transfer=transfer)
    else:
        call = c10d_calls.describe(operator, arguments, function, group.ranks, torch_group.rank())
        begun = PendingCall(session, group.link, call.description + where)
        begun.has_own_timeout = arguments.get("timeout", -1) >= 0
        if on_cpu and not arguments.get("async_op", True) and not begun.has_own_timeout:
            with begun.waiting():
                group.link.announce(call, call_site, True)
            return begun
        begun.request = group.link.announce(call, call_site, False)
    if on_cpu:  # Gloo answers some mismatches by aborting the process.
        session.link.flush()
    return begun


def _note_transfer(
    operator: c10d_calls.Operator,
    group: Group,
    arguments: dict[str, Any],
    on_cpu: bool,
    call_site: str,
) -> tuple[str, native.Transfer | None]:
    is_send, tag, tensors = operator.kind == "send", arguments["tag"], arguments["tensors"]
    member = arguments.get("dst" if is_send else "src")
    if member is not None and not 0 <= member < len(group.ranks):
        return operator.kind, None  # PyTorch is about to raise.
    peer = None if member is None else group.ranks[member]
    description = (
        f"{'send to' if is_send else 'recv from'} {'any rank' if peer is None else f'rank {peer}'}"
        f"{f' with tag {tag}' if tag else ''}{c10d_calls.describe_tensors(tensors)}"
    )
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    counted_tag = tag if on_cpu else 0  # NCCL ignores tags.
    return description, group.link.note_transfer(
        is_send, peer, counted_tag, size, not on_cpu, description, call_site
    )


def _follow(
    work: dist.Work,
    begun: PendingCall | None,
    contiguous: Contiguous,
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
            _once_stored[work] = work.get_future().then(store)
    elif contiguous.has_results and device.type == "cuda" and not is_transfer:
        # Native code may wait for the call unseen, so the current stream waits now.
        contiguous.store_after(work, torch.cuda.current_stream(device))
    elif contiguous.has_results and _waits_on_stream(group, device):
        # The peer may first need what the current stream is about to send.
        contiguous.store_after(work, torch.cuda.Stream(device))
    elif contiguous.has_results and not is_transfer:
        work.wait()
        contiguous.store_results()
    _unfinished[work] = begun, contiguous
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
    begun, contiguous = unfinished
    if begun is not None:
        begun.has_own_timeout |= has_own_timeout
        begun.session.link.raise_if_stopped()
    with _waiting(begun):
        completed = wait()
    contiguous.store_results()
    _unfinished.pop(work, None)
    _latest.work = None
    return completed
