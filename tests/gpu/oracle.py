"""Repeats every rank's work in one process, to get the gradients that a step must give."""

import hashlib
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

# Relative to the largest of the terms. Half types get three units of rounding.
_TOLERANCE = {
    torch.float16: 3 * 2**-10,
    torch.bfloat16: 3 * 2**-7,
    torch.float32: 1e-5,
    torch.complex64: 1e-5,
    torch.float64: 1e-12,
    torch.complex128: 1e-12,
}


class Unsynchronised(nn.Module):
    """Stands in for the wrapper during a replay."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs):
        return self.module(*inputs)

    def no_sync(self):
        return nullcontext()


def _widened(tensor):
    dense = tensor.to_dense().resolve_conj()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).double()


def assert_is_mean(what, got, terms, divisor):
    """Checks `got` against the mean of `terms`. None counts as zero; all None must give None."""
    terms = [term for term in terms if term is not None]
    if not terms:
        assert got is None, f"{what} is set, though no rank used it"
        return
    assert got is not None, f"{what} is None"
    assert got.is_sparse == all(term.is_sparse for term in terms), f"{what} is {got.layout}"
    stacked = torch.stack([_widened(term) for term in terms])
    error = (_widened(got) - stacked.sum(0) / divisor).abs().max().item()
    allowed = _TOLERANCE.get(got.dtype, 0) * stacked.abs().max().item()
    assert error <= allowed, f"{what} is off by {error:.3g}, where {allowed:.3g} is allowed"


def _digest(tensor):
    if tensor is None:
        return None
    flat = tensor.detach().to_dense().cpu().resolve_conj().flatten().clone()
    return hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest()


def assert_same_bits(what, tensors, rank):
    """Checks that `tensors`, a dict by name, are bit for bit equal on all ranks."""
    mine = {name: _digest(tensor) for name, tensor in tensors.items()}
    everyone = [None] * rank.world_size
    dist.all_gather_object(everyone, mine, rank.host_group)
    differing = [name for name in mine if any(other[name] != mine[name] for other in everyone)]
    assert not differing, f"{what}: the ranks' bits differ in {differing}"


def gradients_of(module):
    """Copies the gradients on the current stream, and so gets what an optimizer would read."""
    return {n: None if p.grad is None else p.grad.clone() for n, p in module.named_parameters()}


class Twins:
    """Wrapped models, and plain copies on which each rank's work is replayed.

    `work(*models, rank_index, step)` makes one step's forwards and backwards.
    """

    def __init__(self, rank, *builders, **options):
        self.rank, self.steps = rank, 0

        def built(seed):
            torch.manual_seed(seed)
            return [build().to(rank.device) for build in builders]

        self.plain = nn.ModuleList(map(Unsynchronised, built(0)))
        self.wrapped = nn.ModuleList(rank.wrap(each, **options) for each in built(rank.index))
        self._first_plans = self._plans()
        state = self.wrapped.state_dict()
        for name, wanted in self.plain.state_dict().items():
            assert torch.equal(state[name], wanted), f"{name} is not the first rank's"

    def _plans(self):
        return sum(model._gradsync.reducer.plan_version for model in self.wrapped)

    def train(self, work, steps):
        for _ in range(steps):
            self.check_step(work, self.take_step(work))

    def take_step(self, work):
        self.wrapped.zero_grad()
        work(*self.wrapped, self.rank.index, self.steps)
        return gradients_of(self.wrapped)

    def check_step(self, work, gradients):
        """Checks what `take_step` returned, and then descends."""
        self.check_against_replay(work, gradients, range(self.rank.world_size))
        assert_same_bits(f"step {self.steps}", gradients, self.rank)
        self.descend(gradients)

    def check_against_replay(self, work, gradients, active, divisor=None):
        start = {name: buffer.clone() for name, buffer in self.plain.named_buffers()}
        replays, buffers = [], {}
        # The lowest active rank is replayed last, so its buffers are those that remain.
        for index in reversed(active):
            for name, buffer in self.plain.named_buffers():
                buffer.copy_(start[name])
            self.plain.zero_grad()
            work(*self.plain, index, self.steps)
            replays.append(gradients_of(self.plain))
            # A rank keeps its own buffers until its next forward.
            if index == self.rank.index:
                buffers = {name: buffer.clone() for name, buffer in self.plain.named_buffers()}
        for name, got in gradients.items():
            terms = [replay[name] for replay in replays]
            what = f"step {self.steps}: {name}.grad"
            assert_is_mean(what, got, terms, divisor or self.rank.world_size)
        for name, wanted in buffers.items() or self.plain.named_buffers():
            assert_is_mean(f"step {self.steps}: {name}", self.wrapped.get_buffer(name), [wanted], 1)

    @torch.no_grad()
    def descend(self, gradients):
        """Both twins take the same update, so rounding never builds up between them."""
        for name, gradient in gradients.items():
            if gradient is not None:
                for twin in (self.wrapped, self.plain):
                    twin.get_parameter(name).sub_(gradient.to_dense(), alpha=0.01)
        self.steps += 1

    def summary(self):
        """Describes the run. Fails unless the plan changed at least once."""
        plans = self._plans() - self._first_plans
        assert plans > 0, "the plan never changed"
        return f"{self.steps} steps, {plans} new plan{'s' * (plans > 1)}"
