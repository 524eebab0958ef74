"""What the tests of launchers other than `gradsync run` share."""

import sys
from pathlib import Path

from support.harness import BIN, free_port, reports

JOB = Path(__file__).with_name("foreign_job.py")
EXEC = [BIN / "gradsync", "exec"]


def job(style, out):
    return [sys.executable, JOB, style, out]


def meeting(**env):
    """Returns the variables with which ranks on this host find each other, and `env`."""
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **env}


def assert_blames(output, rank, kind="rank-died"):
    """Checks that there is exactly one error, and that it names `rank`."""
    errors = [report for report in reports(output) if report.startswith("[gradsync] error")]
    assert len(errors) == 1 and f"({kind}): rank {rank} " in errors[0], output
