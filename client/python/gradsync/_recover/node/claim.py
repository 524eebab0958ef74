"""Keeps two live jobs from using one directory.

Each launcher locks a file of its own there, whose name begins with its job's identity. The kernel
drops a lock when its process ends, so a job that was killed leaves no claim behind.
"""

import errno
import fcntl
import hashlib
import os
import secrets
import socket
import sys
from contextlib import suppress
from pathlib import Path

from gradsync._errors import GradsyncError


class Claim:
    """The launchers of one job give the same `job`. Raises GradsyncError if another job is live."""

    def __init__(self, directory: Path, job: str) -> None:
        prefix = f".live-{hashlib.sha256(job.encode(errors='replace')).hexdigest()[:16]}-"
        self._path = directory / (prefix + secrets.token_hex(4))
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise GradsyncError(f"--recover cannot use {directory}: {error}") from error
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)
        except OSError as error:
            print(
                f"[gradsync] warning (recovery): cannot lock a file in {directory} ({error}), so "
                "a second job that uses that directory would go unnoticed.",
                file=sys.stderr,
            )
            return
        with suppress(OSError):  # The disk may be full, and the text only serves a message.
            os.write(self._file, f"pid {os.getpid()} on {socket.gethostname()}".encode())
        for other in directory.glob(".live-*"):
            if not other.name.startswith(prefix) and (holder := _holder_of(other)) is not None:
                self.release()
                raise GradsyncError(
                    f"{directory} is in use by a live job ({holder}). Wait for that job to end, "
                    "or give --recover another directory."
                )

    def release(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        os.close(self._file)


def _holder_of(path: Path) -> str | None:
    """Describes the process that has locked `path`. If none has, deletes the file."""
    try:
        with path.open("r+", errors="replace") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read(200)
            if file.read(1):  # An empty file is about to be locked.
                path.unlink()
    except OSError as error:
        if error.errno != errno.ENOENT:
            return str(error)
    return None
