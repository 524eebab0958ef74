"""Mistakes that give no error under stock PyTorch, each beside a sound script that resembles it."""

import threading
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from support.findings import Findings, only_warning
from support.frameworks import Training
from support.harness import all_reports, on_ranks, try_ranks
from support.oracle import data, seeded
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gradsync


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(2))

    def forward(self, features):
        return (features - self.centres).square().mean()


def train_with_centres(framework, seed, own_optimizer=False, average=None):
    training, loss = Training(framework), seeded(Centres, seed)
    optimizers = [training.optimizer]
    if own_optimizer:
        optimizers.append(torch.optim.SGD(loss.parameters(), 0.1))
    else:
        training.optimizer.add_param_group({"params": loss.parameters()})
    for _ in range(10):
        loss(training.model(training.batch())).backward()
        training.average()
        if average == "gradients":
            dist.all_reduce(loss.centres.grad.div_(2))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if average == "values":
            dist.all_reduce(loss.centres.data.div_(2))


def forgets_centres(rank, framework, seed, own_optimizer):
    findings = Findings()
    train_with_centres(framework, seed, own_optimizer)
    (name,) = findings.next("unaveraged-gradient").parameters
    assert name.endswith("centres")


@pytest.mark.parametrize(
    ("framework", "seed", "own_optimizer"),
    [
        ("DDP", 0, False),
        ("DDP", None, True),
        ("FSDP2", None, False),
        ("FSDP1", 0, True),
        ("by hand", 0, False),
    ],
)
def test_parameters_that_nothing_averages_are_named(framework, seed, own_optimizer):
    outcomes = try_ranks(forgets_centres, 2, framework, seed, own_optimizer)
    assert "in train_with_centres" in only_warning(outcomes, "unaveraged-gradient")


@pytest.mark.parametrize("average", ["gradients", "values"])
@on_ranks(2)
def test_script_may_average_such_parameters_itself(average):
    train_with_centres("DDP", 0, average=average)


@on_ranks(2)
def test_optimizer_for_each_batchs_own_perturbation():
    training = Training("DDP")
    for _ in range(6):
        x, delta = training.batch(), nn.Parameter(torch.zeros(3, 4))
        attack = torch.optim.Adam([delta], 0.1, maximize=True)
        for _ in range(10):
            training.net(x + delta).square().mean().backward(inputs=[delta])
            attack.step()
        training.backward(x + delta.detach())
        training.update()


@on_ranks(2)
def test_optimizer_that_holds_each_ranks_shard_of_a_copy():
    training = Training("DDP")
    flat = nn.utils.parameters_to_vector(training.model.parameters()).detach()
    shard = nn.Parameter(flat.chunk(2)[dist.get_rank()].clone())
    optimizer = torch.optim.SGD([shard], 0.1)
    for _ in range(10):
        training.backward()
        gradients = torch.cat([p.grad.flatten() for p in training.model.parameters()])
        shard.grad = gradients.chunk(2)[dist.get_rank()]
        optimizer.step()
        training.update()


def accumulate(training, synchronised):
    for part in range(3):
        with nullcontext() if part == synchronised else training.no_sync():
            training.backward()


def off_by_one(rank, framework):
    training = Training(framework, accumulation=3).train(2)
    accumulate(training, synchronised=0)
    training.update()
    training.train_until_stopped()


@pytest.mark.parametrize(
    "framework", ["DDP", "replicate on DDP", "FSDP2", "replicate on FSDP", "FSDP1"]
)
def test_one_update_after_a_backward_under_no_sync_stops_the_job(framework):
    for outcome in try_ranks(off_by_one, 2, framework):
        assert isinstance(outcome.error, gradsync.JobStoppedError), outcome.traceback
        finding = outcome.error.finding
        assert finding.kind == "unaveraged-gradient" and "experts.0.weight" in finding.parameters
        assert "in update" in finding.text and "outside no_sync" in finding.text


@pytest.mark.parametrize("average", ["grad", "data"])
@on_ranks(2)
def test_script_may_average_after_no_sync_itself(average):
    training = Training("DDP")
    for _ in range(10):
        accumulate(training, synchronised=0)
        for parameter in training.model.parameters() if average == "grad" else ():
            dist.all_reduce(parameter.grad.div_(2))
        training.update()
        for parameter in training.model.parameters() if average == "data" else ():
            dist.all_reduce(parameter.data.div_(2))


def same_batches(rank, framework):
    findings, training = Findings(), Training(framework)
    training.data_rank = 0
    training.train(50)
    findings.next("repeated-data")


@pytest.mark.parametrize("framework", ["DDP", "FSDP2", "FSDP1", "by hand", "ZeRO-1"])
def test_same_batches_warn_once(framework):
    assert "all ranks train on the same" in only_warning(
        try_ranks(same_batches, 2, framework), "repeated-data"
    )


@on_ranks(2)
def test_one_constant_batch_and_equal_inputs_with_other_labels():
    training = Training("DDP")
    for _ in range(10):
        training.backward(torch.ones(3, 4))
        training.update()
    training = Training("DDP")
    rows = TensorDataset(data((135, 4), 0).float(), data((135, 2), dist.get_rank()).float())
    for x, y in DataLoader(rows, 3):
        nn.functional.mse_loss(training.model(x), y).backward()
        training.update()


def epochs(rank, sets_epoch, **options):
    training, rows = Training("DDP"), TensorDataset(data((48, 4), 0).float())
    loader = DataLoader(rows, 3, sampler=DistributedSampler(rows), **options)
    evaluation = DataLoader(rows, 3, sampler=DistributedSampler(rows))
    next(iter(loader))
    for epoch in range(4):
        if sets_epoch:
            loader.sampler.set_epoch(epoch)
        for (x,) in loader:
            training.backward(x)
            training.update()
        with torch.no_grad():
            for (x,) in evaluation:
                training.model(x)


def forgets_epoch(rank, options):
    findings = Findings()
    epochs(rank, False, **options)
    findings.next("repeated-data")


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}],
)
def test_order_that_repeats_warns_once(options):
    assert "set_epoch" in only_warning(try_ranks(forgets_epoch, 2, options), "repeated-data")


@on_ranks(2)
def test_sampler_for_evaluation_needs_no_epoch():
    epochs(dist.get_rank(), sets_epoch=True)


def calls_from_a_thread(rank):
    Training("DDP")
    if rank == 0:
        dist.barrier()
    thread = threading.Thread(target=dist.all_reduce, args=[torch.ones(1)])
    thread.start()
    thread.join()


def test_call_from_a_librarys_thread_names_the_line_that_started_it():
    outcomes = try_ranks(calls_from_a_thread, 2)
    text = outcomes[0].error.finding.text
    assert "on a thread started at" in text and "in calls_from_a_thread" in text
    assert "a group of its own" in text and "threading.py" not in text and all_reports(outcomes)
