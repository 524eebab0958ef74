"""Lets a process tell that a rank has started it, under a launcher other than `gradsync run`.

A rank's helpers may make a process group of their own, as for PyTorch's asynchronous checkpoints.
They idle and are then killed, which in a job would be faults. The marker is an abstract Unix
socket, named in the environment, so it ends with the rank's session and does not reach other hosts.
"""

import os
import secrets
import socket

from gradsync._base.settings import setting

VARIABLE = "_GRADSYNC_RANK_MARKER"

_marker: socket.socket | None = None


def mark() -> None:
    global _marker
    name = os.environ[VARIABLE] = f"gradsync-rank-{secrets.token_hex(12)}"
    _marker = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    _marker.bind(f"\0{name}")


def unmark() -> None:
    global _marker
    marker, _marker = _marker, None
    if marker is not None:
        marker.close()


def is_inside_rank() -> bool:
    """Whether this process, or one of its ancestors, is marked as a rank now."""
    if not (name := setting(VARIABLE)):
        return False
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(f"\0{name}") == 0


os.register_at_fork(after_in_child=unmark)
