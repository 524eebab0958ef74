"""Repeats every rank's work in one process, to get the gradients that a step must give."""

import copy
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

import gradsync

TOLERANCE = {
    torch.float64: 1e-10,
    torch.complex128: 1e-10,
    torch.float32: 1e-5,
    torch.complex64: 1e-5,
    torch.float16: 5e-3,
    torch.bfloat16: 4e-2,
}


def generator(*key):
    return torch.Generator().manual_seed(hash(key) % 2**32)


def data(shape, *key, dtype=torch.float64):
    """Returns random numbers that depend only on `key`, so a rank can recreate another's batch."""
    return torch.randn(shape, generator=generator(*key), dtype=dtype)


def integers(high, shape, *key):
    return torch.randint(high, shape, generator=generator(*key))


def mlp(inputs=4, outputs=4):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs)).double()


def seeded(build, seed=None):
    """Calls `build` under `seed`. The default is the rank, so each rank gets different weights."""
    torch.manual_seed(dist.get_rank() if seed is None else seed)
    return build()


def plain_step(model, rank, step):
    model(data((3, 4), rank, step)).square().mean().backward()


class Plain(nn.Module):
    """A test double of the wrapper that synchronises nothing."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def no_sync(self):
        return nullcontext()


def assert_close(got, want, what):
    assert (got is None) == (want is None), f"{what} is {got}, not {want}"
    if got is not None:
        assert got.layout == want.layout, f"{what} is {got.layout}, not {want.layout}"
        tolerance = TOLERANCE.get(want.dtype, 0)
        torch.testing.assert_close(
            got.to_dense(), want.to_dense(), rtol=tolerance, atol=tolerance, msg=lambda m: what + m
        )


def assert_same_bits(tensors, group=None):
    """Checks that `tensors` are bit for bit equal on all members of `group`. A collective."""
    flat = [t if t is None else t.detach().to_dense().resolve_conj().flatten() for t in tensors]
    mine = [t if t is None else bytes(t.clone().view(torch.uint8).numpy()) for t in flat]
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, mine, group)
    assert all(theirs == mine for theirs in everyone), "the ranks' bits differ"


def average(gradients, divisor):
    present = [g for g in gradients if g is not None]
    if any(not g.is_sparse for g in present):
        present = [g.to_dense() for g in present]
    return sum(present[1:], present[0]) / divisor if present else None


class Twins:
    """A wrapped model, and a plain copy on which each rank's work is replayed."""

    def __init__(self, build, wrap=gradsync.DistributedDataParallel, **options):
        self.group = options.get("process_group")
        self.ranks = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        self.plain = Plain(seeded(build, self.ranks[0]))
        self.model = wrap(seeded(build), **options)
        self.steps = 0
        self._buffers = {}

    def both(self):
        return self.model.module, self.plain.module

    def replay(self, work, ranks=None, divisor=None):
        """Sets the plain model's gradients to the average, and its buffers to the first rank's.

        A rank that trains keeps its own buffers until its next forward, so those are noted too.
        """
        start = copy.deepcopy(dict(self.plain.named_buffers()))
        each_rank, own_buffers = [], None
        for rank in reversed(ranks or self.ranks):
            for name, buffer in self.plain.named_buffers():
                buffer.data = start[name].clone()
            self.plain.zero_grad()
            work(self.plain, rank, self.steps)
            each_rank.append([p.grad for p in self.plain.parameters()])
            if rank == dist.get_rank():
                own_buffers = copy.deepcopy(dict(self.plain.module.named_buffers()))
        self._buffers = own_buffers or dict(self.plain.module.named_buffers())
        for parameter, *gradients in zip(self.plain.parameters(), *each_rank, strict=True):
            parameter.grad = average(gradients, divisor or len(self.ranks))

    def check_gradients(self):
        ours = dict(self.model.module.named_parameters(remove_duplicate=False))
        for name, parameter in self.plain.module.named_parameters():
            assert_close(ours[name].grad, parameter.grad, f"step {self.steps}: {name}.grad")
        for name, buffer in self._buffers.items():
            assert_close(self.model.module.get_buffer(name), buffer, f"step {self.steps}: {name}")

    def descend(self):
        """Takes a step of gradient descent on both models."""
        with torch.no_grad():
            for parameter in [*self.model.parameters(), *self.plain.parameters()]:
                if parameter.grad is not None:
                    parameter.sub_(0.05 * parameter.grad.to_dense())
        self.steps += 1

    def finish_step(self, work, **replay_options):
        """Checks the step that the wrapped model has just taken, and then updates both models."""
        self.replay(work, **replay_options)
        self.check_gradients()
        by_name = sorted(self.model.module.named_parameters(remove_duplicate=False))
        assert_same_bits([parameter.grad for _, parameter in by_name], self.group)
        self.descend()

    def train(self, work=plain_step, steps=4):
        """Trains and checks each step. `work(model, rank, step)` runs forward and backward."""
        for _ in range(steps):
            self.model.zero_grad()
            work(self.model, dist.get_rank(), self.steps)
            self.finish_step(work)
        return self


def launched_during_backward(model):
    """Returns how many buckets of the last step were launched before backward ended."""
    ended, buckets = model._gradsync.reducer.last_trace()
    return sum(launched < ended for _, launched, _ in buckets)


def over_gloo():
    return os.environ.get("GRADSYNC_SHARED_MEMORY") == "0"


def assert_overlaps(model):
    """Checks that buckets were launched during backward over Gloo, and not over shared memory.

    Over shared memory, gradients are averaged in place after the verdict.
    """
    assert (launched_during_backward(model) > 0) == over_gloo()


class Branches(nn.Module):
    """A model whose forward uses only the `chosen` branches, so the others get no gradient."""

    def __init__(self, count=4):
        super().__init__()
        self.trunk = mlp()
        self.branches = nn.ModuleList(mlp() for _ in range(count))

    def forward(self, x, chosen=(0,)):
        x = self.trunk(x)
        return sum((self.branches[index](x) for index in chosen), x)
