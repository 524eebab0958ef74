"""Rules 3 and 4: parameters are matched by name, and when state moves between ranks."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from harness import on_ranks
from oracle import Twins, assert_same_bits, data, mlp, plain_step, seeded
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
def test_buffers_follow_the_lowest_rank_after_each_step():
    twins = Twins(normalised).train()
    assert_same_bits(twins.model.buffers())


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


@on_ranks(2)
def test_forward_never_communicates():
    twins = Twins(normalised).train()
    if dist.get_rank() == 0:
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
    assert_same_bits([net[0][0].weight.grad, net[1].running_var])
    means = [torch.empty(4).double() for _ in range(2)]
    dist.all_gather(means, net[1].running_mean)
    assert not torch.equal(*means)


@on_ranks(2)
def test_copies_of_the_wrapper_train_and_one_rank_may_make_one():
    twins = Twins(normalised).train()
    if dist.get_rank() == 0:
        copy.deepcopy(twins.model)(data((3, 4), 0))
    twins.model = copy.deepcopy(twins.model)
    twins.train()
    twins.model = pickle.loads(pickle.dumps(twins.model))
    twins.train()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@on_ranks(2)
def test_scripted_module_trains_and_is_scanned_only_once():
    twins = Twins(mlp, lambda net: gradsync.DistributedDataParallel(torch.jit.script(net)))
    revision = twins.train(steps=1).model._gradsync.revision
    assert twins.train().model._gradsync.revision == revision
