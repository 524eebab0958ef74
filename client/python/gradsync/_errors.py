"""The exceptions that gradsync raises."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finding:
    """Why the coordinator stopped a job."""

    kind: str
    summary: str
    ranks: tuple[int, ...]
    """The ranks that it singles out."""
    parameters: tuple[str, ...]


class GradsyncError(RuntimeError):
    """The base of gradsync's errors."""


class CoordinatorError(GradsyncError):
    """The coordinator could not be started or reached, was lost, or refused this rank."""


class UnsupportedError(GradsyncError):
    """The script uses something for which gradsync cannot promise the right gradients."""


class UnevenInputsError(GradsyncError):
    """A rank ran out of data inside `join(throw_on_early_termination=True)`."""


class JobStoppedError(GradsyncError):
    """The coordinator stopped the job. Raised on every rank; the message is the full report."""

    def __init__(self, message: str, finding: Finding) -> None:
        super().__init__(message)
        self.finding = finding

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.finding)


class ModelMismatchError(JobStoppedError):
    """Names, shapes or dtypes differ between ranks."""


class OperationMismatchError(JobStoppedError):
    """Ranks are at different operations."""


class RankLeftError(JobStoppedError):
    """A rank finished or raised while others still need it."""


class RankDiedError(JobStoppedError):
    """A rank's process is gone."""


class RankSilentError(JobStoppedError):
    """A rank is frozen or cut off."""


class StallError(JobStoppedError):
    """A rank did not arrive in time, or tensors could not be moved."""


_BY_KIND = {
    "model-mismatch": ModelMismatchError,
    "operation-mismatch": OperationMismatchError,
    "rank-left": RankLeftError,
    "rank-died": RankDiedError,
    "rank-silent": RankSilentError,
    "stall": StallError,
}
_BY_CODE = {
    "ALREADY_EXISTS": CoordinatorError,
    "INVALID_ARGUMENT": ValueError,
    "OUT_OF_RANGE": UnevenInputsError,
    "UNAVAILABLE": CoordinatorError,
    "UNIMPLEMENTED": UnsupportedError,
}


def from_status(code: str, message: str, found: Any) -> Exception:
    """The exception for a failed call of the native client, which may carry a finding."""
    if found is None:
        error: Exception = _BY_CODE.get(code, GradsyncError)(message)
        return error
    finding = Finding(found.kind, found.summary, tuple(found.ranks), tuple(found.parameters))
    return _BY_KIND.get(finding.kind, JobStoppedError)(message, finding)
