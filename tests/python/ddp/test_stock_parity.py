"""Rules 5 and 6: scripts that are right under DDP, and what is refused."""

import copy
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.harness import on_ranks
from support.oracle import Branches, Twins, assert_close, data, mlp, plain_step, seeded
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel as Stock

import gradsync


def everyday(model, rank, step):
    for micro in range(3):
        with model.no_sync() if micro < 2 else nullcontext():
            plain_step(model, rank, step * 3 + micro)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def no_sync_round_forward_only(model, rank, step):
    for micro in range(rank):
        with model.no_sync():
            loss = model(data((3, 4), step, micro)).sum()
        loss.backward()
    plain_step(model, rank, step)


def no_sync_round_backward_only(model, rank, step):
    loss = model(data((3, 4), rank, step)).sum()
    with model.no_sync():
        loss.backward()


def flag_in_place_of_no_sync(model, rank, step):
    for micro in range(rank + 1):
        model.require_backward_grad_sync = micro == rank
        plain_step(model, rank, step + micro)


def output_changed_in_place(model, rank, step):
    model(data((2, 3, 4), rank, step)).mul_(2).square().sum().backward()


def weight_decay_in_the_loss(model, rank, step):
    loss = model(data((3, 4), rank, step)).sum()
    (loss + sum(p.square().sum() for p in model.parameters())).backward()


def collective_inside_backward(model, rank, step):
    output = model(data((3, 4), rank, step))
    output.register_hook(lambda gradient: dist.all_reduce(gradient.clone()) and None)
    output.square().sum().backward()


def graph_of_the_gradients(model, rank, step):
    model(data((3, 4), rank, step)).square().sum().backward(create_graph=True)
    assert all(p.grad.requires_grad for p in model.module[0].parameters())


@pytest.mark.parametrize(
    "work",
    [
        everyday,
        no_sync_round_forward_only,
        no_sync_round_backward_only,
        flag_in_place_of_no_sync,
        output_changed_in_place,
        weight_decay_in_the_loss,
        collective_inside_backward,
    ],
)
@on_ranks(3)
def test_same_weights_as_stock_ddp_in_the_same_process(work):
    ours, stock = gradsync.DistributedDataParallel(seeded(mlp)), Stock(seeded(mlp))
    assert type(stock).forward is not type(ours).forward and isinstance(stock.reducer, dist.Reducer)
    optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01) for model in (ours, stock)]
    for step in range(4):
        for model, optimizer in zip((ours, stock), optimizers, strict=True):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            work(model, dist.get_rank(), step)
            optimizer.step()
    assert ours.state_dict().keys() == stock.state_dict().keys()
    for name, value in stock.state_dict().items():
        assert_close(ours.state_dict()[name], value, name)


@on_ranks(2)
def test_create_graph():
    Twins(mlp).train(graph_of_the_gradients)


@on_ranks(1)
def test_takes_every_argument_of_stock_ddp_in_order():
    stock = list(inspect.signature(Stock).parameters)
    assert (
        list(inspect.signature(gradsync.DistributedDataParallel).parameters)[: len(stock)] == stock
    )


def test_the_docs_table_has_every_argument_and_public_member_of_stock_ddp():
    pages = [Path(__file__).parents[3] / "docs" / name for name in ("ddp.md", "settings.md")]
    lines = [line for page in pages for line in page.read_text().splitlines()]
    cells = [line.split("|")[1] for line in lines if line.startswith("| `")]
    members = [name for name in vars(Stock) if not name.startswith("_")]
    assert {*inspect.signature(Stock).parameters, *members} <= {*re.findall(r"\w+", str(cells))}


@on_ranks(2)
def test_no_sync_covers_a_forward_whose_result_is_opaque():
    class Wrapping(nn.Sequential):
        def forward(self, x):
            return iter([super().forward(x)])

    twins = Twins(lambda: Wrapping(mlp()))
    for model in (twins.model, twins.plain):
        with model.no_sync():
            result = model(data((3, 4), dist.get_rank()))
        next(result).sum().backward()
    twins.check_gradients()


@on_ranks(1)
def test_model_that_became_unsupported_is_refused_only_when_it_is_used():
    retired = gradsync.DistributedDataParallel(mlp())
    retired.module.extra = nn.Linear(2, 2, device="meta")
    Twins(mlp).train()
    with pytest.raises(gradsync.UnsupportedError, match="meta device"):
        retired.skip_step()


@on_ranks(1)
def test_backwards_through_one_model_from_two_threads_are_refused():
    model = gradsync.DistributedDataParallel(mlp())
    inputs = [data(4, index).requires_grad_() for index in range(2)]
    first, second = (model(x).sum() for x in inputs)
    with ThreadPoolExecutor() as pool, pytest.raises(gradsync.UnsupportedError, match="threads"):
        inputs[0].register_hook(lambda _: pool.submit(second.backward).result())
        first.backward()


def step_in_hook(net):
    for parameter in net.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step())


def update_in_hook(net):
    def update(parameter):
        parameter.data.sub_(parameter.grad)
        parameter.grad = None

    for parameter in net.parameters():
        parameter.register_post_accumulate_grad_hook(update)


def apply_in_backward(net):
    _apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), {"lr": 0.1})


@pytest.mark.parametrize("install", [step_in_hook, update_in_hook, apply_in_backward])
@pytest.mark.parametrize("before_wrapping", [True, False])
@on_ranks(2)
def test_optimizer_inside_backward_is_refused(install, before_wrapping):
    net = seeded(mlp)
    if before_wrapping:
        install(net)
    model = gradsync.DistributedDataParallel(net)
    if not before_wrapping:
        install(net)
    with pytest.raises(
        gradsync.UnsupportedError, match=r"steps inside backward.*\d\.(bias|weight)"
    ):
        plain_step(model, dist.get_rank(), 0)


@on_ranks(1)
def test_what_is_unsupported_is_refused_by_name():
    wrap = gradsync.DistributedDataParallel
    sparse = mlp()
    sparse.register_buffer("adjacency", torch.eye(2).to_sparse())
    for refused, name in [
        (lambda: wrap(mlp(), mixed_precision=object()), "mixed_precision"),
        (lambda: wrap(mlp()).finalize_backward(), "finalize_backward"),
        (lambda: setattr(wrap(mlp()), "require_manual_backward_finalization", True), "manual"),
        (lambda: wrap(mlp())._register_fused_optim(torch.optim.SGD), "_register_fused_optim"),
        (lambda: wrap(mlp())._remove_autograd_hooks(), "_remove_autograd_hooks"),
        (lambda: wrap(nn.LazyLinear(2)), "bias is uninitialized"),
        (lambda: wrap(mlp().to("meta")), "0.bias is on the meta device"),
        (lambda: wrap(sparse), "adjacency"),
        (lambda: copy.deepcopy(wrap(mlp(), process_group=dist.new_group())), "default process"),
    ]:
        with pytest.raises(gradsync.UnsupportedError, match=name):
            refused()
    with pytest.raises(RuntimeError, match="requires a gradient"):
        wrap(mlp().requires_grad_(False))
    with pytest.raises(ValueError, match="device_ids"):
        wrap(mlp(), device_ids=[0])
    with pytest.raises(ValueError, match="bucket_cap_mb"):
        wrap(mlp(), bucket_cap_mb=-1)
    with pytest.raises(ValueError, match="param_to_hook_all_reduce"):
        wrap(mlp(), delay_all_reduce_named_params=[])
    with pytest.raises(ValueError, match="SyncBatchNorm"):
        wrap(nn.SyncBatchNorm(2))
    Twins(Branches).train()


@pytest.mark.parametrize("install", [step_in_hook, update_in_hook])
@on_ranks(2)
def test_optimizer_that_moves_inside_backward_later_is_refused_within_two_steps(install):
    model = Twins(mlp).train().model
    install(model.module)
    with pytest.raises(gradsync.UnsupportedError, match="steps inside backward"):
        for step in range(2):
            plain_step(model, dist.get_rank(), step)
