"""What follows a first start under `gradsync run`: restarts, new groups, and jobs of its ranks."""

import json
import sys
import venv
from pathlib import Path

import torch
from support.harness import BIN, free_port, launch, reports, wait_for, write_script

PREAMBLE = """
import json, os, signal, subprocess, sys, torch, torch.distributed as dist
from pathlib import Path
from torch.nn.parallel import DistributedDataParallel as DDP
from support.oracle import Branches, Twins

rank, here = int(os.environ["RANK"]), Path(__file__).parent

def train():
    "Fails if this group's store has keys of an earlier group's, such as its addresses."
    dist.init_process_group("gloo")
    assert dist.distributed_c10d._get_default_store().add(f"seen{rank}", 1) == 1
    return Twins(Branches, DDP).train()
"""


def script(directory, body):
    return write_script(directory, PREAMBLE + body)


def test_restarts_and_later_default_groups_get_fresh_keys(tmp_path):
    body = """
for fold in range(3):
    twins = train()
    if (rank, fold, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 0, "0"):
        raise OSError("flaky disk")
    twins.train()
    dist.destroy_process_group()
print("generation %s trained" % os.environ["GRADSYNC_GENERATION"])
"""
    job = launch(script(tmp_path, body), options=["--max-restarts", 1]).wait()
    (report,) = reports(job.output)
    assert "(rank-left): rank 1 " in report and "OSError: flaky disk" in job.output
    assert job.code == 0 and job.output.count("generation 1 trained") == 2


def test_elastic_job_grows_from_one_node_to_two(tmp_path, two_hosts):
    body = """
twins = train()
if os.environ["GROUP_WORLD_SIZE"] == "1":
    (here / "alone").touch()
    twins.train(steps=10**9)
print("%d ranks trained" % dist.get_world_size())
"""
    options = ["--nnodes", "1:2", "--rdzv-backend", "c10d", "--rdzv-id", "job"]
    options += ["--rdzv-endpoint", f"{two_hosts[0].address}:29400"]
    path, nodes = script(tmp_path, body), []
    for node, host in enumerate(two_hosts):
        own = ["--local-addr", host.address, f"--rdzv-conf=is_host={node == 0},last_call_timeout=5"]
        env = {"GLOO_SOCKET_IFNAME": "data"}
        nodes.append(launch(path, options=options + own, prefix=host.prefix, env=env))
        wait_for((tmp_path / "alone").exists)
    assert all("4 ranks trained" in node.succeed() for node in reversed(nodes))


def test_jobs_that_a_rank_starts_or_submits_are_jobs_of_their_own(tmp_path, daemon):
    body = f"""
train()
if rank == 0 and "CHILD" not in os.environ:
    os.environ["CHILD"] = "1"
    (here / "environment").write_text(json.dumps(dict(os.environ)))
    flags = ["--nproc-per-node=2", "--master-port={free_port()}"]
    subprocess.run(["{BIN / "torchrun"}", *flags, __file__], check=True)
"""
    path = script(tmp_path, body)
    assert launch(path).succeed().count("took 4 steps") == 2
    inherited = json.loads((tmp_path / "environment").read_text())
    launch(path, env=inherited).succeed()
    launch(path, env={**inherited, **daemon.env}).succeed()
    (job,) = daemon.jobs()
    assert job["name"] != inherited["GRADSYNC_JOB"]


def test_program_behind_a_shell_script_is_the_launchers_rank(tmp_path, daemon):
    command = f"{sys.executable} {script(tmp_path, 'train()')}; true"
    launch("sh", "-c", command, options=["--no-python"], env=daemon.env).succeed()
    (job,) = daemon.jobs()
    assert job["steps"] == "4"


def test_subprocess_whose_environment_lacks_gradsync_imports_torch(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (packages,) = tmp_path.glob("other/lib/*/site-packages")
    for entry in Path(torch.__file__).parents[1].iterdir():
        if "gradsync" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    other = [str(tmp_path / "other/bin/python"), "-c", "import torch"]
    path = write_script(tmp_path, f"import subprocess; subprocess.run({other}, check=True)")
    assert "gradsync" not in launch(path, ranks=1).succeed()
    assert "runs stock PyTorch" in launch(*other, ranks=1, options=["--no-python"]).succeed()

    (tmp_path / "gradsync").mkdir()  # As a checkout beside the script would be.
    beside_checkout = launch(
        other[0], write_script(tmp_path, "import torch"), ranks=1, options=["--no-python"]
    )
    assert "runs stock PyTorch" in beside_checkout.succeed()
