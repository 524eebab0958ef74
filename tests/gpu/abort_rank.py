"""A rank under `gradsync run`. The last is killed while the others' buckets need it.

Arguments: DEVICE BACKEND SCRATCH backward|update. The last says where the survivors are by then: in
backward, or blocked on a GPU that has an update queued behind those buckets.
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
_MINUTE_OF_CYCLES = 120 * 10**9


def _when_backward_reaches(layer, hook):
    def on_forward(_layer, _inputs, output):
        output.register_hook(hook)

    layer.register_forward_hook(on_forward)


def main(device_type, backend, scratch, moment):
    rank, scratch = Rank.start(device_type, backend), Path(scratch)
    store = dist.FileStore(str(scratch / "store"))
    victim = rank.world_size - 1
    model = rank.wrap(models.mlp(512, 512, 512, 512, 512).to(rank.device), bucket_cap_mb=1)
    batch = torch.randn(4, 512, device=rank.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for _ in range(_HEALTHY_STEPS):
        model(batch).sum().backward()
        optimizer.step()
    assert rank.buckets_during_backward(model) > 0, "no transfer would be in flight"
    rank.runtime.synchronize()

    def die(_):
        store.wait([f"sent{survivor}" for survivor in range(victim)])
        notes.leave(scratch, "killed", rank.index, at=time.monotonic())
        os.kill(os.getpid(), signal.SIGKILL)

    def tell_victim(_):
        store.set(f"sent{rank.index}", "1")

    before = [parameter.clone() for parameter in model.parameters()]
    if moment == "backward":
        # The victim dies half way through backward, once the others have come to the end of theirs.
        layer, hook = (3, die) if rank.index == victim else (0, tell_victim)
        _when_backward_reaches(model.module[layer], hook)
    elif rank.index == victim and rank.device.type == "cuda":
        # The victim's host finishes the step, but its GPU never comes to the buckets.
        _when_backward_reaches(model.module[-1], lambda _: torch.cuda._sleep(_MINUTE_OF_CYCLES))
    try:
        model(batch).sum().backward()
        optimizer.step()
        (die if rank.index == victim else tell_victim)(None)
        rank.runtime.synchronize()
        if rank.device.type == "cpu":
            dist.barrier()
        notes.leave(scratch, "raised", rank.index, type="nothing", at=time.monotonic())
    except Exception as error:
        ranks = error.finding.ranks if hasattr(error, "finding") else ()
        facts = {"type": type(error).__name__, "ranks": ranks, "at": time.monotonic()}
        facts["trusted"] = getattr(error, "weights_trusted", None)
        notes.leave(scratch, "raised", rank.index, **facts)
        # NCCL's kernels wait for the dead rank for ever, unless they were aborted.
        rank.runtime.synchronize()
        is_intact = moment != "backward" or all(map(torch.equal, before, model.parameters()))
        notes.leave(scratch, "drained", rank.index, at=time.monotonic(), is_intact=is_intact)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
