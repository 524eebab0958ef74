"""Ranks with nothing to give: a backward that raises, `skip_step` and `join`."""

import pytest
import torch
import torch.distributed as dist
from support.harness import on_ranks
from support.models import TINY, Fragile, fail_midway
from support.oracle import (
    Twins,
    assert_close,
    assert_same_bits,
    mlp,
    over_gloo,
    plain_step,
    seeded,
)
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as Stock

import gradsync


@on_ranks(2)
def test_retry_after_a_backward_that_raised():
    twins = Twins(Fragile, **TINY).train()
    for failing in ([0], [0, 1], [1]):
        if dist.get_rank() in failing:
            fail_midway(twins.model)
        # Over the script's group, a collective cannot pass buckets that only some ranks launched.
        if len(failing) == 2 or not over_gloo():
            dist.barrier()
        twins.train(steps=1)


@on_ranks(2)
def test_model_may_change_while_a_step_is_open():
    twins = Twins(Fragile, **TINY).train()
    if dist.get_rank() == 0:
        fail_midway(twins.model)
    for module in twins.both():
        del module.head[2]
    twins.train()


@pytest.mark.parametrize("divide_by_all", [True, False])
@pytest.mark.parametrize("midway", [True, False])
@on_ranks(3)
def test_skip_step_sends_zeros_and_takes_the_result(midway, divide_by_all):
    twins = Twins(Fragile, **TINY).train()
    for skipping in range(3):
        twins.model.zero_grad()
        if dist.get_rank() != skipping:
            plain_step(twins.model, dist.get_rank(), twins.steps)
        else:
            if midway:
                fail_midway(twins.model)
            twins.model.skip_step(divide_by_initial_world_size=divide_by_all)
        others = [rank for rank in range(3) if rank != skipping]
        twins.finish_step(plain_step, ranks=others, divisor=3 if divide_by_all else 2)
    twins.train()


@on_ranks(2)
def test_gradients_that_only_a_skipping_rank_had_become_zeros_everywhere():
    model = gradsync.DistributedDataParallel(Fragile())
    if dist.get_rank() == 0:
        with model.no_sync():
            plain_step(model, 0, 0)
    model.skip_step(divide_by_initial_world_size=False)
    assert model.module.table.weight.grad.is_sparse
    assert not any(parameter.grad.to_dense().any() for parameter in model.parameters())


@pytest.mark.parametrize("divide_by_all", [True, False])
@pytest.mark.parametrize("fail_last", [True, False])
@on_ranks(3)
def test_join(divide_by_all, fail_last):
    lengths, rank = [2, 6, 0], dist.get_rank()
    twins = Twins(Fragile, **TINY)
    for _epoch in range(2):
        with twins.model.join(divide_by_initial_world_size=divide_by_all):
            for step in range(max(lengths)):
                active = [r for r in range(3) if step < lengths[r]]
                divisor = 3 if divide_by_all else len(active)
                twins.model.zero_grad()
                twins.replay(plain_step, active, divisor)
                if rank in active:
                    plain_step(twins.model, rank, twins.steps)
                    twins.check_gradients()
                twins.descend()
            if fail_last and rank == 0:
                fail_midway(twins.model)
        for name, value in twins.plain.state_dict().items():
            assert_close(twins.model.state_dict()[name], value, name)
        assert_same_bits(twins.model.state_dict().values())


@on_ranks(2, env={"GRADSYNC_BYPASS": "average"})
def test_joined_rank_follows_other_models_and_their_averaged_bypasses():
    first, second = Twins(mlp), Twins(mlp)
    with first.model.join():
        for step in range(3 * dist.get_rank()):
            plain_step(second.model.module, 1, step)
            second.replay(plain_step, [1])
            second.check_gradients()
            second.descend()
            second.model.zero_grad()
    assert_same_bits(second.model.parameters())


@on_ranks(2)
def test_join_can_raise_on_every_rank_and_training_goes_on():
    twins = Twins(mlp, **TINY)
    for _epoch in range(2):
        twins.train()
        with (
            pytest.raises(gradsync.UnevenInputsError, match="exhausted inputs"),
            twins.model.join(throw_on_early_termination=True),
        ):
            if dist.get_rank() == 1:
                plain_step(twins.model, 1, 0)


@pytest.mark.parametrize("divide_by_all", [True, False])
@pytest.mark.parametrize("sharded", [True, False])
@on_ranks(3)
def test_pytorchs_join_gives_stock_ddps_weights(divide_by_all, sharded):
    rank, weights = dist.get_rank(), []
    for wrap in (gradsync.DistributedDataParallel, Stock):
        model = wrap(seeded(mlp))
        if sharded:
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        else:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for lengths in ([2, 5, 3], [3, 1, 3]):
            joinables = [model, optimizer] if sharded else [model]
            with Join(joinables, divide_by_initial_world_size=divide_by_all):
                for step in range(lengths[rank]):
                    optimizer.zero_grad()
                    if not sharded:  # Its hook steps after every forward.
                        with model.no_sync():
                            plain_step(model, rank, -step)
                    plain_step(model, rank, step)
                    optimizer.step()
        weights.append(model.state_dict())
    for name, value in weights[1].items():
        assert_close(weights[0][name], value, name)
    assert_same_bits(weights[0].values())


@on_ranks(3)
def test_pytorchs_join_with_skipped_steps_and_its_other_options():
    rank = dist.get_rank()
    twins = Twins(Fragile, **TINY)
    with Join([twins.model], enable=False):
        twins.train()
    with Join([twins.model]):
        for step in range(3 if rank else 0):
            twins.model.zero_grad()
            if rank == 1 or step == 2:
                plain_step(twins.model, rank, twins.steps)
            else:
                if step == 1:
                    fail_midway(twins.model)
                twins.model.skip_step()
            twins.replay(plain_step, [1, 2] if step == 2 else [1])
            twins.check_gradients()
            twins.descend()
    assert_same_bits(twins.model.state_dict().values())

    with (
        pytest.raises(RuntimeError, match="exhausted"),
        Join([twins.model], throw_on_early_termination=True),
    ):
        for step in range(rank + 1):
            plain_step(twins.model, rank, step)
