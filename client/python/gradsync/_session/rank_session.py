"""The session: this rank's membership of its job, and the groups that it has opened there.

A process has at most one session at a time. `rendezvous` begins it, and it ends when the default
process group is destroyed or the process exits.
"""

import atexit
import functools
import multiprocessing.util
import os
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import NoReturn

import torch
import torch.distributed as dist

from gradsync._base import exec_link, launch_environment, rank_marker
from gradsync._base.load import native
from gradsync._base.settings import setting
from gradsync._compat import devices
from gradsync._compat import torch_private as private
from gradsync._compat.tensor_views import backends_of, uses_nccl
from gradsync._errors import UnsupportedError, weight_judges
from gradsync._session.connection import Connection, is_failure
from gradsync._session.group_aborter import GroupAborter
from gradsync._session.job_identity import Job
from gradsync._session.queued_updates import QueuedUpdates
from gradsync._session.timeouts import timeout_for, timeout_or


@dataclass(frozen=True)
class Group:
    """gradsync's counterpart of a process group: one sequence of operations."""

    client: native.Group
    ranks: list[int]
    """The members' global ranks, in the order of the group."""
    launch_order: native.LaunchOrder = field(default_factory=native.LaunchOrder.create)
    claimed: set[torch.device] = field(default_factory=set)
    """The GPUs for which `Session.use_gpu` has been called with this group."""


class Session:
    """Maps PyTorch's process groups to the coordinator's, and reports what this rank is doing."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.client = connection.client
        self.is_open = True
        self._lock = threading.Lock()
        # By PyTorch's name for the group and the type of device. Caches lookups in `_sequences`.
        self._groups: dict[tuple[str, str], Group] = {}
        # By PyTorch's name for the group, and whether this is its separate backend for the CPU.
        self._sequences: dict[tuple[str, bool], Group] = {}
        self._creations: dict[tuple[int, ...], native.Group] = {}
        self._observer_groups: dict[tuple[str, tuple[int, ...]], native.Group] = {}
        self._times_destroyed: Counter[str] = Counter()
        self._synchronised: set[frozenset[int]] = set()
        self._training_thread = threading.main_thread().ident
        self._has_background_calls = False
        self.compute_stream: int | None = None
        """Set while a framework makes collectives on streams of its own: the training stream."""
        self.updates = QueuedUpdates()
        self.aborter = GroupAborter(
            self.client, connection.identity[2], self.updates, lambda: self._training_thread
        )

    def note_synchronised(self, ranks: list[int]) -> None:
        """Records that all of `ranks` are at this point of the script.

        They all announce their collectives from here on, so their announcements can be matched by
        position. Without such a point, one rank might have begun announcing earlier than another.
        """
        self._synchronised.add(frozenset(ranks))

    def group(self, group: dist.ProcessGroup, device: torch.device) -> Group | None:
        """Returns the sequence for the collectives of `group` on `device`, opening it if need be.

        Returns None if the members' collectives cannot be compared: `note_synchronised` has not
        covered all of the members, or `torch.distributed` did not make the group.
        """
        key = group.group_name, device.type
        with self._lock:
            if (known := self._groups.get(key)) is not None:
                return known
            ranks = ranks_of(group)
            if ranks is None or not self._are_synchronised(ranks):
                return None
            # A group may have one backend for the CPU and another for GPUs. Calls need to be in
            # order only within a backend, so each backend gets its own sequence.
            backends = backends_of(group)
            is_cpu_backend = device.type == "cpu" and len(set(backends.values())) > 1
            sequence = group.group_name, is_cpu_backend
            self.aborter.watch(group)
            if sequence not in self._sequences:
                name = "world" if group is dist.group.WORLD else group.group_name
                if times := self._times_destroyed[name]:
                    name += f", made anew ({times})"
                name += ", on the CPU" if is_cpu_backend else ""
                group_client = native.Group.open(self.client, name, ranks, timeout_for(group))
                self._sequences[sequence] = Group(group_client, ranks)
            return self._groups.setdefault(key, self._sequences[sequence])

    def _are_synchronised(self, ranks: list[int]) -> bool:
        return any(map(frozenset(ranks).issubset, self._synchronised))

    def creation_sequence(self, ranks: list[int]) -> native.Group | None:
        """Returns the sequence in which `ranks` announce each `new_group` of exactly those ranks.

        Returns None if `note_synchronised` has not covered all of them.
        """
        with self._lock:
            if (key := tuple(ranks)) not in self._creations and self._are_synchronised(ranks):
                self._creations[key] = native.Group.open(self.client, "", ranks, timeout_or(None))
            return self._creations.get(key)

    def observer_group(self, name: str, ranks: tuple[int, ...]) -> native.Group:
        """Returns a group that has no operations, and only tells whose reports to compare."""
        with self._lock:
            if (key := (name, ranks)) not in self._observer_groups:
                opened = native.Group.open(self.client, name, ranks, timeout_or(None))
                self._observer_groups[key] = opened
            return self._observer_groups[key]

    def refresh_timeout(self, group: dist.ProcessGroup) -> None:
        """Tells the coordinator the current timeout of `group`."""
        with self._lock:
            for (name, _), known in self._sequences.items():
                if name == group.group_name:
                    known.client.set_timeout(timeout_for(group))

    def forget_group(self, name: str) -> None:
        """Drops a process group that the script has destroyed.

        The coordinator is told when the last reference to the native group goes. A wrapped model
        may still hold one.
        """
        with self._lock:
            self._groups = {key: known for key, known in self._groups.items() if key[0] != name}
            self._sequences = {
                key: known for key, known in self._sequences.items() if key[0] != name
            }
            # PyTorch names a group by a counter, which never repeats, or by a hash, which may. The
            # count kept here gives a later group with the same hash a new name at the coordinator.
            if not name.isdecimal():
                self._times_destroyed[name] += 1

    def use_gpu(self, group: Group, torch_group: dist.ProcessGroup, device: torch.device) -> None:
        """Must be called before `group` moves tensors that are on the GPU `device`.

        Under NCCL it tells the coordinator which GPU this is, to find ranks that share one. The
        first call also starts timing this rank's phases on the GPU.
        """
        if device in group.claimed:
            return
        group.claimed.add(device)
        if uses_nccl(torch_group):
            devices.claim_gpu(group.client, device)
        if self.updates.gpu is None:
            self.updates.gpu = device
            self.client.time_on_gpu(device.index)

    @property
    def stream(self) -> int:
        """The address of the current stream on this rank's GPU, or 0 if it has used no GPU."""
        gpu = self.updates.gpu
        return 0 if gpu is None else private.stream_of(gpu.index)()

    @property
    def timed_stream(self) -> int:
        """The stream on which to time a wait. Only a wait of the training stream holds up work."""
        return self.stream if self.compute_stream is None else self.compute_stream

    def enter(self, phase: native.Phase) -> native.Phase:
        """Records that the rank enters `phase`, and returns the phase that it was in."""
        # Inside a backward, the caller may be one of autograd's threads, and not the script's.
        if private.engine_context() is None:
            self._training_thread = threading.get_ident()
        return self.client.enter(phase, self.stream)

    @property
    def is_training_thread(self) -> bool:
        """Whether the caller is the thread that last entered a phase, or is running a backward."""
        return threading.get_ident() == self._training_thread or private.in_backward()

    def note_threads(self) -> None:
        """Tells the client whether another thread might make a collective while this one waits.

        Such a thread could end the wait, so the coordinator never takes that rank to be deadlocked.
        """
        self._has_background_calls |= not self.is_training_thread
        working = sum(not thread.daemon for thread in threading.enumerate())
        self.client.set_concurrent(self._has_background_calls or working > 1)

    def require_open(self) -> None:
        if not self.is_open:
            raise UnsupportedError(
                "this model cannot synchronise gradients after destroy_process_group(), "
                "or in a forked process; wrap it again, or use its .module"
            )


def ranks_of(group: dist.ProcessGroup) -> list[int] | None:
    """Returns the global ranks of `group`, or None if `torch.distributed` did not make it."""
    try:
        return dist.get_process_group_ranks(group)
    except (KeyError, ValueError):
        return None


_current: Session | None = None
# A connection that `client` made before there was a process group. `begin` takes it over.
_early_connection: Connection | None = None
_has_connected = False


def current() -> Session | None:
    return _current


def enter(phase: native.Phase) -> native.Phase:
    """Like `Session.enter` on the current session. Without a session, it just returns `phase`."""
    return phase if _current is None else _current.enter(phase)


def begin(job: Job) -> Session:
    """Connects to the coordinator of `job`, and makes that the current session."""
    global _current, _early_connection, _has_connected
    identity = job, dist.get_world_size(), dist.get_rank()
    if _early_connection is not None and _early_connection.identity == identity:
        connection, _early_connection = _early_connection, None
    else:
        connection = Connection(*identity, timeout_for(dist.group.WORLD))
    connection.join_vote(private.default_store())
    _current, _has_connected = Session(connection), True
    weight_judges[:] = [_current.aborter.judge_weights]
    _install_exit_hooks(os.getpid())
    return _current


def client() -> native.CoordinatorClient | None:
    """Returns this rank's coordinator client, or None if it has none.

    A rank that `gradsync run` started can report before it has a process group, for instance an
    error at start-up. In that case this connects early, without beginning a session.
    """
    global _early_connection, _has_connected
    if (
        not _has_connected
        and (launch := launch_environment.current())
        and launch.started_this_process
    ):
        _has_connected = True
        world_size, rank = launch.world_size, int(setting("RANK"))
        _early_connection = Connection(Job.from_launcher(), world_size, rank, timeout_for(None))
        _install_exit_hooks(os.getpid())
    owner = _current or _early_connection
    return None if owner is None else owner.client


@functools.cache
def _install_exit_hooks(pid: int) -> None:
    """Arranges for the session to end with the default process group, or with the process.

    `pid` is only the key of the cache, so that a forked child installs its own hooks.
    """
    private.on_default_group(destroyed=lambda: _end_session(sys.exc_info()[1]))
    private.before_shutdown(_await_abort)
    atexit.register(_end_with_process)
    # A child that multiprocessing has forked runs these finalizers, but no atexit function.
    multiprocessing.util.Finalize(None, _end_with_process, exitpriority=0)
    os.register_at_fork(after_in_child=_forget_after_fork)
    if not launch_environment.is_launched_rank():
        _end_session_before_os_exit()


def _end_session_before_os_exit() -> None:
    """Makes `os._exit(0)` say goodbye. It looks like a death if no launcher reports the status."""
    exit_now = os._exit

    def end_and_exit(status: int) -> NoReturn:
        try:
            if status == 0:
                end(None)
        finally:
            exit_now(status)

    os._exit = end_and_exit


def _await_abort() -> None:
    if _current is not None:
        _current.aborter.await_abort()


def _end_with_process() -> None:
    end(getattr(sys, "last_value", None) or sys.exc_info()[1])


def end(error: BaseException | None) -> None:
    """Closes all connections because the process is ending. `error` is the cause, if any."""
    global _early_connection
    _end_session(error)
    early, _early_connection = _early_connection, None
    if early is not None:
        early.close(error)


def _end_session(error: BaseException | None) -> None:
    global _current
    session, _current = _current, None
    if session is not None:
        session.is_open = False
        session.aborter.await_abort()
        session.connection.close(error)
        session.aborter.await_abort()  # Its thread must end before the interpreter does.
        rank_marker.unmark()
        exec_link.leave(has_failed=is_failure(error))


def _forget_after_fork() -> None:
    """Drops the parent's session in a forked child, without a word to the coordinator."""
    global _current, _early_connection
    if _current is not None:
        _current.is_open = False
    _current = _early_connection = None
    weight_judges.clear()
