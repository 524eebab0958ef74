"""Without shared memory, buckets are PyTorch's tensors and travel over the script's own group."""

import pytest
import torch
import torch.distributed as dist
from support.harness import GLOO, on_ranks, run_ranks
from support.models import TINY
from support.oracle import Twins, data, mlp, plain_step
from torch import nn
from torch.profiler import profile

import gradsync
from gradsync._ddp.group_link import GroupLink

MIB = 2**20


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="the hooks are new in 2.16")
@on_ranks(2, env=GLOO)
def test_the_groups_own_hooks_see_the_buckets():
    group = dist.new_group()
    twins = Twins(mlp, process_group=group).train()
    seen = []
    group.register_pre_hook(7, lambda call: seen.extend(t.numel() for t in call.input_tensors))
    plain_step(twins.model, 0, 0)
    group.unregister_pre_hook(7)
    assert max(seen) == sum(parameter.numel() for parameter in twins.model.parameters())


def allocations_in(run):
    """Returns the bytes of each allocation, and of each release as a negative number, in order."""
    with profile(profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def wide_layers():
    return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(12)))  # 1 MiB each.


@on_ranks(2, env=GLOO)
def test_a_steady_step_allocates_no_more_than_a_plain_backward():
    plain, net = (wide_layers().append(nn.BatchNorm1d(512)) for _ in range(2))
    model, x = gradsync.DistributedDataParallel(net), data((2, 512)).float()
    for _ in range(8):  # The inputs of these first forwards are digested, which allocates a little.
        for each in (plain, model):
            each(x).sum().backward()
    ours, unwrapped = (allocations_in(lambda m=m: m(x).sum().backward()) for m in (model, plain))
    assert sorted(ours) == sorted(unwrapped)


def peak_mib(rank, is_stock, views, set_to_none):
    """Trains through several changes of plan: half of the layers go out of use, and come back."""
    import idle_backend

    wrap = nn.parallel.DistributedDataParallel if is_stock else gradsync.DistributedDataParallel
    # The profiler sees only this thread, and Gloo's threads may be the last to hold a tensor.
    plans, group = set(), idle_backend.new_group()

    def train():
        net = wide_layers()
        net.forward = lambda x, depth: nn.Sequential(*list(net)[:depth])(x)
        model = wrap(
            net,
            process_group=group,
            bucket_cap_mb=2,
            gradient_as_bucket_view=views,
            find_unused_parameters=True,
        )
        for step in range(34):
            depth = 6 if 3 < step < 22 else 12
            for position, layer in enumerate(net):
                layer.zero_grad(set_to_none or position >= depth)
            model(torch.ones(512), depth).sum().backward()
            plans.add(0 if is_stock else model._gradsync.reducer.plan_version)

    sizes = allocations_in(train)
    assert is_stock or len(plans) >= 3
    return torch.tensor(sizes).cumsum(0).max().item() / MIB


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="a backend in Python needs 2.16")
@pytest.mark.parametrize(("views", "set_to_none"), [(False, True), (True, True), (True, False)])
def test_peak_memory_is_at_most_ddps_and_one_bucket(views, set_to_none):
    env = {**GLOO, "GRADSYNC_ON_FINDING": "missing-gradient=ignore,replica-drift=ignore"}
    stock, ours = (
        max(run_ranks(peak_mib, 2, s, views, set_to_none, env=env)) for s in (True, False)
    )
    assert 24 <= ours <= stock + 2.01, (ours, stock)


@on_ranks(2, env=GLOO)
def test_a_lack_of_memory_for_a_bucket_is_pytorchs_error_and_the_step_can_be_retried():
    allocate, is_full = GroupLink.allocate, False

    def allocate_unless_full(*arguments):
        if is_full:
            raise torch.OutOfMemoryError("no memory for a bucket")
        return allocate(*arguments)

    GroupLink.allocate = allocate_unless_full
    # With views, a bucket that gets no gradient on a rank is allocated only at its launch.
    twins = Twins(mlp, gradient_as_bucket_view=True, **TINY).train(steps=1)
    if dist.get_rank() == 1:
        is_full = True
        with pytest.raises(torch.OutOfMemoryError, match="no memory for a bucket"):
            twins.model.skip_step()
        is_full = False
    twins.train()


@pytest.mark.parametrize("compiled_autograd", [False, True])
@on_ranks(2, env=GLOO)
def test_python_reducer_mode_gets_the_right_gradients(compiled_autograd):
    torch._dynamo.config.optimize_ddp = "python_reducer"
    twins = Twins(mlp, **TINY)
    compiled = torch.compile(twins.model, backend="aot_eager")

    def work(model, rank, step):
        if model is twins.plain:
            return plain_step(model, rank, step)
        loss = compiled(data((3, 4), rank, step)).square().mean()
        if not compiled_autograd:
            return loss.backward()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            return loss.backward()

    twins.train(work)
