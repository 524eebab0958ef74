"""A job trains on, and still refuses what is wrong, whatever has become of its coordinator."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count

import pytest
import torch
import torch.distributed as dist
from support.findings import train
from support.harness import (
    PATIENCE,
    all_reports,
    free_port,
    launch,
    reports,
    run_ranks,
    status,
    try_ranks,
    wait_for,
    write_script,
)
from support.oracle import Branches, data, mlp, plain_step, seeded
from torch import nn

import gradsync
from gradsync import DistributedDataParallel as DDP


def lose_coordinator(rank, pid, number=signal.SIGKILL):
    dist.barrier()
    if rank == 0:
        os.kill(pid, number)
    dist.barrier()


def train_through(rank, pid, number):
    model = DDP(seeded(Branches))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(30):
        if step == 10 and pid:
            lose_coordinator(rank, pid, number)
        if step == 20:  # A group, and so a parent, that the ranks have not had before.
            model = DDP(model.module, process_group=dist.new_group([0, 1, 2]))
            dist.barrier(dist.new_group([1, 2]))
        optimizer.zero_grad()
        loss = model(data((3, 4), rank, step), [0, 1] if rank else [0]).square().mean()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach(), async_op=step % 2 == 0)
    if pid and rank == 0:
        wait_for(lambda: "is away" in open("stderr0").read())  # noqa: SIM115
    dist.barrier()
    return [p.detach().numpy().tobytes() for p in model.parameters()]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_job_trains_to_the_same_bits_and_says_so_once(daemon, number):
    try:
        outcomes = try_ranks(train_through, 3, daemon.process.pid, number, env=daemon.env)
    finally:
        daemon.kill()
    assert [outcome.value for outcome in outcomes] == run_ranks(train_through, 3, 0, 0), outcomes
    (warning,) = all_reports(outcomes)
    assert f"the coordinator at {daemon.address} is away" in warning


def train_in_three_parts(rank, store_path):
    store, model = dist.FileStore(store_path, -1), train(0)
    for part in range(3):
        for step in range(10):
            plain_step(model, rank, step)
        store.set(f"trained {part} {rank}", "")
        store.get(f"go on {part}")


def test_empty_coordinator_shows_the_true_steps_and_the_gap(daemon, tmp_path):
    path = str(tmp_path / "store")
    store = dist.FileStore(path, -1)

    def job_with(steps):
        jobs = status(daemon.address)["coordinators"][0]["jobs"]
        return next((j for j in jobs if [int(r["steps"]) for r in j["ranks"]] == [steps] * 2), None)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(try_ranks, train_in_three_parts, 2, path, env=daemon.env)
        for part, meanwhile in enumerate([daemon.kill, daemon.start, lambda: None]):
            store.wait([f"trained {part} {rank}" for rank in (0, 1)], timedelta(seconds=PATIENCE))
            meanwhile()
            job = part and wait_for(lambda: job_with(10 * (part + 1)))  # noqa: B023
            store.set(f"go on {part}", "")
        assert [outcome.exit_code for outcome in running.result()] == [0, 0]
    assert job["gaps"] == [{"first_step": "0", "steps": "20"}]
    assert int(job["sets"][0]["steps"]) == 30
    assert "gap in the record: 20 steps from step 0" in daemon.ctl("status")


def go_wrong(rank, pid, fault):
    model, is_odd = train(3), rank == 1
    lose_coordinator(rank, pid)
    if fault == "size":
        tensor = torch.ones(5 if is_odd else 4)
        try:
            dist.all_reduce(tensor)
        finally:
            assert tensor.eq(1).all(), "data has moved"
    elif fault == "model":
        DDP(nn.Linear(2, 3 if is_odd else 2))
    elif fault == "NaN":
        (model(data((3, 4), rank, 0)).sum() * (torch.nan if is_odd else 1)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    elif is_odd and fault == "death":
        os.kill(os.getpid(), signal.SIGKILL)
    elif is_odd and fault == "stall":
        wait_for(model._gradsync.session.client.finding)
    elif is_odd and fault == "operation":
        dist.barrier()
    elif is_odd:
        return
    plain_step(model, rank, 0)


@pytest.mark.parametrize(
    ("fault", "error_type", "phrase"),
    [
        ("size", gradsync.OperationMismatchError, "all_reduce (sum) of float32 ["),
        ("operation", gradsync.OperationMismatchError, "ranks 0-1 do not match"),
        ("model", gradsync.ModelMismatchError, "models of ranks 0-1 differ"),
        ("NaN", gradsync.NonFiniteError, "before the optimizer applied it"),
        ("death", gradsync.RankDiedError, "rank 1 closed its connections"),
        ("end", gradsync.RankLeftError, "rank 1 finished"),
        ("stall", gradsync.StallError, "has waited"),
    ],
)
def test_fault_still_stops_every_rank(daemon, fault, error_type, phrase):
    env = {**daemon.env, **({"GRADSYNC_TIMEOUT": "8s"} if fault == "stall" else {})}
    outcomes = try_ranks(go_wrong, 3, daemon.process.pid, fault, env=env)
    daemon.kill()
    for rank in (0, 2) if fault in ("death", "end") else (0, 1, 2):
        error = outcomes[rank].error
        assert type(error) is error_type and phrase in str(error), outcomes[rank]
    assert len([line for line in all_reports(outcomes) if "] error" in line]) == 1


def train_until_stopped(rank):
    model, own_pace = DDP(mlp()), 0.002 * rank
    with pytest.raises(gradsync.AbortedError):
        for step in count():
            plain_step(model, rank, step)
            time.sleep(own_pace)
    return step


def test_operators_stop_reaches_all_ranks_at_the_same_step(daemon):
    env = {**daemon.env, "GRADSYNC_JOB": "endless", "GRADSYNC_ON_FINDING": "straggler=ignore"}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(try_ranks, train_until_stopped, 3, env=env)
        wait_for(lambda: any(int(job["steps"]) > 20 for job in daemon.jobs()))
        daemon.ctl("abort", "endless")
        (step,) = {outcome.value for outcome in running.result()}
    assert step > 20


TRAIN = """
import torch.distributed as dist
from support.oracle import Twins, mlp

dist.init_process_group("gloo")
Twins(mlp).train()
"""


@pytest.mark.parametrize("launcher", [("gradsync", "run"), ("torchrun",)], ids=" ".join)
def test_job_starts_its_own_coordinator_if_the_shared_one_is_unreachable(tmp_path, launcher):
    address = f"127.0.0.1:{free_port()}"
    env = {"GRADSYNC_COORDINATOR": address, "GRADSYNC_CONNECT_TIMEOUT": "2"}
    job = launch(write_script(tmp_path, TRAIN), launcher=launcher, env=env).wait()
    assert job.code == 0, job.output
    (warning,) = reports(job.output)
    assert f"cannot reach the coordinator at {address}" in warning and "starts its own" in warning
