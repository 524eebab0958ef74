"""Ordinary training with Trainer or Accelerate, over FSDP2 or DeepSpeed.

    sharded_trainers.py trainer|accelerate fsdp|deepspeed OUT

Prints the last evaluation's loss.
"""

import sys

import torch
import torch.distributed as dist
from accelerate import (
    Accelerator,
    DeepSpeedPlugin,
    DistributedType,
    FullyShardedDataParallelPlugin,
    PartialState,
)
from support.frameworks import import_deepspeed
from support.oracle import integers
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

STEPS, BATCH = 12, 2
ROWS = [{"input_ids": row, "labels": row[0] % 2} for row in integers(30, (8 * STEPS, 7), 0)]
ZERO = {
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
    "zero_allow_untested_optimizer": True,
}


def network():
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 20, "num_attention_heads": 3}
    return BertForSequenceClassification(BertConfig(vocab_size=30, num_hidden_layers=2, **sizes))


def allow_on_cpu(framework):
    """Accelerate offers these frameworks only on accelerators, so it is told that it has some."""
    dist.init_process_group("gloo")
    if framework == "deepspeed":
        import_deepspeed().init_distributed("gloo")
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    torch._C._get_accelerator = lambda *_: torch.device("cpu")


def with_trainer(framework, out):
    options = (
        {"deepspeed": ZERO}
        if framework == "deepspeed"
        else {
            "fsdp": True,
            "fsdp_config": {"version": 2, "transformer_layer_cls_to_wrap": ["BertLayer"]},
        }
    )
    arguments = TrainingArguments(
        out,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        max_steps=STEPS,
        save_steps=STEPS // 2,
        eval_strategy="steps",
        eval_steps=4,
        optim="adamw_torch",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    trainer = Trainer(network(), arguments, train_dataset=ROWS, eval_dataset=ROWS[:7])
    trainer.train()
    return trainer.evaluate()["eval_loss"]


def with_accelerate(framework, out):
    if framework == "deepspeed":
        plugin = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=ZERO)}
    else:
        plugin = {
            "fsdp_plugin": FullyShardedDataParallelPlugin(
                fsdp_version=2,
                auto_wrap_policy="transformer_based_wrap",
                transformer_cls_names_to_wrap=["BertLayer"],
            )
        }
    accelerator, model = Accelerator(gradient_accumulation_steps=2, **plugin), network()
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(ROWS, BATCH)
    )
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(out)
    model.eval()
    with torch.no_grad():
        return accelerator.gather(model(**batch).loss[None]).mean().item()


if __name__ == "__main__":
    trainer, framework, out = sys.argv[1:]
    allow_on_cpu(framework)
    loss = {"trainer": with_trainer, "accelerate": with_accelerate}[trainer](framework, out)
    print(f"final loss {loss}\n", end="")
    dist.destroy_process_group()
