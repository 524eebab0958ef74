"""Faults that do not end a job by themselves: stalls, stragglers, NaN and drift."""

import ctypes
import json
import os
import re
import time

import pytest
import torch
import torch.distributed as dist
from support.findings import Findings, assert_stopped, only_warning, train
from support.harness import GLOO, all_reports, gradsyncctl, try_ranks
from support.oracle import Branches, data, mlp, plain_step
from torch import nn

import gradsync
from gradsync import DistributedDataParallel as DDP
from gradsync._watch.measures import digest_on_device


def wait_with_the_gil(path):
    """Blocks in native code that keeps the GIL, until the pipe is opened for writing."""
    ctypes.PyDLL(None).open(path, os.O_RDONLY)


def stall_in(rank, place):
    findings = Findings()
    if rank == 0:
        os.mkfifo("pipe")
        gradsync.on_finding(lambda _: place == "native code" and open("pipe", "w").close())
    model = train(3, bucket_cap_mb=0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def hold_up(*_):
        wait_with_the_gil(b"pipe") if place == "native code" else findings.next("stall")

    if rank == 1 and place == "forward":
        model.module[1].register_forward_hook(hold_up)
    elif rank == 1 and place == "backward":
        model.module[0].bias.register_hook(hold_up)
    elif rank == 1 and place == "optimizer":
        optimizer.step(hold_up)
    elif rank == 1:
        hold_up()
    plain_step(model, rank, 0)


@pytest.mark.parametrize(
    ("place", "phase", "frame"),
    [
        ("input", "outside forward and backward", "next"),
        ("forward", "in forward", "next"),
        ("backward", "in backward, 2 buckets launched", "next"),
        ("optimizer", "in the optimizer", "next"),
        ("native code", "outside forward and backward", "wait_with_the_gil"),
    ],
)
def test_stall_gives_the_phase_and_the_users_frames_first(place, phase, frame):
    route = GLOO if "buckets" in phase else {}
    outcomes = try_ranks(stall_in, 2, place, env={"GRADSYNC_STALL_WARNING": "4s", **route})
    text = only_warning(outcomes, "stall")
    assert re.search(
        rf"rank 1 \(.*\): alive, {phase}\n.*\.py:\d+ in {frame}\n.* in hold_up", text
    ), text


def straggle(rank):
    """Every rank also waits at a collective, which must not count as its own time."""
    model, seen = train(0), []
    gradsync.on_finding(lambda finding: finding.ranks and seen.append(finding))
    while True:
        time.sleep(0.1 if rank == 1 and not seen else 0)
        dist.all_reduce(count := torch.tensor(len(seen)), dist.ReduceOp.MIN)
        if count == 2:
            return seen
        time.sleep(0.01)
        plain_step(model, rank, 0)


def test_straggler_is_named_and_then_said_to_have_recovered():
    outcomes = try_ranks(straggle, 2)
    warning, note = outcomes[0].value
    assert (warning.kind, warning.severity, warning.ranks) == ("straggler", "warning", (1,))
    assert "input phase" in warning.summary and "rank 1 has recovered" in note.summary
    assert len(all_reports(outcomes)) == 2


class Heads(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.sound, self.spoilt = nn.Linear(4, 1).to(dtype), nn.Linear(4, 1).to(dtype)
        self.table = nn.Embedding(3, 2, sparse=True)

    def forward(self, x):
        return self.sound(x).sum(), self.spoilt(x).sum(), self.table(torch.tensor([1])).sum()


def spoil_one_step(rank, dtype, step, head, scaled=False):
    model, scaler = DDP(Heads(dtype)), torch.amp.GradScaler("cpu", enabled=scaled, init_scale=2.0)
    for number in range(6):
        model.zero_grad()
        losses = list(model(data((3, 4), rank, number).to(dtype)))
        if rank == 1 and number == step:
            losses[head] = losses[head] * (torch.nan if scaled else torch.inf)
        scaler.scale(sum(losses).real).backward()


@pytest.mark.parametrize(
    ("dtype", "step", "head", "name"),
    [
        (torch.float32, 0, 1, "spoilt"),
        (torch.float16, 3, 1, "spoilt"),
        (torch.bfloat16, 5, 1, "spoilt"),
        (torch.float64, 3, 2, "table"),
    ],
)
def test_non_finite_gradient_is_traced_to_its_rank_and_parameter(dtype, step, head, name):
    text = only_warning(try_ranks(spoil_one_step, 3, dtype, step, head), "non-finite")
    assert re.search(rf"rank 1 had .* of {name}\..* step {step} ", text) and "sound" not in text


def test_no_loss_scale_excuses_a_nan_loss():
    only_warning(try_ranks(spoil_one_step, 2, torch.float32, 2, 1, True), "non-finite")


def overflow_for_ever(rank):
    model = train(0)
    model.module[0].bias.register_hook(lambda gradient: gradient / (1 - rank))
    for step in range(140):
        model.zero_grad()
        (model(data((3, 4), rank, step)).sum() * 65536).backward()


def test_overflow_that_never_ends_is_news_after_all():
    text = only_warning(try_ranks(overflow_for_ever, 2), "non-finite")
    assert "rank 1 had" in text and "step 127" in text and "lasted for 128 steps" in text


def drift(rank, dtype):
    model = DDP(mlp().to(dtype))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1000):
        optimizer.zero_grad()
        model(data((3, 4), rank, step).to(dtype)).square().mean().backward()
        optimizer.step()
        if rank == 2 and step == 50:
            weight = model.module[2].weight.data
            weight.copy_(weight.flip(0))  # Its sum and its norm stay as they were.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replica_drift(dtype):
    outcomes = try_ranks(drift, 3, dtype)
    finding = assert_stopped(outcomes, gradsync.ReplicaDriftError, 2, "200 steps", "rate 0.01")
    assert finding.parameters == ("2.weight",)


def test_gpus_digest_takes_every_dtype():
    values = [torch.tensor([3.0, -4.0]).to(dtype) for dtype in (torch.half, torch.double)]
    values += [torch.tensor(3 + 4j).conj(), torch.tensor([7]), torch.zeros(0)]
    assert digest_on_device(values).tolist() == [[-1, -1, -1, 0, 0], [5, 5, 5, 0, 0]]


def leave_branches_unused(rank, steps):
    gradsync.on_finding(lambda _: 1 / 0)
    seen = []
    gradsync.on_finding(seen.append)
    net = Branches()
    net.trunk[0].requires_grad_(False)
    model = DDP(net)
    for step in range(steps):
        model(data((3, 4), rank, step), [0, 1] if rank else [0]).sum().backward()
    dist.destroy_process_group()
    return seen


def test_missing_gradients_reach_programs_and_the_summary_but_print_no_finding(daemon, tmp_path):
    file = tmp_path / "findings.jsonl"
    env = {**daemon.env, "GRADSYNC_FINDINGS_FILE": str(file), "GRADSYNC_JOB": "branchy"}
    outcomes = try_ranks(leave_branches_unused, 2, 5, env=env)
    assert not all_reports(outcomes) and "gradsync: " not in outcomes[1].stderr
    summary = "took 5 steps on 2 ranks; 8 parameters never trained: branches.2.*, branches.3.*\n"
    assert summary in outcomes[0].stderr and "gradsync: ranks waited" in outcomes[0].stderr
    for outcome in outcomes:
        (note,) = outcome.value
        assert (note.kind, note.severity, len(note.parameters)) == ("missing-gradient", "note", 12)
        assert "ZeroDivisionError" in outcome.stderr

    listed = gradsyncctl("findings", "--json", "--coordinator", daemon.address).stdout
    record = json.loads(listed)
    assert record["job_id"] and json.loads(file.read_text()) == {**record, "job_id": ""}
    assert (record["job"], record["kind"], record["summary"]) == (
        "branchy",
        note.kind,
        note.summary,
    )
    assert "branches.2.*" in gradsyncctl("findings", "--coordinator", daemon.address).stdout
    assert "sent as zeros" in gradsyncctl("status", "--coordinator", daemon.address).stdout


def test_missing_gradient_can_stop_the_job():
    env = {"GRADSYNC_ON_FINDING": "missing-gradient=stop"}
    for outcome in try_ranks(leave_branches_unused, 2, 1, env=env):
        assert type(outcome.error) is gradsync.MissingGradientError
        assert "gradsync: " not in outcome.stderr


def ask_for_a_missing_gpu(rank):
    model = train(1)
    if rank == 1:
        raise RuntimeError("CUDA error: invalid device ordinal")
    plain_step(model, rank, 0)


def test_invalid_device_ordinal_is_explained():
    outcomes = try_ranks(
        ask_for_a_missing_gpu, 2, env={"LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "77"}
    )
    phrases = ["local rank is 3", 'CUDA_VISIBLE_DEVICES is "77"', "invalid device ordinal"]
    assert_stopped(outcomes, gradsync.BadDeviceError, 1, *phrases, ranks=[0])
