"""One node's share of a job under `gradsync run`: its coordinator, and its ranks' ends."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Container
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from gradsync._base.launch_environment import Launch
from gradsync._base.load import native
from gradsync._base.settings import setting
from gradsync._errors import CoordinatorError
from gradsync._launch import termination
from gradsync._session import job_identity
from gradsync._session.job_identity import Job
from gradsync._session.own_coordinator import OwnCoordinator


class Supervisor:
    """Lasts across restarts."""

    def __init__(self, script: str) -> None:
        self.finding: native.Finding | None = None
        self._standing_coordinator = setting("GRADSYNC_COORDINATOR")
        self._name = setting("GRADSYNC_JOB") or job_identity.unique_job_name(script)
        self._users_environment = dict(os.environ)
        self._launch_id = job_identity.new_launch_id()
        self._generation = -1
        self._coordinator: OwnCoordinator | None = None
        self._client: native.CoordinatorClient | None = None
        self._running: dict[int, int] = {}  # From rank to pid.
        self._failed: list[int] = []  # Ranks, in the order in which they were seen to fail.
        self._signalled: set[int] = set()  # The ranks that were sent SIGTERM after a failure.
        self._directory: tempfile.TemporaryDirectory[str] | None = None

    def start(self, group: WorkerGroup, start: Callable[[], dict[int, Any]]) -> dict[int, Any]:
        """Goes round torchrun's start of the ranks."""
        job, workers = self._agree_on_job(group), group.workers
        self._group, self._launch = group, self._new_launch(job, group)
        self._launch.export()
        pids = start()
        self._running = {worker.global_rank: pids[worker.local_rank] for worker in workers}
        self._failed, self._signalled, self.finding = [], set(), None
        self._client = native.CoordinatorClient.for_launcher(
            job, workers[0].world_size, self._running
        )
        return pids

    def monitor(
        self,
        poll: Callable[[], RunResult],
        check_health: Callable[[], RunResult],
        grace_seconds: float,
    ) -> RunResult:
        """Takes the place of torchrun's look at the ranks, which is `poll`.

        `check_health` is that look without the part that collects exits and signals the survivors.
        """
        if self._client is not None:
            if self._collect_exits() and not self._failed and self._client.finding() is None:
                health = check_health()
                is_stuck = health.state is WorkerState.UNHEALTHY  # For which torchrun exits with 0.
                return self._failure_of(self._running) if is_stuck else health
            self._signalled = termination.end_ranks(
                self._launch, grace_seconds, self._collect_exits, lambda: self._failed
            )
            self._disconnect()
        result = poll()
        if result.state is WorkerState.SUCCEEDED and self._signalled:
            # They saved and exited with 0 when told to end, but have not finished their work.
            return self._failure_of(self._signalled)
        # torchrun calls the earliest failure the root cause, but saw them all at once.
        culprits = self.finding.ranks if self.finding else []
        if first := [rank for rank in culprits + self._failed if rank in result.failures]:
            earliest = min(failure.timestamp for failure in result.failures.values())
            result.failures[first[0]].timestamp = earliest - 1
        return result

    def before_shutdown(self) -> None:
        """torchrun is about to end the ranks. Tells the coordinator if they are not the reason."""
        if self._client is None:
            return
        if isinstance(error := sys.exc_info()[1], SignalException):
            self._client.report_shutdown(error.sigval)
        elif error is None and self._group.state is WorkerState.HEALTHY:  # A node has come.
            self._client.report_shutdown(0)
        self._client.flush()

    def _failure_of(self, ranks: Container[int]) -> RunResult:
        failures = {
            worker.global_rank: ProcessFailure(worker.local_rank, worker.id, -signal.SIGTERM, "")
            for worker in self._group.workers
            if worker.global_rank in ranks
        }
        return RunResult(state=WorkerState.FAILED, failures=failures)

    def _new_launch(self, job: Job, group: WorkerGroup) -> Launch:
        self._remove_directory()
        self._directory = tempfile.TemporaryDirectory(
            prefix="gradsync-launch-", ignore_cleanup_errors=True
        )
        return Launch(
            launcher_pid=os.getpid(),
            directory=self._directory.name,
            generation=job.generation,
            world_size=group.workers[0].world_size,
            store_port=group.master_port or 0,
            replaced={
                name: (value, self._users_environment.get(name))
                for name, value in job.environment().items()
            },
        )

    def _remove_directory(self) -> None:
        if self._directory is not None:
            self._directory.cleanup()

    def _agree_on_job(self, group: WorkerGroup) -> Job:
        """Every node's launcher calls this before each start of its ranks."""
        self._disconnect()
        nodes, store = group.group_world_size, group.store
        assert nodes is not None and store is not None
        # A store that outlives a restart keeps its keys, so each round needs one of its own.
        key = f"gradsync/round{(store.add('gradsync/arrivals', 1) - 1) // nodes}"
        if group.group_rank == 0:
            try:
                job_identity.publish(store, key, self._next_generation(one_node=nodes == 1))
            except CoordinatorError as error:
                job_identity.publish(store, key, error)
        job = job_identity.look_up(store, key, group.master_addr or "")
        self._name, self._launch_id, self._generation = job.name, job.launch_id, job.generation
        return job

    def _next_generation(self, one_node: bool) -> Job:
        address, token = self._standing_coordinator, ""
        if not address:
            if self._coordinator is None or self._coordinator.one_node > one_node:
                self._coordinator = OwnCoordinator(one_node)
            address, token = self._coordinator.address(on_store_node=True), self._coordinator.token
        return Job(address, self._name, self._launch_id, self._generation + 1, token)

    def _collect_exits(self) -> dict[int, int]:
        """Reports the ranks that have exited, and returns the pids of the others."""
        assert self._client is not None
        for rank, pid in list(self._running.items()):
            # Leaves the status for torchrun to collect.
            status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if status is None:
                continue
            del self._running[rank]
            if status.si_code == os.CLD_EXITED:
                self._client.report_exit(rank, status.si_status, 0)
            else:
                self._client.report_exit(rank, 0, status.si_status)
            if status.si_status != 0:
                self._failed.append(rank)
        return self._running

    def _disconnect(self) -> None:
        if self._client is not None:
            self._client.close("", "")
            self.finding, self._client = self._client.finding(), None

    def close(self) -> None:
        self._disconnect()
        self._remove_directory()
        # Other nodes may still need it; then it ends by itself after them.
        if self._coordinator is not None and self._coordinator.one_node:
            self._coordinator.stop()
