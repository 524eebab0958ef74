"""A rank under `gradsync run` that asks NCCL for a GPU which is missing, or which it must share.

Arguments: DEVICE. With `cuda`, all ranks see the same one GPU. With `cpu`, they see none.
"""

import os
import sys

import torch
import torch.distributed as dist


def main(device_type):
    first_gpu = os.getenv("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first_gpu if device_type == "cuda" else ""
    dist.init_process_group("nccl")
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2, device="cuda"))


if __name__ == "__main__":
    main(*sys.argv[1:])
