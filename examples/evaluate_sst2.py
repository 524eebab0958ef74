"""Evaluates a sentence classifier on any number of ranks, with each example counted once:

    gradsync run --nproc-per-node 3 examples/evaluate_sst2.py dev.tsv

The file has `sentence<TAB>class` on each line, as SST-2's has, or is a .csv. Plain `python` runs it
in one process.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from labelled_text import read_examples
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gradsync


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    parser.add_argument("--predictions", type=Path, help="write a class for each example here")
    arguments = parser.parse_args()
    try:
        examples = read_examples(arguments.file)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    rank, world_size = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    if world_size > 1:
        dist.init_process_group("gloo")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = f"cuda:{int(os.getenv('LOCAL_RANK', '0')) % gpus}" if gpus else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSequenceClassification.from_pretrained(arguments.model).to(device).eval()

    # The sampler repeats examples to give all ranks as many. `gather` takes the repeats out.
    sampler = DistributedSampler(examples, world_size, rank, shuffle=False)
    batches = []
    with torch.inference_mode():
        for sentences, _ in DataLoader(examples, batch_size=16, sampler=sampler):
            tokens = tokenizer(list(sentences), padding=True, truncation=True, return_tensors="pt")
            batches.append(model(**tokens.to(device)).logits.argmax(-1))
    predictions = gradsync.gather(torch.cat(batches), indices=sampler).tolist()

    if rank == 0:
        correct = sum(got == label for got, (_, label) in zip(predictions, examples, strict=True))
        print(f"accuracy {correct / len(examples):.2%} ({correct} of {len(predictions)})")
        if arguments.predictions:
            arguments.predictions.write_text("".join(f"{each}\n" for each in predictions))
    if world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
