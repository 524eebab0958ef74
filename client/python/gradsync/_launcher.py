"""`gradsync run`: torchrun, with an agent that reports to the job's coordinator."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed.launcher.api
import torch.distributed.run
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record

from gradsync import _flags, _job
from gradsync._errors import CoordinatorError
from gradsync._job import Job, OwnCoordinator, setting
from gradsync._load import native

# A rank that is frozen, or blocked inside PyTorch, cannot raise; torchrun would wait 30 s for it.
_SECONDS_TO_EXIT = 2.0
_POLL_SECONDS = 0.02


class Supervisor:
    """One node's share of a job, across restarts."""

    def __init__(self, script: str) -> None:
        self.finding: native.Finding | None = None
        self._standing_coordinator = setting("GRADSYNC_COORDINATOR")
        self._name = setting("GRADSYNC_JOB") or _job.unique_name(script)
        self._launch_id = _job.new_launch_id()
        self._generation = -1
        self._coordinator: OwnCoordinator | None = None
        self._link: native.Link | None = None
        self._running: dict[int, int] = {}  # From rank to pid.
        self.failed: list[int] = []
        """Ranks, in the order in which they were seen to fail."""

    def agree_on_job(self, group: WorkerGroup) -> Job:
        """Every node's launcher calls this before each start of its ranks."""
        self.disconnect()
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
        address = self._standing_coordinator
        if not address:
            if self._coordinator is None or self._coordinator.one_node > one_node:
                self._coordinator = OwnCoordinator(one_node)
            address = self._coordinator.address(on_store_node=True)
        return Job(address, self._name, self._launch_id, self._generation + 1)

    def watch(self, job: Job, world_size: int, pids: dict[int, int]) -> None:
        self._running, self.failed, self.finding = dict(pids), [], None
        self._link = native.Link.for_launcher(job, world_size, pids)

    def all_is_well(self) -> bool:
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
                self.failed.append(rank)
        return bool(self._running) and not self.failed and self._link.finding() is None

    def wind_down(self) -> None:
        """Gives the ranks a moment to raise. Without a finding, ending them is left to torchrun."""
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while self._running and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self.all_is_well()
        self.disconnect()
        if self.finding is not None:
            for pid in self._running.values():
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)

    def disconnect(self) -> None:
        if self._link is not None:
            self._link.close("", "")
            self.finding, self._link = self._link.finding(), None

    def close(self) -> None:
        self.disconnect()
        # Other nodes may still need it; then it ends by itself after them.
        if self._coordinator is not None and self._coordinator.one_node:
            self._coordinator.stop()


def _agent_class(supervisor: Supervisor) -> type[LocalElasticAgent]:
    class Agent(LocalElasticAgent):
        def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
            job, workers = supervisor.agree_on_job(worker_group), worker_group.workers
            os.environ.update(job.environment(workers[0].world_size))
            pids: dict[int, Any] = super()._start_workers(worker_group)
            by_rank = {worker.global_rank: pids[worker.local_rank] for worker in workers}
            supervisor.watch(job, workers[0].world_size, by_rank)
            self._wound_down = False
            return pids

        def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
            if not self._wound_down:
                if supervisor.all_is_well():
                    return RunResult(state=WorkerState.HEALTHY)
                supervisor.wind_down()
                self._wound_down = True
            result: RunResult = super()._monitor_workers(worker_group)
            # torchrun calls the earliest failure the root cause, but saw them all at once.
            culprits = supervisor.finding.ranks if supervisor.finding else []
            if first := [rank for rank in culprits + supervisor.failed if rank in result.failures]:
                earliest = min(failure.timestamp for failure in result.failures.values())
                result.failures[first[0]].timestamp = earliest - 1
            return result

    return Agent


def run(arguments: list[str]) -> int:
    sys.argv[0] = "gradsync run"
    options = _flags.parse(arguments)
    if options.run_path:  # The same script, in a process whose exit status this one can read.
        options.run_path = options.module = options.no_python = False
    bootstrap = str(Path(__file__).parent / "_site")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [bootstrap, os.getenv("PYTHONPATH")]))

    supervisor = Supervisor(options.training_script)
    launcher: Any = torch.distributed.launcher.api
    launcher.LocalElasticAgent = _agent_class(supervisor)
    try:
        native.check_settings()
        record(torch.distributed.run.run)(options)
    except ChildFailedError as error:
        print(error, file=sys.stderr)
    except (CoordinatorError, ValueError) as error:
        print(f"gradsync run: {error}", file=sys.stderr)
    else:
        if supervisor.finding is None:  # A stop in the last step leaves no call to raise from.
            return 0
    finally:
        supervisor.close()
    if (finding := supervisor.finding) is not None:
        print(f"gradsync run: stopped ({finding.kind}): {finding.summary}", file=sys.stderr)
    return 1
