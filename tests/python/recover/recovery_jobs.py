"""Training scripts that kill themselves on a plan, and record what they saw and ended with.

    recovery_jobs.py KIND OUT

KILLS is a JSON list of [step, victim, seconds]. Once that step has begun, and the seconds have
passed, the victim is killed: a rank's number, or "job" for the launcher and rank 0. STEPS is the
length of the job. All ranks hang in the step HANG_AT.
"""

import copy
import hashlib
import json
import os
import random
import signal
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import gradsync

KIND, OUT = sys.argv[1], Path(sys.argv[2])
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS, STEPS_PER_EPOCH, BATCH = int(os.environ["STEPS"]), 10, 4
EPOCHS = STEPS // STEPS_PER_EPOCH


class Noisy(Dataset):
    """Draws from all three generators whenever a sample is loaded."""

    def __init__(self, accumulation=1):
        self.size = STEPS_PER_EPOCH * BATCH * WORLD * accumulation

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = torch.randn(8) + random.random() + numpy.random.rand()
        return {"x": torch.arange(8).mul(index).sin() + 0.1 * noise, "index": index}


class Net(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        layers = nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2)
        self.body = nn.Sequential(*layers, nn.Linear(width, width), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(width, 1) for _ in range(2))

    def forward(self, x, index, head=0):
        return {"loss": (self.heads[head](self.body(x))[:, 0] - index % 3).square().mean()}


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    numpy.random.seed(number)


def kill(victim):
    if victim == "job":
        os.kill(os.getppid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def begin_step(step, batch):
    with open(OUT / f"seen{RANK}", "a") as seen:
        seen.write(json.dumps([step, batch["index"].tolist(), batch["x"].sum().item()]) + "\n")
    for at, victim, seconds in json.loads(os.environ.get("KILLS", "[]")):
        marker = OUT / f"killed{at}"
        if (step, RANK) == (at, 0 if victim == "job" else victim) and not marker.exists():
            marker.touch()
            timer = threading.Timer(seconds, kill, [victim])
            timer.daemon = True
            timer.start()
    if step == int(os.environ.get("HANG_AT", -1)):
        (OUT / f"hangs{RANK}").touch()
        threading.Event().wait()


def end(*modules, extra=None):
    tensors = [t for module in modules for t in module.state_dict().values()]
    values = [getattr(t, "_local_tensor", t).tolist() for t in tensors]
    (OUT / f"result{RANK}").write_text(hashlib.sha256(repr([values, extra]).encode()).hexdigest())


def plain(accumulation=1, workers=0, width=16, zero=False, fsdp=False, branches=False):
    dist.init_process_group("gloo")
    seed(0)
    net = Net(width)
    ema = copy.deepcopy(net)
    if fsdp:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (WORLD,))
        for each in net, ema:
            fully_shard(each.body, mesh=mesh)
            fully_shard(each, mesh=mesh)
    model = net if fsdp else DistributedDataParallel(net, gradient_as_bucket_view=zero)
    if zero:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.9)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3, init_scale=3.0, enabled=zero)
    sampler = DistributedSampler(data := Noisy(accumulation))
    loader = DataLoader(data, BATCH, sampler=sampler, num_workers=workers)
    totals = {"steps": 0, "loss": torch.zeros(())}
    # This stands for a shard that is too large to be copied to another node.
    shard = torch.full([int(os.environ.get("SHARD_FLOATS", 1))], float(RANK))
    seed(1 + RANK)
    state = gradsync.Resumable(
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        scaler=scaler,
        ema=ema,
        totals=totals,
        shard=shard,
    )
    for epoch in state.loop(range(EPOCHS)):
        sampler.set_epoch(epoch)
        for number, batch in state.loop(enumerate(loader)):
            is_last = (number + 1) % accumulation == 0
            if is_last:
                begin_step(totals["steps"], batch)
            head = int(branches and random.random() < totals["steps"] / STEPS)
            with nullcontext() if is_last or fsdp else model.no_sync():
                loss = model(**batch, head=head)["loss"]
                if branches:  # A collective inside backward changes when buckets are launched.
                    loss.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
                scaler.scale(loss).backward()
            totals["loss"] += loss.detach()
            if not is_last:
                continue
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
            with torch.no_grad():
                for average, weight in zip(ema.parameters(), net.parameters(), strict=True):
                    average.lerp_(weight, 0.1)
            totals["steps"] += 1
            shard[-1] += 1
    end(net, ema, extra=[totals["loss"].item(), shard[-1].item(), scaler.get_scale()])
    dist.destroy_process_group()


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    seed(0)
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.9)
    loader = DataLoader(Noisy(2), BATCH, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(net, optimizer, scheduler, loader)
    seed(1 + RANK)
    totals = {"steps": 0}
    state = gradsync.Resumable(model=model, optimizer=optimizer, scheduler=scheduler, totals=totals)
    for _ in state.loop(range(EPOCHS)):
        for batch in state.loop(loader):
            with accelerator.accumulate(model):
                if accelerator.sync_gradients:
                    begin_step(totals["steps"], batch)
                    totals["steps"] += 1
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    end(net)


def with_trainer():
    from transformers import Trainer, TrainingArguments

    class Watched(Trainer):
        def training_step(self, model, inputs, *args):
            if self.accelerator.sync_gradients:
                begin_step(self.state.global_step, inputs)
            return super().training_step(model, inputs, *args)

    seed(0)
    arguments = TrainingArguments(
        OUT / "trainer",
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        num_train_epochs=EPOCHS,
        logging_steps=4,
        save_strategy="no",
        remove_unused_columns=False,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Watched(net := Net(), arguments, train_dataset=Noisy(2))
    loss = trainer.train().training_loss
    end(net, extra=[loss, [entry.get("loss") for entry in trainer.state.log_history]])


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.epoch_losses = Net(), []

        def training_step(self, batch, number):
            if number % 2:
                begin_step(self.global_step, batch)
            loss = self.net(**batch)["loss"]
            self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=BATCH)
            return loss

        def validation_step(self, batch):
            self.log("checked", self.net(**batch)["loss"], sync_dist=True, batch_size=BATCH)

        def on_train_epoch_end(self):
            self.epoch_losses.append(self.trainer.callback_metrics["loss_epoch"].item())

        def on_save_checkpoint(self, checkpoint):
            checkpoint["epoch_losses"] = self.epoch_losses

        def on_load_checkpoint(self, checkpoint):
            self.epoch_losses = checkpoint["epoch_losses"]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    seed(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=WORLD,
        strategy="ddp",
        max_epochs=EPOCHS,
        accumulate_grad_batches=2,
        val_check_interval=0.5,
        limit_val_batches=2,
        default_root_dir=OUT,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = DataLoader(Noisy(2), BATCH, shuffle=True), DataLoader(Noisy(), BATCH)
    trainer.fit(module := Module(), *loaders)
    end(module, extra=module.epoch_losses)


KINDS = {
    "plain": plain,
    "zero": lambda: plain(accumulation=2, workers=1, zero=True),
    "fsdp2": lambda: plain(fsdp=True),
    "branches": lambda: plain(width=600, branches=True),
    "accelerate": with_accelerate,
    "trainer": with_trainer,
    "lightning": with_lightning,
}
KINDS[KIND]()
