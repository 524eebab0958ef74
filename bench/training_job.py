"""A data-parallel job that trains one step at a time, when it is told to.

Each job has processes of its own. gradsync hooks into autograd and `torch.distributed`, and stock
DDP would pay for those hooks if the two shared a process.
"""

import ctypes
import gc
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bucket_trace import BucketTrace
from namespaces import Host
from one_host import claim_device
from workloads import WORKLOADS

NO_SYNC, DDP, GRADSYNC = "no sync", "DDP", "gradsync"
FSDP, WATCHED_FSDP = "FSDP2", "FSDP2 under gradsync"
_SECONDS_TO_EXIT = 30
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class RankFailedError(RuntimeError):
    pass


@dataclass(frozen=True)
class Setup:
    """What the jobs of one comparison share."""

    workload: str
    device: str = "cpu"
    ranks: int = 2
    hosts: Sequence[Host] = ()
    """A network namespace for each rank. If empty, the ranks share this host's network."""
    env: dict[str, str] = field(default_factory=dict)
    moves_nothing: bool = False
    """Wrap on the test double in idle_backend.py."""
    keeps_freed_memory: bool = True
    """Otherwise each job pays for as many page faults as its heap's layout happens to cause."""


def kibibytes(pid: int, name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


class Rank:
    """Its public methods are what `Job.ask` can call."""

    def __init__(self, wrapper: str, rank: int, setup: Setup, store: Path) -> None:
        self._wrapper, self._rank, self._setup = wrapper, rank, setup
        torch.set_num_threads(1)
        if setup.keeps_freed_memory:
            for option, value in {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}.items():
                ctypes.CDLL(None).mallopt(option, value)
        self._device = claim_device(setup.device, rank, setup.ranks)
        os.environ.update(setup.env, GRADSYNC_SUMMARY="0")
        if setup.hosts:
            setup.hosts[rank].enter()
        backend = "nccl" if setup.device == "cuda" else "gloo"
        dist.init_process_group(backend, store.as_uri(), rank=rank, world_size=setup.ranks)
        self._group = None
        if setup.moves_nothing:
            import idle_backend

            self._group = idle_backend.new_group()

    def wrap(self, options: dict[str, Any], workload: str = "") -> None:
        """Starts again, from weights that all jobs share."""
        self._module = self._model = self._optimizer = None
        gc.collect()
        options = {**options, "process_group": self._group}
        torch.manual_seed(0)
        self._module = self._model = WORKLOADS[workload or self._setup.workload]().to(self._device)
        if self._wrapper == GRADSYNC:
            import gradsync

            self._model = gradsync.DistributedDataParallel(self._module, **options)
        elif self._wrapper == DDP:
            self._model = nn.parallel.DistributedDataParallel(self._module, **options)
        elif self._wrapper in (FSDP, WATCHED_FSDP):
            self._shard()
        self._optimizer = torch.optim.SGD(self._module.parameters(), lr=1e-4)
        torch.manual_seed(self._rank)

    def _shard(self) -> None:
        """Makes each layer a unit of FSDP2, and the rest of the model another."""
        from torch.distributed.fsdp import fully_shard

        if self._wrapper == WATCHED_FSDP:
            from gradsync._launch.install_in_rank import replace_stock_class
            from gradsync._session import rendezvous
            from gradsync._watch import hooks

            replace_stock_class()
            rendezvous.session_for(dist.group.WORLD, list(range(self._setup.ranks)), self._device)
            hooks.install()
        mesh = dist.init_device_mesh(self._device.type, (self._setup.ranks,))
        layers = next(each for each in self._module.modules() if isinstance(each, nn.ModuleList))
        for module in (*layers, self._module):
            fully_shard(module, mesh=mesh)

    def describe(self) -> tuple[int, int, str]:
        """The number of parameters, that of their elements, and which go unused."""
        parameters = list(self._module.parameters())
        return len(parameters), sum(map(torch.numel, parameters)), self._module.unused

    def timed_step(self, step: int) -> float:
        """Seconds for forward, backward and the optimizer. `step` seeds the batch and dropout."""
        torch.manual_seed(step * self._setup.ranks + self._rank)
        batch = self._module.batch(self._device)
        synchronize = torch.get_device_module(self._device).synchronize
        dist.all_reduce(torch.zeros(1, device=self._device))  # Lines the ranks up.
        synchronize()
        began = time.perf_counter()
        self._optimizer.zero_grad()
        self._model(*batch).backward()
        self._optimizer.step()
        synchronize()
        return time.perf_counter() - began

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self._optimizer.zero_grad()
            self._model(*self._module.batch(self._device)).backward()
            self._optimizer.step()

    def small_collective_seconds(self, name: str, calls: int) -> float:
        """The time of one blocking `all_reduce` of one element, or of one `barrier`."""
        call, arguments = getattr(dist, name), [torch.zeros(1)] * (name != "barrier")
        dist.barrier()
        began = time.perf_counter()
        for _ in range(calls):
            call(*arguments)
        return (time.perf_counter() - began) / calls

    def host_seconds(self, steps: int) -> tuple[float, float]:
        """The time of a forward and backward, and the CPU time that this thread spends in them."""
        batch = self._module.batch(self._device)
        dist.barrier()
        began = time.perf_counter(), time.thread_time()
        for _ in range(steps):
            self._optimizer.zero_grad()
            self._model(*batch).backward()
        return (time.perf_counter() - began[0]) / steps, (time.thread_time() - began[1]) / steps

    def timed_synchronisation(self, steps: int, env: dict[str, str], store: Path) -> float:
        """Seconds for each of `steps` that average the last gradients again, computing nothing.

        It is a new job, under `env`, in the same processes and memory.
        """
        dist.destroy_process_group()
        os.environ.update(env)
        dist.init_process_group(
            "gloo", store.as_uri(), rank=self._rank, world_size=self._setup.ranks
        )
        self._model = type(self._model)(self._module)
        smallest = min(self._module.parameters(), key=torch.numel)
        self._module.forward = lambda: smallest.sum() * 0
        began = time.perf_counter()
        for _ in range(steps):
            for tracked in self._model._gradsync.tracked:
                tracked.used = False
            loss = self._model()
            for tracked in self._model._gradsync.tracked:
                tracked.used = True
            loss.backward()
        del self._module.forward
        return (time.perf_counter() - began) / steps

    def watch(self, is_on: bool) -> None:
        """Turns the checks of watched models on or off. Those of collectives stay on."""
        from gradsync._watch import watcher

        watcher._has_given_up = not is_on

    def memory(self, name: str) -> int:
        """Returns the field `name` of this process's memory figures in /proc, in KiB."""
        return kibibytes(os.getpid(), name)

    def plan_version(self) -> int:
        return self._model._gradsync.reducer.plan_version

    def last_trace(self) -> BucketTrace:
        return BucketTrace(*self._model._gradsync.reducer.last_trace())

    def save_gradients(self, stem: Path) -> str:
        """Takes one step from the initial weights. Returns the file."""
        torch.manual_seed(0)
        self._module.load_state_dict(WORKLOADS[self._setup.workload]().state_dict())
        self.timed_step(0)
        path, named = f"{stem}.{self._rank}", self._module.named_parameters()
        torch.save({name: p.grad.cpu() for name, p in named if p.grad is not None}, path)
        return path


def _serve(pipe: Connection, wrapper: str, rank: int, setup: Setup, store: Path) -> None:
    trainer = Rank(wrapper, rank, setup, store)
    for method, arguments in iter(pipe.recv, None):
        pipe.send(getattr(trainer, method)(*arguments))
    dist.destroy_process_group()


class Job:
    def __init__(self, wrapper: str, pipes: list[Connection]) -> None:
        self.wrapper, self._pipes = wrapper, pipes

    def ask(self, method: str, *arguments: object) -> list[Any]:
        """Calls a method of `Rank` on every rank, and returns the results by rank."""
        results: dict[Any, Any] = {}
        try:
            for pipe in self._pipes:
                pipe.send((method, arguments))
            while pending := [pipe for pipe in self._pipes if pipe not in results]:
                results.update((pipe, pipe.recv()) for pipe in wait(pending))
        except (EOFError, ConnectionError):
            raise RankFailedError(f"a rank of the {self.wrapper} job ended in {method}") from None
        return [results[pipe] for pipe in self._pipes]

    def time_step(self, step: int) -> float:
        """A step lasts as long as its slowest rank."""
        return max(self.ask("timed_step", step))


@contextmanager
def running_job(wrapper: str, setup: Setup, options: dict[str, Any] | None = None) -> Iterator[Job]:
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for rank in range(setup.ranks):
                ours, theirs = context.Pipe()
                arguments = theirs, wrapper, rank, setup, Path(scratch, "store")
                processes.append(context.Process(target=_serve, args=arguments))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            job = Job(wrapper, pipes)
            job.ask("wrap", options or {})
            yield job
            for pipe in pipes:
                pipe.send(None)
            for process in processes:
                process.join(_SECONDS_TO_EXIT)
                if process.exitcode != 0:
                    raise RankFailedError(f"a rank of the {wrapper} job did not exit cleanly")
        finally:
            for process in processes:
                process.kill()
                process.join()
