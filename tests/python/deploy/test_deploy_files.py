"""The systemd unit and the Slurm script, as far as they can be tried without either."""

import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from support.harness import BIN, Command, wait_for, write_script
from support.recovery import EVERY_STEP, resumed_steps

from gradsync._base.load import program

DEPLOY = Path(__file__).parents[3] / "deploy"

# Test doubles of Slurm's commands. That of srun starts each node's task on this host.
SLURM = {
    "srun": """#!/bin/sh
[ "$1" = --cpus-per-task=96 ] && shift || exit 1
"$@" & first=$!
"$@" & second=$!
echo $first $second >tasks
wait $first; status=$?
wait $second && exit $status
""",
    "scancel": '#!/bin/sh\n[ "$1" = --signal=TERM ] && kill $(cat tasks)\n',
    "scontrol": '#!/bin/sh\necho "$@" >asked\n',
}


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


def test_the_batch_script_is_requeued_at_its_time_limit_and_goes_on(tmp_path, daemon):
    for name, source in SLURM.items():
        write_script(tmp_path, source, name).chmod(0o755)
    script = write_script(
        tmp_path,
        """
        import os, time, torch, gradsync
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for step in gradsync.Resumable(model=model).loop(range(5)):
            if step == 3 and not os.path.exists("asked"):
                open(f"waiting{os.environ['RANK']}", "w").close()
                time.sleep(1000)
            model(torch.ones(2)).sum().backward()
        """,
    )
    job_id = next(port for port in range(20000, 29000) if is_free(port)) - 20000
    slurm = {"JOB_ID": str(job_id), "JOB_NAME": "bert", "JOB_NUM_NODES": "2", "CPUS_ON_NODE": "96"}
    env = {f"SLURM_{name}": value for name, value in slurm.items()}
    env.update(daemon.env, SLURMD_NODENAME="127.0.0.1", PET_LOCAL_ADDR="127.0.0.1", **EVERY_STEP)
    env["PATH"] = os.pathsep.join([str(tmp_path), str(BIN), os.environ["PATH"]])
    batch = "env", "-C", tmp_path, "bash", DEPLOY / "train.sbatch", script

    first = Command(*batch, env=env)
    wait_for(
        lambda: len(list(tmp_path.glob("waiting*"))) == 2 and list(tmp_path.glob("rec*/step*"))
    )
    first.process.send_signal(signal.SIGUSR1)
    assert first.wait().code != 0 and (tmp_path / "asked").read_text() == f"requeue {job_id}\n"
    second = Command(*batch, env=env).wait()
    assert second.code == 0 and resumed_steps(second.output) == [3], second.output
    (job,) = [each for each in daemon.jobs() if "resumed_step" in each]
    assert (job["name"], job["world_size"], job["steps"]) == (f"bert-{job_id}", 2, "2")
