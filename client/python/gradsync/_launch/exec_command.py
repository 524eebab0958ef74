"""`gradsync exec`: any command, with gradsync in every rank that the command starts.

The ranks agree on their job among themselves, and then announce it to this process. From outside
the ranks, it prints and posts the findings, and ends the ranks of a job that has been stopped. It
never imports PyTorch.
"""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gradsync._base import exec_link, launch_environment, rank_marker
from gradsync._base.settings import is_disabled, setting
from gradsync._errors import GradsyncError
from gradsync._launch import flags, install

if TYPE_CHECKING:
    from gradsync._launch.command import Command
    from gradsync._launch.local_ranks import LocalRanks

_POLL_SECONDS = 0.05
_ENDING_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
# Launchers that run one `gradsync exec` for each rank or node say in these which one this is.
_TASK_VARIABLES = ("RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def run(arguments: list[str]) -> int:
    """Runs `gradsync exec` with `arguments`, and returns its exit status."""
    launch_environment.restore_users_settings()
    try:
        options = flags.parse_for_exec(arguments)
        if is_disabled():
            return _replace_process(options.command)
        install.check_settings()
        return _supervise(options.command, options.notify)
    except (GradsyncError, ValueError) as error:
        print(f"gradsync exec: {error}", file=sys.stderr)
        return 1


def _cannot_run(program: str, error: OSError) -> int:
    advice = "; put `python` before a script" if program.endswith(".py") else ""
    print(f"gradsync exec: cannot run {program!r}: {error.strerror}{advice}", file=sys.stderr)
    return 127 if isinstance(error, FileNotFoundError) else 126  # As a shell does.


def _replace_process(words: list[str]) -> int:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(words[0], words)
    except OSError as error:
        return _cannot_run(words[0], error)


def _supervise(words: list[str], webhook: str) -> int:
    # These are imported late, so that GRADSYNC_DISABLE works even where they fail to load.
    from gradsync._launch.command import Command, exit_like
    from gradsync._launch.local_ranks import LocalRanks
    from gradsync._session.notifier import Notifier

    notifier = Notifier(webhook)
    ranks = LocalRanks(notifier)
    os.environ[exec_link.VARIABLE] = ranks.name
    os.environ.pop(rank_marker.VARIABLE, None)  # A rank may have started this launcher.
    install.install_in_descendants()
    try:
        command = Command(words)
    except OSError as error:
        return _cannot_run(words[0], error)
    ranks.command_pid = command.process.pid

    returncode, was_asked_to_end = _wait(command, ranks)
    ranks.close()
    command.close()

    job = ranks.latest
    is_first_task = all(setting(name) in ("", "0") for name in _TASK_VARIABLES)
    if job is not None and job.finding is not None:
        print(
            f"gradsync exec: stopped ({job.finding.kind}): {job.finding.summary}", file=sys.stderr
        )
        # A stopped job fails even if the command exits with 0. When the stop comes in the last
        # step, a rank may make no further call in which to raise the error.
        returncode = returncode or 1
    elif returncode != 0 and not was_asked_to_end:
        if job.speaks_for_job if job else is_first_task:
            name = job.connections[0].job.name if job else setting("GRADSYNC_JOB")
            notifier.post("error", name or Path(words[0]).name, _describe_failure(returncode))
    elif job is None and returncode == 0 and is_first_task:
        print(
            "gradsync exec: no process on this host has made a process group with gradsync "
            "installed",
            file=sys.stderr,
        )
    notifier.close()
    return exit_like(returncode)


def _wait(command: "Command", ranks: "LocalRanks") -> tuple[int, bool]:
    """Returns the command's status, and whether a signal has asked this process to end."""
    was_asked_to_end = False
    while True:
        returncode = command.process.poll()
        # A scheduler's signal may have reached the command just before it reaches this process.
        ranks.serve(_POLL_SECONDS)
        if received := command.take_signals():
            for number in _ENDING_SIGNALS.intersection(received):
                was_asked_to_end = True
                ranks.report_shutdown(number)
            command.pass_on(received)
        if returncode is None:
            continue
        if not was_asked_to_end:
            ranks.report_exit(returncode)
        if was_asked_to_end or not ranks.has_failure_in_progress:
            return returncode, was_asked_to_end


def _describe_failure(returncode: int) -> str:
    how = f"exited with {returncode}" if returncode > 0 else f"was killed by signal {-returncode}"
    return f"The command on {os.uname().nodename} {how}. Its output should say why."
