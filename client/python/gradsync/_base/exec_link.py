"""A rank's connection to `gradsync exec`, which does not know which of its descendants are ranks.

The rank sends lines of JSON over a Unix socket: first its job, then changes of its state. The
launcher answers the first line once it has attached to the job's coordinator. If the socket closes
with no last line, the rank has died.
"""

import json
import os
import socket
import struct
from contextlib import suppress
from typing import Any

from gradsync._base.settings import setting

VARIABLE = "_GRADSYNC_EXEC"
"""Holds the name of the launcher's abstract Unix socket."""

_SECONDS_TO_ANSWER = 5

_link: socket.socket | None = None


def peer_of(link: socket.socket) -> int | None:
    """Returns the pid at the other end, or None if another user runs that process."""
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, user, _ = struct.unpack("iII", credentials)
    return int(pid) if user == os.geteuid() else None


def announce(job: dict[str, Any], world_size: int, rank: int) -> bool:
    """Tells the launcher of this rank. Returns false if there is none on this host."""
    global _link
    if not (name := setting(VARIABLE)):
        return False
    _link = socket.socket(socket.AF_UNIX)
    _link.settimeout(_SECONDS_TO_ANSWER)
    with suppress(OSError):
        _link.connect(f"\0{name}")
        if peer_of(_link) is not None:  # The job's token goes to no other user.
            _send(job=job, world_size=world_size, rank=rank)
            with suppress(TimeoutError):  # A launcher that is slow attaches later.
                _link.recv(1)
            return True
    _close()
    return False


def note_handling_stop(is_handling: bool) -> None:
    _send(is_handling=is_handling)


def leave(has_failed: bool) -> None:
    """Tells the launcher that this process is no longer a rank."""
    _send(has_failed=has_failed)
    _close()


def _send(**fields: Any) -> None:
    if _link is not None:
        with suppress(OSError):
            _link.sendall(json.dumps(fields).encode() + b"\n", socket.MSG_NOSIGNAL)


def _close() -> None:
    global _link
    link, _link = _link, None
    if link is not None:
        link.close()


# A forked child that kept the socket open would hide the rank's death.
os.register_at_fork(after_in_child=_close)
