"""`gradsync run`: torchrun, with an agent that reports to the job's coordinator."""

import argparse
import sys

import torch.distributed.run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record

from gradsync._base import launch_environment
from gradsync._base.settings import is_disabled
from gradsync._errors import GradsyncError
from gradsync._launch import flags, install
from gradsync._session.notifier import Notifier


def run(arguments: list[str]) -> int:
    """Runs `gradsync run` with `arguments`, and returns its exit status."""
    sys.argv[0] = "gradsync run"
    launch_environment.restore_users_settings()
    try:
        options = flags.parse_for_run(torch.distributed.run.get_args_parser(), arguments)
        webhook = vars(options).pop("notify")  # torchrun may log its options.
        if options.recover and is_disabled():
            print("gradsync run: GRADSYNC_DISABLE is set, so --recover is off", file=sys.stderr)
        return _torchrun(options) if is_disabled() else _supervise(options, webhook)
    except (GradsyncError, ValueError) as error:
        print(f"gradsync run: {error}", file=sys.stderr)
        return 1


def _torchrun(options: argparse.Namespace) -> int:
    """Runs torchrun in this process, and returns the exit status."""
    try:
        record(torch.distributed.run.run)(options)
    except ChildFailedError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _supervise(options: argparse.Namespace, webhook: str) -> int:
    """Runs torchrun with a `Supervisor` in its agent, and with gradsync installed in the ranks."""
    # These are imported late, so that GRADSYNC_DISABLE works even where they fail to load.
    from gradsync._compat import torch_private as private
    from gradsync._launch.recovery import Recovery
    from gradsync._launch.supervisor import Supervisor

    install.check_settings()
    # With --run-path, torchrun would start the ranks through multiprocessing. The same script is
    # run as an ordinary subprocess instead, whose exit status the supervisor can read.
    if options.run_path:
        options.run_path = options.module = options.no_python = False
    install.install_in_descendants()

    recovery = Recovery(options) if options.recover else None
    notifier = Notifier(webhook)
    supervisor = Supervisor(options.training_script, recovery, notifier)
    private.surround_agent(supervisor.start, supervisor.monitor, supervisor.before_shutdown)
    status = 1
    try:
        status = _torchrun(options)
    finally:
        supervisor.close()
        if recovery is not None:
            recovery.close(finished=status == 0 and supervisor.has_succeeded)
        notifier.close()
    if recovery is not None and recovery.objection:
        raise GradsyncError(recovery.objection)
    if (finding := supervisor.finding) is None:
        return status
    # A stopped job fails even if all ranks exited with 0. When the stop comes in the last step, a
    # rank may make no further call in which to raise the error.
    print(f"gradsync run: stopped ({finding.kind}): {finding.summary}", file=sys.stderr)
    return 1
