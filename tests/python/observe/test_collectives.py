"""`torch.distributed` calls: right for any layout, and checked against the other ranks'."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.findings import Findings, assert_stopped, only_warning, train, wait_until_stopped
from support.harness import all_reports, on_ranks, status, try_ranks
from support.oracle import data, plain_step

import gradsync
from gradsync._compat import strided as strided_tensors

LAYOUTS = {
    "transposed": lambda t: t.t().contiguous().t(),
    "with gaps": lambda t: torch.stack([t, -t], -1)[..., 0],
    "a slice": lambda t: torch.cat([t, -t], 1)[:, : t.shape[1]],
    "contiguous": torch.clone,
}


def each_collective(lay, rank, async_op):
    """Yields what each call gave, and what it should have."""
    parts = [data((6, 4), member) for member in range(3)]
    rows = slice(2 * rank, 2 * rank + 2)

    def blank(*shape):
        return lay(torch.zeros(shape, dtype=torch.float64))

    def call(function, *args, **kwargs):
        if (work := function(*args, **kwargs, async_op=async_op)) is not None:
            work.wait()

    def pieces():
        return [lay(piece) for piece in parts[rank].chunk(3)]

    call(dist.all_reduce, got := lay(parts[rank]))
    yield got, sum(parts)
    call(dist.broadcast, got := lay(parts[rank]), 1)
    yield got, parts[1]
    call(dist.reduce, got := lay(parts[rank]), 2)
    yield (got, sum(parts)) if rank == 2 else (0, 0)
    call(dist.all_gather, got := [blank(6, 4) for _ in parts], lay(parts[rank]))
    yield got, parts
    call(dist.all_gather_into_tensor, got := blank(18, 4), lay(parts[rank]))
    yield got, torch.cat(parts)
    got = [blank(6, 4) for _ in parts] if rank == 1 else None
    call(dist.gather, lay(parts[rank]), got, 1)
    yield got, parts if rank == 1 else None
    call(dist.scatter, got := blank(2, 4), pieces() if rank == 0 else None, 0)
    yield got, parts[0][rows]
    call(dist.reduce_scatter, got := blank(2, 4), pieces())
    yield got, sum(parts)[rows]
    call(dist.reduce_scatter_tensor, got := blank(2, 4), lay(parts[rank]))
    yield got, sum(parts)[rows]
    call(dist.all_to_all_single, got := blank(6, 4), lay(parts[rank]))
    yield got, torch.cat([part[rows] for part in parts])

    got, before, after = blank(6, 4), (rank - 1) % 3, (rank + 1) % 3
    sending = dist.isend(lay(parts[rank]), after)
    dist.irecv(got, before).wait() if async_op else dist.recv(got, before)
    sending.wait()
    yield got, parts[before]


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(3)
def test_every_collective_is_right_for_every_layout(async_op):
    train(0)
    rank, names = dist.get_rank(), list(LAYOUTS)
    for first in range(len(names)):
        for name in names[first], names[(first + rank) % len(names)]:
            for got, wanted in each_collective(LAYOUTS[name], rank, async_op):
                torch.testing.assert_close(got, wanted)


@on_ranks(2)
def test_expanded_conjugated_and_scalar_tensors():
    train(0)
    rank = dist.get_rank()
    expanded = torch.tensor([[1.0 + rank], [5.0]]).expand(2, 3)
    gathered = [torch.zeros(2, 3) for _ in range(2)]
    dist.all_gather(gathered, expanded)
    assert gathered[1].tolist() == [[2.0] * 3, [5.0] * 3]
    dist.all_reduce(expanded)
    assert expanded.tolist() == [[3.0] * 3, [10.0] * 3]
    with torch.inference_mode():
        strided = torch.ones(2, 4)[:, ::2]
        dist.all_reduce(strided, async_op=True).get_future().wait()
        dist.all_reduce(strided)
    assert strided.tolist() == [[4.0, 4.0]] * 2

    scalar = torch.tensor(rank + 1.0)
    dist.all_gather_into_tensor(both := torch.zeros(2), scalar)
    dist.all_gather(listed := [torch.zeros(1), torch.zeros(1)], scalar)
    dist.reduce_scatter_tensor(mine := torch.zeros(()), both)
    assert both.tolist() == torch.cat(listed).tolist() == [1.0, 2.0] and mine == 2 * scalar
    dist.broadcast(negated := torch.tensor([1 + 2j * (rank + 1)]).conj().imag, 0)
    assert negated.tolist() == [-2.0]

    varied = torch.ones(1).expand(3) if rank == 0 else torch.arange(3.0)
    if rank == 0:
        with pytest.raises(gradsync.UnsupportedError, match="expanded"):
            dist.all_reduce(varied)
    else:
        dist.all_reduce(varied)


@on_ranks(2)
def test_a_call_does_not_look_done_before_its_strided_result_is_in_place():
    train(0)
    rank, strided = dist.get_rank(), torch.ones(2, 4)[:, ::2]
    if rank == 1:
        dist.recv(torch.zeros(1), 0)  # Rank 0 has its future before the call can complete.
        dist.all_reduce(strided)
        return

    store, looked_done = strided_tensors.store, []

    def look_and_store(result, tensor):
        looked_done.append(future.done())
        store(result, tensor)

    with mock.patch.object(strided_tensors, "store", look_and_store):
        work = dist.all_reduce(strided, async_op=True)
        future = work.get_future()
        dist.send(torch.zeros(1), 1)
        (result,) = future.wait()
        work.wait()
    assert looked_done == [False]
    assert result is strided and strided.tolist() == [[2.0, 2.0]] * 2


@on_ranks(2)
def test_a_future_raises_when_the_result_does_not_fit_an_expanded_tensor():
    train(0)
    if dist.get_rank() == 1:
        dist.all_reduce(torch.arange(3.0))
        return
    future = dist.all_reduce(torch.ones(1).expand(3), async_op=True).get_future()
    with pytest.raises(RuntimeError, match="expanded"):
        future.wait()


@on_ranks(3)
def test_calls_that_differ_harmlessly_raise_no_alarm():
    model, rank = train(1), dist.get_rank()
    dist.all_reduce(torch.ones(2, 3) if rank else torch.ones(6))
    if (work := dist.all_reduce(torch.ones(1), async_op=rank == 1)) is not None:
        work.wait()
    if rank == 0:
        dist.all_gather_into_tensor(torch.zeros(6), torch.ones(2))
    else:
        dist.all_gather([torch.zeros(2) for _ in range(3)], torch.ones(2))
    dist.all_to_all_single(got := torch.zeros(3 * rank), torch.ones(3), [rank] * 3, [0, 1, 2])
    assert got.all()
    dist.broadcast_object_list(objects := ["x" * rank], 2)
    dist.gather_object("y" * rank, [None] * 3 if rank == 0 else None)
    assert objects == ["xx"]
    dist.monitored_barrier()
    with pytest.raises(RuntimeError, match="BAND"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)

    first, second = dist.new_group(), dist.new_group()
    order = (first, second) if rank else (second, first)
    for work in [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in order]:
        work.wait()
    if rank == 0:
        assert {dist.recv(torch.zeros(4)) for _ in range(2)} == {1, 2}
    else:
        dist.send(torch.ones(rank), 0)
    plain_step(model, rank, 0)


def checkpoint_in_the_background(rank):
    """Each rank's two threads arrive in the other order, and so seem to wait for each other."""
    model, saving, findings = train(3), dist.new_group(), Findings()
    released = threading.Event()

    def save():
        if rank == 1:
            released.wait()
        dist.barrier(saving)

    gradsync.on_finding(lambda _: released.set())
    with ThreadPoolExecutor() as pool:
        saved = pool.submit(save)
        if rank == 0:
            findings.next("stall")
        plain_step(model, rank, 0)
        saved.result()


def test_waits_on_different_threads_are_no_deadlock():
    outcomes = try_ranks(checkpoint_in_the_background, 2, env={"GRADSYNC_STALL_WARNING": "3"})
    only_warning(outcomes, "stall")


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def gather(tensor):
    dist.all_gather([torch.empty_like(tensor) for _ in range(3)], tensor)


MISMATCHES = {
    "size": (lambda odd: dist.all_reduce(ones(5 if odd else 6)), ["[5]", "[6]"]),
    "dtype": (lambda odd: gather(ones(2, dtype=torch.int32 if odd else None)), ["int32"]),
    "shape": (lambda odd: gather(ones(3, 2) if odd else ones(2, 3)), ["[3, 2]", "[2, 3]"]),
    "root": (lambda odd: dist.broadcast(ones(1), 2 if odd else 0), ["root 2", "root 0"]),
    "reduction": (
        lambda odd: dist.all_reduce(ones(1), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        ["(max)", "(sum)"],
    ),
    "kind": (
        lambda odd: dist.barrier() if odd else dist.all_gather_object([None] * 3, 1),
        ["barrier", "all_gather_object", "test_collectives.py"],
    ),
    "splits": (
        lambda odd: dist.all_to_all_single(ones(6), ones(6), None, [3, 2, 1] if odd else None),
        ["rank 1 sends 3 elements to rank 0, which expects 2"],
    ),
}


def make_mismatched_call(rank, name):
    train(0)
    MISMATCHES[name][0](rank == 1)


@pytest.mark.parametrize("name", MISMATCHES)
def test_mismatch_moves_no_data_and_is_raised_on_every_rank(name):
    outcomes = try_ranks(make_mismatched_call, 3, name)
    assert_stopped(outcomes, gradsync.OperationMismatchError, 1, *MISMATCHES[name][1])


def test_mismatch_can_be_left_to_pytorch():
    env = {"GRADSYNC_ON_FINDING": "operation-mismatch=warn"}
    outcomes = try_ranks(make_mismatched_call, 3, "shape", env=env)
    assert "[3, 2]" in only_warning(outcomes, "operation-mismatch")


def use_groups_in_another_order(rank):
    model, pair = train(3), dist.new_group([0, 1])
    if rank == 1:
        dist.all_reduce(ones(1), group=pair)
    if rank == 0:
        plain_step(model, rank, 0)
    wait_until_stopped(model)


def test_deadlock_across_groups_while_a_third_rank_is_busy():
    for outcome in try_ranks(use_groups_in_another_order, 3)[:2]:
        assert type(outcome.error) is gradsync.OperationMismatchError, outcome
        assert outcome.error.finding.ranks == (0, 1)
        assert all(word in str(outcome.error) for word in ("deadlock", "all_reduce", "step 3"))


BLOCKED = {
    "both send": (lambda rank: dist.send(ones(2), 1 - rank), "send to rank 0 of float32 [2]"),
    "both receive": (lambda rank: dist.irecv(ones(2), 1 - rank).wait(), "recv from rank 1"),
    "tags differ": (
        lambda rank: dist.recv(ones(2), 0, tag=1) if rank else dist.send(ones(2), 1, tag=2),
        "with tag 2",
    ),
    "no receive": (lambda rank: dist.barrier() if rank else dist.send(ones(2), 1), "barrier"),
    "asynchronous": (
        lambda rank: dist.broadcast(ones(9, dtype=torch.int32 if rank else None), 0, async_op=True),
        "int32 [9]",
    ),
}


def block_inside_pytorch(rank, name):
    """Such a rank cannot raise, and there is no launcher to end it."""
    train(0)
    gradsync.on_finding(lambda _: os._exit(1))
    try:
        BLOCKED[name][0](rank)
    finally:
        threading.Event().wait()


@pytest.mark.parametrize("name", BLOCKED)
def test_calls_that_block_inside_pytorch(name, daemon):
    try_ranks(block_inside_pytorch, 2, name, env=daemon.env)
    (finding,) = status(daemon.address)["coordinators"][0]["jobs"][0]["findings"]
    assert finding["kind"] == "FINDING_KIND_OPERATION_MISMATCH", finding
    assert BLOCKED[name][1] in str(finding)


def send_to_a_rank_that_finishes(rank):
    train(0)
    if rank == 0:
        dist.send(ones(2), 1)


def test_send_to_a_rank_that_has_finished():
    outcomes = try_ranks(send_to_a_rank_that_finishes, 2)
    assert_stopped(outcomes, gradsync.RankLeftError, 1, "send to rank 1", ranks=[0])


def time_out_on_purpose(rank):
    train(0)
    group, store = dist.new_group(), dist.FileStore("done", -1)
    if rank == 0:
        with pytest.raises(RuntimeError, match="monitoredBarrier"):
            dist.monitored_barrier(group, timedelta(seconds=0.2))
        store.set("timed out", "")
    store.get("timed out")


def test_scripts_own_timeout_is_left_to_the_script():
    outcomes = try_ranks(time_out_on_purpose, 2)
    assert outcomes[0].error is None, outcomes[0].traceback
    assert not [line for line in all_reports(outcomes) if "stall" in line]
