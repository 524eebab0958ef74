"""One node's share of a job under `gradsync run`: its coordinator, and its ranks' ends."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState

from gradsync import _job
from gradsync._errors import CoordinatorError
from gradsync._job import Job, OwnCoordinator
from gradsync._load import native
from gradsync._settings import setting

# A rank that is frozen, or blocked inside PyTorch, cannot raise; torchrun would wait 30 s for it.
_SECONDS_TO_EXIT = 2.0
_POLL_SECONDS = 0.02


class Supervisor:
    """Lasts across restarts."""

    def __init__(self, script: str) -> None:
        self.finding: native.Finding | None = None
        self._standing_coordinator = setting("GRADSYNC_COORDINATOR")
        self._name = setting("GRADSYNC_JOB") or _job.unique_name(script)
        self._launch_id = _job.new_launch_id()
        self._generation = -1
        self._coordinator: OwnCoordinator | None = None
        self._link: native.Link | None = None
        self._running: dict[int, int] = {}  # From rank to pid.
        self._failed: list[int] = []  # Ranks, in the order in which they were seen to fail.

    def start(self, group: WorkerGroup, start: Callable[[], dict[int, Any]]) -> dict[int, Any]:
        """Goes round torchrun's start of the ranks."""
        job, workers = self._agree_on_job(group), group.workers
        os.environ.update(job.environment(workers[0].world_size))
        pids = start()
        self._running = {worker.global_rank: pids[worker.local_rank] for worker in workers}
        self._failed, self.finding = [], None
        self._link = native.Link.for_launcher(job, workers[0].world_size, self._running)
        return pids

    def monitor(self, poll: Callable[[], RunResult]) -> RunResult:
        """Goes round torchrun's look at the ranks."""
        if self._link is not None:
            if self._all_is_well():
                return RunResult(state=WorkerState.HEALTHY)
            self._wind_down()
        result = poll()
        # torchrun calls the earliest failure the root cause, but saw them all at once.
        culprits = self.finding.ranks if self.finding else []
        if first := [rank for rank in culprits + self._failed if rank in result.failures]:
            earliest = min(failure.timestamp for failure in result.failures.values())
            result.failures[first[0]].timestamp = earliest - 1
        return result

    def _agree_on_job(self, group: WorkerGroup) -> Job:
        """Every node's launcher calls this before each start of its ranks."""
        self._disconnect()
        nodes, store = group.group_world_size, group.store
        assert nodes is not None and store is not None
        # A store that outlives a restart keeps its keys, so each round needs one of its own.
        key = f"gradsync/round{(store.add('gradsync/arrivals', 1) - 1) // nodes}"
        if group.group_rank == 0:
            try:
                _job.publish(store, key, self._next_generation(one_node=nodes == 1))
            except CoordinatorError as error:
                _job.publish(store, key, error)
        job = _job.look_up(store, key, group.master_addr or "")
        self._name, self._launch_id, self._generation = job.name, job.launch_id, job.generation
        return job

    def _next_generation(self, one_node: bool) -> Job:
        address, token = self._standing_coordinator, ""
        if not address:
            if self._coordinator is None or self._coordinator.one_node > one_node:
                self._coordinator = OwnCoordinator(one_node)
            address, token = self._coordinator.address(on_store_node=True), self._coordinator.token
        return Job(address, self._name, self._launch_id, self._generation + 1, token)

    def _all_is_well(self) -> bool:
        """False once the ranks have all ended, one has failed, or the job has been stopped."""
        assert self._link is not None
        for rank, pid in list(self._running.items()):
            # Leaves the status for torchrun to collect.
            status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if status is None:
                continue
            del self._running[rank]
            if status.si_code == os.CLD_EXITED:
                self._link.report_exit(rank, status.si_status, 0)
            else:
                self._link.report_exit(rank, 0, status.si_status)
            if status.si_status != 0:
                self._failed.append(rank)
        return bool(self._running) and not self._failed and self._link.finding() is None

    def _wind_down(self) -> None:
        """Gives the ranks a moment to raise. Without a finding, ending them is left to torchrun."""
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while self._running and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self._all_is_well()
        self._disconnect()
        if self.finding is not None:
            for pid in self._running.values():
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)

    def _disconnect(self) -> None:
        if self._link is not None:
            self._link.close("", "")
            self.finding, self._link = self._link.finding(), None

    def close(self) -> None:
        self._disconnect()
        # Other nodes may still need it; then it ends by itself after them.
        if self._coordinator is not None and self._coordinator.one_node:
            self._coordinator.stop()
