"""Whole jobs under `gradsync run`, torchrun and `mp.spawn`."""

import json
import os
import re
import signal
import sys

import pytest
from support.harness import Command, free_port, launch, reports, write_script

# Stock DDP fails at the second step of this, because a branch is unused.
PREAMBLE = """
import json, os, signal, sys
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from support.oracle import Branches, Twins, mlp, plain_step

rank = int(os.environ["RANK"])
dist.init_process_group("gloo")
"""
OPTS_IN = """
import torch.distributed as dist
from support.oracle import Branches, Twins

dist.init_process_group("gloo")
Twins(Branches).train()
print("trained")
"""


def run(directory, body, **options):
    return launch(write_script(directory, PREAMBLE + body), **options)


def test_run_swaps_the_class_into_an_unmodified_script(tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    write_script(site, "import os; os.environ['OWN_SITE'] = 'ran'", "sitecustomize.py")
    body = """
class Subclass(DDP):
    def __init__(self, module):
        super().__init__(module, bucket_cap_mb=1)

assert type(Twins(Branches, DDP).train().model) is DDP
Twins(Branches, Subclass).train()
dist.destroy_process_group()

dist.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=2)
Twins(Branches, DDP).train()
if rank == 0:
    print(json.dumps([__name__, sys.argv, sys.path[0], os.environ["OWN_SITE"]]))
"""
    script = write_script(
        tmp_path, "import sys; assert 'torch' not in sys.modules" + PREAMBLE + body
    )
    env = {"PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"}
    arguments = [str(tmp_path / "store"), "--help"]
    output = launch(script, *arguments, env=env).succeed()
    assert json.dumps(["__main__", [str(script), *arguments], str(tmp_path), "ran"]) in output


def test_killed_rank_is_reported_once_with_its_signal_and_a_blocked_rank_is_ended(tmp_path):
    body = """
twins = Twins(Branches, DDP).train()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
signal.pause()
"""
    job = run(tmp_path, body).wait()
    (report,) = reports(job.output)
    assert job.code == 1 and "(rank-died): rank 1 was killed by SIGKILL" in report
    assert "Unable to shutdown" not in job.output  # What torchrun says after its own 30 s.


def test_rank_that_exits_before_it_wraps(tmp_path):
    job = run(tmp_path, "if rank == 0: Twins(Branches, DDP)").wait()
    (report,) = reports(job.output)
    assert job.code == 1 and "(rank-left): rank 1 " in report


def test_first_error_is_quoted_and_not_buried(tmp_path):
    body = """
def read_shard():
    raise KeyError("shard 7")

twins = Twins(Branches, DDP).train()
if rank == 1:
    read_shard()
dist.all_reduce(twins.model.module.trunk[0].bias.data)
"""
    job = run(tmp_path, body, ranks=3).wait()
    (report,) = reports(job.output)
    assert "(rank-left): rank 1 raised an error (KeyError: 'shard 7')" in report
    assert "in read_shard" in job.output and job.output.count("Traceback (most recent") == 1
    assert "KeyError: 'shard 7'" in job.output.splitlines()[-1]


def test_missing_gpu_is_explained_before_there_is_a_process_group(tmp_path):
    script = """
        import os, signal, torch
        if os.environ["RANK"] == "1":
            torch.zeros(1, device="cuda:1")
        signal.pause()
    """
    job = launch(write_script(tmp_path, script), env={"CUDA_VISIBLE_DEVICES": ""}).wait()
    (report,) = reports(job.output)
    assert "(bad-device): rank 1 " in report
    assert 'local rank is 1, and it sees 0 GPUs (CUDA_VISIBLE_DEVICES is "")' in report


def test_nccl_group_without_a_gpu_is_explained(tmp_path):
    script = "import torch.distributed as dist; dist.init_process_group('nccl')"
    job = launch(write_script(tmp_path, script), env={"CUDA_VISIBLE_DEVICES": ""}).wait()
    (report,) = reports(job.output)
    assert "(bad-device): rank " in report and "it sees 0 GPUs" in report


def test_ranks_that_nccl_refuses_for_sharing_a_gpu_as_the_group_is_made(tmp_path):
    script = """
        import types, torch, torch.distributed as dist

        def create_as_nccl_would(*_):  # A test double, for a host with one GPU.
            raise dist.DistBackendError("NCCL error: invalid usage")

        torch.cuda.device_count = lambda: 1
        torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(uuid="GPU-1")
        dist.Backend.register_backend("double", create_as_nccl_would, devices=["cpu"])
        dist.init_process_group("double")
    """
    job = launch(write_script(tmp_path, script)).wait()
    (report,) = reports(job.output)
    assert "(bad-device): rank 1 is on the same GPU as rank 0" in report
    assert "on cuda:0; its local rank is 1, and it sees 1 GPU" in job.output


def test_flags_and_the_warning_about_data_parallel(tmp_path):
    script = "import torch; torch.nn.DataParallel(torch.nn.Linear(1, 1))" + PREAMBLE
    script += "Twins(Branches, DDP).train()"
    findings = tmp_path / "findings.jsonl"
    options = ["--on-finding", "missing-gradient=warn", "--findings-file", findings, "--no-summary"]
    job = launch(write_script(tmp_path, script), options=options).wait()
    assert job.code == 0 and "gradsync: " not in job.output
    first, second = reports(job.output)
    assert "nn.DataParallel does not synchronise ranks" in first and "script.py:1" in job.output
    assert "warning (missing-gradient)" in second
    kinds = [json.loads(line)["kind"] for line in findings.read_text().splitlines()]
    assert kinds == ["bypass", "missing-gradient"]


def test_stop_in_the_last_step_fails_the_job(tmp_path):
    body = "model = DDP(Branches()); (model(data((1, 4))).sum() / rank).backward()"
    script = write_script(tmp_path, f"{PREAMBLE}from support.oracle import data\n{body}")
    job = launch(script, options=["--on-finding", "non-finite=stop"]).wait()
    assert job.code == 1 and "stopped (non-finite): rank 0 " in job.output


def test_stop_that_no_rank_lives_to_raise_still_fails_the_job(tmp_path):
    body = """
from support.findings import train, wait_until_stopped
model = train(2)
model.module(torch.full((1, 4), float(dist.get_rank())).double()).sum().backward()
torch.optim.SGD(model.parameters(), 1).step()
model.module(torch.ones(1, 4).double()).sum().backward()  # This has the replicas compared.
wait_until_stopped(model)
"""
    source = "import torch, torch.distributed as dist; dist.init_process_group('gloo')" + body
    job = launch(write_script(tmp_path, source)).wait()
    assert job.code == 1 and "error (bypass)" in job.output and "Traceback" not in job.output


def test_mistyped_flag_is_refused_before_any_rank_starts(tmp_path):
    script = write_script(tmp_path, "print('started')")
    job = launch(script, options=["--on-finding", "stall=abort"]).wait()
    assert job.code == 1 and "=ignore, =warn or =stop" in job.output and "started" not in job.output


def test_job_without_a_wrapper_gets_stacks_and_its_coordinator_is_restarted(tmp_path):
    body = """
import threading, gradsync
warned = threading.Event()
gradsync.on_finding(lambda finding: warned.set())
if rank == 0:
    from support.harness import status
    os.kill(status(os.environ["GRADSYNC_COORDINATOR"])["coordinators"][0]["pid"], signal.SIGKILL)
else:
    warned.wait()
dist.barrier()
"""
    job = run(tmp_path, body, options=["--stall-warning", "8s"]).wait()
    (report,) = reports(job.output)
    assert job.code == 0 and "for rank 1 at barrier" in report
    assert "inside threading.py" in job.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_the_launcher_ends_everything(tmp_path, number):
    body = f"""
twins = Twins(Branches, DDP).train()
if rank == 0:
    os.kill(os.getppid(), {int(number)})
twins.train(steps=10**9)
"""
    stock = run(tmp_path, body.replace("Branches", "mlp"), launcher=["torchrun"]).wait()
    assert run(tmp_path, body).wait().code == stock.code != 0


ECHO = """
import json, os, sys
names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "ROLE_NAME", "OMP_NUM_THREADS"
place = [__name__, sys.argv, sys.path[0], *map(os.getenv, names)]
os.write(1, b"told %s\\n" % json.dumps(place).encode())
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("options", "target", "status"),
    [
        (["-m", "--standalone", "--role", "learner"], "script", 0),
        (
            ["--no-python", "--start_method=spawn", "--tee", 3, "--monitor-interval", 1],
            sys.executable,
            0,
        ),
        (["--max-restarts", 1], "script.py", 3),
    ],
)
def test_arguments_and_exit_status_are_as_under_torchrun(tmp_path, options, target, status):
    write_script(tmp_path, ECHO)
    arguments = ["script.py"] * (target == sys.executable) + [status, "--nproc-per-node", "a b", ""]
    jobs = [
        launch(
            target,
            *arguments,
            ranks=1,
            launcher=each,
            options=options,
            prefix=["env", "-C", tmp_path],
        )
        for each in (["gradsync", "run"], ["torchrun"])
    ]
    ours, stock = ((job.wait().code, re.findall("told .*", job.output)) for job in jobs)
    assert ours == stock and ours[1] and bool(ours[0]) == bool(status)


def test_run_takes_every_flag_of_torchrun():
    ours, stock = (
        set(re.findall(r"--[\w-]+", launch("--help", launcher=launcher).succeed()))
        for launcher in (["gradsync", "run"], ["torchrun"])
    )
    assert stock < ours


def test_run_path(tmp_path):
    run(tmp_path, "Twins(Branches, DDP).train()", options=["--run-path"]).succeed()


def test_disabled_is_stock_behaviour(tmp_path):
    body = """
assert "gradsync._ddp.wrapper" not in sys.modules and "GRADSYNC_COORDINATOR" not in os.environ
import gradsync
assert gradsync.DistributedDataParallel is DDP and gradsync.gather([rank]) == [0, 1]
model = DDP(Branches())
for step in range(2):
    plain_step(model, rank, step)
"""
    job = run(tmp_path, body, env={"GRADSYNC_DISABLE": "1"}, options=["--no-summary"]).wait()
    assert job.code == 1 and "Expected to have finished reduction" in job.output
    assert not reports(job.output)
    job = run(tmp_path, body, env={"GRADSYNC_DISABLE": "maybe"}).wait()
    assert job.code == 1 and "GRADSYNC_DISABLE must be 1 or 0" in job.output


def test_fsdp_trains_and_gets_collective_checks(tmp_path):
    body = """
import torch
from support.oracle import assert_close, seeded
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

model, plain, mesh = seeded(mlp, 0), seeded(mlp, 0), init_device_mesh("cpu", (2,))
for part in (model[0], model[2], model):
    fully_shard(part, mesh=mesh)
for step in range(3):
    plain_step(model, rank, step)
    plain_step(plain, 0, step), plain_step(plain, 1, step)
for sharded, whole in zip(model.parameters(), plain.parameters()):
    assert_close(sharded.grad.full_tensor(), whole.grad / 2, "gradient")
print("trained", flush=True)
dist.barrier()
plain_step(model, rank, 0) if rank == 0 else dist.barrier()
"""
    job = run(tmp_path, body).wait()
    (report,) = reports(job.output)
    assert job.output.count("trained") == 2 and job.code == 1 and "(operation-mismatch)" in report
    assert "at all_gather" in job.output and "at barrier" in job.output


def test_spawn(tmp_path):
    script = f"""
        import torch.distributed as dist
        import torch.multiprocessing as mp
        from support.oracle import Branches, Twins

        def main(rank):
            store = "tcp://127.0.0.1:{free_port()}"
            dist.init_process_group("gloo", store, rank=rank, world_size=2)
            Twins(Branches).train()
            print("<trained>")

        if __name__ == "__main__":
            mp.spawn(main, nprocs=2)
    """
    assert Command(sys.executable, write_script(tmp_path, script)).succeed().count("<trained>") == 2


@pytest.mark.parametrize("launcher", [("gradsync", "run"), ("torchrun",)])
def test_two_nodes_share_a_coordinator_that_the_job_starts(tmp_path, two_hosts, launcher):
    script = write_script(tmp_path, OPTS_IN)
    nodes = [
        launch(
            script,
            ranks=1,
            launcher=launcher,
            options=["--nnodes", 2, "--node-rank", node, "--master-addr", two_hosts[0].address],
            prefix=host.prefix,
            env={"GLOO_SOCKET_IFNAME": "data"},
        )
        for node, host in enumerate(two_hosts)
    ]
    assert all("trained" in node.succeed() for node in reversed(nodes))


def test_two_nodes_restart_through_the_c10d_rendezvous(tmp_path, two_hosts):
    body = """
twins = Twins(Branches, DDP).train()
if rank == 1 and os.environ["GRADSYNC_GENERATION"] == "0":
    raise OSError("flaky disk")
twins.train()
print("generation %s trained" % os.environ["GRADSYNC_GENERATION"])
"""
    options = ["--nnodes", 2, "--max-restarts", 3, "--rdzv-backend", "c10d", "--rdzv-id", "job"]
    options += ["--rdzv-endpoint", f"{two_hosts[0].address}:29400"]
    script = write_script(tmp_path, PREAMBLE + body)
    env = {"GLOO_SOCKET_IFNAME": "data"}
    nodes = [
        launch(
            script,
            ranks=1,
            options=[*options, "--local-addr", host.address, f"--rdzv-conf=is_host={node == 0}"],
            prefix=host.prefix,
            env=env,
        )
        for node, host in enumerate(two_hosts)
    ]
    for node in reversed(nodes):
        assert node.wait().code == 0 and "generation 1 trained" in node.output, node.output
    (report,) = reports("".join(node.output for node in nodes))
    assert "(rank-left): rank 1 " in report


GRPC = "import grpc, grpc_tools.protoc, grpc_health.v1.health_pb2_grpc"
GRPC += ", tensorboard.summary.writer.event_file_writer"
OURS = "import gradsync._base.load"
TORCH = "import torch"


@pytest.mark.parametrize(
    ("imports", "env"),
    [
        ([GRPC, TORCH, OURS], {}),
        ([OURS, TORCH, GRPC], {}),
        ([TORCH, OURS, GRPC], {"TORCH_USE_RTLD_GLOBAL": "1"}),
    ],
)
def test_trains_beside_grpcio_and_protobuf(tmp_path, daemon, imports, env):
    call = f"""
from grpc_health.v1 import health_pb2, health_pb2_grpc
channel = grpc.insecure_channel("{daemon.address}", [("grpc.enable_http_proxy", 0)])
assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
assert grpc_tools.protoc.main(["protoc", "-I{tmp_path}", "--python_out={tmp_path}", "a.proto"]) == 0
Twins(Branches).train()
"""
    (tmp_path / "a.proto").write_text('syntax = "proto3"; message A {}')
    script = write_script(tmp_path, "\n".join(imports) + OPTS_IN + call)
    env = {**env, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [Command(sys.executable, script, env={**env, "RANK": str(rank)}) for rank in range(2)]
    assert all("trained" in rank.succeed() for rank in reversed(ranks))
