"""Ranks that all hang, and ranks that wait for their DataLoaders."""

import os
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.findings import Findings, assert_stopped, only_warning, train
from support.harness import all_reports, try_ranks, wait_for
from support.oracle import mlp, plain_step
from torch.utils.data import DataLoader

import gradsync


def hang_everywhere(rank):
    findings = Findings()
    train(3)
    findings.next("stall")


def test_hang_of_all_ranks_is_shown_with_their_stack():
    outcomes = try_ranks(hang_everywhere, 2, env={"GRADSYNC_STALL_WARNING": "1500ms"})
    text = only_warning(outcomes, "stall")
    assert "no rank has made progress" in text and text.count("in hang_everywhere") == 1


def block_a_callback(rank):
    is_blocked, stalled = threading.Event(), threading.Event()
    gradsync.on_finding(lambda _: (is_blocked.set(), stalled.wait()))
    model = train(0)
    torch.nn.DataParallel(mlp())
    is_blocked.wait()
    client = model._gradsync.session.client
    try:
        while rank == 1 and client.finding() is None:
            next(iter(DataLoader(Stuck(client))))
        plain_step(model, rank, 0)
    finally:
        stalled.set()


class Stuck(torch.utils.data.Dataset):
    def __init__(self, client):
        self.client = client

    def __len__(self):
        return 1

    def __getitem__(self, index):
        while self.client.finding() is None:
            threading.Event().wait(0.05)
        return 0


def test_python_gives_its_stack_while_a_callback_is_slow():
    """Only the thread that holds the GIL can tell that the rank is inside a DataLoader."""
    outcomes = try_ranks(block_a_callback, 2, env={"GRADSYNC_TIMEOUT": "4"})
    assert_stopped(outcomes, gradsync.StallError, 1, "from its DataLoader")


def read_frames(batch):
    Path(f"{os.environ['SCRATCH']}/worker{os.getpid()}").touch()
    wait_for(Path(os.environ["SCRATCH"], "warned").exists)
    return batch


def wait_for_a_worker(rank, start_method):
    gradsync.on_finding(lambda _: Path(os.environ["SCRATCH"], "warned").touch())
    model = train(3)
    options = {"multiprocessing_context": start_method, "worker_init_fn": str}
    loader = DataLoader([0], num_workers=1, collate_fn=read_frames, **options)
    batches = iter(loader) if rank == 1 else None
    assert loader.worker_init_fn is str
    wait_for(lambda: list(Path(os.environ["SCRATCH"]).glob("worker*")))
    if rank == 1:
        next(batches)
    plain_step(model, rank, 0)


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_stall_in_a_loader_shows_the_worker_and_its_stack(tmp_path, start_method):
    env = {"GRADSYNC_STALL_WARNING": "4", "SCRATCH": str(tmp_path)}
    text = only_warning(try_ranks(wait_for_a_worker, 2, start_method, env=env), "stall")
    (worker,) = tmp_path.glob("worker*")
    frames = text.partition(f"its DataLoader's worker (pid {worker.name[6:]}):")[2]
    assert "in read_frames" in frames and "waiting for a batch from its DataLoader" in frames


def load_slowly(batch):
    time.sleep(0.1)
    return batch


def lag_behind_an_equally_slow_loader(rank):
    """Rank 0's loader has its batches ready for good, after one long wait for rank 1."""
    model, seen = train(0), []
    gradsync.on_finding(seen.append)
    loader = DataLoader(range(10**6), num_workers=1, collate_fn=load_slowly)
    batches = iter(loader) if rank == 0 else None
    time.sleep(0.3)
    for _ in batches or loader:
        plain_step(model, rank, 0)
        dist.all_reduce(count := torch.tensor(len(seen)), dist.ReduceOp.MIN)
        if count:
            break
    return seen[0]


def test_job_whose_loaders_are_all_slow_blames_no_rank():
    outcomes = try_ranks(lag_behind_an_equally_slow_loader, 2)
    finding = outcomes[0].value
    assert "bound by its input" in finding.summary and not finding.ranks
    assert not [line for line in all_reports(outcomes) if "warning" in line]
