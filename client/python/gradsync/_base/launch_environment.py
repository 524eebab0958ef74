"""What `gradsync run` tells its ranks through the environment, and how a process knows it is one.

The environment also reaches every descendant of a rank, and jobs that a rank submits elsewhere.
Those must not take themselves for ranks of this launch.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from gradsync._base import exec_link
from gradsync._base.settings import setting

VARIABLE = "_GRADSYNC_LAUNCH"


@dataclass(frozen=True)
class Launch:
    """One start of one node's ranks. Each restart makes a new Launch."""

    launcher_pid: int
    directory: str
    """Exists only while this launch runs. Ranks create empty files there as signals."""
    generation: int
    world_size: int
    store_port: int
    """The port of the TCPStore on which the launcher's ranks meet."""
    replaced: dict[str, tuple[str, str | None]]
    """For each variable that the launcher set: the new value, and the user's value or None."""
    recovery_socket: str = ""
    """With `--recover`, the name of the launcher's abstract Unix socket for snapshots."""

    def export(self) -> None:
        """Puts the launch into the launcher's environment, for the ranks to inherit."""
        os.environ.update({name: ours for name, (ours, _) in self.replaced.items()})
        os.environ[VARIABLE] = json.dumps(asdict(self))

    @property
    def started_this_process(self) -> bool:
        return os.getppid() == self.launcher_pid

    def claim_rank(self, rank: int) -> bool:
        """Returns true only for the first process that claims to be `rank` in this launch."""
        with suppress(OSError):
            Path(self.directory, f"rank-{rank}").touch(exist_ok=False)
            return True
        return False

    def handling_marker(self, rank_pid: int) -> Path:
        """Returns the file that exists while the rank's script is handling a JobStoppedError."""
        return Path(self.directory, f"handling-{rank_pid}")


def inherited() -> Launch | None:
    """Returns the launch named in the environment, which may have ended or be on another host."""
    return Launch(**json.loads(text)) if (text := setting(VARIABLE)) else None


def current() -> Launch | None:
    """Returns the running launch of which this process is a rank, or part of a rank.

    A process is part of a rank if it is in the rank's Unix session, as when the rank is a shell
    script that runs Python. Every launcher starts each rank in a new session, so the ranks of a
    nested job do not count.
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
    """Undoes the changes that an outer `gradsync run` made to the environment.

    A job that a rank starts would otherwise use the outer job's name, coordinator and token. A
    variable that has been changed again since is left alone.
    """
    if (launch := inherited()) is None:
        return
    for name, (ours, users) in launch.replaced.items():
        if os.environ.get(name) != ours:
            continue
        # The user's job name is not restored, because the outer job is using it.
        if users is None or name == "GRADSYNC_JOB":
            del os.environ[name]
        else:
            os.environ[name] = users


def note_handling_stop(is_handling: bool) -> None:
    """Tells the launcher whether the script is handling a JobStoppedError, and may be saving."""
    exec_link.note_handling_stop(is_handling)
    if (launch := current()) is not None:
        marker = launch.handling_marker(os.getsid(0))
        with suppress(OSError):
            marker.touch() if is_handling else marker.unlink()


def changed_pytorch_settings() -> bool:
    """Whether the script has set a variable that PyTorch's modules read as they are imported."""
    at_start = set(Path("/proc/self/environ").read_bytes().split(b"\0"))
    return any(
        name.startswith((b"TORCH", b"PYTORCH")) and name + b"=" + value not in at_start
        for name, value in os.environb.items()
        if name != b"TORCHINDUCTOR_CACHE_DIR"  # PyTorch sets this one itself.
    )


def _parent_of(pid: int) -> int:
    # The parent's pid is the second field after the command's name, which may itself hold spaces.
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
