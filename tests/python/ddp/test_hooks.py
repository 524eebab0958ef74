"""`register_comm_hook`, against stock DDP with the same hook and against the oracle."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from support.harness import all_reports, on_ranks, try_ranks
from support.models import TINY, Awkward, Fragile, fail_midway
from support.oracle import (
    Branches,
    Twins,
    assert_close,
    assert_same_bits,
    data,
    mlp,
    plain_step,
    seeded,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    debugging_hooks,
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.algorithms.ddp_comm_hooks.optimizer_overlap_hooks import _hook_then_optimizer
from torch.nn.parallel import DistributedDataParallel as Stock

import gradsync


def average(state, bucket):
    if state is not None:
        state.append((bucket.index(), bucket.is_last(), [p.shape for p in bucket.parameters()]))
    return default_hooks.allreduce_hook(None, bucket)


def sign_vote(state, bucket):
    """Two collectives, the second made from the first one's callback."""

    def share(_):
        return dist.broadcast(bucket.buffer().sign_(), 0, async_op=True).get_future().wait()[0]

    return dist.all_reduce(bucket.buffer().sign_(), async_op=True).get_future().then(share)


def power_sgd():
    options = {"start_powerSGD_iter": 2, "min_compression_rate": 0.5}
    return powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=2, **options)


HOOKS = {
    "fp16": lambda: (None, default_hooks.fp16_compress_hook),
    # Stock DDP refuses the hook by its name where there is no NCCL.
    "bf16": lambda: (None, lambda state, bucket: default_hooks.bf16_compress_hook(state, bucket)),
    "wrapper": lambda: (None, default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)),
    "PowerSGD": lambda: (power_sgd(), powerSGD_hook.powerSGD_hook),
    "a user's": lambda: (None, sign_vote),
    "local SGD": lambda: (
        post_localSGD_hook.PostLocalSGDState(None, None, 2, post_local_gradient_allreduce=False),
        post_localSGD_hook.post_localSGD_hook,
    ),
}


def finished(hook):
    """Over Gloo, stock DDP's own collectives race with those that a hook's callbacks make."""

    def run_to_the_end(state, bucket):
        future = hook(state, bucket)
        future.wait()
        return future

    return run_to_the_end


def hooked(state, hook=average):
    def wrap(module, **options):
        model = gradsync.DistributedDataParallel(module, **options)
        model.register_comm_hook(state, hook)
        return model

    return wrap


@pytest.mark.parametrize("name", HOOKS)
@on_ranks(2)
def test_same_weights_as_stock_ddp(name):
    for options in ({}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}):
        build = Branches if options else mlp
        models = [
            wrap(seeded(lambda build=build: build().float()), **options)
            for wrap in (gradsync.DistributedDataParallel, Stock)
        ]
        for model in models:
            state, hook = HOOKS[name]()
            model.register_comm_hook(state, hook if model is models[0] else finished(hook))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for step in range(6):
                optimizer.zero_grad()
                model(data((3, 4), dist.get_rank(), step).float()).square().mean().backward()
                optimizer.step()
        for key, value in models[1].state_dict().items():
            assert_close(models[0].state_dict()[key], value, key)


@pytest.mark.parametrize("options", [{}, {"bucket_cap_mb": 0.5}, {"find_unused_parameters": True}])
@on_ranks(2)
def test_buckets_are_those_that_stock_ddp_settles_on(options):
    seen = []
    for wrap in (gradsync.DistributedDataParallel, Stock):
        model = wrap(nn.Sequential(*(nn.Linear(300, 300) for _ in range(7))), **options)
        seen.append([])
        model.register_comm_hook(seen[-1], average)
        for _ in range(3):
            seen[-1].clear()
            model(torch.ones(300)).sum().backward()
    assert seen[0] == seen[1] and len(seen[0]) > 1


@on_ranks(2)
def test_stateless_hook_runs_during_backward():
    events = []

    def at_once(state, bucket):
        events.append("hook")
        return finished(average)(None, bucket)

    twins = Twins(mlp, hooked(None, at_once), **TINY).train(steps=1)
    twins.model.module[0].weight.register_hook(lambda _: events.append("first layer"))
    events.clear()
    twins.train(steps=1)
    assert events.index("hook") < events.index("first layer")


@on_ranks(2)
def test_stateful_hook_gets_each_bucket_once_and_they_never_move():
    def work(model, rank, step):
        model(data((3, 4), rank, step), [rank] if step < 12 else [3]).square().mean().backward()

    calls = []
    twins = Twins(Branches, hooked(calls), **TINY).train(work, steps=1)
    first = [(index, shapes) for index, _, shapes in calls]
    for step in range(1, 16):
        calls.clear()
        twins.train(work, steps=1)
        assert [(index, shapes) for index, _, shapes in calls[: len(first)]] == first
        assert (len(calls) > len(first)) == (step >= 12)
        assert [is_last for _, is_last, _ in calls] == [False] * (len(calls) - 1) + [True]

    del twins.model.module.branches[0]
    with pytest.raises(gradsync.UnsupportedError, match=r"branches\.3\..*average has state"):
        plain_step(twins.model, 0, 0)


@pytest.mark.parametrize("stateful", [False, True])
@on_ranks(3)
def test_the_gradient_rules_hold(stateful):
    def work(model, rank, step):
        with model.no_sync():
            model(data((3, 4), rank, -step), rank, 0).sum().backward()
        model(data((3, 4), rank, step), rank, step).square().mean().backward()

    twins = Twins(Awkward, hooked([] if stateful else None), **TINY)
    twins.model.module.in_backward = dist.barrier
    twins.train(work, steps=9)


@on_ranks(2)
def test_hook_may_come_late_and_the_model_may_change():
    twins = Twins(mlp, **TINY).train()
    twins.model.register_comm_hook(None, average)
    twins.train()
    for module in twins.both():
        module[0] = seeded(lambda: mlp(4, 6), 5)
    twins.train()


@on_ranks(2)
def test_two_hooked_models_in_one_backward():
    first, second = Twins(mlp, hooked(None), **TINY), Twins(mlp, hooked(None), **TINY)
    for step in range(4):
        for side, ranks in (("model", [dist.get_rank()]), ("plain", [0, 1])):
            a, b = getattr(first, side), getattr(second, side)
            for rank in ranks:
                (b(a(data((3, 4), rank, step))).square().mean() / len(ranks)).backward()
        for twins in (first, second):
            twins.check_gradients()
            twins.model.zero_grad()
            twins.plain.zero_grad()


@pytest.mark.parametrize("hooked_is_older", [False, True])
@on_ranks(2)
def test_hook_finishes_before_another_model_broadcasts_its_buffers(hooked_is_older):
    """The ranks use different branches, so they launch different numbers of buckets early."""
    builds = [
        lambda: hooked(None, finished(average))(seeded(Branches), **TINY),
        lambda: gradsync.DistributedDataParallel(nn.BatchNorm1d(4).double().eval()),
    ]
    models = [build() for build in (builds if hooked_is_older else builds[::-1])]
    branches, norm = models if hooked_is_older else models[::-1]
    for step in range(4):
        branches.zero_grad()
        used = [0, 1] if step == 0 else [dist.get_rank()]
        branches(norm(data((3, 4), dist.get_rank(), step)), used).sum().backward()
        assert_same_bits(p.grad for p in branches.parameters() if p.grad is not None)


@on_ranks(2)
def test_ranks_stay_in_order_after_a_hooks_result_fails_on_one():
    failures = [dist.get_rank() == 1]

    def fail_once(state, bucket):
        future = finished(average)(None, bucket)
        return future.then(lambda _: None) if failures and failures.pop() else future

    twins = Twins(mlp, hooked(None, fail_once), **TINY)
    with pytest.raises(TypeError) if dist.get_rank() == 1 else contextlib.nullcontext():
        plain_step(twins.model, dist.get_rank(), 0)
    twins.train(steps=2)


@on_ranks(2)
def test_gradients_that_a_failed_hook_left_local_are_averaged_by_the_next_step():
    def fail_once(failures, bucket):
        if failures:
            raise failures.pop()
        return average(None, bucket)

    model = hooked([KeyError()], fail_once)(seeded(Branches))
    with pytest.raises(KeyError):
        model(data((3, 4), dist.get_rank()), [0]).sum().backward()
    model(data((3, 4), dist.get_rank()), [1]).sum().backward()
    assert_same_bits(p.grad for p in model.module.branches[0].parameters())


@pytest.mark.parametrize("flag", [0, None, 1])
@on_ranks(1)
def test_flags_need_not_be_bools(flag):
    twins = Twins(mlp, hooked(None), find_unused_parameters=flag)
    with twins.model.join(throw_on_early_termination=flag):
        twins.train(steps=2)


@pytest.mark.parametrize("stateful", [False, True])
@on_ranks(2)
def test_retry_skip_and_join(stateful):
    rank = dist.get_rank()
    twins = Twins(Fragile, hooked([] if stateful else None), **TINY)
    with twins.model.join(divide_by_initial_world_size=False):
        for _ in range(3):
            twins.model.zero_grad()
            twins.replay(plain_step, [1], 1)
            if rank == 1:
                plain_step(twins.model, 1, twins.steps)
                twins.check_gradients()
            twins.descend()
    twins.train()

    if rank == 0:
        fail_midway(twins.model)
    twins.train(steps=1)

    twins.model.zero_grad()
    if rank == 0:
        plain_step(twins.model, 0, twins.steps)
    else:
        fail_midway(twins.model)
        twins.model.skip_step()
    twins.finish_step(plain_step, ranks=[0])
    twins.train()


@on_ranks(2)
def test_hook_that_lets_replicas_part_raises_no_alarm():
    model = hooked(None, debugging_hooks.noop_hook)(seeded(mlp))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(320):
        optimizer.zero_grad()
        plain_step(model, dist.get_rank(), step)
        optimizer.step()
    with pytest.raises(AssertionError, match="bits differ"):
        assert_same_bits(model.parameters())


def different_hooks(rank):
    plain_step(hooked(None, [average, sign_vote][rank])(mlp()), rank, 0)


def test_ranks_with_different_hooks_are_named():
    for outcome in try_ranks(different_hooks, 2):
        assert isinstance(outcome.error, gradsync.ModelMismatchError)
        assert 'hook "average"' in str(outcome.error) and 'hook "sign_vote"' in str(outcome.error)


def nan_on_rank_1(rank):
    model = hooked(None)(mlp())
    for step in range(4):
        (model(data((3, 4), step)).sum() * (math.nan if rank + step == 4 else 1)).backward()
    dist.barrier()


def test_origin_of_a_nan_is_still_named():
    (report,) = all_reports(try_ranks(nan_on_rank_1, 2))
    assert "(non-finite): rank 1 " in report


@on_ranks(1)
def test_misuse_is_named():
    def short(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer()[1:])
        return future

    with pytest.raises(TypeError, match="callable"):
        hooked(None, 3)(mlp())
    with pytest.raises(RuntimeError, match="only be called once"):
        hooked(None)(mlp()).register_comm_hook(None, average)
    with pytest.raises(TypeError, match="must return a Future"):
        plain_step(hooked(None, lambda state, bucket: bucket.buffer())(mlp()), 0, 0)
    with pytest.raises(TypeError, match=r"short must hold a tensor of 58 elements.* not 57"):
        plain_step(hooked(None, short)(mlp()), 0, 0)

    model = gradsync.DistributedDataParallel(mlp())
    with pytest.raises(gradsync.UnsupportedError, match="steps an optimizer inside backward"):
        model.register_comm_hook(None, _hook_then_optimizer(average, None))
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    plain_step(model, 0, 0)
    gradient = model.module[0].weight.grad
    assert torch.equal(gradient, gradient.half().double())
