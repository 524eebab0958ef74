"""A rank under `gradsync run`. The last is killed in backward, while the others' buckets need it.

Arguments: DEVICE BACKEND SCRATCH
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import models
import notes
from rank import Rank

_HEALTHY_STEPS = 6


def _when_backward_reaches(layer, hook):
    def on_forward(_layer, _inputs, output):
        output.register_hook(hook)

    layer.register_forward_hook(on_forward)


def main(device_type, backend, scratch):
    rank, scratch = Rank.start(device_type, backend), Path(scratch)
    store = dist.FileStore(str(scratch / "store"))
    victim = rank.world_size - 1
    model = rank.wrap(models.mlp(512, 512, 512, 512, 512).to(rank.device), bucket_cap_mb=1)
    batch = torch.randn(4, 512, device=rank.device)
    for _ in range(_HEALTHY_STEPS):
        model(batch).sum().backward()
    assert rank.buckets_during_backward(model) > 0, "no transfer would be in flight"
    rank.runtime.synchronize()

    def die(_):
        store.wait([f"sent{survivor}" for survivor in range(victim)])
        notes.leave(scratch, "killed", rank.index, at=time.monotonic())
        os.kill(os.getpid(), signal.SIGKILL)

    # The victim dies half way through backward, once the others have come to the end of theirs.
    if rank.index == victim:
        _when_backward_reaches(model.module[3], die)
    else:
        _when_backward_reaches(model.module[0], lambda _: store.set(f"sent{rank.index}", "1"))
    try:
        model(batch).sum().backward()
    except Exception as error:
        ranks = error.finding.ranks if hasattr(error, "finding") else ()
        facts = {"type": type(error).__name__, "ranks": ranks, "at": time.monotonic()}
        notes.leave(scratch, "raised", rank.index, **facts)
        # NCCL's kernels wait for the dead rank for ever, unless they were aborted.
        rank.runtime.synchronize()
        notes.leave(scratch, "drained", rank.index, at=time.monotonic())
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
