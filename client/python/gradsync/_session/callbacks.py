"""The script's own handlers of findings."""

import traceback
from collections.abc import Callable
from typing import TypeVar

from gradsync._errors import Finding

_Callback = TypeVar("_Callback", bound=Callable[[Finding], object])
_callbacks: list[Callable[[Finding], object]] = []


def on_finding(callback: _Callback) -> _Callback:
    """Has `callback` called with each of the job's findings from now on, notes included.

    It runs on every rank that registers it, on a thread of gradsync's, so it must make no
    collective call. What it raises is printed and otherwise ignored. Works as a decorator.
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
