"""A test double of a backend, for CPU tensors. It moves nothing, and completes each call at once.

It needs PyTorch 2.16. PyTorch's own "fake" backend will not do, because DDP cannot use its futures.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend, _create_work_from_future


class IdleDouble(Backend):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: object) -> None:
        super().__init__(rank, size)

    def getBackendName(self) -> str:
        return "idle"

    def allreduce(self, tensors: list[Tensor], options: object) -> dist.Work:
        future = torch.futures.Future()
        future.set_result(tensors)
        return _create_work_from_future(future)

    broadcast = allreduce

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], _: object) -> dist.Work:
        return self.allreduce([output.copy_(inputs[0]) for output in outputs[0]], None)


def new_group() -> dist.ProcessGroup:
    dist.Backend.register_backend("idle", IdleDouble, devices=["cpu"])
    return dist.new_group(backend="idle")
