"""Seeded random jobs against the oracle."""

import random
from contextlib import nullcontext

import pytest
import torch.distributed as dist
from support.harness import run_ranks
from support.oracle import Twins, data, integers, over_gloo
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 5
STEPS = 24
SEASON = 8  # Steps for which the blocks' odds of being used stay the same.


class Lookup(nn.Embedding):
    def forward(self, x):
        return x + super().forward(integers(7, (len(x),), round(x[0, 0].item(), 3)))


class Single(nn.Linear):
    """Float32 parameters in a float64 model. The weight is never used."""

    def forward(self, x):
        # The bias gets a gradient, but its rounding does not reach the float64 parameters'.
        return x + (self.bias - self.bias.detach())


class RandomNet(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.blocks = nn.ModuleList(self._block(draw) for _ in range(draw.randint(1, 7)))
        linears = [m for m in self.modules() if type(m) is nn.Linear and m.weight.shape == (5, 5)]
        if len(linears) > 1 and draw.random() < 0.5:
            linears[-1].weight = linears[0].weight

    @staticmethod
    def _block(draw):
        kind = draw.choice(["linear", "linear", "wide", "norm", "sparse", "single"])
        if kind == "wide":
            width = draw.randint(1, 90)
            return nn.Sequential(nn.Linear(WIDTH, width), nn.Linear(width, WIDTH)).double()
        if kind == "norm":
            return nn.LayerNorm(WIDTH).double()
        if kind == "sparse":
            return Lookup(7, WIDTH, sparse=True).double()
        if kind == "single":
            return Single(1, WIDTH)
        return nn.Linear(WIDTH, WIDTH, bias=draw.random() < 0.7).double()

    def forward(self, x, route):
        for index, reentrant in route:
            block = self.blocks[index]
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            x = x.tanh()
        return x


def random_work(seed):
    def work(model, rank, step):
        blocks = model.module.blocks
        season = random.Random(f"{seed} season {step // SEASON}")
        odds = [season.choice([0, 0.1, 0.5, 1, 1, 1]) for _ in blocks]
        for block in blocks:
            block.requires_grad_(season.random() > 0.15 or block is blocks[0])
        backwards = random.Random(f"{seed} step {step}").choice([1, 1, 1, 2])
        draw = random.Random(f"{seed} rank {rank} step {step}")

        def loss():
            order = [index for index, chance in enumerate(odds) if draw.random() < chance]
            if order and draw.random() < 0.2:
                order.append(draw.choice(order))
            if draw.random() < 0.1:
                draw.shuffle(order)
            route = [(index, draw.choice([None, None, True, False])) for index in order]
            x = data((3, WIDTH), draw.getrandbits(30)).requires_grad_()
            return model(x, route).square().mean()

        for _ in range(backwards):
            local = draw.choice([0, 0, 1, 2])
            for micro in range(local + 1):
                with model.no_sync() if micro < local else nullcontext():
                    sum(loss() for _ in range(draw.choice([1, 1, 2]))).backward()

    return work


def run_jobs(rank, seeds):
    """Returns how many plans each job had."""
    plans = []
    for seed in seeds:
        bucket_cap_mb = random.Random(seed).choice([None, 0, 0.0003, 0.002])
        twins = Twins(lambda seed=seed: RandomNet(seed), bucket_cap_mb=bucket_cap_mb)
        try:
            twins.train(random_work(seed), STEPS)
        except AssertionError as error:
            raise AssertionError(f"seed {seed} of {dist.get_world_size()} ranks") from error
        plans.append(twins.model._gradsync.reducer.plan_version)
    return plans


@pytest.mark.parametrize("jobs", [10, pytest.param(100, marks=pytest.mark.long)])
@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_random_jobs_match_the_oracle(world, jobs):
    seeds = range(1000 * world, 1000 * world + jobs)
    for start in range(0, jobs, 10):
        plans, *others = run_ranks(run_jobs, world, seeds[start : start + 10])
        assert all(theirs == plans for theirs in others)
        # A job's second plan comes with its first step, so only later ones show a revision.
        revised = sum(count > 2 for count in plans)
        assert revised >= len(plans) // 2 or not over_gloo(), plans
