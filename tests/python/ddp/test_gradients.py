"""Rules 1 and 2: the right gradients, for any way of using a model, with no flag."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.harness import GLOO, on_ranks
from support.models import TINY
from support.oracle import (
    Branches,
    Twins,
    assert_overlaps,
    data,
    integers,
    launched_during_backward,
    mlp,
    plain_step,
    seeded,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsync


class Function(nn.Module):
    """Named parts, and a forward given by the caller."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, function):
        return function(self)


@on_ranks(3)
def test_gradient_is_the_sum_over_the_size_and_none_counts_as_zero():
    rank = dist.get_rank()
    names = ["everyone", "one", "nobody", "stale"]
    model = gradsync.DistributedDataParallel(
        Function(**{name: nn.Parameter(torch.ones(2)) for name in names})
    )
    module = model.module
    for _ in range(3):
        model.zero_grad()
        module.stale.grad = torch.full((2,), float(rank))
        model(lambda m: (3 * rank * m.everyone + (12 * m.one if rank == 1 else 0)).sum()).backward()
        assert module.everyone.grad.tolist() == [3, 3]
        assert module.one.grad.tolist() == [4, 4]
        assert module.nobody.grad is None
        assert module.stale.grad.tolist() == [rank, rank]


@pytest.mark.parametrize("set_to_none", [True, False])
@on_ranks(2)
def test_parameter_that_falls_out_of_use_is_left_alone(set_to_none):
    twins = Twins(Branches, **TINY).train()
    twins.model.zero_grad(set_to_none)
    dropped = twins.model.module.branches[0][0].bias
    if not set_to_none:
        dropped.grad.fill_(dist.get_rank())
    twins.model(data((3, 4), 0), chosen=[1]).sum().backward()
    assert dropped.grad is None if set_to_none else dropped.grad.eq(dist.get_rank()).all()


@on_ranks(3)
def test_rank_dependent_branches_with_accumulation():
    def work(model, rank, step):
        for micro in range(rank + 1):
            with model.no_sync() if micro < rank else nullcontext():
                chosen = integers(4, (1,), rank, step, micro).tolist()
                model(data((3, 4), rank, step, micro), chosen).square().mean().backward()

    Twins(Branches, **TINY).train(work, steps=12)


@on_ranks(2)
def test_accumulated_gradient_that_was_discarded_is_not_used():
    def work(model, rank, step):
        with model.no_sync():
            model(data((3, 4), rank), [1]).sum().backward()
        model.zero_grad()
        plain_step(model, rank, step)

    Twins(Branches).train(work)


@on_ranks(2)
def test_backwards_in_any_relation_to_their_forwards():
    def work(model, rank, step):
        first, second = (model(data((3, 4), rank, step, i), [i, rank]) for i in range(2))
        model(data((3, 4), rank))  # Never differentiated.
        second.square().mean().backward(retain_graph=True)
        first.sum().backward()
        torch.autograd.backward([second.sin().sum(), second.mean()])

    Twins(Branches, **TINY).train(work)


@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(2)
def test_block_that_is_checkpointed_a_changing_number_of_times(reentrant):
    """After the first steps the block's buckets are eager, so its second gradient comes late."""

    def work(model, rank, step):
        def loop(module):
            x = module.stem(data((3, 4), rank, step))
            for _ in range(1 if step < 3 else 1 + rank):
                x = checkpoint(module.block, x, use_reentrant=reentrant)
            return x

        model(loop).square().mean().backward()

    Twins(lambda: Function(stem=mlp(), block=mlp()), **TINY).train(work, steps=7)


@on_ranks(2)
def test_checkpoints_nested_past_where_the_engine_changes_thread():
    def nest(module, x, depth):
        if depth == 0:
            return module.block(x)
        return checkpoint(nest, module, x, depth - 1, use_reentrant=True)

    def work(model, rank, step):
        model(lambda m: nest(m, m.stem(data((3, 4), rank, step)), 70)).sum().backward()

    Twins(lambda: Function(stem=mlp(), block=mlp())).train(work, steps=2)


@on_ranks(2)
def test_wrapper_inside_a_checkpoint():
    def work(model, rank, step):
        x = data((3, 4), rank, step).requires_grad_()
        x = checkpoint(model, x, use_reentrant=True)
        checkpoint(model, x, use_reentrant=step % 2 == 0).square().sum().backward()

    Twins(mlp, **TINY).train(work)


@on_ranks(2)
def test_opaque_outputs_and_losses_left_on_the_module():
    class Box:
        def __init__(self, value):
            self.open = lambda: value

    def work(model, rank, step):
        x = data((3, 4), rank, step)
        if step % 2:
            model(lambda m: Box(m.net(x))).open().square().sum().backward()
        else:
            model(lambda m: setattr(m, "loss", m.net(x).sum()))
            model.module.loss.backward()

    twins = Twins(lambda: Function(net=mlp()), **TINY).train(work)
    assert_overlaps(twins.model)


@on_ranks(2)
def test_constant_loss_still_takes_part():
    def work(model, rank, step):
        if rank == step % 3:
            model(lambda _: torch.zeros((), requires_grad=True)).backward()
        else:
            model(lambda m: m.net(data((3, 4), rank, step)).sum()).backward()

    Twins(lambda: Function(net=mlp())).train(work, steps=6)


@on_ranks(3)
def test_sparse_gradients():
    """Sparse on all ranks, on some, on none; and dense on one rank, or with other coordinates."""

    def build():
        return Function(table=nn.Embedding(9, 4, sparse=True).double(), head=mlp())

    def work(model, rank, step):
        def forward(m):
            x = data((2, 4), rank, step)
            if step % 6 == 4 and rank == 1:
                x = x + m.table.weight[:2]
            elif step % 6 == 5 and rank == 1:
                x = x + m.table.weight.gather(0, integers(9, (2, 4), step), sparse_grad=True)
            elif step % 6 != 3 and (rank, step % 6) != (0, 2):
                x = x + m.table(integers(9, (rank * step % 5,), rank, step)).sum(0)
            return m.head(x)

        model(forward).square().sum().backward()

    twins = Twins(build, **TINY)
    for step in range(12):
        twins.model.zero_grad()
        work(twins.model, dist.get_rank(), step)
        if step % 6 == 5:  # PyTorch cannot add these either, so the result is dense.
            twins.finish_step(lambda *args: (work(*args), densify(args[0].module.table.weight)))
        else:
            twins.finish_step(work)


def densify(parameter):
    parameter.grad = parameter.grad.to_dense()


@on_ranks(2)
def test_dense_gradient_that_turns_sparse():
    def work(model, rank, step):
        rows = integers(9, (3,), rank, step)
        sparse = step >= 3 + rank
        model(lambda m: F.embedding(rows, m.table, sparse=sparse)).square().sum().backward()

    Twins(lambda: Function(table=nn.Parameter(torch.randn(9, 4).double()))).train(work, steps=7)


@pytest.mark.parametrize("channels_last_on", [(0, 1), (0,), (1,)])
@on_ranks(2)
def test_memory_formats_may_differ_between_ranks(channels_last_on):
    def build():
        convolution = nn.Conv2d(3, 5, (2, 3)).double()
        if dist.get_rank() in channels_last_on:
            convolution.to(memory_format=torch.channels_last)
        return convolution

    def work(model, rank, step):
        model(data((2, 3, 5, 5), rank, step)).square().mean().backward()

    Twins(build).train(work)


@on_ranks(2)
def test_odd_shapes_and_strides():
    def build():
        return Function(
            scalar=nn.Parameter(torch.randn(()).double()),
            empty=nn.Parameter(torch.zeros(0, 3).double()),
            transposed=nn.Parameter(torch.randn(3, 5).double().T),
            gapped=nn.Parameter(torch.randn(4, 6).double()[:, ::2]),
        )

    def work(model, rank, step):
        if rank == 1:  # A gradient with gaps of its own.
            model.module.transposed.grad = torch.zeros(5, 3, 2).double()[..., 1]
        weigh = lambda p: (p * data(p.shape, rank, step)).sin().sum()  # noqa: E731
        model(lambda m: sum(map(weigh, m.parameters()))).backward()

    Twins(build).train(work)


@on_ranks(3)
def test_mixed_and_complex_dtypes():
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    dtypes += [torch.complex64, torch.complex128]

    def build():
        parts = {f"p{i}": nn.Parameter(torch.randn(37, dtype=d)) for i, d in enumerate(dtypes)}
        return Function(counts=nn.Parameter(torch.arange(3), requires_grad=False), **parts)

    def work(model, rank, step):
        def weigh(p):  # Autograd leaves the gradient of `conj` lazily conjugated.
            return ((p.conj() if step % 2 else p) * data(37, rank, step, dtype=p.dtype)).real.sum()

        model(lambda m: sum(weigh(p) for p in m.parameters() if p.requires_grad)).backward()

    Twins(build).train(work)


@on_ranks(2)
def test_float16_gradients_whose_sum_would_overflow():
    model = gradsync.DistributedDataParallel(Function(p=nn.Parameter(torch.zeros(3).half())))
    model(lambda m: (m.p * 60000).sum()).backward()
    assert model.module.p.grad.tolist() == [60000] * 3


@on_ranks(2)
def test_parameters_that_autograd_gives_one_gradient():
    def work(model, rank, step):
        scale = 1 + rank  # On rank 0 the two gradients are views of the same memory.
        total = lambda m: m.a.view(6) + (m.b.view(6) * scale if rank else m.b.view(6))  # noqa: E731
        (model(total) * data(6, rank, step)).sum().backward()

    def build():
        return Function(**{name: nn.Parameter(torch.randn(2, 3).double()) for name in "ab"})

    Twins(build).train(work)


@on_ranks(2)
def test_script_hooks_that_change_gradients():
    def clip(parameter):
        parameter.grad.data.clamp_(0, 1)

    def build():
        net = mlp()
        net[2].weight.register_post_accumulate_grad_hook(clip)
        return net

    twins = Twins(build, **TINY).train()
    for module in twins.both():  # One that changes a gradient whose bucket has left.
        last = module[2].bias

        def scale_last(_, last=last):
            last.grad.mul_(3)

        module[0].bias.register_post_accumulate_grad_hook(scale_last)
    twins.train()


@on_ranks(2)
def test_two_models_in_one_backward_and_in_turns():
    first, second = Twins(mlp, **TINY), Twins(lambda: mlp(4, 2), **TINY)
    for step in range(6):

        def work(encoder, decoder, rank, step=step):
            decoder.requires_grad_(step % 3 != 1)
            code = encoder(data((3, 4), rank, step))
            decoder(code.detach() if step % 3 == 2 else code).square().sum().backward()

        first.model.zero_grad()
        second.model.zero_grad()
        work(first.model, second.model, dist.get_rank())
        first.replay(lambda model, rank, _: work(model, second.plain, rank))
        first.check_gradients()
        second.replay(lambda model, rank, _: work(first.plain, model, rank))
        second.check_gradients()


@on_ranks(2)
def test_gradient_penalty():
    def work(model, rank, step):
        x = data((3, 4), rank, step).requires_grad_()
        for _ in range(1 + rank):  # Neither of these is a step.
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            model(x).sum().backward(inputs=[x])
        slope.square().sum().backward()

    Twins(mlp).train(work)


@pytest.mark.parametrize("nested", [True, False])
@on_ranks(2)
def test_wrapping_twice(nested):
    twins = Twins(mlp).train()
    older = twins.model
    newer = gradsync.DistributedDataParallel(older if nested else older.module)
    for wrapper in (newer, older, newer):
        twins.train(lambda m, *args, w=wrapper: plain_step(w if m is older else m, *args), steps=2)
    assert older._gradsync.reducer.steps == 4
    del newer, wrapper
    twins.train()
    assert older._gradsync.reducer.steps == 8


@on_ranks(2)
def test_two_wrappers_that_share_a_module():
    shared = seeded(mlp)
    heads = [gradsync.DistributedDataParallel(nn.Sequential(shared, seeded(mlp))) for _ in range(2)]
    reference = seeded(mlp, 0)
    for step in range(4):
        head = heads[step % 2]
        head.zero_grad()
        reference.zero_grad()
        plain_step(head, dist.get_rank(), step)
        for rank in range(2):
            plain_step(nn.Sequential(reference, seeded(mlp, 0)), rank, step)
        torch.testing.assert_close(shared[0].weight.grad, reference[0].weight.grad / 2)


def unfreeze(module):
    module.requires_grad_(True)


def freeze(module):
    module[2].requires_grad_(False)


def convert(module):
    module.float()


def convert_by_swapping(module):
    torch.__future__.set_swap_module_params_on_conversion(True)
    module.float().double()


def assign(module):
    module.load_state_dict({k: v * 2 for k, v in module.state_dict().items()}, assign=True)


def resize(module):
    module[2] = seeded(lambda: nn.Linear(6, 9).double(), 7)


def grow(module):
    module.append(seeded(mlp, 7))


def shrink(module):
    del module[2]


def resize_in_place(module):
    module[2].weight.data, module[2].bias.data = module[2].weight.data[:2], module[2].bias.data[:2]


CHANGES = [unfreeze, freeze, convert, convert_by_swapping, assign, resize, grow, shrink]


@pytest.mark.parametrize("change", [*CHANGES, resize_in_place])
@on_ranks(2)
def test_changes_after_wrapping(change):
    def build():
        net = mlp()
        net[0].bias.requires_grad_(False)
        return net

    def work(model, rank, step):
        dtype = next(model.parameters()).dtype
        model(data((3, 4), rank, step).to(dtype)).square().mean().backward()

    twins = Twins(build, **TINY).train(work)
    for module in twins.both():
        module.zero_grad()
        change(module)
    twins.train(work, steps=10)
    assert_overlaps(twins.model)


@on_ranks(2, env=GLOO)
def test_buckets_leave_during_backward_from_the_second_step():
    twins = Twins(mlp, **TINY).train(steps=1)
    assert launched_during_backward(twins.model) == 0
    assert launched_during_backward(twins.train(steps=1).model) >= 2


@on_ranks(2)
def test_unused_parameters_are_not_sent():
    twins = Twins(lambda: Function(used=mlp(), idle=nn.Linear(500, 500)))
    twins.train(lambda model, rank, _: model(lambda m: m.used(data(4, rank))).sum().backward())
    _, buckets = twins.model._gradsync.reducer.last_trace()
    assert sum(size for size, _, _ in buckets) < 1000


@on_ranks(4)
def test_subgroups():
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    Twins(mlp, process_group=groups[dist.get_rank() % 2]).train(steps=2 + dist.get_rank() % 2)
    Twins(mlp).train()


@on_ranks(1)
def test_one_rank():
    Twins(Branches).train()


@pytest.mark.parametrize("outside", [True, False])
@on_ranks(2)
def test_compiled(outside):
    def wrap(module):
        if outside:
            return torch.compile(gradsync.DistributedDataParallel(module), backend="aot_eager")
        module.compile(backend="aot_eager")
        return gradsync.DistributedDataParallel(module)

    Twins(Branches, wrap).train()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("outside", [True, False])
@on_ranks(2, env=GLOO)
def test_compiled_graph_is_split_at_buckets_which_leave_between_its_parts(outside):
    class Wide(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x).tanh()
            return x

    twins = Twins(
        lambda: Wide(*(nn.Linear(n, 512) for n in (4, 512, 512, 512))).double(), bucket_cap_mb=1
    )
    parts, left_before = [], []

    def backend(graph, _):
        def run(*inputs):
            outputs = graph(*inputs)
            last = twins.model._gradsync.names.index("3.weight")
            note = lambda _: left_before.append(twins.model._gradsync.reducer.is_launched(last))  # noqa: E731
            outputs[0].register_hook(note)
            return outputs

        parts.append(graph)
        return run

    (twins.model if outside else twins.model.module).compile(backend=backend)
    twins.train(steps=2)
    left_before.clear()
    twins.train(steps=1)
    assert len(parts) > 2 and not left_before[0] and left_before[-1]


class Table(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))

    def forward(self):
        return self.weight.view(-1)


@pytest.mark.parametrize("models", [1, 2])
@on_ranks(2)
def test_gradients_that_partly_share_memory_each_get_their_own_average(models):
    """On rank 0, autograd hands `part` a slice of the very tensor that it hands `whole`."""
    whole, part = Table(2, 4), Table(2, 2)
    if models == 1:
        wrapper = gradsync.DistributedDataParallel(nn.Sequential(whole, part))
        wrapper.module.forward = lambda: (whole(), part())
    else:
        first, second = map(gradsync.DistributedDataParallel, (whole, part))

        def wrapper():
            return first(), second()

    for _ in range(3):
        whole.weight.grad = part.weight.grad = None
        a, b = wrapper()
        if dist.get_rank() == 0:
            ((a + torch.cat([torch.zeros(4), b])) * torch.full((8,), 2.0)).sum().backward()
        else:
            (a.sum() * 4 + b.sum() * 10).backward()
        assert [each.weight.grad.unique().tolist() for each in (whole, part)] == [[3], [6]]
