"""The process that posts a job's findings if no launcher of gradsync's does.

A rank could not report its own death, so the job's first rank starts this process with `start`.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict

from gradsync._session.job_identity import Job
from gradsync._session.launcher_connection import LauncherConnection
from gradsync._session.notifier import Notifier, url_from_environment

_POLL_SECONDS = 0.05
# The coordinator needs a moment after the last rank has gone, to tell why.
_SECONDS_FOR_FINDING = 2
_SECONDS_FOR_COORDINATOR = 30


def start(job: Job, world_size: int) -> None:
    """Returns once the process has attached to the coordinator. It exits when the job has ended."""
    # In a Unix session of its own, the process survives the signals that end the rank's group.
    process = subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert process.stdin is not None and process.stdout is not None
    with suppress(BrokenPipeError), process.stdout, process.stdin:
        print(json.dumps([asdict(job), world_size]), file=process.stdin, flush=True)
        process.stdout.read()
    process.wait()


def _main() -> None:
    fields, world_size = json.loads(input())
    if os.fork() != 0:  # The rank then has no child to collect.
        return
    notifier = Notifier(url_from_environment())
    connection = LauncherConnection(Job(**fields), world_size, {}, notifier)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    client = connection.client
    last_with_ranks = last_with_coordinator = time.monotonic()
    while not client.has_failed():
        time.sleep(_POLL_SECONDS)
        now = time.monotonic()
        if not client.is_coordinator_away():
            last_with_coordinator = now
        if client.job_has_ranks():
            last_with_ranks = now
        if now - last_with_ranks > _SECONDS_FOR_FINDING:
            break
        if now - last_with_coordinator > _SECONDS_FOR_COORDINATOR:
            notifier.post(
                "warning", fields["name"], "Its coordinator is gone, so no more is posted."
            )
            break
    connection.close()
    notifier.close()


if __name__ == "__main__":
    _main()
