"""The flags of `gradsync exec`, and those that `gradsync run` adds to torchrun's.

Each flag but `--notify` and `--recover` only sets an environment variable, which the ranks inherit.
docs/contributing.md lists the steps of adding a flag.
"""

import argparse
import os

from gradsync._base.settings import is_disabled, setting
from gradsync._launch.install import refuse_recovery
from gradsync._session import notifier

_RESTARTS_WITH_RECOVERY = 3


def parse_for_run(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Parses the command line with torchrun's `parser`, and sets the flags' variables."""
    _add_flags(
        parser,
        recover_help="take snapshots, keep them in DIR, and go on from the newest after a failure "
        f"or in a later launch; --max-restarts then defaults to {_RESTARTS_WITH_RECOVERY} "
        "(GRADSYNC_RECOVER)",
    )
    if not setting("PET_MAX_RESTARTS"):
        parser.set_defaults(max_restarts=None)
    options = parser.parse_args(arguments)

    if options.recover is not None and not options.recover.strip():
        parser.error("--recover needs a directory")
    directory = options.recover or setting("GRADSYNC_RECOVER")
    options.recover = directory and os.path.abspath(os.path.expanduser(directory))
    # A job that a rank starts must not take this job's directory.
    os.environ.pop("GRADSYNC_RECOVER", None)
    if options.max_restarts is None:
        options.max_restarts = _RESTARTS_WITH_RECOVERY if directory and not is_disabled() else 0
    _apply(options)
    return options


def parse_for_exec(arguments: list[str]) -> argparse.Namespace:
    """Parses the command line, and sets the flags' variables. The rest of it becomes `command`."""
    parser = argparse.ArgumentParser(
        "gradsync exec",
        usage="gradsync exec [FLAG...] -- COMMAND [ARGUMENT...]",
        description="Runs COMMAND, with gradsync in place of DistributedDataParallel in every rank "
        "that it starts. Passes on signals and the exit status.",
        allow_abbrev=False,
    )
    _add_flags(parser, recover_help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("a command is missing, as in: gradsync exec -- python train.py")
    if options.recover is not None or setting("GRADSYNC_RECOVER"):
        option = "GRADSYNC_RECOVER" if options.recover is None else "--recover"
        raise refuse_recovery(option, "under another launcher")
    _apply(options)
    return options


def _add_flags(parser: argparse.ArgumentParser, recover_help: str) -> None:
    ours = parser.add_argument_group("gradsync", "A duration is such as 30, 30s or 5m.")
    ours.add_argument(
        "--on-finding",
        action="append",
        default=[],
        metavar="KIND=ACTION",
        help="ignore, warn or stop for a kind of finding, such as straggler=ignore; may be "
        "repeated, and adds to GRADSYNC_ON_FINDING",
    )
    ours.add_argument(
        "--bypass",
        metavar="local|average",
        help="whether a backward that bypasses the wrapper stays local, as under DDP, or is "
        "averaged (GRADSYNC_BYPASS)",
    )
    ours.add_argument(
        "--stall-warning",
        metavar="DURATION",
        help="warn when a rank has waited this long for another (GRADSYNC_STALL_WARNING)",
    )
    ours.add_argument(
        "--stall-timeout",
        metavar="DURATION",
        help="stop the job when a rank has waited this long, or none has made progress for this "
        "long (GRADSYNC_TIMEOUT)",
    )
    ours.add_argument(
        "--findings-file",
        metavar="FILE",
        help="append each finding as a line of JSON (GRADSYNC_FINDINGS_FILE)",
    )
    ours.add_argument(
        "--no-summary",
        action="store_true",
        help="print no summary at the end of the run (GRADSYNC_SUMMARY=0)",
    )
    ours.add_argument(
        "--wire-dtype",
        metavar="TYPE",
        help="send and add up float32 gradients as bf16 or fp16 (GRADSYNC_WIRE_DTYPE)",
    )
    ours.add_argument(
        "--notify",
        metavar="URL",
        help="post each warning and error to a webhook, such as Slack's; other users can see a "
        "command line, so prefer the variable on a shared host (GRADSYNC_NOTIFY)",
    )
    ours.add_argument("--recover", metavar="DIR", help=recover_help)


def _apply(options: argparse.Namespace) -> None:
    """Sets the variables, and makes `options.notify` the webhook's address or ""."""
    # The flag's value stays out of the ranks' environment, which scripts often log.
    given = options.notify
    options.notify = (
        notifier.url_from_environment() if given is None else notifier.check_url(given.strip())
    )

    findings_file = options.findings_file or setting("GRADSYNC_FINDINGS_FILE")
    policies = filter(None, [setting("GRADSYNC_ON_FINDING"), *options.on_finding])
    variables = {
        "GRADSYNC_ON_FINDING": ",".join(policies),
        "GRADSYNC_BYPASS": options.bypass,
        "GRADSYNC_STALL_WARNING": options.stall_warning,
        "GRADSYNC_TIMEOUT": options.stall_timeout,
        # The path is made absolute, because a rank may change its working directory.
        "GRADSYNC_FINDINGS_FILE": findings_file and os.path.abspath(findings_file),
        "GRADSYNC_SUMMARY": "0" if options.no_summary else "",
        "GRADSYNC_WIRE_DTYPE": options.wire_dtype,
    }
    os.environ.update({name: value for name, value in variables.items() if value})
