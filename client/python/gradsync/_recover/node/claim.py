"""Keeps two live jobs from using one directory.

One launcher of each job locks a file there. The kernel drops a lock when its process ends, so a job
that was killed leaves no claim behind.
"""

import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path

from gradsync._errors import GradsyncError


class Claim:
    """Makes the directory if need be. Raises GradsyncError if it cannot be written to."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            self._file = os.open(directory / "gradsync.lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise GradsyncError(f"--recover cannot use {directory}: {error}") from error

    def take(self) -> None:
        """Raises GradsyncError if another launcher has the lock, and OSError if locks fail here."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.pread(self._file, 200, 0).decode(errors="replace")
            raise GradsyncError(
                f"{self._directory} is in use by a live job ({holder}). Wait for that job to end, "
                "or give --recover another directory."
            ) from None
        with suppress(OSError):  # The disk may be full, and the text only serves that message.
            os.ftruncate(self._file, 0)
            os.pwrite(self._file, f"pid {os.getpid()} on {socket.gethostname()}".encode(), 0)

    def release(self) -> None:
        os.close(self._file)
