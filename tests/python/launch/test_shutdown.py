"""How `gradsync run` ends its ranks, and itself."""

import json
import os
import signal
import sys

import pytest
import torch
from support.harness import PATIENCE, gradsyncctl, launch, reports, write_script

PREAMBLE = """
import os, signal, sys, torch, torch.distributed as dist
from pathlib import Path
from torch.nn.parallel import DistributedDataParallel as DDP
from support.harness import gradsyncctl, wait_for

rank = int(os.environ["RANK"])
dist.init_process_group("gloo")
model = DDP(torch.nn.Linear(2, 2))
dist.all_gather_object(pids := [None] * dist.get_world_size(), os.getpid())

def step():
    model(torch.ones(2)).sum().backward()

def save_slowly():
    "Outlasts the last rank, which has nothing to save and so is ended after the usual moment."
    wait_for(lambda: b") Z " in Path(f"/proc/{pids[-1]}/stat").read_bytes())
    os.write(1, b"<saved %d>" % rank)
"""
needs_new_torchrun = pytest.mark.skipif(torch.__version__ < (2, 16), reason="torchrun lacks it")


def run(directory, body, **options):
    return launch(write_script(directory, PREAMBLE + body), **options).wait()


def test_survivors_of_a_death_finish_saving_in_a_handler_and_in_an_except_block(tmp_path):
    body = """
if rank == 0:
    signal.signal(signal.SIGTERM, lambda *_: (save_slowly(), sys.exit(0)))
dist.barrier()
if rank == 2:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    step() if rank == 1 else signal.pause()
except RuntimeError:
    save_slowly()
    raise
"""
    job = run(tmp_path, body, ranks=4)
    (report,) = reports(job.output)
    assert job.code == 1 and "(rank-died): rank 2 was killed by SIGKILL" in report
    assert "<saved 0>" in job.output and "<saved 1>" in job.output


def test_handler_runs_though_the_stop_raises_first_and_the_job_still_restarts(tmp_path):
    body = """
if os.environ["GRADSYNC_GENERATION"] == "1":
    sys.exit()
signal.signal(signal.SIGTERM, lambda *_: (os.write(1, b"<saved %d>" % rank), os._exit(0)))
dist.barrier()
if rank == 0:
    gradsyncctl("abort", os.environ["GRADSYNC_JOB"])
while True:
    step()
"""
    job = run(tmp_path, body, options=["--max-restarts", 1])
    assert job.code == 0 and "<saved 0>" in job.output and "<saved 1>" in job.output


@needs_new_torchrun
def test_rank_that_ignores_sigterm_is_killed_at_the_shutdown_timeout(tmp_path):
    body = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
dist.barrier()
os.kill(os.getpid(), signal.SIGKILL) if rank == 1 else signal.pause()
"""
    job = run(tmp_path, body, options=["--shutdown-timeout", 1])
    assert job.code == 1 and job.output.count("exitcode  : -9") == 2
    assert "Unable to shutdown" not in job.output  # What torchrun says after its own 30 s.


def test_frozen_rank_gets_to_run_its_handler(tmp_path):
    body = """
signal.signal(signal.SIGTERM, lambda *_: (os.write(1, b"<saved>"), os._exit(1)))
if rank == 0:
    os.kill(os.getpid(), signal.SIGSTOP)
wait_for(lambda: b") T " in Path(f"/proc/{pids[0]}/stat").read_bytes())
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert "<saved>" in run(tmp_path, body).output


def test_signal_to_the_launcher_is_recorded(tmp_path):
    body = """
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
dist.barrier()
if rank == 0:
    os.kill(os.getppid(), signal.SIGTERM)
signal.pause()
"""
    env = {"GRADSYNC_HISTORY": str(tmp_path / "history"), "XDG_RUNTIME_DIR": str(tmp_path)}
    run(tmp_path, body, env=env)
    (job,) = json.loads(gradsyncctl("jobs", "--json", env=env).stdout)["jobs"]
    assert (job["state"], job["signal"]) == ("JOB_STATE_SIGNALLED", signal.SIGTERM)
    assert "ended by SIGTERM" in gradsyncctl("status", env=env).stdout


@needs_new_torchrun
def test_torchruns_own_health_check_runs(tmp_path):
    """A process is in the D state for as long as the child that it spawns has not begun."""
    body = f"""
os.mkfifo(pipe := "{tmp_path}/pipe")
os.posix_spawn("/bin/true", ["true"], {{}}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, pipe, 0, 0)])
"""
    env = {"TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": "5"}
    job = launch(write_script(tmp_path, "import os" + body), ranks=1, env=env)
    job.process.wait(PATIENCE)
    os.close(os.open(tmp_path / "pipe", os.O_RDWR))  # Lets the child go.
    assert job.wait().code != 0 and "stuck in uninterruptible sleep" in job.output


def test_frozen_coordinator_does_not_keep_the_launcher(tmp_path):
    body = """
from support.harness import status
dist.destroy_process_group()
os.kill(status(os.environ["GRADSYNC_COORDINATOR"])["coordinators"][0]["pid"], signal.SIGSTOP)
"""
    assert run(tmp_path, body, ranks=1).code == 0


@pytest.fixture
def hung_directory(tmp_path):
    """A mount that nobody serves, and the command prefix for a program that is to see it."""
    if os.geteuid() != 0 or not os.path.exists("/dev/fuse"):
        pytest.skip("it needs root and /dev/fuse")
    (directory := tmp_path / "hung").mkdir()
    mount = f"""
import ctypes, os, sys
os.set_inheritable(fuse := os.open("/dev/fuse", os.O_RDWR), True)
options = b"fd=%d,rootmode=40000,user_id=0,group_id=0" % fuse
assert ctypes.CDLL(None).mount(b"hung", b"{directory}", b"fuse", 0, options) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""
    return directory, ["unshare", "--mount", sys.executable, "-c", mount]


def test_file_system_that_does_not_answer_holds_up_no_job(tmp_path, hung_directory):
    directory, prefix = hung_directory
    env = {"GRADSYNC_HISTORY": str(directory), "XDG_RUNTIME_DIR": str(directory)}
    env["GRADSYNC_FINDINGS_FILE"] = str(directory / "findings.jsonl")
    job = run(tmp_path, "torch.nn.DataParallel(model.module); step()", prefix=prefix, env=env)
    assert job.code == 0 and "its file system does not answer" in job.output
