"""Tells the coordinator of each `torch.distributed` call. PyTorch still moves the data.

That is how it knows that a rank waits for another at something other than a step.
"""

import functools
from typing import Any

import torch.distributed as dist

from gradsync import _backward, _rendezvous
from gradsync import _torch_private as private

_PUBLIC_NAMES = {
    "allgather": "all_gather",
    "allgather_base": "all_gather_into_tensor",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
    "reduce_scatter_base": "reduce_scatter_tensor",
}


@functools.cache
def announce_from_now_on() -> object:
    return private.intercept_collectives(_announce)


def _announce(operator: str, torch_group: dist.ProcessGroup, arguments: dict[str, Any]) -> None:
    _backward.note_collective()
    session = _rendezvous.launched_session()
    if session is None or (group := session.group(torch_group)) is None:
        return
    session.link.raise_if_stopped()
    name = operator.strip("_")
    if name == "recv_any_source":
        session.link.note_transfer(False, None)
    elif name in ("send", "recv"):
        peer = arguments["dst" if name == "send" else "src"]
        if 0 <= peer < len(group.ranks):  # Otherwise PyTorch is about to raise.
            session.link.note_transfer(name == "send", group.ranks[peer])
    else:
        group.link.announce(_PUBLIC_NAMES.get(name, name))
