"""`gradient_as_bucket_view`: one copy of the gradients, and the same results."""

import pytest
import torch
import torch.distributed as dist
from support.harness import GLOO, on_ranks, run_ranks, try_ranks
from support.models import Awkward, Fragile, fail_midway
from support.oracle import Branches, Twins, data, launched_during_backward, mlp, plain_step
from torch.utils.checkpoint import checkpoint

import gradsync

VIEWS = {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.0003}


def storages(model):
    return {p.grad.untyped_storage().data_ptr() for p in model.parameters()}


def storage_of_each(model):
    return [p.grad is not None and p.grad.untyped_storage().data_ptr() for p in model.parameters()]


@pytest.mark.parametrize("set_to_none", [True, False])
@on_ranks(3, env=GLOO)
def test_gradients_live_in_their_buckets(set_to_none):
    twins = Twins(mlp, **VIEWS).train()
    before = storages(twins.model)
    assert len(before) == len(twins.model._gradsync.reducer.last_trace()[1]) < 4
    for _ in range(3):
        twins.model.zero_grad(set_to_none)
        plain_step(twins.model, dist.get_rank(), twins.steps)
        twins.finish_step(plain_step)
        assert storages(twins.model) == before and launched_during_backward(twins.model) > 0


@on_ranks(3)
def test_accumulation_and_branches_that_come_and_go():
    def work(model, rank, step):
        with model.no_sync():
            model(data((3, 4), rank, -step), [rank]).sum().backward()
        chosen = [3] * (step < 4 or (step % 5 == 0 and rank == 1))
        model(data((3, 4), rank, step), chosen).square().mean().backward()

    Twins(Branches, **VIEWS).train(work, steps=24)


@on_ranks(3)
def test_sparse_complex_transposed_and_always_repeated_gradients():
    def work(model, rank, step):
        model(data((3, 4), rank, step), 0, 5).square().mean().backward()

    Twins(Awkward, **VIEWS).train(work, steps=6)


@on_ranks(3)
def test_gradient_that_is_to_be_left_alone_is_not_overwritten():
    rank = dist.get_rank()
    twins = Twins(Branches, **VIEWS).train()
    idle = twins.model.module.branches[0][0].weight

    def step_without_it():
        twins.model(data((3, 4), rank), []).sum().backward()

    def follow():
        with twins.model.join():
            if rank == 0:
                step_without_it()

    for step in (step_without_it, twins.model.skip_step, follow):
        twins.train(steps=1)
        idle.grad.fill_(rank + 1)
        before = storage_of_each(twins.model)
        step()
        assert step is follow or storage_of_each(twins.model) == before, "a copy outlived the step"
        assert torch.equal(idle.grad, torch.full_like(idle, rank + 1)), step


@on_ranks(2)
def test_model_may_change():
    twins = Twins(mlp, **VIEWS).train()
    for change in (
        lambda module: module[0].requires_grad_(False),
        lambda module: module[0].requires_grad_(True),
        lambda module: module.append(module[0]),
    ):
        for module in twins.both():
            change(module)
        twins.train()


def arrives_twice(rank):
    twins = Twins(mlp, **VIEWS).train()
    x = checkpoint(twins.model, data((3, 4), rank).requires_grad_(), use_reentrant=True)
    (checkpoint(twins.model, x, use_reentrant=True) if rank == 1 else x).sum().backward()


def skips_midway(rank):
    twins = Twins(Fragile, **VIEWS).train()
    if rank == 1:
        fail_midway(twins.model)
    twins.model.skip_step() if rank == 1 else plain_step(twins.model, 0, 0)


@pytest.mark.parametrize(
    ("script", "phrase"), [(arrives_twice, "after their bucket left"), (skips_midway, "skipped")]
)
def test_gradient_that_cannot_be_sent_again_stops_the_job(script, phrase):
    for outcome in try_ranks(script, 2, env=GLOO):
        assert isinstance(outcome.error, gradsync.LateGradientError), outcome.traceback
        finding = outcome.error.finding
        assert finding.ranks == (1,) and phrase in finding.text
        assert any(name.endswith("2.weight") for name in finding.parameters)


@pytest.mark.parametrize("script", [arrives_twice, skips_midway])
def test_nothing_is_late_over_shared_memory(script):
    run_ranks(script, 2, env={"GRADSYNC_SHARED_MEMORY": "1"})
