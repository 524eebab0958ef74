"""A job that cannot go on is stopped on every rank, with one report that names the cause."""

import os
import select
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.findings import assert_stopped, train, wait_until_stopped
from support.harness import free_port, run_ranks, try_ranks
from support.oracle import Twins, mlp, plain_step
from torch import nn
from torch.utils.data import DataLoader

import gradsync


def wrap_odd_model(rank, difference):
    net, options = mlp(), {}
    if difference == "buffer at the start only":
        options["forward_sync_buffers"] = False
    if "buffer" in difference:
        net.register_buffer("table", torch.zeros(3 if rank == 1 else 2))
    elif rank == 1 and difference == "shape":
        net[2].bias = nn.Parameter(torch.zeros(7).double())
    elif rank == 1 and difference == "dtype":
        net[2].bias = nn.Parameter(torch.zeros(4))
    elif rank == 1:
        net[2].bias = None
    gradsync.DistributedDataParallel(net, **options)


@pytest.mark.parametrize(
    ("difference", "name", "phrases"),
    [
        ("shape", "2.bias", ["[7]", "[4]"]),
        ("dtype", "2.bias", ["float32", "float64"]),
        ("absent", "2.bias", []),
        ("buffer", "table", ["[3]", "[2]"]),
        ("buffer at the start only", "table", ["[3]", "[2]"]),
    ],
)
def test_mismatched_models(difference, name, phrases):
    outcomes = try_ranks(wrap_odd_model, 3, difference)
    assert assert_stopped(outcomes, gradsync.ModelMismatchError, 1, *phrases).parameters == (name,)


def change_model_on_one_rank(rank):
    model = train(3)
    if rank == 2:
        model.module[2] = nn.Linear(6, 5).double()
    model.zero_grad()
    try:
        plain_step(model, rank, 0)
    finally:
        dist.destroy_process_group()


def test_model_that_changes_on_one_rank():
    outcomes = try_ranks(change_model_on_one_rank, 3)
    assert_stopped(outcomes, gradsync.ModelMismatchError, 2, "2.weight", "[5, 6]")


def end_one_rank(rank, culprit, steps, ending):
    model = train(steps)
    if rank != culprit:
        plain_step(model, rank, 0)
    elif ending == "raises":
        raise KeyError("no such shard")
    elif ending == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize(
    ("ending", "error_type", "phrase"),
    [
        ("returns", gradsync.RankLeftError, "finished"),
        ("raises", gradsync.RankLeftError, "KeyError: 'no such shard'"),
        ("is killed", gradsync.RankDiedError, "pid"),
    ],
)
def test_rank_that_ends_early(ending, error_type, phrase, culprit, steps):
    """Rank 0 is the one that started the coordinator. Before a first step, no bucket is eager."""
    outcomes = try_ranks(end_one_rank, 3, culprit, steps, ending)
    assert_stopped(outcomes, error_type, culprit, phrase, ranks={0, 1, 2} - {culprit})


def freeze_one_rank(rank):
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    model = train(3)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        plain_step(model, rank, 0)
    finally:
        os.kill(pids[1], signal.SIGKILL)


def test_frozen_rank():
    outcomes = try_ranks(freeze_one_rank, 2, env={"GRADSYNC_TIMEOUT": "8s"})
    assert_stopped(outcomes, gradsync.RankSilentError, 1, ranks=[0])


def stall_in_a_group_with_a_timeout(rank):
    model = train(2, process_group=dist.new_group(timeout=timedelta(seconds=8)))
    if rank == 1:
        wait_until_stopped(model)
    plain_step(model, rank, 0)


def test_stalled_rank_is_named_at_its_groups_timeout():
    assert_stopped(try_ranks(stall_in_a_group_with_a_timeout, 2), gradsync.StallError, 1)


def go_to_a_barrier_early(rank):
    model = train(3)
    if rank == 1:
        dist.barrier(async_op=True)
        wait_until_stopped(model)
        dist.barrier()
    plain_step(model, rank, 0)


def test_rank_at_a_collective_while_the_others_step():
    outcomes = try_ranks(go_to_a_barrier_early, 3)
    assert_stopped(outcomes, gradsync.OperationMismatchError, 1, "barrier")


def die_with_live_children(rank):
    model = train(3)
    if rank == 1:
        if os.fork() == 0:  # Lives until the finding has been made.
            dist.FileStore("released", -1).get("released")
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        plain_step(model, rank, 0)
    finally:
        dist.FileStore("released", -1).set("released", "yes")


def test_forked_child_does_not_hide_a_death():
    outcomes = try_ranks(die_with_live_children, 2)
    assert_stopped(outcomes, gradsync.RankDiedError, 1, ranks=[0])


def train_beside_forks(rank):
    twins = Twins(mlp)
    for _epoch in range(2):
        for _ in DataLoader(range(3), num_workers=2, multiprocessing_context="fork"):
            twins.train(steps=1)
    if (child := os.fork()) == 0:
        plain_step(twins.model.module, rank, 0)
        del twins
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    twins.train()


def test_forked_data_loader_workers():
    run_ranks(train_beside_forks, 2)


def interrupt_a_wait(rank):
    model = train(3)
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        select.select([os.pidfd_open(pids[0])], [], [])
    else:
        signal.signal(signal.SIGALRM, lambda *_: {}["alarm"])
        model.module[0].bias.register_post_accumulate_grad_hook(lambda _: signal.alarm(1) or None)
    plain_step(model, rank, 0)


def test_signal_handler_can_raise_out_of_a_wait():
    outcomes = try_ranks(interrupt_a_wait, 2)
    assert isinstance(outcomes[0].error, KeyError)
    assert_stopped(outcomes, gradsync.RankLeftError, 0, "alarm", ranks=[1])


def just_train(rank):
    Twins(mlp).train()


@pytest.mark.parametrize(
    ("env", "error_type", "phrase"),
    [
        ({"GRADSYNC_COORDINATOR": "http://127.0.0.1:{port}"}, ValueError, "HOST:PORT"),
        ({"GRADSYNC_TIMOUT": "5"}, ValueError, "is it GRADSYNC_TIMEOUT?"),
        ({"GRADSYNC_STALL_WARNING": "-3"}, ValueError, "such as 30, 30s or 5m"),
        ({"GRADSYNC_ON_FINDING": "nan=stop"}, ValueError, "straggler, non-finite"),
        ({"GRADSYNC_SUMMARY": "maybe"}, ValueError, "on or off"),
        ({"GRADSYNC_FINDINGS_FILE": "no/where"}, ValueError, "no/where: No such file"),
        ({"GRADSYNC_TIMEOUT": "5 minutes"}, ValueError, "GRADSYNC_TIMEOUT must be a duration"),
    ],
)
def test_bad_settings(env, error_type, phrase):
    env = {name: value.format(port=free_port()) for name, value in env.items()}
    for outcome in try_ranks(just_train, 2, env={**env, "GRADSYNC_CONNECT_TIMEOUT": "0.3"}):
        assert type(outcome.error) is error_type and phrase in str(outcome.error), outcome
