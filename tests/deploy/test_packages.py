"""Each way to install, away from the checkout. Each borrows PyTorch from this Python."""

import json
import os
import re
import shutil
import sys
import sysconfig
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import old_linux
import pytest
from engine import run, wait_for
from images import LONG, ROOT, base, build
from namespaces import two_hosts
from stack import WORKERS

pytestmark = pytest.mark.long

PACKAGES = sysconfig.get_path("purelib")
PYTHON = sysconfig.get_python_version()
FIRST_USE = Path(__file__).with_name("first_use.py")
HEADLINE = "rank-died: rank 1 was killed by SIGKILL (signal 9) after 3 steps."


def borrow_packages(environment, packages=PACKAGES):
    """Adds them as a plain path, so that this Python's own gradsync is not hooked in."""
    next(environment.glob("lib/python3.??/site-packages")).joinpath("borrowed.pth").write_text(
        packages
    )


def settings_for(environment, scratch):
    return {
        "PATH": f"{environment}/bin:{os.environ['PATH']}",
        "GRADSYNC_HISTORY": f"{scratch}/history",
        "XDG_RUNTIME_DIR": str(scratch),
        "GLOO_SOCKET_IFNAME": "lo",
    }


@pytest.fixture(scope="module")
def wheel():
    return ROOT / run(ROOT / "scripts/wheel", PYTHON, timeout=LONG).strip()


def test_the_wheel_is_manylinux_with_kernels_and_notices(wheel):
    assert wheel.name.endswith("-manylinux_2_28_x86_64.whl")
    verdict = run(sys.executable, "-m", "auditwheel", "show", wheel)
    assert int(re.search(r'tag:\s+"manylinux_2_(\d+)', verdict)[1]) <= 28, verdict
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    (module,) = [data for name, data in files.items() if name.startswith("gradsync/_native.c")]
    assert b".nv_fatbin" in module and b"CopyKernel" in module
    noticed = {name.split("/")[2] for name in files if ".dist-info/licenses/" in name}
    assert {"libgrpc", "libstdcxx", "openssl", "cuda-cudart-static_linux-64", "nanobind"} <= noticed
    libraries = [data for name, data in files.items() if name.startswith("gradsync.libs/")]
    assert libraries and not any(os.fsencode(ROOT) in data for data in libraries)


def test_the_wheel_works_on_glibc_2_28_without_root(wheel, tmp_path):
    inside = old_linux.make(root := tmp_path / "root")
    shutil.copy(wheel, root)
    shutil.copy(FIRST_USE, root)
    version = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'), os.getuid())"
    assert run(*inside, "/opt/python/bin/python", "-c", version) == f"glibc 2.28 {old_linux.USER}\n"
    run(*inside, "/opt/python/bin/python", "-m", "venv", "venv")
    run(*inside, "pip", "install", "--no-deps", "--no-index", f"/{wheel.name}")
    borrow_packages(root / "home/venv", "/borrowed")
    assert HEADLINE in run(*inside, "python", "/first_use.py", timeout=LONG)


def test_the_wheel_averages_over_two_hosts_though_it_has_no_gloo(wheel, tmp_path):
    run(sys.executable, "-m", "venv", venv := tmp_path / "venv")
    run(venv / "bin/pip", "install", "--no-deps", wheel)
    borrow_packages(venv)
    (script := tmp_path / "train.py").write_text(
        "import torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))\n"
        "model(torch.ones(1) * torch.distributed.get_rank()).backward()\n"
        "assert model.module.weight.grad == 1.5\n"
    )
    env = {**settings_for(venv, tmp_path), "GLOO_SOCKET_IFNAME": "data"}
    with two_hosts() as hosts, ThreadPoolExecutor() as pool:
        flags = "--nnodes=2", "--nproc-per-node=2", f"--master-addr={hosts[0].address}"
        nodes = [
            pool.submit(
                run, *host.prefix, "gradsync", "run", *flags, f"--node-rank={n}", script, env=env
            )
            for n, host in enumerate(hosts)
        ]
        for node in nodes:
            node.result()
    assert "built without Gloo" in run("gradsyncctl", "status", env=env)


def test_a_git_url_works(tmp_path):
    """This installs what is committed."""
    run(sys.executable, "-m", "venv", venv := tmp_path / "venv")
    run(venv / "bin/pip", "install", "--no-deps", f"git+{ROOT.as_uri()}", timeout=LONG)
    borrow_packages(venv)
    assert HEADLINE in run(
        "python", FIRST_USE, cwd=tmp_path, env=settings_for(venv, tmp_path), timeout=LONG
    )


def test_a_user_without_root_builds_it_with_conda_forge():
    """This builds what is committed. Pytest's own temporary folders are closed to other users."""
    with tempfile.TemporaryDirectory() as name:
        home, environment = Path(name), Path(name, "env")
        run("git", "clone", "--quiet", ROOT, home / "checkout")
        run("chown", "-R", f"{old_linux.USER}", home)
        user = "setpriv", f"--reuid={old_linux.USER}", f"--regid={old_linux.USER}", "--clear-groups"
        env = {
            **settings_for(environment, home),
            "HOME": name,
            "MAMBA_ROOT_PREFIX": f"{name}/mamba",
        }
        options = {"cwd": home / "checkout", "env": env, "timeout": LONG}
        create = "create", "--yes", "-p", environment, "-f", "environment.yml", f"python={PYTHON}"
        run(*user, "micromamba", *create, **options)
        install = "pip", "install", "--no-deps", "."
        run(*user, "micromamba", "run", "-p", environment, *install, **options)
        borrow_packages(environment)
        options["cwd"] = home
        assert HEADLINE in run(
            *user, "python", home / "checkout/tests/deploy/first_use.py", **options
        )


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


def test_the_image_trains_in_containers_that_have_no_grpc(stack, tmp_path):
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
