"""NaN and infinity never reach the weights unnoticed, nor stop a script that deals with them."""

import os
import re

import pytest
import torch
from support.findings import assert_stopped, only_warning
from support.harness import run_ranks, try_ranks
from support.oracle import data, mlp, seeded
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import gradsync


class OwnSgd(torch.optim.Optimizer):
    def __init__(self, parameters, cleans=False):
        super().__init__(parameters, {})
        self.cleans = cleans

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.01 * (
                parameter.grad.nan_to_num(0) if self.cleans else parameter.grad
            )


def train(rank, how):
    """Rank 1's gradient is NaN in step 3. Leaves a file if the weights were finite in the end."""
    model = gradsync.DistributedDataParallel(seeded(mlp).float())
    optimizer = torch.optim.AdamW(model.parameters(), fused=how == "fused scaler")
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in how)
    if how in ("own optimizer", "cleaning optimizer"):
        optimizer = OwnSgd(model.parameters(), cleans=how == "cleaning optimizer")
    elif how == "hook":
        model.register_comm_hook(None, allreduce_hook)

    def clean(*_):
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(0)

    def backward():
        output = model(data((3, 4), rank, step).float())
        if (rank, step) == (1, 3):
            output.register_hook(lambda gradient: gradient * torch.nan)
        (scaler.scale(output.square().mean()) / 3).backward()

    if how == "cleaning hook":
        optimizer.register_step_pre_hook(clean)
    try:
        for step in range(8):
            if how != "accumulation" or step in (0, 6):
                optimizer.zero_grad()
            if how == "closure":
                optimizer.step(closure=backward)
                continue
            backward()
            if how == "cleans":
                clean()
            if how == "by hand":
                for parameter in model.parameters():
                    parameter.data -= 0.01 * parameter.grad
            elif (how, step) != ("skips", 3) and (how != "accumulation" or step == 5):
                scaler.step(optimizer)
                scaler.update()
    finally:
        is_finite = all(parameter.isfinite().all() for parameter in model.parameters())
        os.write(2, f"<finite: {is_finite}>".encode())


@pytest.mark.parametrize("how", ["plain", "closure", "hook", "accumulation", "own optimizer"])
def test_job_stops_with_every_ranks_weights_intact(how):
    outcomes = try_ranks(train, 3, how)
    outcome = "put back" if how == "own optimizer" else "before the optimizer applied it"
    assert_stopped(outcomes, gradsync.NonFiniteError, 1, "in step 3 of", outcome)
    assert all("<finite: True>" in each.stderr for each in outcomes)


def test_update_that_no_hook_sees_stops_the_job_at_the_next_forward():
    """A GPU's update is caught by the same check."""
    outcomes = try_ranks(train, 2, "by hand")
    assert_stopped(outcomes, gradsync.NonFiniteError, 1, "weights are spoiled from step 3 on")


@pytest.mark.parametrize("how", ["skips", "cleans", "cleaning hook", "cleaning optimizer"])
def test_script_that_skips_or_cleans_the_step_goes_on(how):
    outcomes = try_ranks(train, 2, how)
    assert "rank 1 had NaN" in only_warning(outcomes, "non-finite")
    assert all("<finite: True>" in each.stderr for each in outcomes)


@pytest.mark.parametrize("how", ["scaler", "fused scaler"])
def test_grad_scaler_goes_on_in_silence(how):
    run_ranks(train, 2, how)


def test_policy_of_warn_lets_the_optimizer_apply_it():
    outcomes = try_ranks(train, 2, "plain", env={"GRADSYNC_ON_FINDING": "non-finite=warn"})
    only_warning(outcomes, "non-finite")
    assert "<finite: False>" in outcomes[0].stderr


def scale_only_the_first_loss(rank, scaler):
    model = gradsync.DistributedDataParallel(mlp())
    for step in range(3):
        model.zero_grad()
        output = model(data((3, 4), rank, step))
        if (rank, step) == (1, 2):
            output.register_hook(lambda gradient: gradient * torch.nan)
        loss = output.sum()
        if step == 0:
            loss = torch.amp.GradScaler("cpu").scale(loss) if scaler else loss * 1024
        loss.backward()


@pytest.mark.parametrize("scaler", [False, True])
def test_one_scaled_loss_excuses_no_other(scaler):
    text = only_warning(try_ranks(scale_only_the_first_loss, 2, scaler), "non-finite")
    assert re.search("rank 1 had .* step 2", text)
