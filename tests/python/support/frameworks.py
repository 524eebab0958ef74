"""Spreads a model over the ranks with each framework that gradsync watches, and trains it."""

import os
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gradsync._launch.install_in_rank import replace_stock_class
from gradsync._session import rendezvous
from gradsync._watch import hooks
from support.oracle import data, seeded

ZERO = ["ZeRO-1", "ZeRO-2", "ZeRO-3"]
DATA_PARALLEL = ["FSDP2", "FSDP1", "replicate on FSDP", "by hand", *ZERO]
"""The frameworks under which each of two ranks has its own batch, and gradsync only watches."""
RANKS_NEEDED = {"hybrid FSDP2": 4, "hybrid FSDP1": 4, "FSDP2 and TP": 4}


def watch():
    """Does in a rank of `run_ranks` what `gradsync run` does in its ranks."""
    replace_stock_class()
    ranks = list(range(dist.get_world_size()))
    rendezvous.session_for(dist.group.WORLD, ranks, torch.device("cpu"))
    hooks.install()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """`pause`, if set, is called with the name of each phase in the middle of that phase."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.experts = nn.ModuleList(nn.Linear(4, 2) for _ in range(2))
        self.pause = None

    def forward(self, x, routes=(0, 1)):
        x = self.blocks[0](x)
        if self.pause is not None:
            self.pause("forward")
            x.register_hook(lambda _: self.pause("backward"))
        x = self.blocks[1](x)
        return sum(self.experts[route](x) for route in routes)


def import_deepspeed():
    """Its shared-memory extension takes minutes to compile, and the ranks do without it."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


class Training:
    """`net` under `framework`. `data_rank` is equal on ranks that must have the same batches."""

    def __init__(self, framework, net=None, accumulation=1, bfloat16=False, compiled=False):
        watch()
        self.framework, self.accumulation, self.steps = framework, accumulation, 0
        self.net = self.model = seeded(Net, 0) if net is None else net
        self.data_rank, self.dtype, self._bfloat16 = dist.get_rank(), torch.float32, bfloat16
        self._spread()
        if compiled and framework in ZERO:
            self.model.compile(backend="aot_eager")
        self.call = self.model
        if compiled and framework not in ZERO:
            self.call = torch.compile(self.model, backend="aot_eager")
        if framework not in ZERO:
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, foreach=False)

    def _spread(self):
        from torch.distributed import fsdp

        framework, net, world = self.framework, self.net, dist.get_world_size()
        shape = (2, world // 2) if framework in RANKS_NEEDED else (world,)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])
        narrow = {"param_dtype": torch.bfloat16} if self._bfloat16 else {}
        if "TP" in framework:
            self.data_rank = dist.get_rank() // 2 if framework != "TP" else 0
            for block in net.blocks:
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, mesh[mesh.mesh_dim_names[-1]], plan)
            mesh = mesh["outer"]
        if "FSDP2" in framework:
            for module in (*net.blocks, net):
                fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(**narrow))
        elif "FSDP1" in framework:
            is_hybrid = framework == "hybrid FSDP1"
            self.model = FullyShardedDataParallel(
                net,
                auto_wrap_policy=ModuleWrapPolicy([Block]),
                device_id=torch.device("cpu"),
                sharding_strategy=ShardingStrategy["HYBRID_SHARD" if is_hybrid else "FULL_SHARD"],
                process_group=(mesh.get_group(1), mesh.get_group(0)) if is_hybrid else None,
                mixed_precision=fsdp.MixedPrecision(**narrow),
                use_orig_params=not is_hybrid,
            )
        elif framework == "replicate on FSDP":
            from torch.distributed._composable.replicate_with_fsdp import replicate

            for module in (*net.blocks, net):
                replicate(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(**narrow))
        elif framework == "replicate on DDP":
            from torch.distributed._composable import replicate

            replicate(net)
        elif framework == "DDP":
            self.model = nn.parallel.DistributedDataParallel(net)
        elif framework in ZERO:
            config = {
                "train_micro_batch_size_per_gpu": 3,
                "gradient_accumulation_steps": self.accumulation,
                "zero_optimization": {
                    "stage": int(framework[-1]),
                    "reduce_bucket_size": 64,
                    "allgather_bucket_size": 1024,
                },
                "bf16": {"enabled": self._bfloat16},
                "zero_allow_untested_optimizer": True,
            }
            self.model, self.optimizer, *_ = import_deepspeed().initialize(
                model=net, optimizer=torch.optim.AdamW(net.parameters()), config=config
            )
            self.dtype = torch.bfloat16 if self._bfloat16 else torch.float32

    @contextmanager
    def no_sync(self):
        set_sync = getattr(self.model, "set_requires_gradient_sync", lambda _: None)
        is_context = hasattr(self.model, "no_sync") and self.framework not in ZERO
        set_sync(False)
        with self.model.no_sync() if is_context else nullcontext():
            yield
        set_sync(True)

    def batch(self):
        self.steps += 1
        return data((3, 4), self.data_rank, self.steps, dtype=self.dtype)

    def backward(self, x=None, **arguments):
        is_autocast = self._bfloat16 and self.framework in ("by hand", "TP", "replicate on DDP")
        with torch.autocast("cpu", enabled=is_autocast):
            loss = self.call(self.batch() if x is None else x, **arguments).float().square().mean()
        self.model.backward(loss) if self.framework in ZERO else loss.backward()

    def average(self):
        for parameter in self.model.parameters() if self.framework == "by hand" else ():
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad)
                parameter.grad /= dist.get_world_size()

    def update(self):
        self.average()
        if self.framework in ZERO:
            self.model.step()
        else:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def train(self, updates, **arguments):
        for _ in range(updates):
            for _ in range(self.accumulation - 1):
                with self.no_sync():
                    self.backward(**arguments)
                if self.framework in ZERO:
                    self.model.step()
            self.backward(**arguments)
            self.update()
        return self

    def train_until_stopped(self, **arguments):
        """For a stop that comes a little after its cause. The harness ends a job that goes on."""
        while True:
            self.train(1, **arguments)
            dist.barrier()
