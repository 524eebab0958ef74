"""Tells the user's stack frames from those of libraries, so that findings cite the user's code."""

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
    """Returns the directories of the standard library, of installed packages and of gradsync."""
    installed = {sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")}
    return (*installed, _PACKAGE_ROOT)


@functools.cache
def _is_library(file: str) -> bool:
    return file.startswith((*library_prefixes(), "<frozen")) or "-packages/" in file


@functools.cache
def _shortened(file: str) -> str:
    """Returns the path of `file` relative to the working directory or to site-packages."""
    with suppress(OSError):
        file = file.removeprefix(os.getcwd() + os.sep)
    return as_text(file.rpartition("-packages/")[2])


def as_text(text: str) -> str:
    """Escapes whatever in `text` is not valid Unicode, so that native code can take it as UTF-8.

    Paths, host names and error messages can all hold such bytes.
    """
    return text.encode(errors="backslashreplace").decode()


def _describe(frame: FrameType, line: int) -> str:
    return f"{_shortened(frame.f_code.co_filename)}:{line} in {frame.f_code.co_name}"


def caller() -> tuple[str, str]:
    """Returns the user's call site, and the function of `torch.distributed` that was called there.

    The call site is the innermost frame that is not a library's, such as "train.py:88 in main". If
    every frame is a library's, the innermost frame outside PyTorch and gradsync is used. Either
    string is empty if there is no such frame or function.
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
    """Describes up to three of the user's frames in the traceback of `error`, innermost first."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return [_describe(f, line) for f, line in frames if not _is_library(f.f_code.co_filename)][:3]
