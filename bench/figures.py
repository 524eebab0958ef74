"""What the benchmarks share: a figure with its target, and ways to run the programs."""

import json
import os
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from step_time import spread


@dataclass(frozen=True)
class Figure:
    """One measured result. A lower value is better."""

    name: str
    value: float
    target: float | None
    detail: str
    samples: Sequence[float] = ()
    """The measurements behind `value`, from which its spread is drawn."""

    @property
    def is_missed(self) -> bool:
        return self.target is not None and not self.value <= self.target


def ratio(
    name: str, ours: list[float], peer: list[float], target: float | None, detail: str
) -> Figure:
    ratios = [a / b for a, b in zip(ours, peer, strict=True)]
    return Figure(name, statistics.median(ratios), target, detail, ratios)


def milliseconds(seconds: list[float], digits: int = 1) -> str:
    return spread([1e3 * each for each in seconds], digits) + " ms"


def json_lines(*words: object) -> list[Any]:
    output = subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True)
    return [json.loads(line) for line in output.stdout.splitlines()]


@contextmanager
def daemon(
    programs: Path, host: str, prefix: Sequence[str] = ()
) -> Iterator[tuple[int, dict[str, str]]]:
    """Runs a coordinator. Yields its pid, and the environment that points a job at it."""
    command = [
        *prefix,
        programs / "gradsyncd",
        "--listen",
        f"{host}:0",
        "--insecure",
        "--owner-pid",
        str(os.getpid()),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.pid, {"GRADSYNC_COORDINATOR": process.stdout.readline().split()[-1]}
        finally:
            process.terminate()
