"""A DistributedDataParallel that trains with exactly the right gradients, or says why not.

The names listed here are the public surface. Modules that start with an underscore are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradsync._base.settings import is_disabled as _is_disabled
from gradsync._errors import (
    AbortedError,
    BadDeviceError,
    CoordinatorError,
    Finding,
    GradsyncError,
    JobStoppedError,
    LateGradientError,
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
from gradsync._launch.install import install
from gradsync._recover.resumable import Resumable
from gradsync._session.callbacks import on_finding
from gradsync._session.stats import stats

if TYPE_CHECKING:
    from gradsync._ddp.wrapper import DistributedDataParallel
    from gradsync._gather.api import gather

__all__ = [
    "AbortedError",
    "BadDeviceError",
    "CoordinatorError",
    "DistributedDataParallel",
    "Finding",
    "GradsyncError",
    "JobStoppedError",
    "LateGradientError",
    "MissingGradientError",
    "ModelMismatchError",
    "NonFiniteError",
    "OperationMismatchError",
    "RankDiedError",
    "RankLeftError",
    "RankSilentError",
    "ReplicaDriftError",
    "Resumable",
    "StallError",
    "StragglerError",
    "UnevenInputsError",
    "UnsupportedError",
    "gather",
    "install",
    "on_finding",
    "stats",
]


def __getattr__(name: str) -> Any:
    """Imports the names that need PyTorch on first use, so that `import gradsync` stays fast."""
    if name == "gather":
        return import_module("gradsync._gather.api").gather
    if name != "DistributedDataParallel":
        raise AttributeError(f"module 'gradsync' has no attribute {name!r}")
    # Under `gradsync run`, importing PyTorch imports the wrapper. Importing the wrapper first would
    # therefore be a circular import.
    torch = import_module("torch")
    if _is_disabled():
        return torch.nn.parallel.DistributedDataParallel
    return import_module("gradsync._ddp.wrapper").DistributedDataParallel
