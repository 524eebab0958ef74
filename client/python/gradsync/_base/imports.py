"""Runs code when the script imports a module, so that gradsync need not import it first."""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType


class _ImportHook:
    """A finder for `sys.meta_path` that calls back right after one module has been executed."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(
        self, name: str, path: object, *_: object
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (f.find_spec(name, path) for f in later)), None)  # type: ignore[arg-type]
        # Other kinds of loader serve many modules, so their method must not be replaced.
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            self._callback(module)

        spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls `callback(module)` once the module `name` has been imported, which may be now."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, callback))
