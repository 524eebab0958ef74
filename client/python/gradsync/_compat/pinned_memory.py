"""Pins memory that PyTorch did not allocate, so that a copy from a GPU into it is asynchronous."""

import weakref
from contextlib import suppress

import torch
from torch import Tensor

_PORTABLE = 1


class Pinned:
    """Keeps `memory` pinned for as long as this object lives.

    If the driver refuses, copies into the memory are still right, but make the host wait.
    """

    def __init__(self, memory: Tensor) -> None:
        if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)):
            # CUDA keeps the error for the next kernel launch to report.
            with suppress(RuntimeError):
                torch.ones(1, device="cuda").add_(1)
        else:
            weakref.finalize(self, _unpin, memory).atexit = False


def _unpin(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
