"""`gradsync.stats()`, and a finding's job and step. Sleeps here are lower bounds, never limits."""

import itertools
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from support.frameworks import Training
from support.harness import on_ranks, try_ranks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import gradsync

PHASES = ["input", "forward", "backward", "optimizer", "waiting"]


def test_outside_a_job_there_are_none_and_pytorch_is_not_imported():
    check = "import gradsync, sys; assert gradsync.stats() == {} and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


@on_ranks(3)
def test_each_phase_and_the_slowest_rank_show():
    rank = dist.get_rank()
    # The group's members have other numbers than the job's ranks.
    gradsync.install()
    group = dist.new_group([1, 2])
    if rank != 0:
        model = gradsync.DistributedDataParallel(nn.Linear(1, 1), process_group=group)
        assert gradsync.stats() == {}
        model(torch.ones(1)).backward()
        time.sleep(1.0 * (rank == 2))
        loss = model(torch.ones(1))
        time.sleep(0.05)
        loss.register_hook(lambda _: time.sleep(0.02))
        loss.backward()
        stats = {name.removeprefix("gradsync/"): value for name, value in gradsync.stats().items()}
        seconds = {phase: stats.pop(f"{phase}_seconds") for phase in PHASES}
        total = pytest.approx(sum(seconds.values()))
        assert stats == {"step": 2, "step_seconds": total, "slowest_rank": 2}
        assert seconds["forward"] + seconds["backward"] >= 0.07 and seconds["forward"] >= 0.05
        assert max(seconds, key=seconds.get) == ("input" if rank == 2 else "waiting")
    dist.barrier()


@on_ranks(2)
def test_a_watched_model_has_them_too():
    training = Training("FSDP2")
    training.net.pause = lambda phase: time.sleep(0.1 * (dist.get_rank() == 1))
    # The coordinator names the slowest rank, a moment later.
    for step in itertools.count(1):
        training.train(1)
        stats = gradsync.stats()
        assert stats["gradsync/step"] == step < 1000
        is_named = torch.tensor(int(stats.get("gradsync/slowest_rank") == 1))
        dist.all_reduce(is_named, dist.ReduceOp.MIN)
        if is_named:
            break
    if dist.get_rank() == 1:
        assert min(stats["gradsync/forward_seconds"], stats["gradsync/backward_seconds"]) >= 0.1
    else:
        assert stats["gradsync/waiting_seconds"] > 0


def log_to_tensorboard(rank, folder):
    """The recipes of docs/inspecting.md."""
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(f"{folder}/{rank}")
    gradsync.on_finding(lambda found: writer.add_text(found.kind, found.text, found.step))
    model = gradsync.DistributedDataParallel(nn.Linear(1, 1))
    for step in range(3):
        model(torch.ones(1)).backward()
        for name, value in gradsync.stats().items():
            writer.add_scalar(name, value, step)
    if rank == 0:
        with pytest.raises(gradsync.RankLeftError):
            model(torch.ones(1)).backward()
    dist.destroy_process_group()
    writer.close()


def test_tensorboard_reads_what_the_recipes_write(tmp_path):
    outcomes = try_ranks(log_to_tensorboard, 2, tmp_path)
    assert [outcome.exit_code for outcome in outcomes] == [0, 0], outcomes
    events = EventAccumulator(str(tmp_path / "0")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("gradsync/step")] == [
        (0, 1),
        (1, 2),
        (2, 3),
    ]
    assert len(events.Tags()["scalars"]) == 3 + len(PHASES)
    (text,) = events.Tensors("rank-left/text_summary")
    assert text.step == 3 and b"rank 1 " in text.tensor_proto.string_val[0]


def die_after_four_steps(rank, daemon_pid):

    model = gradsync.DistributedDataParallel(nn.Linear(1, 1))
    for _ in range(4):
        model(torch.ones(1)).backward()
    if rank == 1:
        if daemon_pid:
            os.kill(daemon_pid, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    model(torch.ones(1)).backward()


@pytest.mark.parametrize("is_away", [False, True])
def test_a_finding_has_its_job_and_step(daemon, is_away):
    env = {**daemon.env, "GRADSYNC_JOB": "counted"}
    survivor, _ = try_ranks(die_after_four_steps, 2, daemon.process.pid * is_away, env=env)
    if is_away:
        daemon.kill()
    finding = survivor.error.finding
    assert (finding.kind, finding.job, finding.step) == ("rank-died", "counted", 4)
