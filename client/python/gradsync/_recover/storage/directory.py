"""The directory that `--recover` names. docs/recovery.md describes its files.

A file gets its name only once all of it is on the disk. A snapshot is whole when it has a file for
each of its parts, so nodes write their parts without a word to each other.
"""

import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

from gradsync._errors import GradsyncError
from gradsync._recover.storage import parts
from gradsync._recover.storage.parts import Part

FORMAT = 1


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that only its owner can read, and that replaces `path` when the block ends."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync(path.parent)


def _sync(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


class Directory:
    def __init__(self, path: str, world_size: int) -> None:
        self.path, self._world_size = Path(path), world_size
        self._parts = frozenset(parts.all_parts(world_size))
        self._manifest = self.path / "gradsync.json"
        self._has_manifest = False

    def check(self) -> None:
        """Raises GradsyncError unless this job may go on from what the directory holds."""
        try:
            manifest = json.loads(self._manifest.read_bytes())
            version, size, finished = (manifest[k] for k in ("format", "world_size", "finished"))
        except FileNotFoundError:
            return
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise GradsyncError(f"cannot read {self._manifest}: {error!r}") from error
        if version != FORMAT:
            problem = f"has snapshots of format {version}, and this gradsync reads format {FORMAT}"
        elif finished:
            problem = "belongs to a job that has finished"
        elif size != self._world_size and self.snapshots():
            problem = f"is from a job of world size {size}, and this job's is {self._world_size}"
        else:
            return
        raise GradsyncError(
            f"{self.path} {problem}. To start anew, delete it or give --recover another directory."
        )

    def write_manifest(self, finished: bool) -> None:
        manifest = {"format": FORMAT, "world_size": self._world_size, "finished": finished}
        with _replacing(self._manifest) as file:
            file.write(json.dumps(manifest).encode())
        self._has_manifest = True

    def snapshots(self) -> dict[str, list[str]]:
        """The parts that each snapshot has here."""
        return {
            folder.name: [file.stem for file in folder.glob("[!.]*.pt")]
            for folder in self.path.glob("step-*")
            if parts.SNAPSHOT_NAME.fullmatch(folder.name)
        }

    def is_whole(self, present: list[str]) -> bool:
        return self._parts.issubset(present)

    def _file(self, snapshot: str, name: str) -> Path:
        return self.path / snapshot / f"{name}.pt"

    def write(self, snapshot: str, name: str, part: Part) -> None:
        """Does nothing if the part is there already. Raises OSError."""
        if (path := self._file(snapshot, name)).exists():
            return
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if not self._has_manifest:
            self.write_manifest(finished=False)
        path.parent.mkdir(0o700, exist_ok=True)
        _sync(self.path)
        with _replacing(path) as file:
            try:
                torch.save({"format": FORMAT, "header": part.header, "tensors": part.tensors}, file)
            except RuntimeError as error:
                # After a failed write, PyTorch also fails to end the archive, and raises for that.
                raise OSError(str(error.__context__ or error)) from error

    def read(self, snapshot: str, name: str) -> Part:
        """Loads only tensors and plain data, so a file cannot make this run code."""
        path = self._file(snapshot, name)
        try:
            # PyTorch does not verify the checksums that it writes.
            with zipfile.ZipFile(path) as archive:
                if (damaged := archive.testzip()) is not None:
                    raise ValueError(f"the checksum of {damaged} is wrong")
            content: Any = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            if content["format"] != FORMAT:
                raise ValueError(f"it has format {content['format']}, not {FORMAT}")
            return Part(content["header"], content["tensors"])
        except Exception as error:
            raise GradsyncError(
                f"{path} is damaged, or is no snapshot: {str(error).splitlines()[0]}. "
                f"To go on without that snapshot, delete {path.parent}."
            ) from error

    def prune(self, saved_step: int) -> None:
        """Deletes the snapshots before the newest whole one, and those before `saved_step`.

        All nodes have saved the snapshot of `saved_step`. Where each node has a disk of its own,
        no snapshot looks whole from here.
        """
        snapshots = self.snapshots()
        whole = [parts.step_of(name) for name, has in snapshots.items() if self.is_whole(has)]
        oldest_kept = max([saved_step, *whole])
        for name in snapshots:
            if parts.step_of(name) < oldest_kept:
                # Another node may be pruning too.
                shutil.rmtree(self.path / name, ignore_errors=True)
