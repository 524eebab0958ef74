"""`gradsync.gather`."""

from collections import defaultdict, namedtuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.harness import on_ranks
from support.oracle import data
from torch.utils.data import DistributedSampler

import gradsync

Pair = namedtuple("Pair", "left right")
LENGTHS = [3, 0, 5]


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_layout=True)


@on_ranks(3)
def test_tensors_of_any_layout_and_length():
    layouts = [
        lambda x: x,
        lambda x: x.transpose(1, 3),
        lambda x: x[:, ::2, 1],
        lambda x: x[:, :1].expand(-1, 3, -1, -1),
        lambda x: x[:, 0, 0, 0],
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: torch.complex(x, x).conj(),
        lambda x: x > 0,
        lambda x: x.bfloat16().requires_grad_(),
        lambda x: x[:, :0],
        lambda x: x.relu().to_sparse(),
    ]
    parts = [data((length, 3, 2, 5), rank) for rank, length in enumerate(LENGTHS)]
    got = gradsync.gather([lay_out(parts[dist.get_rank()]) for lay_out in layouts])
    same(got, [lay_out(torch.cat(parts)).detach() for lay_out in layouts])

    rows = [part[:, 0, 0].relu() for part in parts]
    same(gradsync.gather(rows[dist.get_rank()].to_sparse_csr()).to_dense(), torch.cat(rows))


@on_ranks(3)
def test_nesting_lists_and_single_values():
    rank = dist.get_rank()
    results = defaultdict(lambda: None)
    results["texts"] = [f"{rank}.{row}" for row in range(LENGTHS[rank])]
    results["pair"] = Pair(np.full((LENGTHS[rank], 2), rank), {"loss": torch.tensor(rank / 2)})
    results["seconds"] = rank * 10
    results["logits"] = (
        torch.ones(LENGTHS[rank], 2, dtype=torch.int8) if rank != 1 else torch.empty(0)
    )
    results["tokens"] = torch.full((1, rank + 1), rank)
    if rank == 2:
        results["rare"] = [{"id": 7}]

    got = gradsync.gather(results)
    assert got["texts"] == ["0.0", "0.1", "0.2", "2.0", "2.1", "2.2", "2.3", "2.4"]
    assert got["pair"].left.tolist() == [[0, 0]] * 3 + [[2, 2]] * 5
    same(got["pair"].right, {"loss": torch.tensor([0, 0.5, 1])})
    assert got["seconds"] == [0, 10, 20] and got["rare"] == [{"id": 7}]
    same(got["logits"], torch.ones(8, 2, dtype=torch.int8))
    assert [row.tolist() for row in got["tokens"]] == [[0], [1, 1], [2, 2, 2]]
    same(gradsync.gather([None, {}, {"x": torch.ones(2)}][rank]), {"x": torch.ones(2)})
    assert gradsync.gather([]) == [] and gradsync.gather(None) is None


@pytest.mark.parametrize("size", [1, 10])
@on_ranks(3)
def test_indices_undo_a_samplers_shuffling_and_padding(size):
    everything = data((size, 2), 0)
    sampler = DistributedSampler(range(size), shuffle=True)
    mine = list(sampler)
    results = {"rows": everything[mine], "array": everything[mine].numpy(), "ids": mine, "n": 1}
    got = gradsync.gather(results, indices=sampler)
    same(got["rows"], everything)
    same(got["array"], everything.numpy())
    assert got["ids"] == list(range(size)) and got["n"] == [1, 1, 1]


@on_ranks(3)
def test_subgroup():
    rank, group = dist.get_rank(), dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="not a member"):
            gradsync.gather([], group=group)
    else:
        same(gradsync.gather(torch.tensor([rank]), group=group), torch.tensor([1, 2]))


def test_without_a_process_group():
    same(gradsync.gather(torch.tensor([5, 6, 5]), indices=[1, 0, 1]), torch.tensor([6, 5]))


@on_ranks(2)
def test_results_that_do_not_fit_raise_on_every_rank_and_the_job_goes_on():
    rank, one = dist.get_rank(), torch.ones(1)
    for results, indices, message in [
        ({"a": [one, one.long()][rank]}, None, r"results\['a'\] is torch.float32 on rank 0, but"),
        ([one, ["text"]][rank], None, "a tensor on rank 0, but a list on rank 1"),
        ([one] * (rank + 1), None, "Join a rank's batches first"),
        ([1, lambda: 1][rank], None, "cannot send rank 1's results"),
        (one, [0] * (rank + 1), "1 rows on rank 1, which gave 2 indices"),
        (one, [[0], None][rank], "rank 1 gave no indices"),
        (one, [[0], [0.5]][rank], "cannot send rank 1's results.*float"),
    ]:
        with pytest.raises(ValueError, match=message):
            gradsync.gather(results, indices=indices)
    assert gradsync.gather([rank]) == [0, 1]
