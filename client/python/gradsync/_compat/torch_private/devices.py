"""GPUs."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C


def stream_of(ordinal: int) -> Callable[[], int]:
    """Gives a GPU's current stream, without running a Python frame."""
    return functools.partial(_C._cuda_getCurrentRawStream, ordinal)


def device_index(device: Any) -> int:
    return torch._utils._get_device_index(device, optional=True)
