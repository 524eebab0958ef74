"""A rank that trains DistilBERT with AdamW until it is ended, and logs when it did what.

    recovery_job.py resumable|checkpoints|torchft FOLDER

Each line of FOLDER/rank-N is [event, time, pid, step]. A script gets ready before it restores.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from workloads import DistilBert

MODE, FOLDER, RANK = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])


def log(event: str, step: int = 0) -> None:
    with open(FOLDER / f"rank-{RANK}", "a") as file:
        file.write(json.dumps([event, time.time(), os.getpid(), step]) + "\n")


def train(
    step: int, forward: Callable[..., torch.Tensor], optimizer: torch.optim.Optimizer
) -> None:
    log("begins", step)
    optimizer.zero_grad()
    forward(*net.batch(torch.device("cpu"))).backward()
    optimizer.step()
    log("ends", step)


def resumable() -> None:
    import gradsync

    dist.init_process_group("gloo")
    model = DistributedDataParallel(net)
    log("ready")
    for step in gradsync.Resumable(model=model, optimizer=adam).loop(range(10**9)):
        train(step, model, adam)


def checkpoints() -> None:
    """Saves once, after its second step, where a real job would save every ten minutes."""
    # torchrun's own store keeps the last start's addresses, and a restart often fails on those.
    store = f"file://{FOLDER}/store{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    dist.init_process_group("gloo", store, rank=RANK, world_size=2)
    model, path, first = DistributedDataParallel(net), FOLDER / "checkpoint.pt", 0
    log("ready")
    if path.exists():
        saved, first = torch.load(path), 2
        net.load_state_dict(saved["model"])
        adam.load_state_dict(saved["optimizer"])
    for step in range(first, 10**9):
        train(step, model, adam)
        if step == 1 and RANK == 0:
            torch.save({"model": net.state_dict(), "optimizer": adam.state_dict()}, path)


def with_torchft() -> None:
    """Each rank is a replica group of its own. A replacement heals within its first step."""
    import torchft

    def load(saved: dict[str, dict[str, object]]) -> None:
        net.load_state_dict(saved["model"])
        adam.load_state_dict(saved["optimizer"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=30)),
        load,
        lambda: {"model": net.state_dict(), "optimizer": adam.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=f"replica{RANK}",
    )
    model, optimizer = (
        torchft.DistributedDataParallel(manager, net),
        torchft.Optimizer(manager, adam),
    )
    log("ready")
    while True:
        train(manager.current_step(), model, optimizer)
        if manager.num_participants() == 2:
            log("together")


torch.manual_seed(0)
net = DistilBert()
adam = torch.optim.AdamW(net.parameters(), 1e-5)
torch.manual_seed(1 + RANK)
{"resumable": resumable, "checkpoints": checkpoints, "torchft": with_torchft}[MODE]()
