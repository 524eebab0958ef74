"""Installs gradsync in a rank whose script has not been changed.

`gradsync run` puts this folder on PYTHONPATH, so Python runs this module at start-up. Add no other
file here: every script could then import it. gradsync is installed when the script imports PyTorch
and no sooner, so that variables which the script sets beforehand still take effect.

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
    """Whether the launcher started this process. This must work where gradsync is not installed."""
    launch = importlib.import_module("json").loads(os.environ.get("_GRADSYNC_LAUNCH") or "{}")
    return bool(launch.get("launcher_pid") == os.getppid())


def _install_gradsync() -> None:
    """Replaces PyTorch's DistributedDataParallel, unless GRADSYNC_DISABLE is set.

    A failure matters only in a rank. Other processes may lack gradsync or have too old a PyTorch,
    and carry on in silence. A rank that lacks gradsync says so, and runs stock PyTorch.
    """
    try:
        if not importlib.import_module("gradsync._base.settings").is_disabled():
            importlib.import_module("gradsync._launch.install_in_rank").replace_stock_class()
    except Exception as error:
        if not _is_rank():
            return
        # Any folder named gradsync, such as a checkout, imports as a package with nothing in it.
        if getattr(error, "name", None) not in ("gradsync", "gradsync._base"):
            raise
        sys.stderr.write(f"gradsync: {sys.executable} lacks gradsync, so it runs stock PyTorch\n")


class _TorchImportHook:
    """A finder for `sys.meta_path` that installs gradsync right after `import torch` has run."""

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
            execute(module)
            _install_gradsync()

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


if "torch" in sys.modules:
    _install_gradsync()
else:
    sys.meta_path.insert(0, _TorchImportHook())
_run_shadowed_sitecustomize()
