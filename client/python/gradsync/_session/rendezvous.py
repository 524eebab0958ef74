"""Finds the job that a rank belongs to, and begins the rank's session.

Under `gradsync run`, the launcher names the job in the environment. Otherwise the ranks agree on a
job through PyTorch's store: as the default group is made if gradsync has been installed, and else
when they first wrap a model.
"""

import functools
import os
import socket
import sys
import threading
import zlib
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch
import torch.distributed as dist

from gradsync._base import exec_link, launch_environment
from gradsync._base.load import native
from gradsync._base.settings import setting
from gradsync._compat import torch_private as private
from gradsync._errors import CoordinatorError, UnsupportedError
from gradsync._session import job_identity, notifier, notifier_process, rank_session
from gradsync._session.job_identity import Job
from gradsync._session.own_coordinator import OwnCoordinator, shared_coordinator
from gradsync._session.rank_session import Session
from gradsync._session.roll_call import RollCall
from gradsync._session.timeouts import timeout_for

_lock = threading.RLock()
_launcher_was_tried = False
_joined_by = 0  # The pid of the process that last joined a job in `joined_session`.
_PREVIOUS_JOB = "gradsync/previous job"
_own_coordinator = functools.cache(OwnCoordinator)
os.register_at_fork(after_in_child=_own_coordinator.cache_clear)


def is_launchers_store(store: dist.Store, launch: launch_environment.Launch) -> bool:
    """Whether `store` is the TCPStore that the launcher provided, perhaps under prefixes."""
    server = private.tcp_store_under(store)
    return server is not None and server.port == launch.store_port


def launched_session() -> Session | None:
    """Returns the current session, after beginning it if this is a rank of `gradsync run`.

    The launcher's job covers only the first default group of each of its ranks. A later default
    group, or ranks that the script spawns itself, form a separate job, which `session_for` begins.
    """
    global _launcher_was_tried
    with _lock:
        if _launcher_was_tried or not dist.is_initialized() or dist.get_backend() == "fake":
            return rank_session.current()
        _launcher_was_tried = True
        world_size = dist.get_world_size()
        launch = launch_environment.current()
        if (
            launch is not None
            and launch.world_size == world_size
            and (launch.started_this_process or is_launchers_store(private.default_store(), launch))
            and launch.claim_rank(dist.get_rank())
        ):
            session = rank_session.begin(Job.from_launcher())
            session.note_synchronised(list(range(world_size)))
            # With this connection, a rank's death shows even before the first vote.
            session.client.link_to_parent()
        return rank_session.current()


def has_joined() -> bool:
    """Whether this process has been a rank under a launcher other than `gradsync run`."""
    return _joined_by == os.getpid()


def joined_session() -> Session | None:
    """Returns the current session, after beginning one for the default group if there is none.

    This waits for all ranks to call it. It begins no session inside a rank of `gradsync run`.
    """
    global _joined_by
    with _lock:
        if (
            rank_session.current() is not None
            or not dist.is_initialized()
            or dist.get_backend() in ("fake", "mpi")  # These have no store.
            or launch_environment.current() is not None
        ):
            return rank_session.current()
        launch_environment.restore_users_settings()
        _check_settings()
        store, rank, world_size = private.default_store(), dist.get_rank(), dist.get_world_size()
        server = private.tcp_store_under(store)

        def decide(nodes: list[str]) -> str:
            is_first = not has_joined() and launch_environment.inherited() is None
            outcome = _new_job(len(set(nodes)) == 1, server is not None, is_first, generation=0)
            if is_first and isinstance(outcome, Job):
                outcome = _continue_previous(store, outcome)
            return job_identity.encode(outcome)

        roll_call = RollCall(store, rank, world_size, timeout_for(dist.group.WORLD))
        with roll_call.agreed(_node_identity(), decide) as text:
            job = job_identity.decode(text, "" if server is None else server.host)
            session = _begin_without_run(job, leads=rank == 0)
        _joined_by = os.getpid()
        session.note_synchronised(list(range(world_size)))
        # With this connection, a rank's death shows even before the first vote.
        session.client.link_to_parent()
        return session


def _continue_previous(store: dist.Store, job: Job) -> Job:
    """Makes `job` the next generation of the store's previous job, whose ranks were restarted."""
    if store.check([_PREVIOUS_JOB]):
        previous = job_identity.look_up(store, _PREVIOUS_JOB, "")
        job = replace(
            job,
            name=previous.name,
            launch_id=previous.launch_id,
            generation=previous.generation + 1,
        )
    job_identity.publish(store, _PREVIOUS_JOB, job)
    return job


def _check_settings() -> None:
    """Raises ValueError for a bad setting. Under `gradsync run`, the launcher has done that."""
    if launch_environment.current() is None:
        native.check_settings()
        notifier.url_from_environment()


def _begin_without_run(job: Job, leads: bool) -> Session:
    """Begins the session of a job that the ranks made, and sees to it that findings get posted."""
    world_size = dist.get_world_size()
    has_launcher = exec_link.announce(asdict(job), world_size, dist.get_rank())
    if leads and not has_launcher and setting(notifier.VARIABLE):
        notifier_process.start(job, world_size)
    try:
        return rank_session.begin(job)
    except BaseException:
        exec_link.leave(has_failed=True)
        raise


def session_for(group: dist.ProcessGroup, ranks: list[int], device: torch.device) -> Session:
    """Returns the session in which to wrap a model, and begins one if there is none.

    Every member of `group` must call this, because it may make a collective in `group`.
    """
    with _lock:
        session = launched_session()
        if session is None or session.group(group, device) is None:
            _check_settings()
            if dist.get_backend() == "mpi":
                raise UnsupportedError(
                    "PyTorch's MPI backend has no store, through which the ranks find each other; "
                    "give init_process_group the backend nccl or gloo"
                )
            # This is a collective of PyTorch's, so it fails if a member has already exited. The
            # coordinator could not notice a member that never connected.
            one_node, restarts = _compare_members(group, device)
            session = session or _begin_without_run(*_agree_on_job(ranks, one_node, restarts))
            session.note_synchronised(ranks)
        return session


def _node_identity() -> str:
    """Equal in processes that share a kernel and a network namespace, and so a loopback address."""
    identity = socket.gethostname()
    with suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text()
        identity += os.readlink("/proc/self/ns/net")
    return identity


def _compare_members(group: dist.ProcessGroup, device: torch.device) -> tuple[bool, int]:
    """Returns whether all members are on one node, and the highest of their restart counts.

    torchrun counts restarts separately on each node.
    """
    digest = zlib.crc32(_node_identity().encode())
    restarts = int(setting("TORCHELASTIC_RESTART_COUNT") or 0)
    # The maximum of -digest gives the minimum, so one all-reduce shows whether all are equal.
    extremes = torch.tensor([digest, -digest, restarts], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    *digests, restarts = extremes.tolist()
    return digests == [digest, -digest], restarts


def _agree_on_job(ranks: list[int], members_on_one_node: bool, generation: int) -> tuple[Job, bool]:
    """Agrees on a job through the default store. Returns the job, and whether this rank has led.

    One rank leads: it chooses the name, starts a coordinator if there is no shared one, and
    publishes the result. That is the first rank to arrive that is the lowest of its own
    `ranks`.
    """
    if not launch_environment.is_launched_rank():
        launch_environment.restore_users_settings()
    store, rank, world_size = private.default_store(), dist.get_rank(), dist.get_world_size()
    # The store can outlive a restart, a process group and even a script. So each rank counts the
    # jobs that it has been in, and each job gets a new key.
    job_number = store.add(f"gradsync/restart{generation}/turns/{rank}", 1)
    key = f"gradsync/restart{generation}/job{job_number}"
    server = private.tcp_store_under(store)

    if leads := rank == min(ranks) and store.add(f"{key}/leaders", 1) == 1:
        one_node = members_on_one_node and (
            len(ranks) == world_size or setting("LOCAL_WORLD_SIZE") == str(world_size)
        )
        is_first = job_number == 1 and launch_environment.inherited() is None
        on_store_node = rank == 0 and server is not None
        job_identity.publish(store, key, _new_job(one_node, on_store_node, is_first, generation))
    return job_identity.look_up(store, key, "" if server is None else server.host), leads


def _new_job(
    one_node: bool, on_store_node: bool, is_first: bool, generation: int
) -> Job | CoordinatorError:
    """Names a job, and starts a coordinator if there is no shared one.

    Only a script's first job may take the name in GRADSYNC_JOB as it is.
    """
    name = setting("GRADSYNC_JOB")
    if not name or not is_first:
        name = job_identity.unique_job_name(name or sys.argv[0])
    try:
        address, token = shared_coordinator(), ""
        if not address:
            own = _own_coordinator(one_node)
            address, token = own.address(on_store_node), own.token
    except CoordinatorError as error:
        return error
    return Job(address, name, job_identity.new_launch_id(), generation, one_node, token)
