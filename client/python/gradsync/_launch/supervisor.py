"""What `gradsync run` adds to torchrun's agent on each node."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Container
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from gradsync._base.launch_environment import Launch, restore_users_settings
from gradsync._base.load import native
from gradsync._base.settings import setting
from gradsync._errors import CoordinatorError
from gradsync._launch import termination
from gradsync._launch.recovery import Recovery
from gradsync._session import job_identity
from gradsync._session.job_identity import Job
from gradsync._session.launcher_connection import LauncherConnection
from gradsync._session.notifier import Notifier
from gradsync._session.own_coordinator import OwnCoordinator, shared_coordinator


class Supervisor:
    """Agrees on the job with the other nodes, reports ranks' exits, and ends a failed job's ranks.

    The first node's supervisor also runs the job's own coordinator. One supervisor lasts across all
    restarts. The agent calls `start`, `monitor` and `before_shutdown`; see `surround_agent`.
    """

    def __init__(self, script: str, recovery: Recovery | None, notifier: Notifier) -> None:
        self.finding: native.Finding | None = None
        """The finding that stopped the latest generation, set when the supervisor disconnects."""
        self.has_succeeded = False
        """All of this node's ranks have exited with 0, and no finding stopped the job."""
        self._recovery, self._notifier = recovery, notifier
        self._name = setting("GRADSYNC_JOB") or job_identity.unique_job_name(script)
        self._users_environment = dict(os.environ)
        self._launch_id = job_identity.new_launch_id()
        self._generation = -1
        self._coordinator: OwnCoordinator | None = None
        self._connection: LauncherConnection | None = None
        self._speaks_for_job = False
        self._running: dict[int, int] = {}  # From rank to pid.
        self._failed: list[int] = []  # Ranks, in the order in which they were seen to fail.
        self._signalled: set[int] = set()  # The ranks that were sent SIGTERM after a failure.
        self._directory: tempfile.TemporaryDirectory[str] | None = None

    @property
    def _client(self) -> native.CoordinatorClient | None:
        return None if self._connection is None else self._connection.client

    def start(self, group: WorkerGroup, start: Callable[[], dict[int, Any]]) -> dict[int, Any]:
        """Sets up the job and the environment, and then starts the ranks by calling `start`."""
        (job, recovery_socket), workers = self._agree_on_job(group), group.workers
        self._group, self._launch = group, self._new_launch(job, group, recovery_socket)
        self._launch.export()
        pids = start()
        self._running = {worker.global_rank: pids[worker.local_rank] for worker in workers}
        self._failed, self._signalled, self.finding = [], set(), None
        self._connection = LauncherConnection(
            job, workers[0].world_size, self._running, self._notifier
        )
        if self._recovery is not None:
            self._recovery.client = self._client
        return pids

    def monitor(
        self,
        poll: Callable[[], RunResult],
        check_health: Callable[[], RunResult],
        grace_seconds: float,
    ) -> RunResult:
        """Returns the ranks' state, after ending them if one has failed or the job is stopped.

        `poll` is torchrun's own check, which would signal the surviving ranks at once. So it is
        called only when no rank is left. Until then `check_health` is used, which ignores exits.
        """
        result = self._check(poll, check_health, grace_seconds)
        self.has_succeeded = result.state is WorkerState.SUCCEEDED and self.finding is None
        if result.is_failed() and self.finding is None and self._speaks_for_job:
            self._post_failure(result)
        if self._recovery is not None and result.state is WorkerState.HEALTHY:
            self._recovery.while_healthy()
        elif self._recovery is not None and result.is_failed():
            first = result.failures.get(self._failed[0]) if self._failed else None
            self._recovery.note_failure(self.finding, first is not None and first.exitcode < 0)
        return result

    def _post_failure(self, result: RunResult) -> None:
        """Posts a failure that has no finding, as when the coordinator has been lost."""
        ranks = ",".join(map(str, sorted(result.failures)))
        report = (
            f"These ranks on {os.uname().nodename} failed: {ranks}. Their output should say why."
        )
        self._notifier.post("error", self._name, report)

    def _check(
        self,
        poll: Callable[[], RunResult],
        check_health: Callable[[], RunResult],
        grace_seconds: float,
    ) -> RunResult:
        if self._client is not None:
            if self._collect_exits() and not self._failed and self._client.finding() is None:
                health = check_health()
                # torchrun would exit with 0 for unhealthy ranks, so they are reported as failed.
                is_stuck = health.state is WorkerState.UNHEALTHY
                return self._failure_of(self._running) if is_stuck else health
            self._signalled = termination.end_ranks(
                self._launch, grace_seconds, self._collect_exits, lambda: self._failed
            )
            self._disconnect()
        result = poll()
        if result.state is WorkerState.SUCCEEDED and self._signalled:
            # These ranks exited with 0 on SIGTERM, but the job has not finished its work.
            return self._failure_of(self._signalled)
        if result.state is WorkerState.SUCCEEDED and self._has_unnoticed_damage():
            return self._failure_of(range(self._launch.world_size))
        # torchrun reports the failure with the earliest timestamp as the root cause, but it has
        # seen all the failures at once. So backdate the failure of the rank that the finding
        # blames, or else of the rank that failed first.
        culprits = self.finding.ranks if self.finding else []
        if first := [rank for rank in culprits + self._failed if rank in result.failures]:
            earliest = min(failure.timestamp for failure in result.failures.values())
            result.failures[first[0]].timestamp = earliest - 1
        return result

    def _has_unnoticed_damage(self) -> bool:
        """Whether a stop that spoils the weights came too late for any rank here to raise it."""
        markers = [self._launch.handling_marker(worker.id) for worker in self._group.workers]
        return bool(self.finding and self.finding.spoils_weights) and not any(
            marker.exists() for marker in markers
        )

    def before_shutdown(self) -> None:
        """Tells the coordinator if torchrun is ending the ranks through no fault of theirs."""
        error = sys.exc_info()[1]
        if self._recovery is not None and error is not None:
            self._recovery.save_last()
        if self._client is None:
            return
        if isinstance(error, SignalException):
            self._client.report_shutdown(error.sigval)
        elif error is None and self._group.state is WorkerState.HEALTHY:
            # torchrun restarts healthy ranks when another node joins the job.
            self._client.report_shutdown(0)
        self._client.flush()

    def _failure_of(self, ranks: Container[int]) -> RunResult:
        """Returns a result which tells torchrun that `ranks` were ended by SIGTERM."""
        failures = {
            worker.global_rank: ProcessFailure(worker.local_rank, worker.id, -signal.SIGTERM, "")
            for worker in self._group.workers
            if worker.global_rank in ranks
        }
        return RunResult(state=WorkerState.FAILED, failures=failures)

    def _new_launch(self, job: Job, group: WorkerGroup, recovery_socket: str) -> Launch:
        self._remove_directory()
        self._directory = tempfile.TemporaryDirectory(
            prefix="gradsync-launch-", ignore_cleanup_errors=True
        )
        variables = job.environment() | (self._recovery.variables if self._recovery else {})
        return Launch(
            launcher_pid=os.getpid(),
            directory=self._directory.name,
            generation=job.generation,
            world_size=group.workers[0].world_size,
            store_port=group.master_port or 0,
            replaced={
                name: (value, self._users_environment.get(name))
                for name, value in variables.items()
            },
            recovery_socket=recovery_socket,
        )

    def _remove_directory(self) -> None:
        if self._directory is not None:
            self._directory.cleanup()

    def _agree_on_job(self, group: WorkerGroup) -> tuple[Job, str]:
        """Returns the job that the first node publishes, and this node's socket for snapshots.

        All nodes call this at each start.
        """
        self._disconnect()
        if self._generation >= 0:  # The last launch has put its own coordinator in the environment.
            restore_users_settings()
        nodes, store = group.group_world_size, group.store
        assert nodes is not None and store is not None
        # The store may outlive a restart, so each round needs a new key. Every node adds one to the
        # counter in each round, which gives the round's number.
        key = f"gradsync/round{(store.add('gradsync/arrivals', 1) - 1) // nodes}"
        recovery_socket = self._recovery.start(group, key) if self._recovery else ""
        if group.group_rank == 0:
            try:
                job_identity.publish(store, key, self._next_generation(one_node=nodes == 1))
            except CoordinatorError as error:
                job_identity.publish(store, key, error)
        job = job_identity.look_up(store, key, group.master_addr or "")
        self._name, self._launch_id, self._generation = job.name, job.launch_id, job.generation
        return job, recovery_socket

    def _next_generation(self, one_node: bool) -> Job:
        """Returns the job for the next start of the ranks, and starts a coordinator if need be."""
        address, token = "" if self._coordinator else shared_coordinator(), ""
        if not address:
            # A coordinator that listens only on loopback is replaced once the job has more nodes.
            if self._coordinator is None or self._coordinator.one_node > one_node:
                self._coordinator = OwnCoordinator(one_node)
            address, token = self._coordinator.address(on_store_node=True), self._coordinator.token
        return Job(address, self._name, self._launch_id, self._generation + 1, one_node, token)

    def _collect_exits(self) -> dict[int, int]:
        """Reports the ranks that have exited, and returns the pids of the others."""
        assert self._client is not None
        for rank, pid in list(self._running.items()):
            # WNOWAIT leaves the exit status for torchrun to collect.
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
        if self._connection is not None:
            ranks = [worker.global_rank for worker in self._group.workers]
            self._speaks_for_job = self._connection.speaks_for_job(ranks)
            self.finding, self._connection = self._connection.close(), None

    def close(self) -> None:
        self._disconnect()
        self._remove_directory()
        # With several nodes, the others may still need the coordinator. It exits by itself once
        # they have disconnected.
        if self._coordinator is not None and self._coordinator.one_node:
            self._coordinator.stop()
