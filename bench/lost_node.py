"""Times how long an elastic job of two nodes takes to go on after its first node is lost.

The nodes are two launchers on this host. When run by them, this file is the training script.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from one_host import LOOPBACK

_PATIENCE_SECONDS = 120
# A variable with a value unique to each node. Its descendants inherit it.
_NODE = "BENCH_NODE"


def train(folder: Path) -> None:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    while True:
        model(torch.ones(2, 4)).sum().backward()
        if dist.get_world_size() == 1 and (folder / "first").exists():
            return (folder / "went-on").touch()
        if dist.get_rank() == 0 and dist.get_world_size() == 2 and not (folder / "first").exists():
            (folder / "first").symlink_to(folder / os.environ[_NODE])
        time.sleep(0.1)


def _await(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the elastic job did not get there")
        time.sleep(0.02)


def _kill(node: str) -> None:
    """Ends all processes of a node at once, as a loss of power would."""
    pids = []
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"{_NODE}={node}".encode() in environment.read_bytes():
                pids.append(int(environment.parent.name))
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


def seconds_to_go_on(launcher: list[str]) -> float:
    """`launcher` is a command beside this Python, with its first arguments."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    timing = "last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=3"
    flags = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-id=bench"]
    flags += [f"--rdzv-endpoint=127.0.0.1:{store.port}", f"--rdzv-conf=is_host=0,{timing}"]
    command = [Path(sys.executable).with_name(launcher[0]), *launcher[1:], *flags]
    nodes, processes = [uuid.uuid4().hex for _ in range(2)], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            for node in nodes:
                (folder / node).touch()
                processes.append(
                    subprocess.Popen(
                        [*command, "--local-addr=127.0.0.1", __file__, folder],
                        env={**os.environ, **LOOPBACK, _NODE: node, "GRADSYNC_HISTORY": "off"},
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                    )
                )
            _await((folder / "first").exists)
            began = time.monotonic()
            _kill((folder / "first").readlink().name)
            _await((folder / "went-on").exists)
            return time.monotonic() - began
        finally:
            for node, process in zip(nodes, processes, strict=False):
                _kill(node)
                process.wait()


if __name__ == "__main__":
    train(Path(sys.argv[1]))
