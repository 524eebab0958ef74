"""Loads the native module. Import it from here."""

import os
import sys
from pathlib import Path

_flags = sys.getdlopenflags()
# With PyTorch's symbols global, our protobuf and Gloo would bind to its copies and crash. Deep
# binding is not the default because it also bypasses a preloaded malloc.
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
