"""The wheel and the git URL, away from the checkout. Each borrows PyTorch from this Python."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from engine import run, wait_for
from images import LONG, ROOT, base, build
from stack import WORKERS

pytestmark = pytest.mark.long

PACKAGES = sysconfig.get_path("purelib")


def assert_trains_the_demo(requirement, scratch, *pip_flags):
    venv = scratch / "venv"
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", "--no-deps", *pip_flags, requirement, timeout=LONG)
    # As a plain path, so that this Python's own gradsync is neither hooked in nor found first.
    next(venv.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(PACKAGES)
    script = shutil.copy(ROOT / "examples/digits_early_exit.py", scratch)
    options = {
        "cwd": scratch,
        "env": {
            "GRADSYNC_HISTORY": str(scratch),
            "XDG_RUNTIME_DIR": str(scratch),
            "GLOO_SOCKET_IFNAME": "lo",
        },
    }
    where = "import gradsync._base.load as it; print(it.__file__, it.native.__file__)"
    assert all(
        Path(path).is_relative_to(venv)
        for path in run(venv / "bin/python", "-c", where, **options).split()
    )
    launch = ["run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", script]
    assert "accuracy" in run(venv / "bin/gradsync", *launch, **options)
    assert " finished " in run(venv / "bin/gradsyncctl", "jobs", **options)
    assert run(venv / "bin/gradsyncd", "--version").startswith("gradsyncd 0.")


def test_the_wheel_trains_the_demo(tmp_path):
    wheel = run(ROOT / "scripts/wheel", ROOT / ".venv", timeout=LONG).split()[-1]
    assert "manylinux" in wheel
    assert_trains_the_demo(ROOT / wheel, tmp_path)


def test_a_git_url_trains_the_demo(tmp_path):
    """This installs what is committed."""
    assert_trains_the_demo(f"git+{ROOT.as_uri()}", tmp_path)


def use_pytorch_image(stack, tmp_path, **overrides):
    """Makes the workers the nodes of a PyTorch job, and returns their image."""
    assert sys.version_info[:2] == (3, 11), "PyTorch is borrowed, so this needs Debian 12's Python"
    bases = {"BASE": base("python"), "BUILD_BASE": base("wheel-tools")}
    image = build("pytorch-worker", PIP_ARGUMENTS="--no-deps", **bases)
    borrowing = {
        "volumes": [f"{PACKAGES}:/borrowed:ro", *overrides.pop("volumes", [])],
        "environment": {
            "PYTHONPATH": "/opt/gradsync/lib/python3.11/site-packages:/borrowed",
            "OMP_NUM_THREADS": "1",
            **overrides.pop("environment", {}),
        },
        **overrides,
    }
    (tmp_path / "borrow.yaml").write_text(
        json.dumps({"services": dict.fromkeys(WORKERS, borrowing)})
    )
    stack.files += [ROOT / "deploy/compose.pytorch.yaml", tmp_path / "borrow.yaml"]
    return image


def test_the_wheel_trains_in_containers_that_have_no_grpc(stack, tmp_path):
    image = use_pytorch_image(stack, tmp_path)
    libraries = run(
        "docker", "run", "--rm", "--network=none", "--entrypoint=/sbin/ldconfig", image, "-p"
    )
    assert not [name for name in ["grpc", "protobuf", "absl", "gloo"] if name in libraries]
    stack.up()
    endings = [stack.ending(worker) for worker in WORKERS]
    assert [code for code, _ in endings] == [0, 0, 0] and "accuracy" in endings[0][1], endings
    (job,) = stack.jobs()
    assert (job["state"], job["world_size"]) == ("JOB_STATE_FINISHED", 3)


def test_a_workers_container_is_replaced_in_mid_training(stack, tmp_path):
    """The containers share no snapshots, so the new one must get its state from the others."""
    (out := tmp_path / "out").mkdir()
    out.chmod(0o777)
    rendezvous = ["--nnodes=3", "--master-addr=worker-0", "--master-port=29500"]
    use_pytorch_image(
        stack,
        tmp_path,
        volumes=[f"{out}:/out"],
        command=[*rendezvous, "--recover=/tmp/state", "/job/train.py", "plain", "/out"],
        environment={"STEPS": "30", "GRADSYNC_SNAPSHOT_INTERVAL": "1ms", "HANG_AT": "${HANG_AT}"},
    )

    def outcome():
        endings = [stack.ending(worker) for worker in WORKERS]
        assert [code for code, _ in endings] == [0, 0, 0], endings
        return [(out / f"result{rank}").read_text() for rank in range(3)], endings[0][1]

    stack.up(SCRIPT=ROOT / "tests/python/recover/recovery_jobs.py", HANG_AT=-1)
    calm, _ = outcome()
    for worker in WORKERS:
        stack.docker("rm", worker)
    for result in out.glob("result*"):
        result.unlink()

    stack.up("worker-0", "worker-1")
    stack.up("--no-deps", "worker-2", HANG_AT=17)
    wait_for((out / "hangs2").exists)
    stack.docker("rm", "--force", "worker-2")
    stack.up("--no-deps", "worker-2", HANG_AT=-1)
    results, output = outcome()
    assert results == calm and "the job resumed from step 17," in output, output
