"""A rank under `gradsync run` whose last rank, with `--recover`, is killed once.

Arguments: DEVICE BACKEND SCRATCH TOPIC. The note on TOPIC has a hash of the final state.
"""

import hashlib
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gradsync
import notes
from rank import Rank

_STEPS, _KILLED_AT = 30, 17


def _is_pinned():
    from gradsync._recover import link

    mappings = [each for known in link.current()._mappings.values() for each in known]
    return bool(mappings) and all(each.bytes.is_pinned() for each in mappings)


def main(device_type, backend, scratch, topic):
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", GRADSYNC_SNAPSHOT_INTERVAL="1ms")
    torch.use_deterministic_algorithms(True)
    rank = Rank.start(device_type, backend)
    torch.manual_seed(0)
    layers = nn.Linear(64, 1024), nn.BatchNorm1d(1024), nn.Dropout(0.2), nn.Linear(1024, 1024)
    model = rank.wrap(nn.Sequential(*layers).to(rank.device))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    torch.manual_seed(1 + rank.index)
    is_victim = topic == "killed" and rank.index == rank.world_size - 1
    for step in gradsync.Resumable(model=model, optimizer=optimizer).loop(range(_STEPS)):
        if is_victim and step == _KILLED_AT and os.environ["GRADSYNC_GENERATION"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        model(torch.randn(16, 64, device=rank.device)).square().mean().backward()
        optimizer.step()
    values = repr([each.tolist() for each in model.state_dict().values()])
    is_pinned = topic == "killed" and device_type == "cuda" and _is_pinned()
    state = hashlib.sha256(values.encode()).hexdigest()
    notes.leave(Path(scratch), topic, rank.index, state=state, is_pinned=is_pinned)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
