"""`gradsync doctor`: checks what a job needs, and gives a remedy for each thing that is wrong.

Each check returns a description of what it found, or raises `_Problem`. The checks import PyTorch
and the native module themselves, because a failure to load those is one of the problems to report.
"""

import ipaddress
import os
import platform
import re
import socket
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from gradsync._base.settings import is_disabled, setting
from gradsync._errors import GradsyncError

_OLDEST_NCCL = (2, 14)
_SECONDS_FOR_JOB = 150


class _Problem(Exception):
    """A failed check, with what the user can do about it."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(what)
        self.remedy = remedy


class _Warning(_Problem):
    """A problem that affects only some jobs, and so does not make the command fail."""


def _check_pytorch() -> str:
    try:
        torch = import_module("torch")
    except Exception as error:
        raise _Problem(
            f"cannot import it: {error}", "pip install --force-reinstall torch"
        ) from None
    try:
        import_module("gradsync._compat.torch_private")
    except GradsyncError as error:
        # The message from `api_check` gives the problem, and then a remedy that begins with "It".
        what, _, remedy = str(error).partition(". It ")
        raise _Problem(what, f"It {remedy}") from None
    built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"
    return f"{torch.__version__}, built for {built}"


def _check_gradsync() -> str:
    try:
        import_module("gradsync._base.load")
    except ImportError as error:
        remedy = "Build and install gradsync again, on this machine and for this Python."
        raise _Problem(f"cannot load its native module: {error}", remedy) from None
    return f"{version('gradsync')}, on Python {platform.python_version()}"


def _check_settings() -> str:
    from gradsync._base.load import native

    try:
        native.check_settings()
        disabled = is_disabled()
    except ValueError as error:
        raise _Problem(str(error), "Correct the variable, or unset it.") from None
    if disabled:
        raise _Warning("GRADSYNC_DISABLE is on, so jobs run with DDP", "Unset it.")
    return ", ".join(sorted(n for n in os.environ if n.startswith("GRADSYNC_"))) or "the defaults"


def _check_gpus() -> str:
    import torch

    if torch.cuda.is_available():
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        return ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    if not any(Path("/dev").glob("nvidia[0-9]*")):
        return "none, so jobs run on the CPU"
    what = "this machine has a GPU, but PyTorch sees none"
    if torch.version.cuda is None:
        raise _Problem(what, "Install a build of PyTorch for CUDA.")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        raise _Warning(f'{what}; CUDA_VISIBLE_DEVICES is "{visible}"', "Correct it, or unset it.")
    raise _Problem(what, f"Install a driver for CUDA {torch.version.cuda}; see `nvidia-smi`.")


def _check_nccl() -> str:
    import torch

    if not torch.cuda.is_available():
        return "not needed without a GPU"
    remedy = "Install a build of PyTorch for CUDA from PyPI, which brings a recent NCCL."
    if not torch.distributed.is_nccl_available():
        raise _Problem("this PyTorch was built without it", remedy)
    found = import_module("torch.cuda.nccl").version()
    text = ".".join(map(str, found))
    if found[:2] < _OLDEST_NCCL:
        raise _Problem(f"{text} is older than {'.'.join(map(str, _OLDEST_NCCL))}", remedy)
    return text


def _check_network() -> str:
    interfaces = [name for _, name in socket.if_nameindex()]
    choose = f"to the interface that the nodes share: one of {', '.join(interfaces)}."
    # NCCL_SOCKET_IFNAME lists prefixes of names. A list that starts with ^ only excludes
    # interfaces, so it need not match any.
    nccl = setting("NCCL_SOCKET_IFNAME")
    prefixes = tuple(nccl.removeprefix("=").split(","))
    if not nccl.startswith("^") and not any(name.startswith(prefixes) for name in interfaces):
        raise _Problem(f'NCCL_SOCKET_IFNAME is "{nccl}", which matches none', f"Set it {choose}")
    if gloo := setting("GLOO_SOCKET_IFNAME"):
        if unknown := [name for name in gloo.split(",") if name not in interfaces]:
            raise _Problem(
                f'GLOO_SOCKET_IFNAME names "{unknown[0]}", which is not here', f"Set it {choose}"
            )
        return f"Gloo uses {gloo}"

    host, remedy = socket.gethostname(), f"For several nodes, set GLOO_SOCKET_IFNAME {choose}"
    try:
        address = str(socket.getaddrinfo(host, None)[0][4][0])
    except OSError:
        raise _Warning(f"the host's name, {host}, has no address", remedy) from None
    if ipaddress.ip_address(address.partition("%")[0]).is_loopback:
        raise _Warning(f"{host} is {address}, which other nodes cannot reach", remedy)
    return f"Gloo uses {address}, the address of {host}"


def _check_coordinator() -> str:
    from gradsync._session.own_coordinator import OwnCoordinator

    if address := setting("GRADSYNC_COORDINATOR"):
        _require_healthy(
            address,
            "Start gradsyncd there, or unset GRADSYNC_COORDINATOR so that each job starts its own.",
        )
        return f"{address} answers"
    remedy = "Allow programs to listen on 127.0.0.1, or set GRADSYNC_COORDINATOR."
    try:
        own = OwnCoordinator(one_node=True, keeps_history=False)
    except GradsyncError as error:
        raise _Problem(str(error), remedy) from None
    try:
        _require_healthy(own.address(on_store_node=True), remedy)
    finally:
        own.stop()
    return "a job can start its own"


def _require_healthy(address: str, remedy: str) -> None:
    """Raises `_Problem` with `remedy` unless the coordinator at `address` passes a health check."""
    from gradsync._base.load import program

    command = [str(program("gradsyncctl")), "health", "--coordinator", address]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise _Problem(result.stderr.strip().removeprefix("gradsyncctl: "), remedy)


def _check_all_reduce() -> str:
    """Runs `doctor_rank` as a real job of two ranks."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    arguments = ["run", "--nproc-per-node", "2", "-m", "gradsync._launch.doctor_rank"]
    options = ["--master-addr", "127.0.0.1", "--master-port", str(port), "--stall-timeout", "60s"]
    command = [sys.executable, "-m", "gradsync", arguments[0], *options, *arguments[1:]]
    # This job must not take the name of the user's job, or write to its findings file or history.
    own = {"GRADSYNC_DISABLE": "", "GRADSYNC_JOB": "", "GRADSYNC_FINDINGS_FILE": ""}
    own |= {"GRADSYNC_HISTORY": "off", "GRADSYNC_NOTIFY": ""}
    with subprocess.Popen(
        command,
        env={**os.environ, **own},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as job:
        try:
            output = job.communicate(timeout=_SECONDS_FOR_JOB)[0]
        except subprocess.TimeoutExpired:
            job.terminate()
            output = f"{job.communicate()[0]}\nno result within {_SECONDS_FOR_JOB} s"
    lines = output.strip().splitlines() or [f"it exited with status {job.returncode}"]
    if job.returncode == 0 and (
        reports := [line for line in lines if line.startswith("two ranks")]
    ):
        return reports[0]
    findings = [line for line in lines if line.startswith("[gradsync]")]
    errors = [line for line in lines if re.search(r"(Error|^gradsync run): ", line)]
    raise _Problem(
        "\n".join(findings or errors[:1] or lines[-1:]),
        f"For the whole story, run `NCCL_DEBUG=INFO gradsync {' '.join(arguments)}`.",
    )


# Each entry has a check's name, its function, and the earlier checks whose failure makes it skip.
_CHECKS: list[tuple[str, Callable[[], str], set[str]]] = [
    ("PyTorch", _check_pytorch, set()),
    ("gradsync", _check_gradsync, set()),
    ("Settings", _check_settings, {"gradsync"}),
    ("GPUs", _check_gpus, {"PyTorch"}),
    ("NCCL", _check_nccl, {"PyTorch"}),
    ("Network", _check_network, set()),
    ("Coordinator", _check_coordinator, {"PyTorch", "gradsync"}),
    (
        "All-reduce",
        _check_all_reduce,
        {"PyTorch", "gradsync", "Settings", "Network", "Coordinator"},
    ),
]


def run_checks() -> int:
    """Prints a line for each check, and returns the command's exit status."""
    failed: set[str] = set()
    for name, check, needs in _CHECKS:
        if blockers := sorted(needs & failed):
            _show("skipped", name, f"needs {', '.join(blockers)}")
            continue
        try:
            _show("ok", name, check())
        except _Problem as problem:
            if not isinstance(problem, _Warning):
                failed.add(name)
            _show("FAILED" if name in failed else "warning", name, f"{problem}\n{problem.remedy}")
    return 1 if failed else 0


def _show(outcome: str, name: str, text: str) -> None:
    print(f"{outcome:9}{name:13}" + text.replace("\n", "\n" + " " * 22), flush=True)
