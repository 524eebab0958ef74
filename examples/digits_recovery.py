"""The early-exit network of digits_early_exit.py, in a loop that survives failures:

    gradsync run --nproc-per-node 2 --recover DIR examples/digits_recovery.py [--kill-in-epoch N]

With `--kill-in-epoch`, the last rank kills itself once. The job goes on from a snapshot, and ends
with the same weights as without the kill.
"""

import argparse
import hashlib
import os
import random
import signal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from digits_early_exit import DEPTH, EPOCHS, EarlyExitNet, evaluate, load
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import gradsync


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--kill-in-epoch", type=int, metavar="N")
    kill_in_epoch = parser.parse_args().kill_in_epoch
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    is_victim = rank == dist.get_world_size() - 1 and os.getenv("TORCHELASTIC_RESTART_COUNT") == "0"
    torch.manual_seed(0)
    random.seed(rank)
    train, test = load()
    sampler = DistributedSampler(train)
    loader = DataLoader(train, batch_size=24, sampler=sampler)
    model = DistributedDataParallel(EarlyExitNet())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    state = gradsync.Resumable(model=model, optimizer=optimizer)
    for epoch in state.loop(range(EPOCHS)):
        sampler.set_epoch(epoch)
        for images, labels in state.loop(loader):
            if is_victim and epoch == kill_in_epoch:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            logits = model(images, random.randint(1, DEPTH))
            (sum(F.cross_entropy(each, labels) for each in logits) / len(logits)).backward()
            optimizer.step()
    if rank == 0:
        weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
        print(evaluate(model, *test.tensors))
        print(f"the weights' hash is {hashlib.sha256(weights).hexdigest()[:16]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
