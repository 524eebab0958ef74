"""Announces each collective, send and receive that this rank is about to make."""

import dataclasses
from typing import Any, Protocol

import torch
import torch.distributed as dist

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import c10d_calls
from gradsync._observe.waiting import PendingCall
from gradsync._session import rendezvous
from gradsync._session.rank_session import Group

_THREAD_ADVICE = (
    "A second thread made one of these calls. Two threads' calls in one group have no fixed order, "
    "so give that thread a group of its own, as with the process_group argument of async_save."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Label:
    """Says which of a model's parameters a collective moves."""

    contents: native.Contents
    text: str
    """Follows the call's description, as in ", with the gradients of head.weight"."""
    advice: str


class Listener(Protocol):
    def label(
        self, operator: c10d_calls.Operator, ranks: list[int], arguments: dict[str, Any]
    ) -> Label | None:
        """Called before each call is announced. `ranks` are the members of its group."""

    def announced(self, pending: PendingCall, label: Label | None) -> None:
        """Called for a collective that goes ahead before the vote has matched it."""


listener: Listener | None = None


def announce(
    operator: c10d_calls.Operator,
    torch_group: dist.ProcessGroup,
    arguments: dict[str, Any],
    device: torch.device,
    call_site: str,
    function: str,
    buckets: str,
) -> PendingCall | None:
    """Announces one call, and returns the object through which to report waiting for it.

    Returns None if the call is not checked: there is no session, the group's calls cannot be
    compared, or the group has one member. Raises JobStoppedError if the job has been stopped.

    `buckets` describes the buckets that this rank has launched before the call, or is empty.

    A blocking collective on the CPU would wait for the other members anyway. For such a call, this
    waits until the vote has matched it with theirs, so that a mismatch moves no data.
    """
    session = rendezvous.launched_session()
    if session is None or (group := session.group(torch_group, device)) is None:
        return None
    session.client.raise_if_stopped()
    if len(group.ranks) == 1:
        return None
    session.note_threads()
    on_cpu = device.type == "cpu"
    if device.type == "cuda" and operator.reads + operator.writes:
        session.use_gpu(group, torch_group, device)
    where = f" ({call_site})" if call_site else ""
    label = listener.label(operator, group.ranks, arguments) if listener else None

    if operator.kind in ("send", "recv"):
        description, transfer = _note_transfer(operator, group, arguments, on_cpu, call_site)
        pending = PendingCall(session, group.client, description + where, transfer=transfer)
    else:
        call = c10d_calls.describe(operator, arguments, function, group.ranks, torch_group.rank())
        if label is not None:
            call.description += label.text
            call.contents, call.advice = label.contents, label.advice
        elif not (call.advice or session.is_training_thread) and frames.thread_origin():
            call.advice = _THREAD_ADVICE
        if buckets:
            call = dataclasses.replace(
                call,
                description=f"{call.description}, after sending {buckets}",
                signature=f"{call.signature} after {buckets}",
            )
        pending = PendingCall(session, group.client, call.description + where)
        pending.has_own_timeout = arguments.get("timeout", -1) >= 0
        is_blocking = on_cpu and not arguments.get("async_op", True) and not pending.has_own_timeout
        if is_blocking:
            with pending.waiting():
                group.client.announce(call, call_site, True)
            return pending
        pending.request = group.client.announce(call, call_site, False)
        if listener:
            listener.announced(pending, label)
    # Gloo aborts the process on some mismatches, so the announcement must be written out first.
    if on_cpu:
        session.client.flush()
    return pending


def _note_transfer(
    operator: c10d_calls.Operator,
    group: Group,
    arguments: dict[str, Any],
    on_cpu: bool,
    call_site: str,
) -> tuple[str, native.Transfer | None]:
    """Announces a send or a receive. Returns its description, and the transfer if it is valid."""
    is_send, tag, tensors = operator.kind == "send", arguments["tag"], arguments["tensors"]
    member = arguments.get("dst" if is_send else "src")
    if member is not None and not 0 <= member < len(group.ranks):
        # The peer is not in the group, which is an error that PyTorch is about to raise by itself.
        return operator.kind, None
    peer = None if member is None else group.ranks[member]
    description = (
        f"{'send to' if is_send else 'recv from'} {'any rank' if peer is None else f'rank {peer}'}"
        f"{f' with tag {tag}' if tag else ''}{c10d_calls.describe_tensors(tensors)}"
    )
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    counted_tag = tag if on_cpu else 0  # NCCL ignores tags.
    return description, group.client.note_transfer(
        is_send, peer, counted_tag, size, not on_cpu, description, call_site
    )
