"""Other launchers, each with a model that stock DDP refuses, and then with a killed rank.

Every launcher runs in a network namespace, so that none can reach anything beyond the test.
"""

import json
import os
from pathlib import Path

import pytest
from slurm_cluster import cluster
from support.foreign import EXEC, JOB, assert_blames, job, meeting
from support.foreign_job import assert_trained
from support.harness import BIN, Command, gradsyncctl, reports, wait_for, write_script
from support.recovery import EVERY_STEP, resumed_steps

pytestmark = pytest.mark.launchers

DEPLOY = Path(__file__).parents[3] / "deploy"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
OFFLINE = {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

with_and_without_a_kill = pytest.mark.parametrize("fault", ["", "kill:0", "kill:1"])


def environment(tmp_path, fault, **more):
    path = f"{BIN}:{os.environ['PATH']}"
    return meeting(
        FAULT=fault, GRADSYNC_HISTORY=f"{tmp_path}/history", PATH=path, **OFFLINE, **more
    )


def check(tmp_path, fault, code, output, is_printed=True):
    """`is_printed` is false where the launcher may kill every process that could print."""
    if not fault:
        assert code == 0 and not reports(output), output
        assert_trained(tmp_path)
        return
    assert code != 0, output
    if is_printed:
        assert_blames(output, fault[-1])
    history = {"GRADSYNC_HISTORY": f"{tmp_path}/history", "XDG_RUNTIME_DIR": str(tmp_path)}
    stored = wait_for(lambda: gradsyncctl("findings", "--json", env=history).stdout)
    last = json.loads(stored.splitlines()[-1])
    assert (last["kind"], last["ranks"]) == ("rank-died", [int(fault[-1])]), output


COMMANDS = {
    "Lightning": lambda out: [*EXEC, "--", *job("lightning", out)],
    "Lightning's spawn": lambda out: ["env", "STRATEGY=ddp_fork", *EXEC, *job("lightning", out)],
    "mp.spawn": lambda out: ["env", "START_METHOD=spawn", *EXEC, *job("spawn", out)],
    "accelerate launch": lambda out: [
        *["env", "ACCELERATE_USE_CPU=1", *EXEC, "--", "accelerate", "launch", "--multi_gpu"],
        *["--num_processes=2", JOB, "accelerate", out],
    ],
    "deepspeed": lambda out: [
        *["env", "DS_ACCELERATOR=cpu", *EXEC, "--", "deepspeed", "--num_accelerators=2"],
        *[JOB, "deepspeed", out],
    ],
    "mpirun around exec": lambda out: [*MPIRUN, *EXEC, "--", *job("plain", out)],
    "exec around mpirun": lambda out: [*EXEC, "--", *MPIRUN, *job("plain", out)],
}


@with_and_without_a_kill
@pytest.mark.parametrize("launcher", COMMANDS)
def test_under_exec(tmp_path, two_hosts, launcher, fault):
    command = *two_hosts[0].prefix, *COMMANDS[launcher](tmp_path)
    ended = Command(*command, env=environment(tmp_path, fault)).wait()
    check(tmp_path, fault, ended.code, ended.output)


@with_and_without_a_kill
def test_ray_train(tmp_path, two_hosts, fault):
    env = environment(tmp_path, fault)
    del env["MASTER_ADDR"], env["MASTER_PORT"]
    ended = Command(*two_hosts[0].prefix, *job("ray", tmp_path), env=env).wait()
    check(tmp_path, fault, ended.code, ended.output, is_printed=False)


@with_and_without_a_kill
def test_a_notebook(tmp_path, two_hosts, fault):
    import nbformat

    cells = [
        "import gradsync\ngradsync.install()",
        "from support.foreign_job import spawn\ngradsync.install()",
        f"spawn({str(tmp_path)!r})",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, tmp_path / "train.ipynb")
    command = *two_hosts[0].prefix, BIN / "jupyter-execute", tmp_path / "train.ipynb"
    env = environment(tmp_path, fault, IPYTHONDIR=str(tmp_path), JUPYTER_RUNTIME_DIR=str(tmp_path))
    ended = Command(*command, env=env).wait()
    check(tmp_path, fault, ended.code, ended.output, is_printed=False)


@pytest.fixture(scope="module")
def slurm():
    if os.geteuid() != 0:
        pytest.skip("namespaces need root")
    with cluster() as running:
        yield running


@with_and_without_a_kill
@pytest.mark.parametrize("order", ["srun around exec", "exec around srun"])
def test_srun(tmp_path, slurm, order, fault):
    srun = ["srun", "--ntasks=2"]
    launchers = [*srun, *EXEC] if order == "srun around exec" else [*EXEC, *srun]
    env = environment(tmp_path, fault)
    ended = Command(*slurm.prefix, *launchers, *job("plain", tmp_path), env=env).wait()
    check(tmp_path, fault, ended.code, ended.output)


@with_and_without_a_kill
def test_submitit(tmp_path, slurm, fault):
    env = environment(tmp_path, fault)
    del env["MASTER_ADDR"], env["MASTER_PORT"]
    settings = [f"{name}={value}" for name, value in env.items()]
    state = slurm.end_state(slurm.ask(*settings, *job("submitit", tmp_path)))
    output = "".join(log.read_text() for log in tmp_path.glob("logs/*_log.*"))
    check(tmp_path, fault, state != "COMPLETED", output)


def test_the_batch_script_survives_a_kill_and_its_time_limit(tmp_path, slurm):
    script = write_script(
        tmp_path,
        """
        import os, time, torch, gradsync
        from support.foreign_job import STEPS, Net
        torch.distributed.init_process_group("gloo")
        rank, net = torch.distributed.get_rank(), Net()
        model, optimizer = torch.nn.parallel.DistributedDataParallel(net), net.optimizer()
        for step in gradsync.Resumable(model=model, optimizer=optimizer).loop(range(STEPS)):
            if (step, rank) == (2, 1) and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getpid(), 9)
            if step == 4 and "SLURM_RESTART_COUNT" not in os.environ:
                open(f"waiting{rank}", "w").close()
                time.sleep(1000)
            optimizer.zero_grad()
            model(torch.ones(1)).backward()
            optimizer.step()
        net.save(".")
        """,
    )
    env = {**EVERY_STEP, "PATH": f"{BIN}:{os.environ['PATH']}"}
    submit = "sbatch", "--parsable", "--nodes=1", "--gpus-per-node=2", f"--chdir={tmp_path}"
    settings = [f"{name}={value}" for name, value in env.items()]
    number = slurm.ask(*settings, *submit, DEPLOY / "train.sbatch", script)
    log = tmp_path / f"slurm-{number}.out"
    try:
        wait_for(
            lambda: len(list(tmp_path.glob("waiting*"))) == 2 and any(tmp_path.glob("rec*/step*"))
        )
        slurm.ask("scancel", "--batch", "--signal=USR1", number)  # As before the time limit.
        assert slurm.end_state(number) == "COMPLETED"
    finally:
        print(log.read_text())
    assert_trained(tmp_path)
    assert_blames(log.read_text(), 1)
    assert resumed_steps(log.read_text())[-1] == 4
    assert "rank-died" in (tmp_path / f"findings-{number}.jsonl").read_text()
