"""Jobs that look odd and are sound. None may print a finding."""

import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from support.harness import launch, on_ranks, write_script
from support.oracle import data, mlp, plain_step

from gradsync import DistributedDataParallel as DDP

STEPS = 210  # Enough for three fingerprints.


def loss_of(model, step):
    return model(data((3, 4), dist.get_rank(), step).float()).float().square().mean()


@pytest.mark.parametrize("scaler", ["PyTorch's", "the script's own"])
@on_ranks(2)
def test_loss_scaler_overflows(scaler):
    model = DDP(mlp().float())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    pytorchs = torch.amp.GradScaler("cpu", init_scale=2.0**40, growth_interval=3)
    scale, overflows = 2.0**40, 0
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, step)
        (pytorchs.scale(loss) if scaler == "PyTorch's" else loss * scale).backward()
        overflowed = not all(p.grad.isfinite().all() for p in model.parameters())
        overflows += overflowed
        scale *= 0.5 if overflowed else 2
        if scaler == "PyTorch's":
            pytorchs.step(optimizer)
            pytorchs.update()
    assert 30 < overflows < STEPS - 30


@pytest.mark.parametrize("ascent", ["under no_sync", "round the wrapper", "synchronised"])
@on_ranks(2)
def test_sharpness_aware_minimisation(ascent):
    model = DDP(mlp().float())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        with ExitStack() as stack:
            if ascent != "synchronised":
                stack.enter_context(model.no_sync())
            loss_of(model.module if ascent == "round the wrapper" else model, step).backward()
        nudges = [0.5 * p.grad / p.grad.norm() for p in model.parameters()]
        torch._foreach_add_([p.data for p in model.parameters()], nudges)
        optimizer.zero_grad()
        loss_of(model, step).backward()
        torch._foreach_sub_([p.data for p in model.parameters()], nudges)
        optimizer.step()


@on_ranks(2)
def test_ignored_parameters_and_weights_that_one_rank_swaps_to_evaluate():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    net = mlp()
    DDP._set_params_and_buffers_to_ignore_for_model(net, ["2.weight", "2.bias"])
    model = DDP(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(STEPS):
        if rank == 0:
            with torch.no_grad():
                net[0].weight.neg_()
                model(data((3, 4), step))
                net[0].weight.neg_()
        optimizer.zero_grad()
        plain_step(model, rank, step)
        optimizer.step()


@on_ranks(2)
def test_nan_in_a_batch_that_is_dropped():
    model = DDP(mlp(), bucket_cap_mb=0)
    for step in range(6):
        model.zero_grad()
        if step != 4 or dist.get_rank() == 0:
            plain_step(model, dist.get_rank(), step)
            continue
        with (
            model.module[0].weight.register_hook(lambda _: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            (model(data((3, 4), step)).sum() * torch.nan).backward()
        model.skip_step()


BUSY_JOB = """
import time, torch, torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()
time.sleep(15 * rank)
net = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.GELU())))
compiled = torch.compile(net)
model = nn.parallel.DistributedDataParallel(compiled)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
began, is_over, steps = None, torch.tensor(False), 0
while not is_over:
    optimizer.zero_grad()
    model(torch.randn(256, 512)).square().mean().backward()
    optimizer.step()
    began, steps = began or time.monotonic(), steps + 1
    if steps % 20 == 0:
        dist.broadcast(is_over := torch.tensor(time.monotonic() - began > 300), 0)
"""


@pytest.mark.long
def test_five_minutes_on_two_busy_cores_after_an_uneven_start_and_a_compilation(tmp_path):
    on_two_cores = ["taskset", "--cpu-list", "0,1"]
    with ExitStack() as stack:
        job = launch(write_script(tmp_path, BUSY_JOB), ranks=3, prefix=on_two_cores)
        for _ in range(2):
            busy = [*on_two_cores, sys.executable, "-c", "while True: pass"]
            stack.callback(stack.enter_context(subprocess.Popen(busy)).kill)
        print(job.succeed(patience=1200))
