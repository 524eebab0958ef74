"""The package's three commands."""

import os
import signal
import sys
from importlib.metadata import version
from typing import NoReturn

_USAGE = """\
usage: gradsync run <torchrun's arguments> [--on-finding KIND=ACTION ...] SCRIPT [ARGUMENT...]
       gradsync doctor
       gradsync --version

Runs a PyTorch script as torchrun does, with gradsync in place of DistributedDataParallel.
`gradsync run --help` lists all the arguments, and `gradsyncctl status` shows a running job.
`gradsync doctor` checks that this machine can train, and says how to mend what cannot."""


def main() -> int:
    match sys.argv[1:]:
        case ["run", *arguments]:
            from gradsync._launch.launcher import run  # Imports PyTorch, which takes seconds.

            return run(arguments)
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
    from gradsync._base.load import program  # The other commands explain a failure to load it.

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
    os.execv(program(name), [name, *sys.argv[1:]])


def gradsyncd() -> NoReturn:
    _exec_program("gradsyncd")


def gradsyncctl() -> NoReturn:
    _exec_program("gradsyncctl")
