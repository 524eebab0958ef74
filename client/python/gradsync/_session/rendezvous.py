"""Finds the job that a rank belongs to, and begins the rank's session.

Under `gradsync run`, the launcher names the job in the environment. Otherwise the ranks agree on a
job through PyTorch's store: when they first wrap a model, unless `joining` has done it earlier.
"""

import threading
import zlib

import torch
import torch.distributed as dist

from gradsync._base import launch_environment
from gradsync._base.settings import setting
from gradsync._compat import torch_private as private
from gradsync._errors import UnsupportedError
from gradsync._session import job_identity, own_job, rank_session
from gradsync._session.job_identity import Job
from gradsync._session.rank_session import Session

lock = threading.RLock()
"""Held while a session is begun."""
_launcher_was_tried = False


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
    with lock:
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


def session_for(group: dist.ProcessGroup, ranks: list[int], device: torch.device) -> Session:
    """Returns the session in which to wrap a model, and begins one if there is none.

    Every member of `group` must call this, because it may make a collective in `group`.
    """
    with lock:
        session = launched_session()
        if session is None or session.group(group, device) is None:
            own_job.check_settings()
            if dist.get_backend() == "mpi":
                raise UnsupportedError(
                    "PyTorch's MPI backend has no store, through which the ranks find each other; "
                    "give init_process_group the backend nccl or gloo"
                )
            # This is a collective of PyTorch's, so it fails if a member has already exited. The
            # coordinator could not notice a member that never connected.
            one_node, restarts = _compare_members(group, device)
            session = session or own_job.begin(*_agree_on_job(ranks, one_node, restarts))
            session.note_synchronised(ranks)
        return session


def _compare_members(group: dist.ProcessGroup, device: torch.device) -> tuple[bool, int]:
    """Returns whether all members are on one node, and the highest of their restart counts.

    torchrun counts restarts separately on each node.
    """
    digest = zlib.crc32(own_job.node_identity().encode())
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
        job_identity.publish(
            store, key, own_job.new_job(one_node, on_store_node, is_first, generation)
        )
    return job_identity.look_up(store, key, "" if server is None else server.host), leads
