"""The entry points of the `gradsync`, `gradsyncd` and `gradsyncctl` commands.

Each command imports only what it needs. PyTorch takes seconds to import, and `gradsync doctor` must
be able to explain why PyTorch or the native module does not load.
"""

import os
import signal
import sys
from importlib.metadata import version
from typing import NoReturn

_USAGE = """\
usage: gradsync run <torchrun's arguments> [--recover DIR] [--on-finding KIND=ACTION ...]
                    SCRIPT [ARGUMENT...]
       gradsync exec [--on-finding KIND=ACTION ...] -- COMMAND [ARGUMENT...]
       gradsync doctor
       gradsync --version

`gradsync run` runs a PyTorch script as torchrun does, with gradsync in place of
DistributedDataParallel. `gradsync exec` gives the same to a command that starts the ranks itself.
Each lists its arguments with --help, and `gradsyncctl status` shows a running job.
`gradsync doctor` checks that this machine can train, and says how to mend what cannot."""


def main() -> int:
    """Runs the `gradsync` command, and returns its exit status."""
    match sys.argv[1:]:
        case ["run", *arguments]:
            from gradsync._launch.launcher import run

            return run(arguments)
        case ["exec", *arguments]:
            from gradsync._launch import exec_command

            return exec_command.run(arguments)
        case ["doctor"]:
            from gradsync._launch.doctor import run_checks

            return run_checks()
        case ["--version"]:
            print(f"gradsync {version('gradsync')}")
        case ["-h" | "--help"] | ["doctor", "-h" | "--help"]:
            print(_USAGE)
        case other:
            problem = f"gradsync: unknown command {' '.join(other)!r}\n" if other else ""
            print(problem + _USAGE, file=sys.stderr)
            return 2
    return 0


def _exec_program(name: str) -> NoReturn:
    """Replaces this process with the native program `name`, passing the arguments on."""
    from gradsync._base.load import program

    # Python ignores SIGPIPE, and the new program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(program(name), [name, *sys.argv[1:]])


def gradsyncd() -> NoReturn:
    _exec_program("gradsyncd")


def gradsyncctl() -> NoReturn:
    _exec_program("gradsyncctl")
