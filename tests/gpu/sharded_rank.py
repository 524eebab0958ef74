"""A rank under `gradsync run` that trains with FSDP2. The last rank is the culprit.

Arguments: DEVICE BACKEND healthy|slow|nan|routing.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from findings_rank import keep_busy
from rank import Rank

_STEPS = 150


class _Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
        self.experts = nn.ModuleList(nn.Linear(64, 8) for _ in range(2))

    def forward(self, x, route):
        return self.experts[route](self.layers(x))


def main(device_type, backend, fault):
    rank = Rank.start(device_type, backend)
    is_culprit = rank.index == rank.world_size - 1
    torch.manual_seed(0)
    model, mesh = _Mixture(), dist.init_device_mesh(device_type, (rank.world_size,))
    if is_culprit and fault == "slow":
        model.layers[1].register_forward_hook(lambda *_: keep_busy(rank.device, 0.05))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(rank.index)
    for step in range(_STEPS):
        if device_type == "cuda" and fault == "healthy" and step == 1:
            torch.cuda.set_sync_debug_mode("error")
        batch, is_faulty = torch.randn(4, 64, device=rank.device), is_culprit and step == 5
        batch *= torch.nan if is_faulty and fault == "nan" else 1
        optimizer.zero_grad()
        model(batch, int(is_faulty and fault == "routing")).square().mean().backward()
        optimizer.step()
        if step % 2 and fault != "healthy":
            rank.runtime.synchronize()
    if device_type == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
