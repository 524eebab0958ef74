"""The parts of PyTorch that scripts use together with DDP."""

import io
import warnings

import pytest
import torch
import torch.distributed as dist
from support.harness import launch, on_ranks, write_script
from support.oracle import Branches, Twins, assert_close, data, mlp, plain_step, seeded
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as Stock

import gradsync

OURS = gradsync.DistributedDataParallel


def assert_as_under_stock_ddp(train, build=mlp, **options):
    ours, stock = OURS(seeded(build), **options), Stock(seeded(build), **options)
    assert train(ours) == train(stock)
    for name, value in stock.state_dict().items():
        assert_close(ours.state_dict()[name], value, name)


def descend(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        plain_step(model, dist.get_rank(), step)
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@on_ranks(2)
def test_autocast_and_a_scaler_that_skips_steps(dtype):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler, scales = torch.amp.GradScaler("cpu", 2.0**20, growth_interval=3), []
        for step in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype):
                loss = model(data((3, 4), dist.get_rank(), step).float()).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert (min(scales) < 2**20) == (dtype is torch.float16)
        return scales

    assert_as_under_stock_ddp(train, lambda: mlp().float())


@on_ranks(2)
def test_options_that_only_change_how_ddp_works():
    assert_as_under_stock_ddp(descend, Branches, static_graph=True)
    assert_as_under_stock_ddp(descend, Branches, find_unused_parameters=True)
    assert_as_under_stock_ddp(descend, gradient_as_bucket_view=True, bucket_cap_mb_list=[1, 2])

    def delayed(net):
        named = list(net[0].named_parameters())
        return OURS(net, delay_all_reduce_named_params=named, param_to_hook_all_reduce=named[0][1])

    Twins(mlp, delayed).train()


@on_ranks(4)
def test_device_mesh():
    assert_as_under_stock_ddp(descend, device_mesh=init_device_mesh("cpu", (4,)))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    assert_as_under_stock_ddp(descend, device_mesh=mesh["data"])
    with pytest.raises(RuntimeError, match="1D"):
        OURS(mlp(), device_mesh=mesh)
    sharded = parallelize_module(mlp(), mesh["tensor"], {"0": ColwiseParallel()})
    with pytest.raises(gradsync.UnsupportedError, match=r"0\.bias is a DTensor"):
        OURS(sharded, device_mesh=mesh["data"])


@pytest.mark.parametrize("views", [True, False])
@on_ranks(3)
def test_zero_redundancy_optimizer(views):
    def train(model):
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.Adam, parameters_as_bucket_view=views, lr=0.01
        )
        descend(model, optimizer)
        optimizer.consolidate_state_dict()
        return dist.get_rank() == 0 and len(optimizer.state_dict()["state"])

    assert_as_under_stock_ddp(train, gradient_as_bucket_view=views)


@on_ranks(2)
def test_subclass_may_override_the_parts_of_forward():
    class Doubling(OURS):
        def __init__(self, module):
            super().__init__(module, bucket_cap_mb=1)
            self.calls = 0

        def _run_ddp_forward(self, x):
            self.calls += 1
            return super()._run_ddp_forward(2 * x)

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.module, name)

    def work(model, rank, step):
        model(data((3, 4), rank, step) * (1 if model is twins.model else 2)).sum().backward()

    twins = Twins(Branches, Doubling)
    assert twins.train(work).model.calls == 4 and twins.model.trunk is twins.model.module.trunk


@on_ranks(2)
def test_compiled_autograd():
    twins = Twins(mlp)

    def work(model, rank, step):
        if model is twins.plain:
            return plain_step(model, rank, step)
        with torch._dynamo.config.patch(compiled_autograd=True):
            return torch.compile(lambda x: model(x).square().mean().backward(), backend="eager")(
                data((3, 4), rank, step)
            )

    twins.train(work)


PICKLING = """
    import sys, torch, torch.distributed as dist
    from support.oracle import Branches, Twins, mlp, seeded
    from torch.nn.parallel import DistributedDataParallel as DDP

    dist.init_process_group("gloo")
    *sources, target = sys.argv[1:]
    for source in sources:
        twins = Twins(mlp, lambda _: torch.load(source, weights_only=False)).train()
        assert type(twins.model) is DDP and not twins.model.broadcast_buffers
    model = DDP(seeded(mlp), bucket_cap_mb=1, broadcast_buffers=False)
    if dist.get_rank() == 0:
        torch.save(model, target)
    dist.destroy_process_group()
"""


def test_whole_wrapper_is_saved_and_loaded_in_both_directions(tmp_path):
    script, stock, ours = write_script(tmp_path, PICKLING), tmp_path / "a.pt", tmp_path / "b.pt"
    launch(script, stock, launcher=["torchrun"]).succeed()
    launch(script, stock, ours).succeed()
    assert b"_gradsync" not in ours.read_bytes()
    launch(script, ours, stock, launcher=["torchrun"]).succeed()


@on_ranks(1)
def test_pickle_names_only_the_public_class():
    file = io.BytesIO()
    torch.save(OURS(mlp()), file)
    assert b"gradsync\nDistributed" in file.getvalue() and b"gradsync._" not in file.getvalue()


@on_ranks(2)
def test_compiled_backward_gives_no_warning_about_the_hook():
    twins = Twins(mlp)
    with (
        warnings.catch_warnings(record=True) as seen,
        torch._dynamo.config.patch(compiled_autograd=True),
    ):
        warnings.simplefilter("always")
        compiled = torch.compile(
            lambda x: twins.model(x).square().mean().backward(), backend="eager"
        )
        for step in range(2):
            twins.model.zero_grad()
            compiled(data((3, 4), dist.get_rank(), step))
            twins.finish_step(plain_step)
    assert not [each for each in seen if "trace" in str(each.message)]
