"""Finds the native module, and the programs that are installed beside it."""

from pathlib import Path

import gradsync._native as native

__all__ = ["native", "program"]


def program(name: str) -> Path:
    """The path of `gradsyncd` or `gradsyncctl`, which are installed beside the native module."""
    return Path(native.__file__).parent / "bin" / name
