"""Runs jobs with `--recover`, and compares them with jobs that nothing disturbed."""

import json
import os
import re
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

from gradsync._base.launch_environment import Launch
from gradsync._recover.node.keeper import Keeper, Node
from support.harness import PATIENCE, forkserver, launch

JOBS = Path(__file__).parents[1] / "recover" / "recovery_jobs.py"
EVERY_STEP = {"GRADSYNC_SNAPSHOT_INTERVAL": "1ms"}


def start(kind, out, steps, *options, env=None, **launching):
    """Starts one of recovery_jobs.py, which takes a snapshot after every step."""
    out.mkdir(exist_ok=True)
    env = {"STEPS": str(steps), **EVERY_STEP, **(env or {})}
    return launch(JOBS, kind, out, options=list(options), env=env, **launching)


def outcome(out):
    """Each rank's final state, and the batches that it saw in each step."""
    seen = {
        path.name: {line for line in path.read_text().splitlines() if line.endswith("]")}
        for path in out.glob("seen*")
    }
    results = {path.name: path.read_text() for path in out.glob("result*")}
    assert results and len(results) == len(seen)
    return results, seen


def resumed_steps(output):
    return [
        int(step) for step in re.findall(r"\(recovery\): the job resumed from step (\d+)", output)
    ]


def kills(*plan):
    return {"KILLS": json.dumps(plan)}


class Failure(BaseException):
    """Ends a rank of a `LauncherDouble` at once, as a kill would."""


@dataclass
class Attempt:
    value: object
    error: str
    findings: list[str]


def _rank(function, arguments, launch_, results):
    launch_ = Launch(**{**vars(launch_), "launcher_pid": os.getppid()})
    launch_.export()
    os.environ.update(RANK="0", **EVERY_STEP)
    from gradsync._recover import run, schedule

    run.install()
    schedule.interval_for = lambda _: 0  # These jobs' steps take less than the shortest setting.
    try:
        results.send((function(*arguments), ""))
    except Failure:
        results.send((None, "failed"))
    except Exception:
        results.send((None, traceback.format_exc()))
    sys.stderr.flush()
    os._exit(0)


class LauncherDouble:
    """A test double of `gradsync run` for one rank, around the real Keeper. It starts quickly."""

    def __init__(self, directory):
        self._findings = []
        self.keeper = Keeper(str(directory), lambda text, *_: self._findings.append(text))
        self.keeper.claim(is_restart=False)

    def attempt(self, function, *arguments):
        """Runs `function(*arguments)` as the rank, in a new process."""
        self._findings = []
        name = self.keeper.start(Node(0, 1, [0], 1))
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = forkserver.Pipe(duplex=False)
            launch_ = Launch(0, scratch, 0, 1, 0, {}, name)
            process = forkserver.Process(target=_rank, args=(function, arguments, launch_, theirs))
            process.start()
            theirs.close()
            assert ours.poll(PATIENCE), "the rank hung"
            value, error = ours.recv()
            process.join()
        return Attempt(value, error, self._findings)
