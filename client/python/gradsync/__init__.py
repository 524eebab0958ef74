"""A DistributedDataParallel that trains with exactly the right gradients, or says why not.

The names listed here are the public surface. Modules that start with an underscore are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradsync._callbacks import on_finding
from gradsync._errors import (
    BadDeviceError,
    CoordinatorError,
    Finding,
    GradsyncError,
    JobStoppedError,
    MissingGradientError,
    ModelMismatchError,
    NonFiniteError,
    OperationMismatchError,
    RankDiedError,
    RankLeftError,
    RankSilentError,
    ReplicaDriftError,
    StallError,
    StragglerError,
    UnevenInputsError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from gradsync._ddp import DistributedDataParallel

__all__ = [
    "BadDeviceError",
    "CoordinatorError",
    "DistributedDataParallel",
    "Finding",
    "GradsyncError",
    "JobStoppedError",
    "MissingGradientError",
    "ModelMismatchError",
    "NonFiniteError",
    "OperationMismatchError",
    "RankDiedError",
    "RankLeftError",
    "RankSilentError",
    "ReplicaDriftError",
    "StallError",
    "StragglerError",
    "UnevenInputsError",
    "UnsupportedError",
    "on_finding",
]


def __getattr__(name: str) -> Any:
    """Defers importing PyTorch, which the commands mostly do without."""
    if name != "DistributedDataParallel":
        raise AttributeError(f"module 'gradsync' has no attribute {name!r}")
    # PyTorch comes first, because under `gradsync run` importing it imports the wrapper.
    import_module("torch")
    return import_module("gradsync._ddp").DistributedDataParallel
