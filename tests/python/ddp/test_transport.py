"""Which way gradients travel, as what, and what a step costs for each parameter."""

import math
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.harness import (
    GLOO,
    all_reports,
    gradsyncctl,
    launch,
    on_ranks,
    run_ranks,
    try_ranks,
    write_script,
)
from support.oracle import Branches, Twins, assert_same_bits, data, mlp, plain_step
from torch import nn

import gradsync


def train(rank):
    Twins(Branches).train()


def test_status_says_how_gradients_travel_and_nothing_is_left_behind(daemon):
    before = set(Path("/dev/shm").glob("*gradsync*"))
    for env in ({"GRADSYNC_SHARED_MEMORY": "1"}, GLOO):
        run_ranks(train, 2, env={**daemon.env, **env})
    text = gradsyncctl("status", "--coordinator", daemon.address).stdout
    assert (
        "over shared memory\n" in text
        and "over the script's gloo group (no shared memory: on member 0, it" in text
    )
    assert set(Path("/dev/shm").glob("*gradsync*")) == before


def test_two_hosts_of_two_ranks_use_both(tmp_path, two_hosts):
    script = """
        import torch.distributed as dist
        from support.harness import gradsyncctl
        from support.oracle import Twins, launched_during_backward
        from support.models import TINY, Fragile

        dist.init_process_group("gloo")
        twins = Twins(Fragile, **TINY).train()
        assert launched_during_backward(twins.model) > 0
        if dist.get_rank() == 0:
            print(gradsyncctl("status", "two-hosts", env={"GRADSYNC_COORDINATOR": ""}).stdout)
    """
    nodes = [
        launch(
            write_script(tmp_path, script, f"node{node}.py"),
            options=["--nnodes", 2, "--node-rank", node, "--master-addr", two_hosts[0].address],
            prefix=host.prefix,
            env={
                "GLOO_SOCKET_IFNAME": "data",
                "GRADSYNC_SHARED_MEMORY": "1",
                "GRADSYNC_JOB": "two-hosts",
            },
        )
        for node, host in enumerate(two_hosts)
    ]
    nodes[1].succeed()
    assert "shared memory, and Gloo between hosts" in nodes[0].succeed()


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@on_ranks(2)
def test_float32_travels_narrowed_and_other_types_as_they_are(dtype, views):
    net = nn.ParameterList([torch.ones(280_001), torch.ones(5, 9).t(), torch.ones(3).double()])
    module = nn.ModuleList([net])
    module.forward = lambda xs: sum((p * x).sum() for p, x in zip(net, xs, strict=True))
    model = gradsync.DistributedDataParallel(
        module, wire_dtype=dtype, gradient_as_bucket_view=views
    )
    for step in range(3):
        inputs = [[data(p.shape, rank, step, dtype=p.dtype) for p in net] for rank in range(2)]
        model.zero_grad()
        model(inputs[dist.get_rank()]).backward()
        for parameter, first, second in zip(net, *inputs, strict=True):
            wire = dtype if parameter.dtype is torch.float32 else parameter.dtype
            wanted = (first / 2).to(wire) + (second / 2).to(wire)
            assert torch.equal(parameter.grad, wanted.to(parameter.dtype))
    assert_same_bits([parameter.grad for parameter in net])


def float32_step(rank, scale=1.0, wire_dtypes=(None, None)):
    model = gradsync.DistributedDataParallel(nn.Linear(4, 4), wire_dtype=wire_dtypes[rank])
    model(data(4, rank).float() * (scale if rank == 1 else 1)).sum().backward()
    dist.barrier()
    gradient = model.module.weight.grad
    return torch.equal(gradient, gradient.half().float())


def test_variable_sets_the_wire_dtype_unless_the_script_does():
    env = {"GRADSYNC_WIRE_DTYPE": "fp16"}
    assert run_ranks(float32_step, 2, env=env) == [True, True]
    assert run_ranks(float32_step, 2, 1, [torch.float32] * 2, env=env) == [False, False]
    (report,) = all_reports(try_ranks(float32_step, 2, 1e7, env=env))
    assert "(non-finite): rank 1 " in report


def test_wire_dtypes_that_differ_or_make_no_sense_are_named():
    for outcome in try_ranks(float32_step, 2, 1, [None, torch.bfloat16]):
        assert isinstance(outcome.error, gradsync.ModelMismatchError)
        assert "with bfloat16 on the wire" in str(outcome.error)
    (outcome,) = try_ranks(float32_step, 1, 1, [torch.int8])
    assert "wire_dtype must be" in str(outcome.error)
    (outcome,) = try_ranks(float32_step, 1, env={"GRADSYNC_WIRE_DTYPE": "half"})
    assert "GRADSYNC_WIRE_DTYPE must be bf16, fp16 or fp32" in str(outcome.error)


@on_ranks(2, env={"GRADSYNC_ON_FINDING": "non-finite=ignore,replica-drift=ignore"})
def test_what_is_ignored_is_not_looked_for():
    model = gradsync.DistributedDataParallel(mlp())
    assert not model._gradsync.reducer.claim_fingerprint()
    (model(data(4)).sum() * math.nan).backward()
    assert model.module[0].weight.grad.isnan().all()


@on_ranks(2)
def test_a_step_runs_no_python_frame_for_each_parameter():
    def frames_in_backward(layers):
        model = gradsync.DistributedDataParallel(nn.Sequential(*(mlp() for _ in range(layers))))
        for step in range(3):
            model.zero_grad()
            plain_step(model, 0, step)
        model.zero_grad()
        loss, events = model(data(4)).sum(), []
        sys.setprofile(lambda frame, event, _: events.append(event))
        loss.backward()
        sys.setprofile(None)
        return events.count("call")

    assert frames_in_backward(100) - frames_in_backward(2) < 10
