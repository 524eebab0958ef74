"""Makes and begins a job that `gradsync run` has not made, and that the ranks agree on instead."""

import functools
import os
import socket
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch.distributed as dist

from gradsync._base import exec_link, launch_environment, rank_marker
from gradsync._base.load import native
from gradsync._base.settings import setting
from gradsync._errors import CoordinatorError
from gradsync._session import job_identity, notifier, notifier_process, rank_session
from gradsync._session.job_identity import Job
from gradsync._session.own_coordinator import OwnCoordinator, shared_coordinator
from gradsync._session.rank_session import Session

_own_coordinator = functools.cache(OwnCoordinator)
os.register_at_fork(after_in_child=_own_coordinator.cache_clear)


def check_settings() -> None:
    """Raises ValueError for a bad setting. Under `gradsync run`, the launcher has done that."""
    if launch_environment.current() is None:
        native.check_settings()
        notifier.url_from_environment()


def node_identity() -> str:
    """Equal in processes that share a kernel and a network namespace, and so a loopback address."""
    identity = socket.gethostname()
    with suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text()
        identity += os.readlink("/proc/self/ns/net")
    return identity


def new_job(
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


def begin(job: Job, leads: bool) -> Session:
    """Begins this rank's session, and sees to it that the job's findings get posted.

    A job inside a rank is none of the business of that rank's `gradsync exec`.
    """
    world_size, is_nested = dist.get_world_size(), rank_marker.is_inside_rank()
    has_launcher = not is_nested and exec_link.announce(asdict(job), world_size, dist.get_rank())
    if leads and not has_launcher and setting(notifier.VARIABLE):
        notifier_process.start(job, world_size)
    try:
        session = rank_session.begin(job)
    except BaseException:
        exec_link.leave(has_failed=True)
        raise
    if not is_nested:
        rank_marker.mark()
    return session
