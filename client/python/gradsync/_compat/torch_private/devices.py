"""The private helpers for GPUs and their streams."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C


def stream_of(ordinal: int) -> Callable[[], int]:
    """Returns a function that gives the address of a GPU's current stream, in no Python frame."""
    return functools.partial(_C._cuda_getCurrentRawStream, ordinal)


def device_index(device: Any) -> int:
    """Returns the index of a device given in any form. Without an index, the current device's."""
    return torch._utils._get_device_index(device, optional=True)
