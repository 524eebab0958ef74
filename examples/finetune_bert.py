"""Fine-tunes a pretrained encoder to classify sentences. An ordinary DDP script:

    gradsync run --nproc-per-node 2 examples/finetune_bert.py DIRECTORY

DIRECTORY holds train.tsv and dev.tsv, with `sentence<TAB>class` on each line, as SST-2 has.
"""

import argparse
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from labelled_text import Example, read_examples
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    get_linear_schedule_with_warmup,
)


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=16, help="for each rank")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    try:
        arguments.train = read_examples(arguments.directory / "train.tsv")
        arguments.dev = read_examples(arguments.directory / "dev.tsv")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return arguments


def choose_device() -> torch.device:
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def encode(
    tokenizer: PreTrainedTokenizerBase, device: torch.device, examples: list[Example]
) -> dict[str, Tensor]:
    sentences, labels = zip(*examples, strict=True)
    batch = tokenizer(list(sentences), padding=True, truncation=True, return_tensors="pt")
    batch["labels"] = torch.tensor(labels)
    return dict(batch.to(device))


@torch.no_grad()
def count_correct(
    model: nn.Module, batches: Iterable[dict[str, Tensor]], device: torch.device
) -> int:
    """Over all ranks."""
    correct = torch.zeros((), dtype=torch.int64, device=device)
    for batch in batches:
        correct += (model(**batch).logits.argmax(-1) == batch["labels"]).sum()
    dist.all_reduce(correct)
    return int(correct)


def fit(
    model: nn.Module,
    train: DataLoader,
    dev: DataLoader,
    arguments: argparse.Namespace,
    device: torch.device,
) -> None:
    rank = dist.get_rank()
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate, fused=True)
    steps = arguments.epochs * len(train)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    for epoch in range(arguments.epochs):
        train.sampler.set_epoch(epoch)
        model.train()
        for batch in tqdm(train, desc=f"epoch {epoch + 1}", disable=True if rank else None):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        correct, total = count_correct(model.eval(), dev, device), len(arguments.dev)
        if rank == 0:
            print(f"epoch {epoch + 1}: dev accuracy {correct / total:.2%} ({correct} of {total})")


def main() -> None:
    arguments = parse_arguments(__doc__)
    device = choose_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(arguments.seed + rank)

    collate = partial(encode, AutoTokenizer.from_pretrained(arguments.model), device)
    sampler = DistributedSampler(arguments.train, seed=arguments.seed)
    train = DataLoader(arguments.train, arguments.batch_size, sampler=sampler, collate_fn=collate)
    dev = DataLoader(arguments.dev[rank::world_size], 64, collate_fn=collate)

    classes = max(2, 1 + max(label for _, label in arguments.train + arguments.dev))
    network = AutoModelForSequenceClassification.from_pretrained(
        arguments.model, num_labels=classes
    )
    model = DistributedDataParallel(network.to(device))
    fit(model, train, dev, arguments, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
