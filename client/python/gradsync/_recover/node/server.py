"""Answers the requests of the node's ranks, each on a thread of its own."""

import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gradsync._recover.node.slots import Memory
from gradsync._recover.storage import messages

Reply = tuple[dict[str, Any], Memory | None]

_CREDENTIALS = struct.Struct("iII")


class Server:
    """Listens on the abstract Unix socket `name`, for processes of this user alone."""

    def __init__(self, answer: Callable[[dict[str, Any]], Reply]) -> None:
        self.name = f"gradsync-recovery-{secrets.token_hex(16)}"
        self._answer = answer
        self._listener = messages.new_socket()
        self._listener.bind(f"\0{self.name}")
        self._listener.listen()
        threading.Thread(target=self._accept, name="gradsync-recovery", daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                peer = connection.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
                )
                if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
                    threading.Thread(target=self._serve, args=[connection], daemon=True).start()
                else:
                    connection.close()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(ConnectionError):
            while True:
                self._reply(connection, *self._answer(messages.receive(connection)[0]))

    @staticmethod
    def _reply(connection: socket.socket, reply: dict[str, Any], memory: Memory | None) -> None:
        messages.send(connection, reply, None if memory is None else memory.file)
