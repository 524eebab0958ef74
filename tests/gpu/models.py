"""Small models, each of which loads one part of the GPU path."""

from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 33  # Odd sizes leave gradients that end off every alignment.


def mlp(*widths):
    layers = []
    for inputs, outputs in pairwise(widths or (WIDTH, 67, 129, WIDTH)):
        layers += nn.Linear(inputs, outputs), nn.Tanh()
    return nn.Sequential(*layers[:-1])


class Typed(nn.Module):
    """A branch for each dtype. It is linear, because PyTorch compiles complex functions on use."""

    def __init__(self, *dtypes):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 129, dtype=dtype), nn.Linear(129, WIDTH, dtype=dtype))
            for dtype in dtypes
        )

    def forward(self, x):
        results = [branch(x.to(branch[0].bias.dtype)) for branch in self.branches]
        return sum((y.real + y.imag if y.is_complex() else y).double() for y in results)


class Scaled(nn.Module):
    """The gradient of this model's float16 weight equals the input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH, dtype=torch.float16))

    def forward(self, x):
        return (self.weight.float() * x).sum()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = mlp()
        self.branches = nn.ModuleList(mlp() for _ in range(6))

    def forward(self, x, chosen):
        x = self.trunk(x)
        return sum((self.branches[index](x) for index in chosen), x)


class Recurrent(nn.Module):
    """Applies one block in several reentrant checkpoints, so its gradients arrive repeatedly."""

    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = mlp(), mlp(), mlp()

    def forward(self, x, repeats):
        x = self.stem(x)
        for _ in range(repeats):
            x = x + checkpoint(self.block, x, use_reentrant=True)
        return self.head(x)


def channels_last_convolutions():
    layers = nn.Conv2d(3, 10, 3), nn.Tanh(), nn.Conv2d(10, 7, (2, 3)), nn.Tanh(), nn.Conv2d(7, 5, 1)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(101, WIDTH, sparse=True), mlp()

    def forward(self, x, rows):
        return self.head(x + self.table(rows).sum(0) if len(rows) else x)


def normalised():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), mlp())


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        total = x.clone()
        dist.all_reduce(total)
        return total

    backward = forward


class SyncBatchNormDouble(nn.BatchNorm1d):
    """A test double for the CPU, with collectives in forward and backward as the real one has."""

    def forward(self, x):
        count = len(x) * dist.get_world_size()
        x = x - _Sum.apply(x.sum(0)) / count
        variance = _Sum.apply(x.square().sum(0)) / count
        return x * (variance + self.eps).rsqrt() * self.weight + self.bias


class Interrupted(nn.Module):
    """Calls `hook` half way through backward."""

    def __init__(self, hook):
        super().__init__()
        self.stem, self.head, self.hook = mlp(), mlp(), hook

    def forward(self, x):
        x = self.stem(x)
        x.register_hook(self.hook)
        return self.head(x)
