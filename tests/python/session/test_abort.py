"""A stop reaches a rank that is blocked in its process group, and says what can be trusted."""

import math
import os
import pickle
import signal
import types

import pytest
import torch
import torch.distributed as dist
from support.harness import GLOO, PATIENCE, all_reports, try_ranks
from support.oracle import data, mlp, plain_step
from torch.distributed.optim import ZeroRedundancyOptimizer

import gradsync

needs_python_backend = pytest.mark.skipif(
    torch.__version__ < (2, 16), reason="a backend in Python needs 2.16"
)


def train_on_double(steps=3):
    from support import ordered_backend

    group, backend = ordered_backend.new_group()
    model = gradsync.DistributedDataParallel(mlp(), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        plain_step(model, dist.get_rank(), step)
        optimizer.step()
    return model, optimizer, group, backend


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def assert_rank_1_died(outcome, weights_trusted):
    error = outcome.error
    assert type(error) is gradsync.RankDiedError and error.finding.ranks == (1,), outcome
    assert error.weights_trusted is weights_trusted
    assert pickle.loads(pickle.dumps(error)).weights_trusted is weights_trusted
    assert f"optimizer state {'can' if weights_trusted else 'cannot'} be trusted" in str(error)


def block_in_a_bucket(rank):
    """Rank 1 dies as its bucket is about to be reduced."""
    model, _, _, backend = train_on_double()
    before = [parameter.clone() for parameter in model.parameters()]
    if rank == 1:
        backend._wait = lambda _: model._gradsync.session.client.flush() or die()
    try:
        plain_step(model, rank, 0)
    finally:
        assert all(map(torch.equal, before, model.parameters()))
        assert all(parameter.grad.ne(77).all() for parameter in model.parameters())
        dist.destroy_process_group()
        assert backend.aborted.is_set()


def block_in_the_scripts_own_call(rank):
    _, _, group, _ = train_on_double()
    die() if rank == 1 else dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()


@needs_python_backend
@pytest.mark.parametrize("script", [block_in_a_bucket, block_in_the_scripts_own_call])
def test_a_blocked_rank_raises_and_its_weights_are_intact(script):
    assert_rank_1_died(try_ranks(script, 2, env=GLOO)[0], weights_trusted=True)


class GpuDouble:
    """A test double of a GPU's stream. Once stuck, it completes nothing until `aborted` is set."""

    def __init__(self, aborted):
        self._aborted, self.is_stuck = aborted, False
        torch.cuda.is_current_stream_capturing = lambda: False
        torch.cuda.current_stream = torch.cuda.default_stream = lambda _: self
        torch._C._cuda_getCurrentRawStream = lambda _: 0

    def query(self):
        return not self.is_stuck or self._aborted.is_set()

    def record_event(self, _=None):
        return types.SimpleNamespace(query=self.query if self.is_stuck else lambda: True)

    def synchronize(self):
        assert self._aborted.wait(PATIENCE)


def block_on_the_gpu(rank, update_is_queued):
    model, optimizer, _, backend = train_on_double(steps=0)
    gpu = GpuDouble(backend.aborted)
    model._gradsync.session.updates.gpu = torch.device("cuda", 0)
    plain_step(model, rank, 0)
    gpu.is_stuck = update_is_queued
    optimizer.step()
    gpu.is_stuck = True
    dist.barrier()
    if rank == 1:
        die()
    gpu.synchronize()
    return "went on with invalid results"


@needs_python_backend
@pytest.mark.parametrize("update_is_queued", [False, True])
def test_a_rank_that_is_blocked_on_its_gpu_raises_before_it_can_use_the_results(update_is_queued):
    outcome = try_ranks(block_on_the_gpu, 2, update_is_queued, env=GLOO)[0]
    assert_rank_1_died(outcome, weights_trusted=not update_is_queued)


def stop_inside_a_sharded_update(rank):
    model = gradsync.DistributedDataParallel(mlp())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    plain_step(model, rank, 0)
    dist.barrier()
    die() if rank == 1 else optimizer.step()


def test_a_stop_in_the_middle_of_an_update_is_not_trusted():
    assert_rank_1_died(try_ranks(stop_inside_a_sharded_update, 2)[0], weights_trusted=False)


def train_on_nan(rank, by_hand):
    model = gradsync.DistributedDataParallel(mlp())
    for _ in range(2):
        (model(data(4)).sum() * math.nan).backward()
        if by_hand:
            model.module[0].weight.data -= model.module[0].weight.grad
        else:
            torch.optim.SGD(model.parameters(), lr=0.1).step()


@pytest.mark.parametrize("by_hand", [False, True])
def test_weights_are_trusted_after_a_nan_only_if_it_was_not_applied(by_hand):
    for outcome in try_ranks(train_on_nan, 2, by_hand):
        assert type(outcome.error) is gradsync.NonFiniteError
        assert outcome.error.weights_trusted is not by_hand


def step_inside_backward(rank):
    model = gradsync.DistributedDataParallel(mlp())
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, it=optimizer: it.step())
    plain_step(model, rank, 0)


def test_a_refusal_that_ends_the_ranks_is_printed_as_a_finding():
    outcomes = try_ranks(step_inside_backward, 2)
    (report,) = all_reports(outcomes)
    assert "error (unsupported): rank " in report
    printed = [line for o in outcomes for line in o.stderr.splitlines() if "[gradsync]" in line]
    assert "steps inside backward" in "".join(printed)
