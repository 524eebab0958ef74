"""Buckets and the script's own calls share one process group, in one order on all ranks."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from support.harness import GLOO, on_ranks, try_ranks
from support.models import TINY, Fragile, fail_midway
from support.oracle import Twins, assert_same_bits, data, launched_during_backward, mlp, plain_step
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import gradsync

pytestmark = pytest.mark.skipif(
    torch.__version__ < (2, 16), reason="a backend in Python needs 2.16"
)


def ordered_group():
    from support import ordered_backend

    return ordered_backend.new_group()


class Chain(nn.Module):
    """Runs the layers that `route` names. A function in the route is called there in backward."""

    def __init__(self, layers=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4).double() for _ in range(layers))

    def forward(self, x, route):
        x = x.clone()
        for stop in route:
            if callable(stop):
                x = x.clone()
                x.register_hook(lambda _, call=stop: call())
            else:
                x = self.layers[stop](x).tanh()
        return x


class Collective:
    """Counts the ranks. Its tensor has the size of a bucket, so only its result shows a mix-up."""

    def __init__(self, group, is_async=False):
        self._group, self._is_async, self._pending = group, is_async, []

    def __call__(self):
        total = torch.ones(4, dtype=torch.float64)
        self._pending.append(
            (total, dist.all_reduce(total, group=self._group, async_op=self._is_async))
        )

    def check(self):
        for total, work in self._pending:
            assert work is None or work.wait()
            assert total.tolist() == [self._group.size()] * 4
        self._pending.clear()


def ignore():
    pass


def train_together(all_twins, work, stepping, collective, set_to_none=True):
    """Takes one step of the `stepping` models. `work(models, rank, call)` runs the backward."""
    for twins in all_twins:
        twins.model.zero_grad(set_to_none)
    work([twins.model for twins in all_twins], dist.get_rank(), collective)
    collective.check()
    for index in stepping:
        twins = all_twins[index]
        twins.replay(lambda _, rank, __: work([each.plain for each in all_twins], rank, ignore))
        for ours, plain in zip(twins.model.parameters(), twins.plain.parameters(), strict=True):
            if plain.grad is None and ours.grad is not None and not set_to_none:
                plain.grad = torch.zeros_like(plain)
        twins.check_gradients()
        assert_same_bits([parameter.grad for parameter in twins.model.parameters()])
    for twins in (all_twins[index] for index in stepping):
        # Replaying one model's step has added to the other plain models' gradients.
        for ours, plain in zip(twins.model.parameters(), twins.plain.parameters(), strict=True):
            plain.grad = None if ours.grad is None else ours.grad.clone()
        twins.descend()


def random_work(seed, step, stepping, calls, accumulates):
    """Each rank has its own layers and its own order of models, with the calls anywhere."""

    def work(models, rank, call):
        for is_local in [True] * accumulates + [False]:
            dice = random.Random(f"{seed} {step // 3} {rank} {is_local}")
            routes = {i: dice.sample(range(4), dice.randint(1, 4)) for i in stepping}
            for _ in range(calls):
                route = routes[dice.choice(stepping)]
                route.insert(dice.randint(0, len(route)), call)
            x = data((3, 4), rank, step, is_local).requires_grad_()
            for index in dice.sample(stepping, len(stepping)):
                with models[index].no_sync() if is_local else nullcontext():
                    x = models[index](x, routes[index])
            x.square().mean().backward()

    return work


@pytest.mark.parametrize("seeds", [range(4), range(4, 8)])
@on_ranks(3, env={**GLOO, "GRADSYNC_ON_FINDING": "missing-gradient=ignore,straggler=ignore"})
def test_seeded_random_models_launch_in_one_order(seeds):
    group, _ = ordered_group()
    overlapped = 0
    for seed in seeds:
        dice = random.Random(seed)
        all_twins = []
        for _ in range(3):
            kind = dice.choice(["copies", "views", "views", "hook"])
            views = kind == "views"
            twins = Twins(Chain, process_group=group, gradient_as_bucket_view=views, **TINY)
            if kind == "hook":
                twins.model.register_comm_hook(group, allreduce_hook)
            all_twins.append(twins)
        collective = Collective(group, is_async=seed % 2 == 1)
        for step in range(14):
            if step == 0 or dice.random() < 0.25:
                stepping, calls = dice.sample(range(3), dice.randint(1, 3)), dice.randint(0, 3)
            work = random_work(seed, step, stepping, calls, accumulates=dice.random() < 0.2)
            train_together(all_twins, work, stepping, collective, set_to_none=seed % 4 < 2)
            overlapped += sum(launched_during_backward(all_twins[i].model) for i in stepping)
    assert overlapped > 20


@pytest.mark.parametrize("hooked", [False, True])
@on_ranks(2, env=GLOO)
def test_buckets_of_two_models_leave_between_the_collectives_and_only_once(hooked):
    group, backend = ordered_group()
    all_twins = [Twins(Chain, process_group=group, **TINY) for _ in range(2)]
    if hooked:
        all_twins[0].model.register_comm_hook(group, allreduce_hook)
    collective = Collective(group)

    def work(models, rank, call):
        x = data((3, 4), rank).requires_grad_()
        route = [0, call, 1, 2, call, 3]
        models[1](models[0](x, route), route).sum().backward()

    for _ in range(4):
        backend.log.clear()
        train_together(all_twins, work, [0, 1], collective)
    # A layer's bucket has 20 elements, and the collective 4.
    sizes = " ".join(call.split()[-1] for call in backend.log if "float64" in call)
    assert sizes == "20 4 20 20 4 20 20 4 20 20 4 20"


@on_ranks(2, env=GLOO)
def test_a_send_inside_backward_stays_in_order():
    group, _ = ordered_group()
    twins = Twins(Chain, process_group=group, **TINY)

    def exchange():
        tensor = torch.full((4,), 5.0 * dist.get_rank(), dtype=torch.float64)
        dist.send(tensor, 0, group) if dist.get_rank() else dist.recv(tensor, 1, group)
        assert tensor.tolist() == [5] * 4

    def work(model, rank, step):
        route = [0, 1, 2, 3]
        route.insert(1 + rank, exchange if model is twins.model else ignore)
        model(data((3, 4), rank, step), route).sum().backward()

    twins.train(work)
    assert launched_during_backward(twins.model) > 0


@on_ranks(2, env=GLOO)
def test_a_collective_after_backwards_that_raised_at_different_points():
    group, _ = ordered_group()
    twins = Twins(Fragile, process_group=group, **TINY).train()
    if dist.get_rank() == 0:
        fail_midway(twins.model)
    else:
        loss = twins.model.eval()(data((3, 4), 99)).sum()
        twins.model.train()
        twins.model._gradsync.make_owed_buffer_broadcast()
        loss.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
    collective = Collective(group)
    collective()
    collective.check()
    twins.train()


def launch_alone(rank):
    group, _ = ordered_group()
    model = (
        Twins(Chain, process_group=group, **TINY)
        .train(lambda model, rank, _: model(data(4, rank), range(4)).sum().backward())
        .model
    )
    if rank == 1:
        with pytest.raises(ZeroDivisionError):
            model(data(4), [0, lambda: 1 / 0, 1, 2, 3]).sum().backward()
    dist.all_reduce(torch.ones(4, dtype=torch.float64), group=group)


def test_a_collective_behind_buckets_that_only_one_rank_launched_is_a_mismatch():
    for outcome in try_ranks(launch_alone, 2, env=GLOO):
        assert isinstance(outcome.error, gradsync.OperationMismatchError), outcome.traceback
        assert "after sending 4 buckets of set 1" in str(outcome.error)


@on_ranks(3, env=GLOO)
def test_a_rank_that_is_out_of_data_follows_the_order_of_two_models():
    group, _ = ordered_group()
    first, second = (Twins(mlp, process_group=group, **TINY).model for _ in range(2))
    with first.join():
        for step in range(3 + 2 * dist.get_rank()):
            plain_step(lambda x: second(first(x)), dist.get_rank(), step)
            assert step < 2 or launched_during_backward(second) > 0
    assert_same_bits([*first.parameters(), *second.parameters()])
