"""Observes the creation of PyTorch's process groups, their timeouts and their destruction."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradsync._base import frames
from gradsync._compat import devices
from gradsync._compat import torch_private as private
from gradsync._compat.c10d_calls import Call
from gradsync._observe.waiting import PendingCall
from gradsync._session import rank_session, rendezvous, timeouts

_ADVICE = (
    "PyTorch pairs the ranks' new groups by counting them. So every rank must call new_group for "
    "every group, in one order, even for a group that it is not in."
)
_RANKS_SHOWN = 8


@functools.cache
def install() -> None:
    private.surround_group_creation(_around_creation)
    private.on_timeout_set(_note_timeout)
    private.on_group_destroyed(_forget)


def _around_creation(group: private.NewGroup, create: Callable[[], Any]) -> Any:
    """Checks `new_group` against the other members' calls, like any other collective."""
    if not group.is_member:
        return create()
    create = functools.partial(_note_nccl_failure, create, group.device_id)
    if group.timeout is not None:
        timeouts.given_timeouts[group.name] = group.timeout
    session = rendezvous.launched_session() if len(group.ranks) > 1 else None
    if session is None or (sequence := session.creation_sequence(group.ranks)) is None:
        return create()
    session.client.raise_if_stopped()
    session.note_threads()
    sequence.set_timeout(timeouts.timeout_or(group.timeout))

    # Members find each other by the group's name. Gloo connects at creation, so names that differ
    # would hang here, and are compared first. Other backends may connect only at the first use.
    # Their names are not compared, because a group that is never used does no harm.
    connects_now = "gloo" in group.backend
    shown = ", ".join(map(str, group.ranks[:_RANKS_SHOWN])) + ", ..." * (
        len(group.ranks) > _RANKS_SHOWN
    )
    description = f'new_group of ranks [{shown}], which PyTorch names "{group.name}" here'
    signature = f"new_group {group.name if connects_now else ''}"
    call = Call(description, signature, "", [], [], None, _ADVICE)
    call_site = frames.caller(name_framework=True)[0]
    pending = PendingCall(session, sequence, description + (f" ({call_site})" if call_site else ""))
    if connects_now:
        with pending.waiting():
            sequence.announce(call, call_site, True)
    else:
        pending.request = sequence.announce(call, call_site, False)
    with pending.waiting():
        return create()


def _note_nccl_failure(create: Callable[[], Any], device_id: torch.device | None) -> Any:
    try:
        return create()
    except RuntimeError as error:
        if "nccl" in str(error).lower():
            devices.note_failed_creation(error, device_id)
        raise


def _note_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    timeouts.given_timeouts[group.group_name] = timeout
    if (session := rank_session.current()) is not None:
        session.refresh_timeout(group)


def _forget(name: str) -> None:
    timeouts.given_timeouts.pop(name, None)
    if (session := rank_session.current()) is not None:
        session.forget_group(name)
