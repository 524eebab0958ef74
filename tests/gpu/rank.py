"""What every rank program starts with."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from one_host import claim_device


@dataclass(frozen=True)
class Rank:
    index: int
    world_size: int
    device: torch.device
    backend: str
    host_group: dist.ProcessGroup
    """A Gloo group for the checks' own messages, which must not depend on the GPU."""

    @classmethod
    def start(cls, device_type, backend):
        index, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        device = claim_device(device_type, index, world_size)
        # The oracle repeats each rank's arithmetic, and must get the same.
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False
        dist.init_process_group(backend)
        return cls(index, world_size, device, backend, dist.new_group(backend="gloo"))

    @property
    def runtime(self):
        """`torch.cuda`, or `torch.cpu`, whose streams and events do nothing."""
        return torch.get_device_module(self.device)

    def wrap(self, module, **options):
        """Wraps `module` as an unmodified script would, and checks how its buckets travel."""
        device_ids = None if self.device.type == "cpu" else [self.device.index]
        model = nn.parallel.DistributedDataParallel(module, device_ids, **options)
        assert model._gradsync.needs_order, "the buckets do not travel over the script's group"
        return model

    @staticmethod
    def buckets_during_backward(model):
        ended, buckets = model._gradsync.reducer.last_trace()
        return sum(launched < ended for _, launched, _ in buckets)
