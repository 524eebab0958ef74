"""Keeps the script's calls in a group in one order with the buckets that use the same group.

client/reduce/launch_order.h has the rule. It matters only from the start of a backward to its step.
"""

import torch
import torch.distributed as dist

from gradsync._base.load import native
from gradsync._compat import c10d_calls
from gradsync._compat.tensor_views import backends_of
from gradsync._session import rank_session


def _open_order(torch_group: dist.ProcessGroup, device: torch.device) -> native.LaunchOrder | None:
    """None also on a thread such as a hook's, whose calls have no fixed place in the backward."""
    session = rank_session.current()
    if session is None or (group := session.group(torch_group, device)) is None:
        return None
    return group.launch_order if group.launch_order.is_open and session.is_training_thread else None


def before_coalescing(torch_group: dist.ProcessGroup, device: torch.device) -> None:
    """Launches the buckets that are due, because none may get among the coalesced calls."""
    if (order := _open_order(torch_group, device)) is not None:
        order.launch_due()


def before_call(
    torch_group: dist.ProcessGroup, device: torch.device, is_transfer: bool, is_coalesced: bool
) -> str:
    """Launches the buckets that are due, and returns a description of all that precede the call.

    Ranks compare that description, so an order that differs after all stops the job.
    """
    if (order := _open_order(torch_group, device)) is None:
        return ""
    # Gloo matches sends and receives by their tags, and not by their order among collectives.
    if is_transfer and backends_of(torch_group).get(device.type) == "gloo":
        return ""
    if not c10d_calls.is_own_call():
        if not is_coalesced:
            order.launch_due()
        order.note_send_or_receive() if is_transfer else order.count_collective()
    return order.describe_launches()
