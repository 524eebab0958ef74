"""Injects each fault into a real job under `gradsync run`, and times the finding.

The time runs from the fault until the finding is printed. Exits with 1 if a finding is missing,
wrong or late. The faults that cut a link need root, for network namespaces.
"""

import argparse
import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from namespaces import two_hosts

STALL_WARNING = 3
PATIENCE = 90
PHASES = ("input", "forward", "backward", "optimizer")


@dataclass(frozen=True)
class Fault:
    pattern: str
    """What the finding must say."""
    limit: float | None = 1
    ranks: int = 3
    on_two_hosts: bool = False
    policy: str = ""


FAULTS = {
    "other-model": Fault(r"error \(model-mismatch\).* rank 1 and"),
    "other-size": Fault(r"error \(operation-mismatch\): rank 1 gives"),
    "other-collective": Fault(r"error \(operation-mismatch\): rank 1 is not"),
    "groups-crossed": Fault(r"error \(operation-mismatch\): rank 1 and .*deadlock"),
    "sends-crossed": Fault(r"error \(operation-mismatch\): ranks 0-1 .*deadlock"),
    "finishes": Fault(r"error \(rank-left\): rank 1 finished"),
    "raises": Fault(r"error \(rank-left\): rank 1 raised .*no such shard"),
    "killed": Fault(r"error \(rank-died\): rank 1 .*SIGKILL"),
    "no-gpu": Fault(r"error \(bad-device\): rank 1 .*local rank is 1"),
    "nan": Fault(r"error \(non-finite\): rank 1 "),
    "unused": Fault(r"warning \(missing-gradient\).* rank 1\.", policy="missing-gradient=warn"),
    "drift": Fault(r"error \(replica-drift\).* on rank 1 differ"),
    "frozen": Fault(r"warning \(rank-silent\): rank 1 ", 6),
    "cut-off": Fault(r"warning \(rank-silent\): rank 1 ", 6, on_two_hosts=True),
    "stuck": Fault(r"warning \(stall\).* for rank 1 [\s\S]*in next_batch", STALL_WARNING + 1),
    "stuck-with-gil": Fault(r"warning \(stall\).* rank 1 [\s\S]*in next_batch", STALL_WARNING + 1),
    "transport-cut": Fault(r"warning \(stall\): all ranks", STALL_WARNING + 1, on_two_hosts=True),
    **{
        f"slow-{phase}": Fault(rf"warning \(straggler\): rank 1 .* {phase} phase", None, ranks=2)
        for phase in PHASES
    },
}


def start(name: str, fault: Fault, output: int, stack: ExitStack) -> None:
    command = [str(Path(sys.executable).parent / "gradsync"), "run"]
    command += ["--stall-warning", str(STALL_WARNING), "--on-finding", fault.policy]
    nodes = [
        [*command, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={fault.ranks}"]
    ]
    if fault.on_two_hosts:
        hosts = stack.enter_context(two_hosts())
        command += ["--nnodes=2", f"--master-addr={hosts[0].address}"]
        nodes = [[*host.prefix, *command, f"--node-rank={n}"] for n, host in enumerate(hosts)]
    interface = "data" if fault.on_two_hosts else "lo"
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface}
    for node in nodes:
        launcher = subprocess.Popen(
            [*node, "faulty_job.py", name],
            cwd=Path(__file__).parent,
            env=environment,
            stdout=output,
            stderr=output,
        )
        stack.callback(end, launcher)


def end(launcher: subprocess.Popen[bytes]) -> None:
    """Kills the launcher and its children. Each child is in a process group of its own."""
    launcher.send_signal(signal.SIGSTOP)
    for listing in Path(f"/proc/{launcher.pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in listing.read_text().split():
                with suppress(ProcessLookupError):
                    os.kill(int(child), signal.SIGKILL)
    launcher.kill()
    launcher.wait()


def first_finding(name: str, fault: Fault) -> tuple[str, float | None]:
    """Returns the first finding and the seconds since the fault, or else all output and None."""
    with ExitStack() as stack:
        ours, theirs = os.pipe()
        stack.callback(os.close, ours)
        start(name, fault, theirs, stack)
        os.close(theirs)
        output, deadline = "", time.monotonic() + PATIENCE
        while select.select([ours], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (more := os.read(ours, 1 << 16)):
                break
            output += more.decode(errors="replace")
            found = re.search(r"(^\[gradsync\].*\n)+", output, re.MULTILINE)
            if found and (marks := re.findall(r"<fault ([\d.]+)>", output)):
                return found[0], time.time() - min(map(float, marks))
    return output, None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=f"of {', '.join(FAULTS)}")
    parser.add_argument("--show", action="store_true", help="print each finding")
    options = parser.parse_args()
    if unknown := [name for name in options.faults if name not in FAULTS]:
        parser.error(f"no such fault: {', '.join(unknown)}; the choices are {', '.join(FAULTS)}")

    print(f"{'fault':<18}{'seconds':>8}{'limit':>7}", flush=True)
    failed = False
    for name in options.faults or FAULTS:
        fault = FAULTS[name]
        if fault.on_two_hosts and os.geteuid() != 0:
            text, seconds = "not run: network namespaces need root\n", None
        else:
            text, seconds = first_finding(name, fault)
        problem = ""
        if seconds is None or not re.search(fault.pattern, text):
            problem = "NOT FOUND"
        elif fault.limit is not None and seconds >= fault.limit:
            problem = "LATE"
        failed |= bool(problem)
        taken = "" if seconds is None else f"{seconds:.2f}"
        print(f"{name:<18}{taken:>8}{fault.limit or '':>7}  {problem}".rstrip(), flush=True)
        if options.show or problem:
            print(text, flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
