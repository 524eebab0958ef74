"""PyTorch's process groups: other backends, creation, timeouts and destruction."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.findings import Findings, assert_stopped, train
from support.harness import on_ranks, try_ranks
from support.oracle import data, mlp, plain_step

import gradsync


def every_call(group, layout):
    """The results of each kind of call on 4-D tensors that `layout` lays out."""
    rank, peer, results = dist.get_rank(), 1 - dist.get_rank(), []

    def new(rows=2):
        results.append(layout(data((rows, 3, 4, 5), rank, len(results))))
        return results[-1]

    def exchange():
        operations = [dist.P2POp(op, new(), peer, group) for op in (dist.isend, dist.irecv)]
        return dist.batch_isend_irecv(operations)

    dist.all_reduce(new(), group=group)
    dist.all_reduce(new(), group=group, async_op=True).wait()
    dist.broadcast(new(), 1, group)
    dist.reduce(new(), 0, group=group)
    dist.all_gather([new(), new()], new(), group)
    dist.all_gather_single(new(4), new(), group)
    dist.gather(new(), [new(), new()] if rank == 0 else None, 0, group)
    dist.scatter(new(), [new(), new()] if rank == 1 else None, 1, group)
    dist.reduce_scatter(new(), [new(), new()], group=group)
    dist.reduce_scatter_single(new(), new(4), group=group)
    dist.all_to_all([new(), new()], [new(), new()], group)
    dist.all_to_all_single(new(4), new(4), group=group)
    (dist.send, dist.recv)[rank](new(), peer, group)
    for work in exchange():
        work.wait()
    assert all(work.is_completed() for work in exchange())
    for work in exchange() if rank == 0 else ():  # Only one side coalesces.
        work.wait()
    for call in (dist.recv, dist.send) if rank == 1 else ():
        call(new(), peer, group)
    with dist._coalescing_manager(group, torch.device("cpu")):
        dist.all_reduce(new(), group=group)
        dist.all_reduce(new(), group=group)
    return results


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="a backend in Python needs 2.16")
@on_ranks(2)
def test_channels_last_tensors_come_through_a_backend_that_moves_raw_memory():
    from support import raw_memory_backend

    group = raw_memory_backend.new_group()
    stock = every_call(group, channels_last)
    train(0)  # From now on calls are intercepted.
    for layout in (channels_last, (channels_last, torch.clone)[dist.get_rank()]):
        torch.testing.assert_close(every_call(group, layout), stock, rtol=0, atol=0)


def make_a_group_among_its_members_alone(rank):
    train(0)
    if rank < 2:
        dist.new_group([0, 1])
    dist.new_group([0, 1, 2])


def test_group_that_could_never_form_is_explained():
    outcomes = try_ranks(make_a_group_among_its_members_alone, 3)
    phrases = ["new_group of ranks [0, 1, 2]", 'names "1"', 'names "2"', "that it is not in"]
    assert_stopped(outcomes, gradsync.OperationMismatchError, 2, *phrases)


@on_ranks(3)
def test_groups_that_stock_pytorch_can_form_are_formed():
    train(0)
    for ranks in ([0, 2], [1, 2]):
        group = dist.new_group(ranks)
    if dist.get_rank() > 0:
        dist.barrier(group)
    if dist.get_rank() < 2:  # As the last group, this needs no call from rank 2.
        dist.barrier(dist.new_group([0, 1]))


def forget_to_make_a_group(rank):
    train(0)
    dist.new_group() if rank == 0 else dist.barrier()


def test_group_that_a_rank_never_makes_is_a_deadlock():
    for outcome in try_ranks(forget_to_make_a_group, 2):
        assert "a deadlock" in str(outcome.error) and "at new_group of" in str(outcome.error)


@on_ranks(2)
def test_destroyed_groups_are_released():
    model = train(0)
    session = model._gradsync.session
    for local in [False, True] * 3:
        group = dist.new_group(use_local_synchronization=local)
        dist.all_reduce(torch.ones(1), group=group)
        (dist.send, dist.recv)[dist.get_rank()](torch.ones(1), 1 - dist.get_rank(), group)
        dist.destroy_process_group(group)
    assert [name for name, _ in session._sequences] == [dist.group.WORLD.group_name]
    plain_step(model, dist.get_rank(), 0)


def outlast_the_first_timeout(rank):
    findings, group = Findings(), dist.new_group()
    model = gradsync.DistributedDataParallel(mlp(), process_group=group)
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    for seconds in (0.5, 600):
        set_timeout(timedelta(seconds=seconds), group)
    if rank == 1:
        findings.next("stall")
    plain_step(model, rank, 0)
    set_timeout(timedelta(seconds=1), group)
    if rank == 1:
        findings.next("stall")
    plain_step(model, rank, 1)


def test_timeout_that_the_script_sets_later_counts():
    outcomes = try_ranks(outlast_the_first_timeout, 2, env={"GRADSYNC_STALL_WARNING": "3"})
    assert_stopped(outcomes, gradsync.StallError, 1, "step 1 of")
