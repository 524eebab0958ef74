"""Gradients that no step averages: those that bypass the wrapper, and those under `no_sync`."""

import os
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.findings import only_warning
from support.harness import on_ranks, run_ranks, try_ranks, wait_for
from support.oracle import Twins, assert_close, mlp, plain_step, seeded

import gradsync

AVERAGE = {"GRADSYNC_BYPASS": "average"}


@on_ranks(3, env=AVERAGE)
def test_bypass_is_a_step_where_that_is_asked_for():
    Twins(mlp).train(lambda model, *args: plain_step(model.module, *args))


def at_next_step(twins, side):
    twins.train(steps=1)


def at_barrier(twins, side):
    dist.barrier()


def at_barrier_of_another_group(twins, side):
    dist.barrier(side)


def at_receive(twins, side):
    if dist.get_rank() == 0:
        dist.send(torch.ones(1), 1)
    else:
        dist.recv(torch.ones(1), 0)


def at_a_file(twins, side):
    Path("done").touch() if dist.get_rank() == 0 else wait_for(Path("done").exists)


def finished(twins, side):
    pass


@pytest.mark.parametrize(
    "others",
    [at_next_step, at_barrier, at_barrier_of_another_group, at_receive, at_a_file, finished],
)
@on_ranks(2)
def test_bypass_on_one_rank_stays_local(others):
    side = dist.new_group()
    twins = Twins(mlp).train()
    for _ in range(2):
        if dist.get_rank() == 0:
            for module in twins.both():
                module.zero_grad()
                plain_step(module, 0, 99)
            twins.check_gradients()
        others(twins, side)
    if others is not finished:
        twins.train()


@on_ranks(2, env=AVERAGE)
def test_bypass_is_local_in_no_sync_and_once_the_wrapper_or_group_is_gone():
    twins = Twins(mlp).train()
    ours, plain = twins.both()

    def check_local():
        for module in (ours, plain):
            module.zero_grad()
            plain_step(module, os.getpid(), 0)
        assert_close(ours[0].weight.grad, plain[0].weight.grad, "weight.grad")

    with twins.model.no_sync():
        check_local()
    del twins.model
    check_local()
    model = gradsync.DistributedDataParallel(ours)
    dist.destroy_process_group()
    check_local()
    with pytest.raises(gradsync.UnsupportedError, match="destroy_process_group"):
        plain_step(model, 0, 0)


def train_the_module(rank, how, steps=300):
    model = gradsync.DistributedDataParallel(seeded(mlp))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(steps):
        if how == "beside steps":
            optimizer.zero_grad()
            plain_step(model, rank, step)
            optimizer.step()
            if rank == 0:
                continue
        optimizer.zero_grad()
        plain_step(model.module, rank, step)
        for parameter in model.parameters():
            if how == "averaged by hand":
                dist.all_reduce(parameter.grad)
            elif how == "updated by hand":
                parameter.data -= 0.05 * parameter.grad
        if how != "updated by hand":
            optimizer.step()
        dist.barrier() if how != "beside steps" else None
    return model.module[0].bias.tolist()


@pytest.mark.parametrize("how", ["optimizer", "updated by hand", "beside steps"])
def test_bypass_that_parts_the_replicas_stops_the_job_with_the_line_and_both_remedies(how):
    for outcome in try_ranks(train_the_module, 2, how, 90 if how == "beside steps" else 10**6):
        finding = outcome.error.finding
        assert finding.kind == "bypass" and re.search(r"oracle.py:\d+ in plain_step", finding.text)
        assert "--bypass average" in finding.text and "--on-finding bypass=ignore" in finding.text
        assert how != "beside steps" or finding.ranks == (1,)


def test_bypass_whose_gradients_the_script_averages_is_healthy():
    first, second = run_ranks(train_the_module, 2, "averaged by hand", 20)
    assert first == second


@pytest.mark.parametrize("how", ["optimizer", "beside steps"])
def test_ignored_bypass_keeps_each_ranks_own_weights(how):
    first, second = run_ranks(
        train_the_module, 2, how, env={"GRADSYNC_ON_FINDING": "bypass=ignore"}
    )
    assert first != second


@on_ranks(1, env={"GRADSYNC_BYPASS": "yes"})
def test_bad_value_is_refused():
    with pytest.raises(ValueError, match='local or average, not "yes"'):
        gradsync.DistributedDataParallel(mlp())


def part_on_purpose(rank, how):
    net = mlp()
    net.mean = torch.nn.Parameter(torch.ones(1), requires_grad=how != "frozen")
    model = gradsync.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(450):
        optimizer.zero_grad()
        with model.no_sync() if how == "no_sync" and step % 2 else nullcontext():
            plain_step(model, rank, step)
        optimizer.step()
        net.mean.data += rank * (how != "no_sync")


@pytest.mark.parametrize(
    ("how", "phrase"),
    [("frozen", "mean the most"), ("unused", "mean the most"), ("no_sync", "wholly under no_sync")],
)
def test_drift_that_a_correct_script_can_have_is_only_a_warning(how, phrase):
    text = only_warning(try_ranks(part_on_purpose, 2, how), "replica-drift")
    assert phrase in text and "gradients were equal" not in text
