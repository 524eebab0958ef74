"""A data-parallel job that trains DistilBERT one step at a time, when it is told to.

Each job has processes of its own. gradsync hooks into autograd and `torch.distributed`, and stock
DDP would pay for those hooks if the two shared a process.
"""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bucket_trace import BucketTrace
from one_host import claim_device

NO_SYNC, DDP, GRADSYNC = "no sync", "DDP", "gradsync"
_SECONDS_TO_EXIT = 30


class RankFailedError(RuntimeError):
    pass


@dataclass(frozen=True)
class Workload:
    device: str
    ranks: int
    threads: int
    layers: int
    batch: int
    length: int


class Rank:
    """Its public methods are what `Job.ask` can call."""

    def __init__(self, variant: str, rank: int, workload: Workload, store: Path) -> None:
        self._rank, self._workload = rank, workload
        torch.set_num_threads(workload.threads)
        self._device = claim_device(workload.device, rank, workload.ranks)
        backend = "nccl" if workload.device == "cuda" else "gloo"
        dist.init_process_group(backend, store.as_uri(), rank=rank, world_size=workload.ranks)
        self._module = self._initial_module().to(self._device)
        self._model = _wrap(variant, self._module)
        self._optimizer = torch.optim.SGD(self._module.parameters(), lr=1e-4)

    def _initial_module(self) -> nn.Module:
        import transformers  # Takes seconds, and only the ranks need it.

        torch.manual_seed(0)
        config = transformers.DistilBertConfig(n_layers=self._workload.layers)
        return transformers.DistilBertForSequenceClassification(config)

    def size(self) -> tuple[int, int]:
        """The number of parameters, and of their elements."""
        parameters = list(self._module.parameters())
        return len(parameters), sum(parameter.numel() for parameter in parameters)

    def timed_step(self, step: int) -> float:
        """Seconds for forward, backward and the optimizer. `step` seeds the batch and dropout."""
        torch.manual_seed(step * self._workload.ranks + self._rank)
        shape = self._workload.batch, self._workload.length
        tokens = torch.randint(self._module.config.vocab_size, shape, device=self._device)
        labels = torch.randint(2, shape[:1], device=self._device)
        synchronize = torch.get_device_module(self._device).synchronize
        dist.all_reduce(torch.zeros(1, device=self._device))  # Lines the ranks up.
        synchronize()
        began = time.perf_counter()
        self._optimizer.zero_grad()
        self._model(input_ids=tokens, labels=labels).loss.backward()
        self._optimizer.step()
        synchronize()
        return time.perf_counter() - began

    def plan_version(self) -> int:
        return self._model._gradsync.reducer.plan_version

    def last_trace(self) -> BucketTrace:
        return BucketTrace(*self._model._gradsync.reducer.last_trace())

    def save_gradients(self, stem: Path) -> str:
        """Takes one step from the initial weights, which all jobs share. Returns the file."""
        self._module.load_state_dict(self._initial_module().state_dict())
        self.timed_step(0)
        path = f"{stem}.{self._rank}"
        torch.save({name: p.grad.cpu() for name, p in self._module.named_parameters()}, path)
        return path


def _wrap(variant: str, module: nn.Module) -> nn.Module:
    if variant == GRADSYNC:
        import gradsync

        return gradsync.DistributedDataParallel(module)
    return nn.parallel.DistributedDataParallel(module) if variant == DDP else module


def _serve(pipe: Connection, variant: str, rank: int, workload: Workload, store: Path) -> None:
    trainer = Rank(variant, rank, workload, store)
    for method, arguments in iter(pipe.recv, None):
        pipe.send(getattr(trainer, method)(*arguments))
    dist.destroy_process_group()


class Job:
    def __init__(self, variant: str, pipes: list[Connection]) -> None:
        self._variant, self._pipes = variant, pipes

    def ask(self, method: str, *arguments: object) -> list[Any]:
        """Calls a method of `Rank` on every rank, and returns the results by rank."""
        results: dict[Any, Any] = {}
        try:
            for pipe in self._pipes:
                pipe.send((method, arguments))
            while pending := [pipe for pipe in self._pipes if pipe not in results]:
                results.update((pipe, pipe.recv()) for pipe in wait(pending))
        except (EOFError, ConnectionError):
            raise RankFailedError(f"a rank of the {self._variant} job ended in {method}") from None
        return [results[pipe] for pipe in self._pipes]


@contextmanager
def running_job(variant: str, workload: Workload, scratch: Path) -> Iterator[Job]:
    context = multiprocessing.get_context("spawn")
    store = scratch / f"store-{variant.replace(' ', '-')}"
    pipes, processes = [], []
    try:
        for rank in range(workload.ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, variant, rank, workload, store))
            process.start()
            theirs.close()
            pipes.append(ours)
            processes.append(process)
        yield Job(variant, pipes)
        for pipe in pipes:
            pipe.send(None)
        for process in processes:
            process.join(_SECONDS_TO_EXIT)
            if process.exitcode != 0:
                raise RankFailedError(f"a rank of the {variant} job did not exit cleanly")
    finally:
        for process in processes:
            process.kill()
            process.join()
