"""Ordinary training with Trainer, Accelerate and Lightning, on models with unused parameters.

    framework_jobs.py OUT [--flag] [--whole] [--resume EARLIER]

--whole trains from the start, and saves a checkpoint halfway. --resume goes on from the checkpoint
of an earlier run. --flag tells DDP to find unused parameters.
"""

import argparse
import os
from functools import partial
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

STEPS, ACCUMULATION, BATCH, CLIP = 6, 2, 2, 0.05


def examples(count):
    tokens = torch.randint(30, (count, 7), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row[0] % 2} for row in tokens]


# Two epochs on two ranks. The evaluation set does not divide evenly.
TRAIN, EVALUATION = examples(STEPS * ACCUMULATION * BATCH), examples(7)


def network(checkpointing=True):
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 20, "num_attention_heads": 3}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = BertConfig(vocab_size=30, num_hidden_layers=2, **sizes, **no_dropout)
    config.initializer_range = 0.25
    model = BertForSequenceClassification(config)
    model.idle = nn.ModuleDict({"query": nn.Linear(12, 12)})
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, weight_decay=0.01)


def with_trainer(out, checkpoint, flag, lora=False):
    model = network(checkpointing=False)
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=["query"]))
    arguments = TrainingArguments(
        out,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=flag,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        gradient_checkpointing=True,
        # Stock DDP cannot have both unused parameters and reentrant checkpoints.
        gradient_checkpointing_kwargs={"use_reentrant": not flag and not lora},
        max_grad_norm=CLIP,
        learning_rate=0.01,
        adam_epsilon=1e-4,
        max_steps=STEPS,
        save_steps=STEPS // 2,
        eval_strategy="steps",
        eval_steps=2,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=TRAIN, eval_dataset=EVALUATION)
    trainer.train(checkpoint and str(checkpoint / f"checkpoint-{STEPS // 2}"))
    return trainer.model_wrapped, trainer.evaluate()["eval_loss"]


def with_accelerate(out, checkpoint, flag):
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=ACCUMULATION,
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=flag)],
    )
    model = network()
    model, optimizer, train, evaluation = accelerator.prepare(
        model, optimizer_for(model), DataLoader(TRAIN, BATCH), DataLoader(EVALUATION, BATCH)
    )
    if checkpoint:
        accelerator.load_state(checkpoint)
    for epoch in range(1 if checkpoint else 0, 2):
        for batch in train:
            with accelerator.accumulate(model):
                accelerator.backward(model.train()(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            logits = [accelerator.gather_for_metrics(model.eval()(**b).logits) for b in evaluation]
        if epoch == 0:
            accelerator.save_state(out)
    return model, torch.cat(logits)


class Classifier(lightning.LightningModule):
    def __init__(self, automatic):
        super().__init__()
        self.network, self.automatic_optimization = network().train(), automatic

    def configure_optimizers(self):
        return optimizer_for(self)

    def training_step(self, batch, index):
        self.wrapper = [self.trainer.model]
        loss = self.network(**batch).loss
        if not self.automatic_optimization:
            self.manual_backward(loss / ACCUMULATION)
            if (index + 1) % ACCUMULATION == 0:
                self.clip_gradients(self.optimizers(), CLIP)
                self.optimizers().step()
                self.optimizers().zero_grad()
        return loss

    def validation_step(self, batch, _):
        self.log("loss", self.network(**batch).loss, sync_dist=True, batch_size=BATCH)


def with_lightning(out, checkpoint, flag, automatic):
    options = {"accumulate_grad_batches": ACCUMULATION, "gradient_clip_val": CLIP}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=DDPStrategy(find_unused_parameters=flag),
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(out, "{epoch}", save_top_k=-1)],
        **(options if automatic else {}),
    )
    model, loaders = (
        Classifier(automatic),
        [DataLoader(TRAIN, BATCH), DataLoader(EVALUATION, BATCH)],
    )
    trainer.fit(model, *loaders, ckpt_path=checkpoint and checkpoint / "epoch=0.ckpt")
    return model.wrapper[0], trainer.callback_metrics["loss"]


JOBS = {
    "trainer": with_trainer,
    "lora": partial(with_trainer, lora=True),
    "accelerate": with_accelerate,
    "lightning": partial(with_lightning, automatic=True),
    "lightning-manual": partial(with_lightning, automatic=False),
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("--flag", action="store_true")
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--resume", type=Path)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    runs = {"whole": None} if arguments.whole else {}
    runs.update({"resumed": arguments.resume / "whole"} if arguments.resume else {})

    results = {}
    for name, job in JOBS.items():
        for run, earlier in runs.items():
            model, metric = job(
                arguments.out / run / name, earlier and earlier / name, arguments.flag
            )
            assert type(model) is nn.parallel.DistributedDataParallel
            assert hasattr(model, "skip_step") != arguments.flag
            results[f"{name}, {run}"] = {"weights": model.state_dict(), "metric": metric}
            AcceleratorState._reset_state(reset_partial_state=True)
    torch.save(results, arguments.out / f"rank{os.environ['RANK']}.pt")


if __name__ == "__main__":
    main()
