"""What `gradsync run` tells the processes that it starts, and which of them it is meant for.

The environment reaches every descendant of a rank, and jobs that a rank submits elsewhere. Those
must not take themselves for ranks of this launch. This module loads without PyTorch.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from gradsync._base.settings import setting

VARIABLE = "_GRADSYNC_LAUNCH"


@dataclass(frozen=True)
class Launch:
    """One start of one node's ranks."""

    launcher_pid: int
    directory: str
    """Private to this start, and removed after it. Ranks leave empty files there as messages."""
    generation: int
    world_size: int
    store_port: int
    replaced: dict[str, tuple[str, str | None]]
    """For each variable that the launcher set: its value, and the user's own."""

    def export(self) -> None:
        os.environ.update({name: ours for name, (ours, _) in self.replaced.items()})
        os.environ[VARIABLE] = json.dumps(asdict(self))

    @property
    def started_this_process(self) -> bool:
        return os.getppid() == self.launcher_pid

    def claim_rank(self, rank: int) -> bool:
        """True for the first process that asks to be `rank` of the launcher's job."""
        with suppress(OSError):
            Path(self.directory, f"rank-{rank}").touch(exist_ok=False)
            return True
        return False

    def handling_marker(self, rank_pid: int) -> Path:
        """A file that exists while the rank's script deals with the error of a stop."""
        return Path(self.directory, f"handling-{rank_pid}")


def inherited() -> Launch | None:
    """The launch that the environment comes from, on whichever host and however long ago."""
    return Launch(**json.loads(text)) if (text := setting(VARIABLE)) else None


def current() -> Launch | None:
    """The running launch, if it started this process or the program that this one is part of.

    Every launcher gives each rank a session of its own, so a nested job has other sessions.
    """
    if (launch := inherited()) is None or not os.path.isdir(launch.directory):
        return None
    with suppress(OSError):
        if launch.started_this_process or _parent_of(os.getsid(0)) == launch.launcher_pid:
            return launch
    return None


def is_launched_rank() -> bool:
    """Whether `gradsync run` started this very process, rather than one of its ancestors."""
    return (launch := current()) is not None and launch.started_this_process


def restore_users_settings() -> None:
    """Takes another job's name, coordinator and token out of the environment."""
    if (launch := inherited()) is None:
        return
    for name, (ours, users) in launch.replaced.items():
        if os.environ.get(name) != ours:
            continue
        if users is None or name == "GRADSYNC_JOB":  # That name is taken.
            del os.environ[name]
        else:
            os.environ[name] = users


def note_handling_stop(is_handling: bool) -> None:
    """Tells the launcher whether the script may be saving its work, and so must be left alone."""
    if (launch := current()) is not None:
        marker = launch.handling_marker(os.getsid(0))
        with suppress(OSError):
            marker.touch() if is_handling else marker.unlink()


def _parent_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
