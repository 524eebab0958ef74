"""The gradient cases. Each runs on every rank, raises if it fails, and returns what it covered."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import gradsync
import models
from oracle import Twins, Unsynchronised, assert_same_bits, gradients_of

CASES = {}
STEPS = 8
_SEVERAL_BUCKETS = {"bucket_cap_mb": 0.01}
_ONLY_OVER_NCCL = {"host_never_waits", "memory_is_pytorchs", "out_of_memory"}
# The cases that depend most on how a backend orders its streams and holds its tensors.
FOR_EACH_BACKEND = [
    "pytorch_all_reduce",
    "mixed_dtypes",
    "sparse",
    "sync_batch_norm",
    "collectives_between_rank_dependent_views",
    "side_stream",
    "host_never_waits",
]
_CYCLES_PER_MS = 2_000_000  # Roughly, at a GPU's usual clock.


def cases_for(backend):
    return [name for name in CASES if "nccl" in backend or name not in _ONLY_OVER_NCCL]


def case(function):
    CASES[function.__name__] = function
    return function


def batch(model, *key, shape=(5, models.WIDTH)):
    """Depends on nothing but `key`, so any rank can replay any other's.

    It is made on the device, because a copy from the host would wait for the stream.
    """
    device = next(model.parameters()).device
    generator = torch.Generator(device).manual_seed(hash(key) % 2**32)
    return torch.randn(shape, generator=generator, device=device)


def learn(output):
    output.square().sum().div(len(output)).backward()


def plain_step(model, index, step):
    learn(model(batch(model, index, step)))


def occupy_stream(rank, milliseconds):
    """Delays what is queued next on the current stream, so that a missing wait reads old data."""
    if rank.device.type == "cuda":
        torch.cuda._sleep(milliseconds * _CYCLES_PER_MS)


def train(rank, build, work=plain_step, steps=STEPS, **options):
    twins = Twins(rank, build, **_SEVERAL_BUCKETS, **options)
    twins.train(work, steps)
    return twins.summary()


@case
def pytorch_all_reduce(rank):
    """If this fails, suspect the host or the way that ranks share its GPU before gradsync."""
    total = torch.tensor([rank.index + 1.0], device=rank.device)
    dist.all_reduce(total)
    assert total.item() == sum(range(1, rank.world_size + 1)), f"the sum is {total.item()}"
    return f"over {rank.backend}"


def dtypes(names, rank):
    return train(rank, partial(models.Typed, *(getattr(torch, name) for name in names)))


_DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
CASES.update({name: partial(dtypes, [name]) for name in _DTYPES})
CASES["mixed_dtypes"] = partial(dtypes, _DTYPES)


@case
def float16_sum_would_overflow(rank):
    def work(model, index, step):
        model(50_000 + 1000 * batch(model, index, step, shape=(models.WIDTH,))).backward()

    return train(rank, models.Scaled, work)


@case
def large_buckets_overlap_backward(rank):
    twins = Twins(rank, partial(models.mlp, models.WIDTH, 1021, 1531, 1021, 7), bucket_cap_mb=4)
    twins.train(plain_step, 4)
    assert rank.buckets_during_backward(twins.wrapped[0]) > 0, "no bucket left during backward"
    return twins.summary()


@case
def unused_and_rank_dependent(rank):
    """Branch 3 is rare, 4 comes into use late, and 5 is never used."""

    def work(model, index, step):
        chosen = [index if step < 8 else (index + step) % 3]
        chosen += [3] * (index == 1 and step % 7 == 3) + [4] * (step >= 10)
        learn(model(batch(model, index, step), chosen))

    return train(rank, models.Branches, work, steps=20)


@case
def no_sync(rank):
    def work(model, index, step):
        with model.no_sync():
            for micro_batch in range(1 + index):
                learn(model(batch(model, index, step, micro_batch), [1 + micro_batch]))
        learn(model(batch(model, index, step), [0]))

    return train(rank, models.Branches, work)


@case
def reentrant_checkpoints(rank):
    """The shared block's gradients first come once, and then again after their bucket has left."""

    def work(model, index, step):
        learn(model(batch(model, index, step), 1 if step < 4 else 1 + (index + step) % 3))

    return train(rank, models.Recurrent, work, steps=12)


@case
def channels_last(rank):
    def work(model, index, step):
        images = batch(model, index, step, shape=(2, 3, 9, 8))
        learn(model(images.contiguous(memory_format=torch.channels_last)))
        assert model.module[0].weight.grad.is_contiguous(memory_format=torch.channels_last)

    return train(rank, models.channels_last_convolutions, work)


@case
def sparse(rank):
    """Ranks look up different numbers of rows, and at times none."""

    def work(model, index, step):
        rows = batch(model, index, step, 1, shape=((index + step) % 4 * 3,)).mul(5).long() % 101
        learn(model(batch(model, index, step), rows))

    return train(rank, models.Lookup, work)


@case
def buffers(rank):
    return train(rank, models.normalised)


@case
def two_models(rank):
    def work(first, second, index, step):
        learn(second(first(batch(first, index, step))))
        if step % 2:
            plain_step(first, index, -step)

    twins = Twins(rank, models.mlp, models.mlp, **_SEVERAL_BUCKETS)
    twins.train(work, STEPS - 1)
    assert all(map(rank.buckets_during_backward, twins.wrapped)), "a model did not overlap"
    return twins.summary()


@case
def collective_in_backward(rank):
    """The script's collectives and the buckets share a group, as with SyncBatchNorm."""
    totals = []

    def all_reduce(_):
        totals.append(torch.ones(1, device=rank.device))
        dist.all_reduce(totals[-1])

    twins = Twins(rank, partial(models.Interrupted, all_reduce), **_SEVERAL_BUCKETS)
    twins.train(plain_step, STEPS)
    assert {total.item() for total in totals} == {rank.world_size}, "PyTorch's sums are wrong"
    assert rank.buckets_during_backward(twins.wrapped[0]) > 1, "the collective ended the overlap"
    return twins.summary()


@case
def collectives_between_rank_dependent_views(rank):
    """From step 4, one rank's collective comes before gradients whose buckets are due by then."""

    def work(model, index, step):
        def all_reduce(_):
            if not isinstance(model, Unsynchronised):
                dist.all_reduce(torch.ones(1, device=rank.device))

        x = batch(model, index, step).requires_grad_()
        output = model(x, [index, 3])
        (output if step >= 4 and index == 1 else x).register_hook(all_reduce)
        learn(output)

    return train(rank, models.Branches, work, gradient_as_bucket_view=True)


@case
def group_sees_the_buckets(rank):
    """So its options, its hooks and the flight recorder apply to them."""
    model = rank.wrap(nn.Linear(1031, 67, bias=False, device=rank.device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        model(batch(model, rank.index, shape=(1031,))).sum().backward()
    names = {event.name for event in profiler.events()}
    assert any("all_reduce" in name or "allreduce" in name for name in names), f"it saw {names}"
    return type(dist.group.WORLD._get_backend(rank.device)).__name__


@case
def memory_is_pytorchs(rank):
    """The buckets count in PyTorch's allocator, and a steady step takes nothing from the driver."""
    before = torch.cuda.memory_allocated()
    layers = (nn.Linear(2048, 2048, bias=False, device=rank.device) for _ in range(8))
    model, x = rank.wrap(nn.Sequential(*layers)), torch.ones(2048, device=rank.device)
    segments = []
    for _ in range(STEPS):
        model(x).sum().backward()
        segments.append(torch.cuda.memory_stats()["segment.all.allocated"])
    copies = (torch.cuda.memory_allocated() - before) / sum(p.nbytes for p in model.parameters())
    assert 3 <= copies < 3.6, f"weights, gradients and buckets take {copies:.2f} models' memory"
    assert segments[-1] == segments[-4], f"the allocator's segments went {segments}"
    return f"{copies:.2f} times the weights"


@case
def out_of_memory(rank):
    """A bucket for which there is no memory raises PyTorch's error, and the job goes on."""
    layers = nn.Linear(4096, 4096, bias=False, device=rank.device)
    model, x = rank.wrap(layers, gradient_as_bucket_view=True), torch.ones(4096, device=rank.device)
    model(x).sum().backward()
    model.zero_grad()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(rank.device).total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    try:
        model.skip_step()
    except torch.OutOfMemoryError:
        pass
    else:
        raise AssertionError("the bucket was allocated beyond PyTorch's limit")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    model(x).sum().backward()
    torch.testing.assert_close(layers.weight.grad, torch.ones_like(layers.weight))
    return "torch.OutOfMemoryError"


@case
def sync_batch_norm(rank):
    """Against plain batch normalisation of all the ranks' batches together."""
    torch.manual_seed(0)
    plain = models.normalised().double().to(rank.device)
    ours = copy.deepcopy(plain)
    if rank.device.type == "cpu":  # PyTorch has no kernel for it there.
        ours[1].__class__ = models.SyncBatchNormDouble
    else:
        ours = nn.SyncBatchNorm.convert_sync_batchnorm(ours)
    model = rank.wrap(ours, **_SEVERAL_BUCKETS)
    for step in range(STEPS):
        batches = [batch(plain, index, step).double() for index in range(rank.world_size)]
        for each, inputs in ((model, batches[rank.index]), (plain, torch.cat(batches))):
            each.zero_grad()
            learn(each(inputs))
        torch.testing.assert_close(gradients_of(model.module), gradients_of(plain))
        assert_same_bits(f"step {step}", gradients_of(model), rank)
    return f"{STEPS} steps"


@case
def bucket_views(rank):
    def work(model, index, step):
        with model.no_sync():
            learn(model(batch(model, index, -step), [0, 1]))
        learn(model(batch(model, index, step), [index] + [4] * (step % 5 == 4)))

    return train(rank, models.Branches, work, steps=12, gradient_as_bucket_view=True)


def on_the_wire(dtype, rank):
    """Small whole numbers are exact in either type, so any slip in the conversion shows."""
    model = rank.wrap(nn.Linear(1031, 67, device=rank.device), wire_dtype=dtype)
    for step in range(STEPS):
        rows = [batch(model, i, step, shape=(1031,)).round() for i in range(rank.world_size)]
        model.zero_grad()
        model(rows[rank.index] * rank.world_size + 1e-5).sum().backward()
        wanted = sum(rows).expand(67, -1)
        torch.testing.assert_close(model.module.weight.grad, wanted, rtol=0, atol=1e-4)
        assert torch.equal(model.module.weight.grad, model.module.weight.grad.to(dtype).float())
    return f"{STEPS} steps"


CASES["float16_on_the_wire"] = partial(on_the_wire, torch.float16)
CASES["bfloat16_on_the_wire"] = partial(on_the_wire, torch.bfloat16)


def hook(state, rank):
    """A state makes the hook wait for the verdict."""
    build = partial(models.Interrupted, lambda _: occupy_stream(rank, 5))
    twins = Twins(rank, build, **_SEVERAL_BUCKETS)
    twins.wrapped[0].register_comm_hook(state, lambda _, bucket: allreduce_hook(None, bucket))
    twins.train(plain_step, STEPS)
    return f"{STEPS} steps"


CASES["stateless_hook"] = partial(hook, None)
CASES["stateful_hook"] = partial(hook, [])


@case
def gather(rank):
    rows = [torch.full((2 * i, 3), i, device=rank.device) for i in range(rank.world_size)]
    got = gradsync.gather({"rows": rows[rank.index], "on the host": rows[rank.index].cpu()})
    torch.testing.assert_close(got, {"rows": torch.cat(rows), "on the host": torch.cat(rows).cpu()})
    return f"{len(got['rows'])} rows"


@case
def busy_stream(rank):
    """The GPU lags behind the host, and by more on some ranks."""
    lag = partial(occupy_stream, rank, 5 + 10 * rank.index)
    return train(rank, partial(models.Interrupted, lambda _: lag()))


@case
def side_stream(rank):
    """Wraps on one side stream, as Lightning does, and steps on a different stream each time."""
    runtime = rank.runtime
    streams = [runtime.current_stream(), runtime.Stream(), runtime.Stream()]
    build = partial(models.Interrupted, lambda _: occupy_stream(rank, 10))
    with runtime.stream(streams[1]):
        twins = Twins(rank, build, **_SEVERAL_BUCKETS)
    for step in range(STEPS):
        runtime.synchronize()
        with runtime.stream(streams[step % len(streams)]):
            twins.train(plain_step, 1)
    return twins.summary()


@case
def host_never_waits(rank):
    """A step over NCCL returns while the GPU is still at work that was queued before it."""
    twins = Twins(rank, models.mlp, **_SEVERAL_BUCKETS)
    twins.train(plain_step, STEPS)
    earlier_work = rank.runtime.Event()
    occupy_stream(rank, 1000)
    earlier_work.record()
    gradients = twins.take_step(plain_step)
    waited = earlier_work.query()
    twins.check_step(plain_step, gradients)
    assert not waited, "backward returned only after the GPU had caught up"
    return twins.summary()


def uneven_inputs(divide_by_initial_world_size, rank):
    """The lowest rank runs out first, so the buffers come from each rank in turn."""
    twins = Twins(rank, models.normalised, **_SEVERAL_BUCKETS)
    steps = [4 + 2 * index for index in range(rank.world_size)]
    with twins.wrapped[0].join(divide_by_initial_world_size):
        for step in range(steps[rank.index]):
            active = [index for index, count in enumerate(steps) if step < count]
            divisor = None if divide_by_initial_world_size else len(active)
            gradients = twins.take_step(plain_step)
            twins.check_against_replay(plain_step, gradients, active, divisor)
            twins.descend(gradients)
    assert_same_bits("after join", twins.wrapped.state_dict(), rank)
    if rank.index == rank.world_size - 1:
        for name, wanted in twins.plain.named_parameters():
            assert torch.equal(twins.wrapped.get_parameter(name), wanted), f"join lost {name}"
    return twins.summary()


CASES["join"] = partial(uneven_inputs, True)
CASES["join_without_the_joined"] = partial(uneven_inputs, False)
