"""The script of the test job of `gradsync doctor`: two ranks average one gradient."""

import torch
import torch.distributed as dist

from gradsync._base.settings import setting
from gradsync._ddp.wrapper import DistributedDataParallel


def main() -> None:
    rank, gpus = int(setting("RANK")), torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus > 1 else "gloo")  # NCCL refuses to share a GPU.

    model = DistributedDataParallel(torch.nn.Linear(1024, 256, bias=False, device=device))
    model(torch.full((1, 1024), 1.0 + rank, device=device)).sum().backward()
    gradient = model.module.weight.grad
    if not bool((gradient == 1.5).all()):
        raise RuntimeError(f"the average of 1 and 2 came out as {gradient}")
    if rank == 0:
        where = ["the CPU", "one GPU, through the host", "two GPUs, over NCCL"][min(gpus, 2)]
        print(f"two ranks averaged 1 MiB of gradients on {where}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
