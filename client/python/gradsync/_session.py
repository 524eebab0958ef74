"""This rank's place in its job, from first use until the default group or the process ends."""

import atexit
import functools
import multiprocessing.util
import os
import sys
import threading
import traceback
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from gradsync import _torch_private as private
from gradsync._errors import UnsupportedError
from gradsync._job import Job
from gradsync._load import native


def timeout_for(group: dist.ProcessGroup) -> timedelta:
    """Just under PyTorch's own, so that the finding comes before its anonymous error."""
    theirs = private.timeout_of(group)
    ours = theirs - min(theirs / 50, timedelta(seconds=5))
    return native.duration_setting("GRADSYNC_TIMEOUT", ours)


@dataclass(frozen=True)
class Group:
    link: native.Group
    ranks: list[int]


class Session:
    def __init__(self, job: Job) -> None:
        assert dist.group.WORLD is not None
        timeout = timeout_for(dist.group.WORLD)
        self.link = native.Link.for_rank(job, dist.get_world_size(), dist.get_rank(), timeout)
        self.is_open = True
        self._lock = threading.Lock()
        self._groups: dict[str, Group] = {}
        self._in_step: set[frozenset[int]] = set()

    def note_in_step(self, ranks: list[int]) -> None:
        """All of `ranks` are at this point of the script, and announce collectives from now on."""
        self._in_step.add(frozenset(ranks))

    def group(self, group: dist.ProcessGroup) -> Group | None:
        """None unless its members are known to count its collectives from the same one."""
        with self._lock:
            if (known := self._groups.get(group.group_name)) is not None:
                return known
            ranks = ranks_of(group)
            if ranks is None or not any(map(frozenset(ranks).issubset, self._in_step)):
                return None
            link = native.Group.open(self.link, group.group_name, ranks, timeout_for(group))
            return self._groups.setdefault(group.group_name, Group(link, ranks))

    def require_open(self) -> None:
        if not self.is_open:
            raise UnsupportedError(
                "this model cannot synchronise gradients after destroy_process_group(), "
                "or in a forked process; wrap it again, or use its .module"
            )


def ranks_of(group: dist.ProcessGroup) -> list[int] | None:
    """None for a group that `torch.distributed` did not make."""
    try:
        return dist.get_process_group_ranks(group)
    except (KeyError, ValueError):
        return None


_current: Session | None = None


def current() -> Session | None:
    return _current


def enter(phase: native.Phase) -> native.Phase:
    """Says what this rank is doing, and returns what it was doing."""
    return phase if _current is None else _current.link.enter(phase)


def begin(job: Job) -> Session:
    global _current
    _current = Session(job)
    _watch_for_the_end(os.getpid())
    return _current


@functools.cache
def _watch_for_the_end(pid: int) -> None:
    """Once for each `pid`."""
    private.on_default_group_destroyed(lambda: _end(sys.exc_info()[1]))
    atexit.register(_end_with_process)
    # A child that multiprocessing forked runs these finalizers, but not atexit's.
    multiprocessing.util.Finalize(None, _end_with_process, exitpriority=0)
    os.register_at_fork(after_in_child=_forget)


def _end_with_process() -> None:
    _end(getattr(sys, "last_value", None) or sys.exc_info()[1])


def _end(error: BaseException | None) -> None:
    if (session := _forget()) is not None:
        session.link.close(_describe(error))


def _forget() -> Session | None:
    global _current
    session, _current = _current, None
    if session is not None:
        session.is_open = False
    return session


def _describe(error: BaseException | None) -> str:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return ""
    text = "".join(traceback.format_exception_only(error)).strip()
    return text.encode(errors="backslashreplace").decode()
