"""Tells the user's stack frames from those of libraries, and names them."""

import functools
import os
import sys
import sysconfig
import traceback
from contextlib import suppress
from types import FrameType

_PACKAGE_ROOT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_C10D_FILE = os.path.join("torch", "distributed", "distributed_c10d.py")


@functools.cache
def library_prefixes() -> tuple[str, ...]:
    installed = {sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")}
    return (*installed, _PACKAGE_ROOT)


@functools.cache
def _is_library(file: str) -> bool:
    return file.startswith((*library_prefixes(), "<frozen")) or "-packages/" in file


@functools.cache
def _shortened(file: str) -> str:
    with suppress(OSError):
        file = file.removeprefix(os.getcwd() + os.sep)
    return as_text(file.rpartition("-packages/")[2])


def as_text(text: str) -> str:
    """Paths and messages can hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _describe(frame: FrameType, line: int) -> str:
    return f"{_shortened(frame.f_code.co_filename)}:{line} in {frame.f_code.co_name}"


def caller() -> tuple[str, str]:
    """The user's innermost frame, and the function of `torch.distributed` that it is inside.

    Where all the code is a library's, the first frame outside PyTorch stands in.
    """
    frame: FrameType | None = sys._getframe(1)
    function = fallback = ""
    while frame is not None:
        file = frame.f_code.co_filename
        if not _is_library(file):
            return _describe(frame, frame.f_lineno), function
        if file.endswith(_C10D_FILE):
            function = frame.f_code.co_name
        elif not (fallback or file.startswith(_PACKAGE_ROOT) or "/torch/" in file):
            fallback = _describe(frame, frame.f_lineno)
        frame = frame.f_back
    return fallback, function


def raised_at(error: BaseException) -> list[str]:
    """The user's innermost few frames of an exception, innermost first."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return [_describe(f, line) for f, line in frames if not _is_library(f.f_code.co_filename)][:3]
