"""Fine-tunes a pretrained encoder with Hugging Face's Trainer, which makes the DDP wrapper itself:

    gradsync run --nproc-per-node 2 examples/finetune_trainer.py train.tsv dev.tsv --out DIRECTORY

Each file has `sentence<TAB>class` on each line, as SST-2's have, or is a .csv. DIRECTORY gets the
model, and the loss curve in trainer_state.json.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
from labelled_text import Example, read_examples
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EvalPrediction,
    Trainer,
    TrainingArguments,
    set_seed,
)


def accuracy(result: EvalPrediction) -> dict[str, float]:
    return {"accuracy": float((result.predictions.argmax(-1) == result.label_ids).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    try:
        train, dev = read_examples(arguments.train), read_examples(arguments.dev)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    settings = TrainingArguments(
        arguments.out,
        use_cpu=torch.cuda.device_count() < int(os.getenv("LOCAL_WORLD_SIZE", "1")),
        max_steps=arguments.steps,
        per_device_train_batch_size=8,
        per_device_eval_batch_size=64,
        gradient_accumulation_steps=2,
        learning_rate=1e-4,
        warmup_steps=arguments.steps // 10,
        logging_steps=5,
        save_strategy="no",
        report_to=[],
    )
    set_seed(settings.seed)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    classes = max(2, 1 + max(label for _, label in train + dev))
    model = AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=classes)

    def encode(examples: list[Example]) -> list[dict[str, Any]]:
        return [{**tokenizer(text, truncation=True), "label": label} for text, label in examples]

    trainer = Trainer(
        model,
        settings,
        train_dataset=encode(train),
        eval_dataset=encode(dev),
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
