"""How a rank finds its job: from `gradsync run`, or else through PyTorch's store."""

import functools
import os
import socket
import sys
import threading
import zlib
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from gradsync import _job, _session
from gradsync import _torch_private as private
from gradsync._errors import CoordinatorError
from gradsync._job import Job, OwnCoordinator
from gradsync._load import native
from gradsync._session import Session
from gradsync._settings import setting

_lock = threading.RLock()
_own_coordinator = functools.cache(OwnCoordinator)
_launcher_was_tried = False


def launched_session() -> Session | None:
    """The current session, which under `gradsync run` begins with the process group.

    The launcher's job is for the first process group of each process that it started. Later
    groups, and ranks that a script spawns itself, are jobs of their own.
    """
    global _launcher_was_tried
    with _lock:
        if _launcher_was_tried or not dist.is_initialized() or dist.get_backend() == "fake":
            return _session.current()
        _launcher_was_tried = True
        world_size = dist.get_world_size()
        if setting(_job.LAUNCHED_RANKS) == str(world_size):
            job = Job.from_launcher()
            key = f"gradsync/{job.launch_id}/{job.generation}/{dist.get_rank()}"
            if private.default_store().add(key, 1) == 1:
                _session.begin(job).note_in_step(list(range(world_size)))
        return _session.current()


def session_for(group: dist.ProcessGroup, ranks: list[int], device: torch.device) -> Session:
    """The session in which to wrap a model. Every member of `group` calls this."""
    with _lock:
        session = launched_session()
        if session is None or session.group(group, device) is None:
            # PyTorch's own collective notices a member that has ended; the coordinator cannot, if
            # that member never connected.
            native.check_settings()
            one_node = _members_share_a_network(group, device)
            session = session or _session.begin(_agree_on_job(ranks, one_node))
            session.note_in_step(ranks)
        return session


def _members_share_a_network(group: dist.ProcessGroup, device: torch.device) -> bool:
    identity = socket.gethostname()
    with suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text()
        identity += os.readlink("/proc/self/ns/net")
    digest = zlib.crc32(identity.encode())
    extremes = torch.tensor([digest, -digest], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    return extremes.tolist() == [digest, -digest]


def _agree_on_job(ranks: list[int], members_on_one_node: bool) -> Job:
    store, rank, world_size = private.default_store(), dist.get_rank(), dist.get_world_size()
    # The store's keys can outlive a restart, a process group and a script.
    generation = int(setting("TORCHELASTIC_RESTART_COUNT") or 0)
    turn = store.add(f"gradsync/restart{generation}/turns/{rank}", 1)
    key = f"gradsync/restart{generation}/job{turn}"

    if rank == min(ranks) and store.add(f"{key}/leaders", 1) == 1:
        one_node = members_on_one_node and (
            len(ranks) == world_size or setting("LOCAL_WORLD_SIZE") == str(world_size)
        )
        name = setting("GRADSYNC_JOB")
        if not name or turn > 1 or setting(_job.LAUNCHED_RANKS):
            name = _job.unique_name(name or sys.argv[0])
        try:
            address, token = setting("GRADSYNC_COORDINATOR"), ""
            if not address:
                own = _own_coordinator(one_node)
                address = own.address(on_store_node=rank == 0 and private.store_host() is not None)
                token = own.token
            _job.publish(store, key, Job(address, name, _job.new_launch_id(), generation, token))
        except CoordinatorError as error:
            _job.publish(store, key, error)
    return _job.look_up(store, key, private.store_host() or "")
