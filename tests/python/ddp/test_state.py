"""Rules 3 and 4: parameters are matched by name, and when state moves between ranks."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from support.findings import assert_stopped
from support.harness import on_ranks, try_ranks
from support.oracle import Twins, assert_same_bits, data, mlp, plain_step, seeded
from torch import nn

import gradsync


def normalised():
    return nn.Sequential(mlp(), nn.BatchNorm1d(4).double())


@on_ranks(2)
def test_parameters_are_matched_by_name_not_position():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            parts = OrderedDict(a=mlp(), b=mlp())
            parts["tied"] = parts["a"]
            for name in sorted(parts, reverse=dist.get_rank() == 1):
                self.add_module(name, parts[name])

        def forward(self, x):
            return self.tied(self.b(self.a(x)) * 2)

    Twins(Net).train()


@on_ranks(3)
def test_wrapping_gives_every_rank_the_first_ranks_state():
    def build():
        net = nn.Sequential(normalised(), nn.Linear(2200, 2200).double())  # More than one chunk.
        net[0][0].requires_grad_(False)
        net.register_buffer("flags", torch.rand(5) > 0.5)
        net.register_buffer("strided", torch.randint(99, (4, 3)).T, persistent=False)
        net.register_buffer("tiny", torch.rand(3).to(torch.float8_e4m3fn))
        net.register_buffer("absent", None)
        return net

    model, first = gradsync.DistributedDataParallel(seeded(build)), seeded(build, 0)
    assert list(model.state_dict()) == [f"module.{key}" for key in first.state_dict()]
    pairs = zip(
        [*model.parameters(), *model.buffers()],
        [*first.parameters(), *first.buffers()],
        strict=True,
    )
    assert all(torch.equal(ours.double(), theirs.double()) for ours, theirs in pairs)


@on_ranks(2)
def test_init_sync_off_keeps_each_ranks_values():
    model = gradsync.DistributedDataParallel(seeded(mlp), init_sync=False)
    assert torch.equal(model.module[0].weight, seeded(mlp)[0].weight)


@on_ranks(3)
def test_a_rank_keeps_its_own_buffers_until_its_next_forward():
    twins = Twins(normalised).train()
    twins.model.eval()(data((3, 4), 0))
    assert_same_bits(twins.model.buffers())


class Scaled(nn.Module):
    """Its output depends on its buffers, so a wrong one spoils the gradients too."""

    def __init__(self):
        super().__init__()
        self.body = normalised()
        self.register_buffer("scale", torch.ones(4).double())

    def forward(self, x):
        return self.body(x) * self.scale + self.body[1].running_mean.clone()


def average_statistics(net, rank):
    dist.all_reduce(net.body[1].running_mean)
    net.body[1].running_mean /= dist.get_world_size()


def reset_statistics(net, rank):
    net.body[1].reset_running_stats()


def change_on_the_first_rank(net, rank):
    net.scale.data *= 1 + (rank == 0)


def change_on_another_rank(net, rank):
    net.scale = net.scale + rank


@pytest.mark.parametrize(
    ("change", "evaluates"),
    [
        (average_statistics, True),
        (average_statistics, False),
        (reset_statistics, True),
        (change_on_the_first_rank, False),
        (change_on_another_rank, False),
    ],
)
@on_ranks(3)
def test_what_the_script_does_to_buffers_counts_as_under_ddp(change, evaluates):
    rank, histories = dist.get_rank(), []
    for wrap in (gradsync.DistributedDataParallel, nn.parallel.DistributedDataParallel):
        model, seen = wrap(seeded(Scaled)), []
        for step in range(6):
            with model.no_sync():
                plain_step(model.train(), rank, -step)
            plain_step(model, rank, step)
            if step % 2:
                change(model.module, rank)
            if step % 2 and evaluates:
                with torch.no_grad():
                    seen.append(model.eval()(data((3, 4), step)))
            seen += [each.clone() for each in (*model.buffers(), model.module.body[1].weight.grad)]
        histories.append(seen)
    torch.testing.assert_close(*histories)


def run_one_more_forward(rank):
    twins = Twins(normalised).train()
    plain_step(twins.model, rank, 0) if rank == 1 else dist.barrier()


def test_training_forward_on_one_rank_alone_is_explained():
    outcomes = try_ranks(run_one_more_forward, 3)
    assert_stopped(outcomes, gradsync.OperationMismatchError, 1, "broadcast of buffers", "join()")


@on_ranks(2)
def test_buffers_may_be_replaced_and_grow():
    class Queue(nn.Linear):
        def __init__(self):
            super().__init__(4, 4, dtype=torch.float64)
            self.register_buffer("seen", torch.zeros(0).double())

        def forward(self, x):
            self.seen = torch.cat([self.seen, x[0]])
            return super().forward(x)

    assert len(Twins(Queue).train().model.module.seen) == 16


@on_ranks(2)
def test_broadcast_buffers_off_keeps_each_ranks_buffers():
    model = gradsync.DistributedDataParallel(seeded(normalised), broadcast_buffers=False)
    alone = seeded(normalised, 0)
    for net in (model, alone):
        plain_step(net, dist.get_rank(), 0)
    assert torch.equal(model.module[1].running_mean, alone[1].running_mean)


@pytest.mark.parametrize("alone", [0, 1])
@on_ranks(2)
def test_one_rank_may_evaluate_alone(alone):
    twins = Twins(normalised).train()
    if dist.get_rank() == alone:
        twins.model.eval()
        for grad in (True, False):
            with torch.set_grad_enabled(grad):
                twins.model(data((3, 4), 0))
        twins.model.train()
    dist.barrier()
    twins.train()


@on_ranks(2)
def test_backward_inside_forward_stays_local():
    class Adversarial(nn.Sequential):
        def forward(self, x, rounds):
            for _ in range(rounds):
                super().forward(x).sum().backward()
            return super().forward(x)

    def work(model, rank, step):
        model(data((3, 4), rank, step), rounds=rank).square().sum().backward()

    assert Twins(lambda: Adversarial(mlp())).train(work).model._gradsync.reducer.steps == 4


@on_ranks(2)
def test_ignored_parameters_and_buffers_stay_local():
    rank = dist.get_rank()
    net = seeded(normalised)
    net.register_parameter("own", nn.Parameter(torch.ones(1 + rank)))
    ignored = ["own", "0.0.bias", "1.running_mean"]
    gradsync.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ignored)
    model = gradsync.DistributedDataParallel(net)
    assert torch.equal(net[0][0].bias, seeded(normalised)[0][0].bias)
    (model(data((3, 4), rank)).sin().sum() + net.own.sum() * rank).backward()
    assert net.own.grad.tolist() == [rank] * (1 + rank)
    model.eval()(data((3, 4), rank))
    assert_same_bits([net[0][0].weight.grad, net[1].running_var])
    means = [torch.empty(4).double() for _ in range(2)]
    dist.all_gather(means, net[1].running_mean)
    assert not torch.equal(*means)


@on_ranks(2)
def test_copies_of_the_wrapper_train_and_one_rank_may_make_one():
    twins = Twins(normalised).train()
    if dist.get_rank() == 0:
        copy.deepcopy(twins.model)(data((3, 4), 0))
    twins.model.eval()(data((3, 4), 0))  # A copy has the buffers that its rank has.
    twins.model = copy.deepcopy(twins.model.train())
    twins.train().model.eval()(data((3, 4), 0))
    twins.model.train()
    twins.model = pickle.loads(pickle.dumps(twins.model))
    twins.train()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@on_ranks(2)
def test_scripted_module_trains_and_is_scanned_only_once():
    twins = Twins(mlp, lambda net: gradsync.DistributedDataParallel(torch.jit.script(net)))
    revision = twins.train(steps=1).model._gradsync.revision
    assert twins.train().model._gradsync.revision == revision
