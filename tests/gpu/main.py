"""Proves gradsync on this host's GPU, or packs that proof for another host.

Exits with 0 if every check passed, 1 if one failed, and 77 if there is no GPU.
"""

import argparse
import importlib.metadata
import platform
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

import bundle
import checks
import native_build
from processes import Runner
from report import Report

SKIPPED = 77


def parse_arguments():
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu rehearses the checks over Gloo, and proves nothing about a GPU",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the log and the summary")
    parser.add_argument(
        "--only", action="append", choices=list(checks.GROUPS), help="a group to run; may repeat"
    )
    parser.add_argument(
        "--time-limit", type=float, default=450, metavar="SECONDS", help="for each group (450)"
    )
    parser.add_argument(
        "--kernel-check", type=Path, metavar="PROGRAM", help="use this one, and do not build it"
    )
    parser.add_argument("--client-check", type=Path, metavar="PROGRAM", help="likewise")
    parser.add_argument("--bundle", type=Path, metavar="FILE", help="write a .tar.gz, and stop")
    parser.add_argument("--python", metavar="PATH", help="the interpreter that the bundle is for")
    options = parser.parse_args()
    if options.python and not options.bundle:
        parser.error("--python needs --bundle")
    if not 0 < options.time_limit < 1e6:
        parser.error("--time-limit must be a positive number of seconds")
    return options


def describe_host(has_gpu):
    host = {
        "gradsync": importlib.metadata.version("gradsync"),
        "commit": native_build.commit(),
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
        "libc": " ".join(platform.libc_ver()),
    }
    if has_gpu:
        host["GPUs"] = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
        host["CUDA"] = torch.version.cuda
        host["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        with suppress(OSError):
            host["driver"] = Path("/proc/driver/nvidia/version").read_text().partition("\n")[0]
    return host


def run_groups(names, setting, report, seconds):
    for name in names:
        runner = Runner(setting.out / "log.txt", deadline=time.monotonic() + seconds)
        with tempfile.TemporaryDirectory() as scratch:
            checks.GROUPS[name](setting, runner, Path(scratch), partial(report.add, name))


def check_this_host(options):
    on_gpu, has_gpu = options.device == "cuda", torch.cuda.is_available()
    if on_gpu and not has_gpu:
        reason = f"PyTorch {torch.__version__} sees no GPU, so nothing was checked."
        Report(options.out, options.device, describe_host(False)).conclude("skipped", reason)
        return SKIPPED

    names = [name for name in checks.GROUPS if name in (options.only or checks.GROUPS)]
    out = options.out or Path(tempfile.mkdtemp(prefix="gpu-check-"))
    report = Report(out, options.device, describe_host(on_gpu))
    kernel_check = options.kernel_check
    if on_gpu and {"kernels", "bandwidth"} & {*names} and kernel_check is None:
        kernel_check = native_build.program(native_build.KERNEL_CHECK)
    client_check = options.client_check
    if "cpp-client" in names and client_check is None:
        client_check = native_build.program(native_build.CLIENT_CHECK)
    programs = kernel_check, client_check and client_check.resolve()
    setting = checks.Setting(options.device, out.resolve(), *programs, options.time_limit / 8)
    run_groups(names, setting, report, options.time_limit)

    tally = f"{report.count('ok')} of {len(report.results)} checks are ok; see {out}."
    if report.count("failed") or (on_gpu and report.count("skipped")):
        report.conclude("failed", tally)
        return 1
    if not on_gpu:
        report.conclude("rehearsed", f"{tally} They ran on CPU, which proves nothing about a GPU.")
    elif len(names) < len(checks.GROUPS):
        report.conclude("partial", f"{tally} Only these ran: {', '.join(names)}.")
    else:
        report.conclude("passed", tally)
    return 0


def main():
    options = parse_arguments()
    try:
        if not options.bundle:
            return check_this_host(options)
        bundle.write(options.bundle, options.python or sys.executable)
    except (native_build.BuildError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
