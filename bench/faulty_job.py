"""An ordinary DDP script with one fault, named by its argument. bench/faults.py runs it."""

import ctypes
import os
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

FAULT = sys.argv[1]
RANK = int(os.environ["RANK"])
CULPRIT = RANK == 1
FAULTY_STEP = 5


def mark() -> None:
    """The fault has happened, or can now be proved."""
    os.write(1, f"<fault {time.time()}>\n".encode())


def work(phase: str) -> None:
    """With a straggler, a step is 100 ms, and the culprit's takes 20 ms more in one phase."""
    if FAULT.startswith("slow-"):
        time.sleep(0.045 if CULPRIT and f"slow-{phase}" == FAULT else 0.025)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 3 if CULPRIT and FAULT == "other-model" else 2)

    def forward(self, x: Tensor, use_head: bool) -> Tensor:
        work("forward")
        hidden = self.body(x)
        hidden.register_hook(lambda _: work("backward"))
        return self.head(hidden) if use_head else hidden


class Optimizer(torch.optim.SGD):
    def step(self, closure: None = None) -> None:
        work("optimizer")
        super().step()


def next_batch(step: int) -> Tensor:
    work("input")
    batch = torch.randn(5, 4)
    if step != FAULTY_STEP or not CULPRIT:
        return batch
    if FAULT not in ("drift", "other-size", "other-collective", "groups-crossed", "sends-crossed"):
        mark()
    if FAULT == "finishes":
        sys.exit()
    elif FAULT == "raises":
        raise KeyError("no such shard")
    elif FAULT in ("killed", "frozen"):
        os.kill(os.getpid(), signal.SIGKILL if FAULT == "killed" else signal.SIGSTOP)
    elif FAULT == "stuck":
        time.sleep(600)
    elif FAULT == "stuck-with-gil":
        ctypes.PyDLL(None).sleep(600)
    elif FAULT == "no-gpu":
        torch.zeros(1, device="cuda:99")
    elif FAULT == "nan":
        batch[0, 0] = torch.nan
    elif FAULT in ("cut-off", "transport-cut"):
        for cable in ("control", "data") if FAULT == "cut-off" else ("data",):
            subprocess.run(["ip", "link", "set", "dev", cable, "down"], check=True)
    return batch


def miscommunicate(other: dist.ProcessGroup) -> None:
    dist.barrier()
    mark()
    if FAULT == "other-size":
        dist.all_reduce(torch.ones(6 if CULPRIT else 9))
    elif FAULT == "other-collective" and CULPRIT:
        dist.broadcast(torch.ones(1), 0)
    elif FAULT == "sends-crossed" and RANK < 2:
        dist.send(torch.ones(3), 1 - RANK)
    else:
        dist.all_reduce(
            torch.ones(1), group=other if FAULT == "groups-crossed" and CULPRIT else None
        )


def main() -> None:
    dist.init_process_group("gloo")
    other = dist.new_group()
    net = Net()
    optimizer = Optimizer(net.parameters(), lr=0.02 if CULPRIT and FAULT == "drift" else 0.01)
    if FAULT == "other-model":
        dist.barrier()
        mark()
    model = DistributedDataParallel(net)
    for step in range(1000):
        if step == FAULTY_STEP and (FAULT.startswith("other-") or FAULT.endswith("-crossed")):
            miscommunicate(other)
        if step == 200 and FAULT == "drift":  # The second fingerprint that differs.
            mark()
        optimizer.zero_grad()
        use_head = not (FAULT == "unused" and CULPRIT and step >= FAULTY_STEP)
        model(next_batch(step), use_head).square().mean().backward()
        optimizer.step()
    time.sleep(600)


if __name__ == "__main__":
    main()
