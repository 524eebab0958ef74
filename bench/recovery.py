"""The benchmarks of `--recover`: what snapshots cost, and what a kill costs beside two peers.

When run, this file is the torchft job's launcher. torchft listens on every interface, so that runs
in a network namespace of its own, which needs root.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

from figures import Figure
from one_host import LOOPBACK

_T = TypeVar("_T")
_JOB = Path(__file__).with_name("recovery_job.py")
_TORCHFT = Path(__file__).parents[1] / "build" / "torchft"
_ENVIRONMENT = {**LOOPBACK, "OMP_NUM_THREADS": "1", "GRADSYNC_HISTORY": "off"}
_PATIENCE_SECONDS = 300
_MEAN_SECONDS_SINCE_CHECKPOINT = 300


class Event(NamedTuple):
    name: str
    time: float
    pid: int
    step: int


def _events(folder: Path, rank: int, name: str, after: float = 0) -> list[Event]:
    path = folder / f"rank-{rank}"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [e for line in lines if (e := Event(*json.loads(line))).name == name and e.time > after]


def _await(condition: Callable[[], _T]) -> _T:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the job did not get there")
        time.sleep(0.2)
    return value


@contextmanager
def _running(*words: object) -> Iterator[tuple[Path, int]]:
    """Runs a command whose last argument is a new folder. Yields that folder and the pid."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        command = [*(str(word).replace("FOLDER", folder) for word in words), folder]
        with subprocess.Popen(
            command, env={**os.environ, **_ENVIRONMENT}, stdout=log, stderr=log
        ) as process:
            try:
                yield Path(folder), process.pid
            except TimeoutError:
                print(Path(folder, "log").read_text()[-4000:], file=sys.stderr)
                raise
            finally:
                process.terminate()


def _launcher(name: str, *arguments: str) -> list[object]:
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    return [Path(sys.executable).with_name(name), *arguments, "--nproc-per-node=2", *rendezvous]


_GRADSYNC = [*_launcher("gradsync", "run", "--recover=FOLDER/state"), _JOB, "resumable"]


def _pauses(folder: Path) -> list[tuple[Event, float]]:
    """Each step that followed a snapshot, with the time for which the snapshot held up training."""
    ends = _events(folder, 0, "ends")
    begins = _events(folder, 0, "begins")[1:]
    usual = statistics.median([b.time - a.time for a, b in pairwise(ends)] or [0])
    gaps = [(begin, begin.time - end.time) for end, begin in zip(ends, begins, strict=False)]
    return [(begin, gap) for begin, gap in gaps if gap > usual / 10]


def _snapshot_mebibytes(launcher: int) -> float:
    files = Path(f"/proc/{launcher}/fd").iterdir()
    held = {f.stat().st_ino: f.stat().st_size for f in files if "snapshot" in str(f.readlink())}
    return sum(held.values()) / 2**20


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def snapshots(_: Path) -> Iterator[Figure]:
    """What snapshots cost DistilBERT with AdamW, in percent of training time"""
    with _running(*_GRADSYNC) as (folder, launcher):
        # The first two snapshots also allocate their memory.
        first = _await(lambda: _pauses(folder)[2:])[0][0]
        cpu_before = _cpu_seconds(launcher)
        pauses = _await(lambda: (found := _pauses(folder))[9:] and found)
        cpu, memory = _cpu_seconds(launcher) - cpu_before, _snapshot_mebibytes(launcher)
        begins = _events(folder, 0, "begins", first.time)
        waits = [
            b.time - a.time
            for a, b in zip(_events(folder, 0, "ends", first.time), begins, strict=False)
        ]
    last, costs = pauses[-1][0], [cost for _, cost in pauses[3:]]
    span = last.time - first.time
    detail = (
        f"{statistics.median(costs):.2f} s every {span / len(costs):.1f} s, in {memory:.0f} MiB; "
        f"the first two took {pauses[0][1]:.1f} and {pauses[1][1]:.1f} s"
    )
    between = sum(waits[: last.step - first.step])
    yield Figure("the ranks' time between steps", 100 * between / span, 3, detail)
    detail = "that, and the launcher's CPU time for writing and watching, over the cores"
    total = between + cpu / len(os.sched_getaffinity(0))
    yield Figure("with the launcher's work", 100 * total / span, 3, detail)


def _kill_and_watch(folder: Path) -> dict[str, float]:
    """Kills rank 1, and splits the time until training goes on."""
    ends, killed = _events(folder, 0, "ends"), time.time()
    os.kill(_events(folder, 1, "begins")[-1].pid, signal.SIGKILL)
    while Path(f"/proc/{ends[-1].pid}").exists():
        time.sleep(0.01)
    detected = time.time()
    begin = _await(lambda: _events(folder, 0, "begins", detected))[0]
    ready = _events(folder, 0, "ready", detected)[0]
    before = next(
        e
        for e in reversed(_events(folder, 0, "begins"))
        if e.step == begin.step and e.time < killed
    )
    return {
        "redone": killed - before.time,
        "detection": detected - killed,
        "start-up": ready.time - detected,
        "restoring": begin.time - ready.time,
    }


def _figure(name: str, rounds: list[dict[str, float]], target: float | None) -> Figure:
    detail = ", ".join(f"{k} {statistics.mean(r[k] for r in rounds):.1f}" for k in rounds[0])
    return Figure(name, statistics.mean(sum(r.values()) for r in rounds), target, detail)


def recovery(_: Path) -> Iterator[Figure]:
    """Seconds that a killed rank costs DistilBERT with AdamW"""
    ours, stock = [], []
    with _running(*_GRADSYNC) as (folder, _):
        taken = _await(lambda: (found := _pauses(folder))[3:] and found)
        interval = taken[3][0].time - taken[2][0].time
        since = taken[3][0].time
        # The kills are spread evenly over the interval. Later ones leave time for new standbys.
        for share in 1 / 6, 3 / 6, 5 / 6:
            time.sleep(max(0, since + share * interval - time.time()))
            ours.append(_kill_and_watch(folder))
            since = time.time() + 2 * interval
    with _running(*_launcher("torchrun", "--max-restarts=3"), _JOB, "checkpoints") as (folder, _):
        for _ in range(3):
            _await(lambda began=time.time(): _events(folder, 0, "ends", began)[4:])  # noqa: B008
            stock.append(_kill_and_watch(folder) | {"redone": _MEAN_SECONDS_SINCE_CHECKPOINT})
    peer = _figure("torchrun, with a checkpoint each ten minutes", stock, None)
    yield _figure("gradsync", ours, peer.value / 10)
    yield peer
    yield _figure("torchft, until both replicas train again", _torchft_rounds(), None)


def _torchft_rounds() -> list[dict[str, float]]:
    pins = "torchft==0.2.0", "opentelemetry-sdk==1.39.1"
    if not _TORCHFT.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={_TORCHFT}"]
        subprocess.run(
            [*install, pins[1], "opentelemetry-exporter-otlp-proto-http==1.39.1"], check=True
        )
        subprocess.run([*install, "--no-deps", pins[0]], check=True)
    alone = 'ip link set lo up && hostname localhost && exec "$@"'
    isolated = "unshare", "--net", "--uts", "sh", "-c", alone, "sh", "env", f"PYTHONPATH={_TORCHFT}"
    rounds = []
    with _running(*isolated, "TORCHFT_USE_OTEL=false", sys.executable, __file__) as (folder, _):
        for _ in range(3):
            victim = _await(lambda began=time.time(): _events(folder, 1, "together", began)[3:])[0]  # noqa: B008
            os.kill(victim.pid, signal.SIGKILL)
            killed = time.time()
            ready = _await(lambda at=killed: _events(folder, 1, "ready", at))[0]
            healed = _await(lambda at=ready.time: _events(folder, 1, "ends", at))[0]
            rounds.append({"start-up": ready.time - killed, "healing": healed.time - ready.time})
    return rounds


def _run_torchft(folder: str) -> None:
    from torchft._torchft import LighthouseServer

    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=1, join_timeout_ms=1000)
    environment = {**os.environ, "TORCHFT_LIGHTHOUSE": lighthouse.address()}
    ranks: dict[int, subprocess.Popen[bytes]] = {}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        while True:
            for rank in range(2):
                if rank not in ranks or ranks[rank].poll() is not None:
                    command = [sys.executable, _JOB, "torchft", folder]
                    ranks[rank] = subprocess.Popen(command, env={**environment, "RANK": str(rank)})
            time.sleep(0.05)
    finally:
        for process in ranks.values():
            process.kill()


if __name__ == "__main__":
    _run_torchft(sys.argv[1])
