"""The messages between a rank and its launcher: JSON on a Unix socket, with at most one file."""

import json
import os
import socket
import struct
from typing import Any

PROGRESS = struct.Struct("<qd")
"""What each rank keeps up to date in the launcher's memory: its step, and when that ended."""

NOTHING_TO_SAVE = (
    "nothing to save",
    "--recover has nothing to save, so a failure would start the job over. Give the training "
    "state to gradsync.Resumable, and wrap the training loop in its loop().",
)
"""The topic and the text of a warning that either side may be the first to have cause for."""

_MAX_BYTES = 2**16


def new_socket() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(None)  # The script may have set a default timeout.
    return connection


def send(connection: socket.socket, message: dict[str, Any], file: int | None = None) -> None:
    socket.send_fds(connection, [json.dumps(message).encode()], [] if file is None else [file])


def receive(connection: socket.socket) -> tuple[dict[str, Any], int | None]:
    """The caller must close the file. Raises ConnectionError if the other end has gone."""
    text, files, _, _ = socket.recv_fds(connection, _MAX_BYTES, 1)
    if not text:
        raise ConnectionResetError("the connection was closed")
    for file in files:
        os.set_inheritable(file, False)
    return json.loads(text), next(iter(files), None)
