"""The systemd unit and the Slurm script, as far as they can be tried without either."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from support.harness import BIN, Command, write_script

from gradsync._base.load import program

DEPLOY = Path(__file__).parents[3] / "deploy"

# A test double of srun, which starts each node's task on this host.
SRUN = """#!/bin/sh
[ "$1" = --cpus-per-task=96 ] && shift || exit 1
"$@" & first=$!
"$@" && wait $first
"""


def test_the_unit_is_valid(tmp_path):
    unit = (DEPLOY / "gradsyncd.service").read_text()
    installed = tmp_path / "gradsyncd.service"
    installed.write_text(unit.replace("/usr/local/bin/gradsyncd", str(program("gradsyncd"))))
    result = subprocess.run(
        ["systemd-analyze", "verify", installed], capture_output=True, text=True
    )
    assert result.returncode == 0 and "gradsyncd" not in result.stderr, result.stderr


def is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def test_the_batch_script_trains_on_two_nodes(tmp_path, daemon):
    write_script(tmp_path, SRUN, "srun").chmod(0o755)
    script = write_script(
        tmp_path,
        """
        import torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        """,
    )
    job_id = next(port for port in range(20000, 29000) if is_free(port)) - 20000
    slurm = {"JOB_ID": str(job_id), "JOB_NAME": "bert", "JOB_NUM_NODES": "2", "CPUS_ON_NODE": "96"}
    env = {f"SLURM_{name}": value for name, value in slurm.items()}
    env.update(daemon.env, SLURMD_NODENAME="127.0.0.1", PET_LOCAL_ADDR="127.0.0.1")
    env["PATH"] = os.pathsep.join([str(tmp_path), str(BIN), os.environ["PATH"]])
    Command("env", "-C", tmp_path, "bash", DEPLOY / "train.sbatch", script, env=env).succeed()
    (job,) = daemon.jobs()
    assert (job["name"], job["world_size"], job["steps"]) == (f"bert-{job_id}", 2, "1")
