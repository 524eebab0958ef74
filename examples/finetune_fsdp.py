"""Fine-tunes a pretrained encoder to classify sentences, with its layers sharded by FSDP2:

    gradsync run --nproc-per-node 2 examples/finetune_fsdp.py DIRECTORY

It is an ordinary FSDP2 script. Its arguments, data and training loop are those of finetune_bert.py.
"""

import math
from functools import partial

import torch
import torch.distributed as dist
from finetune_bert import choose_device, encode, fit, parse_arguments
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

EVALUATION_BATCH = 64


def shard(model: nn.Module, device: torch.device) -> None:
    """Makes each of the encoder's layers a unit of FSDP, and the rest of the model another."""
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for module in [*max(stacks, key=len, default=[]), model]:
        fully_shard(module, mesh=mesh)


def evaluation_batches(count: int) -> list[list[int]]:
    """This rank's share of `count` examples. All ranks must run as many forwards."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    batches = math.ceil(count // world_size / EVALUATION_BATCH)
    return [list(range(rank, count, world_size))[first::batches] for first in range(batches)]


def main() -> None:
    arguments = parse_arguments(__doc__)
    device = choose_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    if len(arguments.dev) < dist.get_world_size():
        raise SystemExit("dev.tsv needs at least one example for each rank")

    collate = partial(encode, AutoTokenizer.from_pretrained(arguments.model), device)
    sampler = DistributedSampler(arguments.train, seed=arguments.seed)
    train = DataLoader(arguments.train, arguments.batch_size, sampler=sampler, collate_fn=collate)
    shares = evaluation_batches(len(arguments.dev))
    dev = DataLoader(arguments.dev, batch_sampler=shares, collate_fn=collate)

    # FSDP broadcasts nothing, so all ranks build the new head from one seed.
    torch.manual_seed(arguments.seed)
    classes = max(2, 1 + max(label for _, label in arguments.train + arguments.dev))
    model = AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=classes)
    shard(model, device)
    torch.manual_seed(arguments.seed + rank)
    fit(model, train, dev, arguments, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
