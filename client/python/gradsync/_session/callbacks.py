"""`gradsync.on_finding`: the script's own handlers of findings.

`import gradsync` imports this module, so it must not import PyTorch or the native module.
"""

import traceback
from collections.abc import Callable
from typing import TypeVar

from gradsync._errors import Finding

_Callback = TypeVar("_Callback", bound=Callable[[Finding], object])
_callbacks: list[Callable[[Finding], object]] = []


def on_finding(callback: _Callback) -> _Callback:
    """Registers `callback` to be called with each of the job's later findings, notes included.

    The callback runs on every rank that registers it, on a background thread, so it must make no
    collective call. An exception that it raises is printed and otherwise ignored. `on_finding`
    returns the callback, and so works as a decorator.
    """
    if not callable(callback):
        raise TypeError(f"on_finding takes a function of a Finding, not {callback!r}")
    _callbacks.append(callback)
    return callback


def run_callbacks(finding: Finding) -> None:
    for callback in tuple(_callbacks):
        try:
            callback(finding)
        except Exception:
            traceback.print_exc()
