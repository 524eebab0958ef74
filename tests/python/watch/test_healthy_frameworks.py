"""Sound jobs under every framework. None may print a finding, or train differently."""

import copy
import gc
import io
import operator
import os
import pickle
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.frameworks import DATA_PARALLEL, RANKS_NEEDED, ZERO, Block, Net, Training, watch
from support.harness import on_ranks, reports, run_ranks, try_ranks
from support.oracle import data, seeded
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.nn import functional as differentiable
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from gradsync._compat.torch_private import fsdp2

FRAMEWORKS = [*DATA_PARALLEL, "TP", "replicate on DDP", *RANKS_NEEDED]


def whole_life(rank, framework, compiled):
    training = Training(framework, accumulation=2, bfloat16=not compiled, compiled=compiled)
    for epoch in range(2):
        training.train(10)
        training.model.eval()
        with torch.no_grad():
            dist.all_reduce(training.model(training.batch()).float().sum())
        training.model.train()
        if framework in ZERO:
            training.model.save_checkpoint(f"{os.getcwd()}/checkpoint", tag=str(epoch))
        elif "FSDP1" in framework:
            training.model.state_dict()
        else:
            dcp.save(get_model_state_dict(training.model), checkpoint_id=f"checkpoint{epoch}")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_accumulation_mixed_precision_evaluation_and_checkpoints(framework):
    outcomes = try_ranks(whole_life, RANKS_NEEDED.get(framework, 2), framework, False)
    said = "".join(outcome.stderr for outcome in outcomes)
    assert not any(outcome.exit_code for outcome in outcomes) and not reports(said), said
    (summary,) = [line for line in said.splitlines() if line.startswith('gradsync: "Net" took')]
    expected = {"by hand": "own loop", "TP": "tensor", "replicate on FSDP": "under replicate"}
    assert expected.get(framework, framework.split()[-1]) in summary or framework.endswith(
        ("DDP", " TP")
    )
    assert "never trained" not in summary and "forward phase" not in said


@pytest.mark.parametrize(
    "framework", ["FSDP2", "FSDP1", "TP", "by hand", "ZeRO-2", "replicate on DDP"]
)
def test_compiled(framework):
    run_ranks(whole_life, 2, framework, True)


@on_ranks(2)
def test_timing_the_forward_leaves_no_trace_in_the_model():
    training = Training("by hand", seeded(lambda: nn.Sequential(Block()), 0)).train(3)
    model, x = training.model, training.batch()
    assert model._compiled_call_impl is not None and not model._compiled_call_impl
    assert b"gradsync" not in pickle.dumps(model)
    copied, expected = copy.deepcopy(model), model(x)
    nn.init.zeros_(copied[0].down.weight)
    assert not torch.equal(copied(x), expected)
    if hasattr(torch.jit, "script"):
        assert torch.equal(torch.jit.script(model)(x), expected)
    assert torch.allclose(torch.export.export(model, (x,)).module()(x), expected)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), expected)
    assert model._replicate_for_data_parallel()._compiled_call_impl is None
    torch.save(model, io.BytesIO())


@pytest.mark.parametrize("framework", ["FSDP2", "FSDP1", "by hand", "ZeRO-2"])
def test_model_is_freed_when_the_script_drops_it(framework):
    run_ranks(drops_its_model, 2, framework)


def drops_its_model(rank, framework):
    training = Training(framework).train(3)
    if framework in ZERO:
        training.model.destroy()
    net = weakref.ref(training.net)
    del training
    gc.collect()
    assert net() is None
    Training(framework).train(3)


@on_ranks(2)
def test_pipeline_stages_that_look_alike_and_take_different_times():
    class Stage(Block):
        def forward(self, x):
            time.sleep(0.03 if dist.get_rank() == 1 else 0.002)
            return super().forward(x)

    watch()
    rank, module = dist.get_rank(), seeded(Stage, 0)
    stage = PipelineStage(module, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    for step in range(60):
        x = data((4, 4), step).float()
        optimizer.zero_grad()
        schedule.step(x) if rank == 0 else schedule.step(target=x)
        optimizer.step()


class Routed(nn.Module):
    """Each rank has one expert, and rank 1's gets three times as many tokens."""

    def __init__(self):
        super().__init__()
        self.stem, self.expert = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        sent, received = [1, 3], [[1, 1], [3, 3]][dist.get_rank()]
        x = self.stem(x)
        x = differentiable.all_to_all_single(x.new_empty(sum(received), 4), x, received, sent)
        time.sleep(0.008 * len(x))
        x = self.expert(x)
        return differentiable.all_to_all_single(x.new_empty(4, 4), x, sent, received)


@pytest.mark.parametrize("framework", ["FSDP2", "by hand", "DDP"])
@on_ranks(2)
def test_expert_parallelism(framework):
    from torch.distributed.fsdp import fully_shard

    watch()
    model = seeded(Routed, 0)
    if framework == "FSDP2":
        fully_shard(model.stem, mesh=dist.init_device_mesh("cpu", (2,)))
    elif framework == "DDP":
        model.stem = nn.parallel.DistributedDataParallel(model.stem)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, foreach=False)
    for step in range(70):
        optimizer.zero_grad()
        model(data((4, 4), dist.get_rank(), step).float()).square().mean().backward()
        for parameter in model.stem.parameters() if framework == "by hand" else ():
            dist.all_reduce(parameter.grad)
        optimizer.step()


@on_ranks(2)
def test_parameters_that_only_some_ranks_use_when_the_framework_fills_in_zeros():
    rank = dist.get_rank()
    Training("FSDP1").train(6, routes=[rank])
    by_hand = Training("by hand")
    for _ in range(6):
        by_hand.backward(routes=[rank])
        for parameter in by_hand.net.experts[1 - rank].parameters():
            parameter.grad = torch.zeros_like(parameter)
        by_hand.update()
    sharded = Training("FSDP2")
    if hasattr(sharded.model, "set_reduce_scatter_unused_params"):
        sharded.model.set_reduce_scatter_unused_params(True)
        sharded.train(6, routes=[rank])


@on_ranks(2)
def test_ranks_that_train_models_of_their_own_and_average_them_now_and_then():
    training = Training("local")
    for _ in range(8):
        training.train(5)
        for parameter in training.model.parameters():
            dist.all_reduce(parameter.data.div_(2))


@pytest.mark.parametrize("framework", ["FSDP2", "FSDP1"])
@on_ranks(2)
def test_loss_scaler_overflows(framework):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    training = Training(framework)
    kind = ShardedGradScaler if framework == "FSDP1" else torch.amp.GradScaler
    scaler = kind("cpu", init_scale=2.0**127)
    for _ in range(30):
        scaler.scale(training.model(training.batch()).square().mean() * 8).backward()
        scaler.step(training.optimizer)
        scaler.update()
        training.optimizer.zero_grad()
    assert 2.0**100 < scaler.get_scale() < 2.0**126


def changed_framework(rank):
    fsdp2._groups_of = operator.attrgetter("renamed_in_a_later_version")
    training = Training("FSDP2").train(3)
    return training.net.experts[0].weight.full_tensor().tolist()


def test_job_goes_on_when_a_framework_has_changed_its_private_state():
    first, second = try_ranks(changed_framework, 2)
    assert first.exit_code == 0, first.stderr
    (report,) = reports(first.stderr)
    assert "checks only its collectives" in report and "renamed_in_a_later_version" in report
    assert first.value == second.value != seeded(Net, 0).experts[0].weight.tolist()
