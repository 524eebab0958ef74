"""Keeps a process ready for each rank, with PyTorch already imported, for the next restart.

A standby process runs the rank's own command. _site/sitecustomize.py holds it before the script
begins, until the launcher sends it the rank's environment. It exits if the launcher does.
"""

import json
import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass

from gradsync._recover.node.free_memory import free_bytes

# A process that has imported PyTorch with its CUDA libraries takes about half of this.
_BYTES_FOR_EACH = 2**30
_OF_ONE_START = "RANK", "LOCAL_RANK"


@dataclass(frozen=True)
class _Standby:
    process: subprocess.Popen[bytes]
    pipe: int

    def end(self) -> None:
        os.close(self.pipe)
        self.process.kill()
        self.process.wait()


class Standbys:
    def __init__(self) -> None:
        self._starts: dict[int, tuple[tuple[str, ...], dict[str, str]]] = {}  # By local rank.
        self._ready: dict[int, _Standby] = {}

    def substitute(
        self, local_rank: int, command: tuple[str, ...], environment: dict[str, str]
    ) -> subprocess.Popen[bytes] | None:
        """Makes a standby process the rank, if there is one; see `surround_rank_start`."""
        self._starts[local_rank] = command, environment
        if (standby := self._ready.pop(local_rank, None)) is None:
            return None
        if standby.process.args == command and standby.process.poll() is None:
            with suppress(BrokenPipeError):
                with open(standby.pipe, "w", closefd=False) as pipe:
                    json.dump(environment, pipe)
                os.close(standby.pipe)
                return standby.process
        standby.end()
        return None

    def prepare(self) -> None:
        """Starts a process for each rank that has started since the last call, if memory allows."""
        starts, self._starts = self._starts, {}
        if not starts or free_bytes() < len(starts) * _BYTES_FOR_EACH:
            return
        for local_rank, (command, environment) in starts.items():
            theirs, ours = os.pipe()
            environment = {k: v for k, v in environment.items() if k not in _OF_ONE_START}
            environment["_GRADSYNC_STANDBY"] = str(theirs)
            try:
                process = subprocess.Popen(
                    command, env=environment, pass_fds=[theirs], start_new_session=True
                )
                self._ready[local_rank] = _Standby(process, ours)
            except OSError:  # The rank is then started in the usual way.
                os.close(ours)
            os.close(theirs)

    def close(self) -> None:
        while self._ready:
            self._ready.popitem()[1].end()
