"""Times a small blocking all-reduce over Gloo with and without gradsync's check, turn by turn."""

import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import gradsync
from one_host import LOOPBACK

ROUNDS = 20
CALLS = 100


def rank_main(index: int, scratch: str, turn: "mp.Barrier", seconds: "mp.Queue") -> None:
    """Processes 0 and 1 are a stock job, and 2 and 3 a checked one."""
    is_checked, rank = divmod(index, 2)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/{is_checked}", rank=rank, world_size=2)
    if is_checked:
        gradsync.DistributedDataParallel(torch.nn.Linear(1, 1))
    value, taken = torch.zeros(1), []
    for number in range(2 * ROUNDS):
        turn.wait()
        if number % 2 == is_checked:
            began = time.perf_counter()
            for _ in range(CALLS):
                dist.all_reduce(value)
            taken.append((time.perf_counter() - began) / CALLS)
    if rank == 0:
        seconds.put((is_checked, statistics.median(taken)))
    dist.destroy_process_group()


def main() -> None:
    os.environ.update(LOOPBACK)
    context = mp.get_context("spawn")
    turn, seconds = context.Barrier(4), context.Queue()
    with tempfile.TemporaryDirectory() as scratch:
        mp.spawn(rank_main, (scratch, turn, seconds), nprocs=4)
    (_, stock), (_, checked) = sorted(seconds.get() for _ in range(2))
    print(
        f"stock {stock * 1e3:.2f} ms, checked {checked * 1e3:.2f} ms: {checked / stock:.2f} times"
    )


if __name__ == "__main__":
    main()
