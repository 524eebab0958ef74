"""Installs gradsync in a rank whose script has not been changed.

`gradsync run`, `gradsync exec` and `gradsync.install()` put this folder on PYTHONPATH, so Python
runs this module at start-up. Add no other file here: every script could then import it. gradsync is
installed when the script imports PyTorch and no sooner, so that variables which the script sets
beforehand still take effect.

Every descendant of a rank runs this module too, whatever its version of Python and its packages.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType


def _is_rank() -> bool:
    """Whether `gradsync run` started this process, or it may be a rank under another launcher.

    This must work where gradsync is not installed.
    """
    launch = importlib.import_module("json").loads(os.environ.get("_GRADSYNC_LAUNCH") or "{}")
    return (
        bool(launch["launcher_pid"] == os.getppid()) if launch else "_GRADSYNC_EXEC" in os.environ
    )


def _install_gradsync(starts_plainly: bool = False) -> None:
    """Replaces PyTorch's DistributedDataParallel, unless GRADSYNC_DISABLE is set.

    A failure matters only in a rank. Other processes may lack gradsync or have too old a PyTorch,
    and carry on in silence. A rank that lacks gradsync says so, and runs stock PyTorch.
    """
    try:
        if not importlib.import_module("gradsync._base.settings").is_disabled():
            installer = importlib.import_module("gradsync._launch.install_in_rank")
            installer.replace_stock_class()
            installer.prepare_recovery(starts_plainly)
    except Exception as error:
        if not _is_rank():
            return
        # Any folder named gradsync, such as a checkout, imports as a package with nothing in it.
        if getattr(error, "name", None) not in ("gradsync", "gradsync._base"):
            raise
        sys.stderr.write(f"gradsync: {sys.executable} lacks gradsync, so it runs stock PyTorch\n")


class _TorchImportHook:
    """A finder for `sys.meta_path` that installs gradsync right after `import torch` has run."""

    def __init__(self) -> None:
        self.note_start()

    def note_start(self) -> None:
        self._environment, self._modules = dict(os.environ), set(sys.modules)

    def _starts_plainly(self) -> bool:
        """Whether the script has neither set a variable nor imported an unknown package so far."""
        known = {"gradsync", "numpy", "torch", *getattr(sys, "stdlib_module_names", ())}
        packages = {name.partition(".")[0] for name in set(sys.modules) - self._modules}
        is_known = all(name in known or name.startswith(("_", "cython_")) for name in packages)
        return is_known and os.environ == self._environment

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        specs = (f.find_spec(name, None) for f in sys.meta_path if f is not self)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            sys.meta_path.remove(self)
            starts_plainly = self._starts_plainly()
            execute(module)
            _install_gradsync(starts_plainly)

        spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def _run_shadowed_sitecustomize() -> None:
    """Runs the sitecustomize module that Python would have found without this one, if any."""
    here = os.path.realpath(os.path.dirname(__file__))
    elsewhere = [entry for entry in sys.path if os.path.realpath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _stand_by(pipe: int) -> None:
    """Imports PyTorch, and waits to be made a rank; see _launch/standby.py."""
    try:
        importlib.import_module("torch._dynamo")  # Every optimizer imports this.
        with open(pipe) as launcher:
            environment = importlib.import_module("json").load(launcher)
    except BaseException:
        os._exit(0)  # Python would print the error, and then run the script.
    os.environ.update(environment)


_hook = _TorchImportHook()
if "torch" in sys.modules:
    _install_gradsync()
else:
    sys.meta_path.insert(0, _hook)
_run_shadowed_sitecustomize()
_hook.note_start()
if "_GRADSYNC_STANDBY" in os.environ:
    _stand_by(int(os.environ.pop("_GRADSYNC_STANDBY")))
