"""Loads the native module safely. Other modules import `native` from here, never directly."""

import os
import sys
from pathlib import Path

_flags = sys.getdlopenflags()
# If PyTorch's symbols are global, the native module's protobuf and Gloo would bind to PyTorch's
# copies and crash. RTLD_DEEPBIND prevents that. It is used only then, because it also bypasses a
# malloc given in LD_PRELOAD.
if os.environ.get("TORCH_USE_RTLD_GLOBAL") or _flags & os.RTLD_GLOBAL:
    sys.setdlopenflags(os.RTLD_NOW | os.RTLD_DEEPBIND)
try:
    import gradsync._native as native
finally:
    sys.setdlopenflags(_flags)

__all__ = ["native", "program"]


def program(name: str) -> Path:
    """The path of `gradsyncd` or `gradsyncctl`, which are installed beside the native module."""
    return Path(native.__file__).parent / "bin" / name
