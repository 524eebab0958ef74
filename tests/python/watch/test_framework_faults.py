"""Each fault that a DDP job is told of, under the frameworks that gradsync only watches."""

import json
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from support.findings import Findings, assert_stopped, only_warning
from support.frameworks import DATA_PARALLEL, RANKS_NEEDED, ZERO, Net, Training, watch
from support.harness import Daemon, all_reports, run_ranks, try_ranks
from support.oracle import seeded
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradsync
from gradsync._compat.torch_private.sharding import local_part
from gradsync._session import own_job

FSDP2 = ["FSDP2", "replicate on FSDP", "hybrid FSDP2", "FSDP2 and TP"]


def world_of(framework):
    return RANKS_NEEDED.get(framework, 2)


def stop_of(outcomes, error_type):
    """The finding of a job in which every rank raised `error_type`."""
    assert all(type(outcome.error) is error_type for outcome in outcomes), outcomes
    assert sum("] error" in line for line in all_reports(outcomes)) == 1
    return outcomes[0].error.finding


def weights_of(training):
    return [
        local_part(getattr(p, "ds_tensor", p)).detach().clone() for p in training.model.parameters()
    ]


def different_experts(rank, framework):
    training = Training(framework).train(3)
    before = weights_of(training)
    with pytest.raises(gradsync.JobStoppedError) as stopped:
        training.train(1, routes=[training.data_rank % 2])
    if framework != "FSDP2 and TP":  # There the failed backward has left the parameters gathered.
        after = weights_of(training)
        assert all(
            a.shape != b.shape or torch.equal(a, b) for a, b in zip(before, after, strict=True)
        )
    raise stopped.value


@pytest.mark.parametrize("framework", [*FSDP2, "by hand", *ZERO])
def test_different_experts_of_one_shape_stop_before_the_update(framework):
    outcomes = try_ranks(different_experts, world_of(framework), framework)
    # ZeRO-3 parts ways sooner, as it gathers the experts.
    is_third = framework == "ZeRO-3"
    finding = stop_of(
        outcomes, gradsync.OperationMismatchError if is_third else gradsync.MissingGradientError
    )
    if is_third:
        assert "with the shards of 2 parameters of experts." in finding.text
    else:
        assert {"experts.0.weight", "experts.1.weight"} <= set(finding.parameters), finding.text
    assert "pad" not in finding.text and "support/frameworks.py:" in finding.text


def different_experts_asynchronously(rank):
    training = Training("by hand").train(3)
    training.backward(routes=[rank])
    before, gradient = weights_of(training), training.net.experts[rank].weight.grad
    dist.all_reduce(gradient, async_op=True).get_future().wait()
    with pytest.raises(
        gradsync.MissingGradientError, match=r"experts\.0\.weight, experts\.1\.weight"
    ):
        training.optimizer.step()
    assert all(map(torch.equal, before, weights_of(training)))


def matching_calls_asynchronously(rank):
    training = Training("by hand").train(1)
    for _ in range(20):
        training.backward()
        for work in [dist.all_reduce(p.grad, async_op=True) for p in training.model.parameters()]:
            work.wait()
        training.optimizer.step()
        training.optimizer.zero_grad()


def test_calls_that_go_ahead_unchecked_are_compared_before_the_update():
    """On a GPU, all calls are of this kind."""
    run_ranks(matching_calls_asynchronously, 2)
    outcomes = try_ranks(different_experts_asynchronously, 2)
    assert [outcome.exit_code for outcome in outcomes] == [0, 0], outcomes


def different_modules(rank, size):
    watch()
    net = seeded(Net, 0)
    net.experts[1] = nn.Linear(4, size)
    for module in (*net.experts, net):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    net(torch.ones(1, 4), routes=[rank])


@pytest.mark.parametrize("size", [2, 6])
def test_different_sharded_modules_stop_before_they_are_gathered(size):
    finding = stop_of(try_ranks(different_modules, 2, size), gradsync.OperationMismatchError)
    assert "with the shards of 2 parameters of experts.1" in finding.text
    assert "the same sharded modules" in finding.text and "pad" not in finding.text


def saves_alone(rank, framework):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    training = Training(framework).train(2)
    if rank == 0 and framework == "FSDP1":
        training.model.state_dict()
    elif rank == 0:
        get_model_state_dict(training.model, options=StateDictOptions(full_state_dict=True))
    dist.barrier()


@pytest.mark.parametrize(
    ("framework", "call"), [("FSDP1", "state_dict"), ("FSDP2", "get_model_state_dict")]
)
def test_mismatch_names_the_users_line_and_the_frameworks_call(framework, call):
    finding = stop_of(try_ranks(saves_alone, 2, framework), gradsync.OperationMismatchError)
    assert f"in saves_alone, through {call})" in finding.text


def corrupt_sample(rank, framework, accumulation):
    training = Training(framework, accumulation=accumulation).train(3)
    x = training.batch()
    x[0, 0] = torch.nan if training.data_rank == (framework != "TP") else 0
    try:
        training.backward(x)
        for _ in range(accumulation - 1):
            training.backward()
        training.update()
        training.train_until_stopped()
    finally:
        assert all(weight.isfinite().all() for weight in weights_of(training))


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize(
    "framework", ["FSDP2", "FSDP1", "replicate on FSDP", "replicate on DDP", "by hand"]
)
def test_nan_names_its_rank_and_never_reaches_the_weights(framework, accumulation):
    outcomes = try_ranks(corrupt_sample, 2, framework, accumulation)
    for outcome in outcomes:
        assert type(outcome.error) is gradsync.NonFiniteError, outcome.traceback
    finding = outcome.error.finding
    assert finding.ranks == (1,) and "before the optimizer applied it" in finding.summary
    assert "before averaging" in finding.text and "blocks.0.up.weight" in finding.parameters


@pytest.mark.parametrize(("framework", "ranks"), [("TP", ()), ("FSDP2 and TP", (2, 3))])
def test_nan_under_tensor_parallelism_names_the_group(framework, ranks):
    outcomes = try_ranks(corrupt_sample, world_of(framework), framework, 1)
    finding = stop_of(outcomes, gradsync.NonFiniteError)
    assert finding.ranks == ranks and "tensor-parallel group" in finding.text


def skipped_sample(rank, framework):
    findings, training = Findings(), Training(framework).train(3)
    x = training.batch()
    x[0, 0] = torch.nan if rank == 1 else 0
    training.backward(x)
    training.update()
    training.train(2)
    assert findings.next("non-finite").ranks == (1,)
    assert all(weight.isfinite().all() for weight in weights_of(training))


@pytest.mark.parametrize("framework", ZERO)
def test_nan_that_deepspeed_skips_is_a_warning(framework):
    assert "rank 1 had NaN" in only_warning(try_ranks(skipped_sample, 2, framework), "non-finite")


def updates_by_hand(rank):
    training = Training("FSDP2").train(2)
    for step in range(2, 10**6):
        x = training.batch()
        x[0, 0] = torch.nan if (rank, step) == (1, 4) else 0
        training.backward(x)
        for parameter in training.model.parameters():
            parameter.data.sub_(parameter.grad, alpha=0.1)
        training.optimizer.zero_grad()


def test_nan_in_an_update_without_an_optimizer_says_from_which_step():
    outcomes = try_ranks(updates_by_hand, 2)
    assert_stopped(outcomes, gradsync.NonFiniteError, 1, "spoiled from step 4")


def own_seed(rank, framework):
    Training(framework, seeded(Net, rank)).train_until_stopped()


def nudged(rank, framework):
    training = Training(framework).train(3)
    for parameter in training.model.parameters() if rank == 1 else ():
        local_part(parameter).data.add_(0.5)
    training.train_until_stopped()


@pytest.mark.parametrize("framework", ["hybrid FSDP2", "hybrid FSDP1", "replicate on FSDP"])
def test_replicas_that_start_apart_stop_at_once(framework):
    finding = stop_of(
        try_ranks(own_seed, world_of(framework), framework), gradsync.ReplicaDriftError
    )
    assert "after 1 step" in finding.summary and "same seed" in finding.text


@pytest.mark.parametrize("framework", ["hybrid FSDP2", "hybrid FSDP1", "TP"])
def test_replicas_that_part_later_are_compared_only_with_their_own_shards(framework):
    outcomes = try_ranks(
        nudged,
        world_of(framework),
        framework,
        env={"GRADSYNC_ON_FINDING": "unaveraged-gradient=ignore"},
    )
    finding = stop_of(outcomes, gradsync.ReplicaDriftError)
    ranks = ("rank 1", "rank 0") if framework == "TP" else ("rank 3", "rank 1")
    assert "on {} differ from their replicas on {}".format(*ranks) in finding.summary
    assert "last agreed after 2 steps" in finding.text and "seed" not in finding.text


def own_seed_by_hand(rank):
    findings = Findings()
    Training("by hand", seeded(Net, rank)).train(4)
    findings.next("replica-drift")


def test_replicas_that_a_script_averages_by_hand_only_warn():
    assert "gradients were equal" in only_warning(try_ranks(own_seed_by_hand, 2), "replica-drift")


def slow(rank, framework, phase):
    def pause(now):
        time.sleep(0.05 if (now, rank) == (phase, 1) else 0.002)

    seen, training = [], Training(framework)
    gradsync.on_finding(lambda finding: finding.severity == "warning" and seen.append(finding))
    training.net.pause = pause
    has_seen = torch.zeros(1)
    while not has_seen:
        pause("input")
        training.train(1)
        dist.all_reduce(has_seen.fill_(len(seen)))


@pytest.mark.parametrize(
    ("framework", "phase"),
    [
        ("FSDP2", "input"),
        ("FSDP2", "forward"),
        ("FSDP2", "backward"),
        ("FSDP1", "backward"),
        ("TP", "forward"),
        ("by hand", "forward"),
        ("replicate on DDP", "forward"),
        ("ZeRO-3", "forward"),
    ],
)
def test_straggler_is_named_with_its_phase(framework, phase):
    said = only_warning(try_ranks(slow, 2, framework, phase), "straggler")
    assert "rank 1 is" in said and f"in the {phase} phase" in said


def stuck_in(rank, framework, phase):
    findings, training = Findings(), Training(framework).train(4)

    def pause(now):
        if (now, rank) == (phase, 1):
            findings.next("stall")

    training.net.pause = pause
    training.train(1)
    dist.barrier()


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("framework", ["FSDP2", "TP", "ZeRO-2"])
def test_stall_names_the_phase(framework, phase):
    env = {"GRADSYNC_ON_FINDING": "straggler=ignore", "GRADSYNC_STALL_WARNING": "4"}
    outcomes = try_ranks(stuck_in, 2, framework, phase, env=env)
    assert [outcome.exit_code for outcome in outcomes] == [0, 0], outcomes
    said = "".join(outcome.stderr for outcome in outcomes)
    assert f"): alive, in {phase}\n" in said and "for rank 1 at" in all_reports(outcomes)[-1]


def idle_expert(rank, framework):
    training = Training(framework).train(12, routes=[0])
    if rank == 0:  # A backward that one rank makes alone must not shift the later records.
        torch.ones(1, requires_grad=True).sum().backward()
    training.train(8, routes=[0])


@pytest.mark.parametrize("framework", [each for each in DATA_PARALLEL if each != "FSDP1"])
def test_operators_see_steps_phases_and_missing_gradients(framework, tmp_path):
    with Daemon() as daemon:
        outcomes = try_ranks(idle_expert, 2, framework, env=daemon.env)
        assert [outcome.exit_code for outcome in outcomes] == [0, 0], outcomes
        (job,) = daemon.jobs()
        status = daemon.ctl("status", job["id"])
        daemon.ctl("trace", job["id"], "--output", tmp_path / "trace")
    assert "2 parameters never trained: experts.1.bias, experts.1.weight" in outcomes[0].stderr
    assert 'model "Net" on ranks 0-1' in status and "rank 1" in status and "20 steps" in status
    assert "(never used by any rank)" in status and "experts.1.bias, experts.1.weight" in status
    assert int(job["step_us"]) > 0
    slices = [
        event["name"] for event in json.loads((tmp_path / "trace").read_text())["traceEvents"]
    ]
    assert min(slices.count(phase) for phase in ("input", "forward", "backward", "optimizer")) >= 34


def killed_at_step_20(rank):
    training = Training("FSDP2").train(20)
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    training.train_until_stopped()


def test_death_says_after_how_many_steps():
    assert_stopped(
        try_ranks(killed_at_step_20, 2), gradsync.RankDiedError, 1, "after 20 steps", ranks=[0]
    )


def loses_its_coordinator(rank):
    training = Training("FSDP2").train(5)
    if rank == 0:
        os.kill(own_job._own_coordinator(True)._process.pid, signal.SIGKILL)
    training.train(5)
    dist.barrier()
    training.train(1, routes=[rank])


def test_new_coordinator_still_knows_the_parameters():
    finding = stop_of(try_ranks(loses_its_coordinator, 2), gradsync.MissingGradientError)
    assert "experts.1.weight" in finding.parameters


def trains(rank, framework):
    Training(framework).train(3)


@pytest.mark.parametrize(
    ("framework", "hidden"),
    [("local", "stragglers, missing gradients"), ("FSDP1", "missing gradients within")],
)
def test_summary_says_what_was_not_watched(framework, hidden):
    first, second = try_ranks(trains, 2, framework)
    assert f'gradsync: not watched in "Net": {hidden}' in first.stderr
    assert "gradsync" not in second.stderr
