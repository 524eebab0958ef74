"""Makes the default process group a job, under `gradsync exec` or `gradsync.install()`."""

import os
from dataclasses import replace

import torch.distributed as dist

from gradsync._base import launch_environment, rank_marker
from gradsync._compat import torch_private as private
from gradsync._session import job_identity, own_job, rank_session, rendezvous
from gradsync._session.job_identity import Job
from gradsync._session.rank_session import Session
from gradsync._session.roll_call import RollCall
from gradsync._session.timeouts import timeout_for

_PREVIOUS_JOB = "gradsync/previous job"

_joined_by = 0  # The pid of the process that last joined a job.


def has_joined() -> bool:
    """Whether this process has been a rank under a launcher other than `gradsync run`."""
    return _joined_by == os.getpid()


def joined_session() -> Session | None:
    """Returns the current session, after beginning one for the default group if there is none.

    This waits for all ranks to call it. It begins no session in a process that a rank has started.
    """
    global _joined_by
    with rendezvous.lock:
        if (
            rank_session.current() is not None
            or not dist.is_initialized()
            or dist.get_backend() in ("fake", "mpi")  # These have no store.
            or launch_environment.current() is not None
            or rank_marker.is_inside_rank()
        ):
            return rank_session.current()
        launch_environment.restore_users_settings()
        own_job.check_settings()
        store, rank, world_size = private.default_store(), dist.get_rank(), dist.get_world_size()
        server = private.tcp_store_under(store)

        def decide(nodes: list[str]) -> str:
            is_first = not has_joined() and launch_environment.inherited() is None
            outcome = own_job.new_job(
                len(set(nodes)) == 1, server is not None, is_first, generation=0
            )
            if is_first and isinstance(outcome, Job):
                outcome = _continue_previous(store, outcome)
            return job_identity.encode(outcome)

        roll_call = RollCall(store, rank, world_size, timeout_for(dist.group.WORLD))
        with roll_call.agreed(own_job.node_identity(), decide) as text:
            job = job_identity.decode(text, "" if server is None else server.host)
            session = own_job.begin(job, leads=rank == 0)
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
