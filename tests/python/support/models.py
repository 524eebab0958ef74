"""Models that are hard to train correctly, for tests in several files."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.oracle import Branches, data, integers, mlp

TINY = {"bucket_cap_mb": 0.0001}  # Wrapper options that give about one bucket for each parameter.


class Fragile(nn.Module):
    """With `fail`, backward raises after the buckets of `head` have been launched."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = mlp(), mlp()
        self.norm = nn.BatchNorm1d(4).double()
        self.table = nn.Embedding(5, 4, sparse=True).double()

    def forward(self, x, fail=False):
        x = self.norm(self.stem(x + self.table(integers(5, (3,), x[0, 0].item()))))
        if fail:
            x.register_hook(lambda _: 1 / 0)
        return self.head(x)


def fail_midway(model):
    """Runs a backward of a wrapped `Fragile` that raises halfway."""
    with pytest.raises(ZeroDivisionError):
        model.eval()(data((3, 4), 99), fail=True).sum().backward()
    model.train()
    assert model.module.head[0].weight.grad is not None


class Awkward(Branches):
    """Has sparse, complex, transposed, scalar and checkpointed parameters.

    Which of them are used, and how, changes with the rank and the step.
    """

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4, sparse=True).double()
        self.phase = nn.Parameter(torch.randn(4, dtype=torch.complex128))
        self.columns = nn.Parameter(torch.randn(4, 4).t())
        self.scalar = nn.Parameter(torch.randn((), dtype=torch.float64))

    def forward(self, x, rank, step):
        x = (x * self.phase).real @ self.columns.double() * self.scalar
        x = x + (self.table.weight[:3] if step + rank == 4 else self.table(torch.arange(3)))
        for _ in range(2 if step + rank == 5 else 1):
            x = checkpoint(self.branches[3], x, use_reentrant=True)
        if step > 6:
            x.register_hook(lambda _: self.in_backward())
        return super().forward(x, [(rank + step // 3) % 3])

    def in_backward(self):
        pass
