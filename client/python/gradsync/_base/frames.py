"""Tells the user's stack frames from those of libraries, so that findings cite the user's code."""

import functools
import inspect
import os
import sys
import sysconfig
import threading
import traceback
from contextlib import suppress
from types import CodeType, FrameType

_PACKAGE_ROOT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_C10D_FILE = os.path.join("torch", "distributed", "distributed_c10d.py")
_ON_THREAD = "on a thread started at "

running_backward: FrameType | None = None
"""The frame that awaits a backward. On a GPU, hooks run on a thread that has no user's frame."""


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


@functools.cache
def _package_of_public(code: CodeType) -> str:
    """If a library's function is one that a user could have called by name, returns its package."""
    file = code.co_filename
    if code.co_name.startswith(("_", "<")) or code.co_flags & inspect.CO_NESTED:
        return ""
    if file.startswith(_PACKAGE_ROOT) or file.endswith(_C10D_FILE):
        return ""
    return file.partition("-packages/")[2].partition(os.sep)[0]


def caller(name_framework: bool = False) -> tuple[str, str]:
    """Returns the user's call site, and the function of `torch.distributed` that was called there.

    The call site is the innermost frame that is not a library's, such as "train.py:88 in main". If
    every frame is a library's, it is where the thread was started, or else the innermost frame
    outside PyTorch, gradsync and the standard library. Either string is empty if there is no such
    frame or function.

    With `name_framework`, the call site goes on with the outermost function of each library that
    the call went through, as in "train.py:88 in main, through save_model and state_dict".
    """
    frame: FrameType | None = sys._getframe(1)
    function = fallback = ""
    entered: dict[str, str] = {}
    handed_over = running_backward
    while frame is not None:
        code = frame.f_code
        if not _is_library(code.co_filename):
            break
        if code.co_filename.endswith(_C10D_FILE):
            function = code.co_name
        elif package := _package_of_public(code):
            entered[package] = code.co_name
            if not fallback and package != "torch":
                fallback = _describe(frame, frame.f_lineno)
        frame = frame.f_back
        if frame is None and not thread_origin():
            frame, handed_over = handed_over, None
    if frame is None:
        origin = thread_origin()
        return (_ON_THREAD + origin.removeprefix(_ON_THREAD) if origin else fallback), function
    site = _describe(frame, frame.f_lineno)
    if name_framework and entered:
        site += ", through " + " and ".join(dict.fromkeys(reversed(entered.values())))
    return site, function


def thread_origin() -> str:
    """The call site at which this thread was started. Empty if that is not known."""
    return str(getattr(threading.current_thread(), "_gradsync_origin", ""))


@functools.cache
def record_thread_origins() -> None:
    """From now on, notes where each thread is started."""
    start = threading.Thread.start

    @functools.wraps(start)
    def note_and_start(thread: threading.Thread) -> None:
        vars(thread)["_gradsync_origin"] = caller(name_framework=True)[0]
        start(thread)

    threading.Thread.start = note_and_start  # type: ignore[method-assign,assignment]


def was_raised_by_script(error: BaseException) -> bool:
    """Whether the innermost frame of `error` is the user's, as for one from a signal handler."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return not _is_library(innermost.f_code.co_filename)


def raised_at(error: BaseException) -> list[str]:
    """Describes up to three of the user's frames in the traceback of `error`, innermost first."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return [_describe(f, line) for f, line in frames if not _is_library(f.f_code.co_filename)][:3]
