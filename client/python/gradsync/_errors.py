"""The exceptions that gradsync raises, and the `Finding` that they carry.

Pickles of these classes name this module, so the module must keep its name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradsync._base import launch_environment


@dataclass(frozen=True)
class Finding:
    """A problem that the coordinator has diagnosed in the job."""

    kind: str
    """The kind of problem, such as `stall` or `non-finite`."""
    severity: str
    """`note`, `warning`, or `error` if the finding stops the job."""
    summary: str
    ranks: tuple[int, ...]
    """The ranks that the finding singles out."""
    parameters: tuple[str, ...]
    """The names of the parameters concerned, if any."""
    text: str
    """The full report, of which `summary` is the headline."""
    job: str = ""
    """The job's name."""
    step: int = 0
    """How many steps the job had taken when this was found."""


class GradsyncError(RuntimeError):
    """The base of gradsync's errors."""


class CoordinatorError(GradsyncError):
    """The coordinator could not be started, or refused this rank."""


class UnsupportedError(GradsyncError):
    """The script uses something for which gradsync cannot promise the right gradients."""


class UnevenInputsError(GradsyncError):
    """A rank ran out of data inside `join(throw_on_early_termination=True)`."""


class JobStoppedError(GradsyncError):
    """The coordinator stopped the job. Raised on every rank; the message has the full report."""

    def __init__(self, message: str, finding: Finding, weights_trusted: bool = False) -> None:
        super().__init__(message)
        self.finding = finding
        self.weights_trusted = weights_trusted
        """Whether this rank's weights and optimizer state are fit to save and to train on from."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.finding, self.weights_trusted)


class ModelMismatchError(JobStoppedError):
    """Names, shapes or dtypes differ between ranks."""


class OperationMismatchError(JobStoppedError):
    """Ranks are at different operations, or wait for each other."""


class RankLeftError(JobStoppedError):
    """A rank finished or raised while others still need it."""


class RankDiedError(JobStoppedError):
    """A rank's process is gone."""


class RankSilentError(JobStoppedError):
    """A rank sends no heartbeats: it is frozen, or cut off from the network."""


class StallError(JobStoppedError):
    """A rank did not arrive in time, all ranks hang, or tensors could not be moved."""


class MissingGradientError(JobStoppedError):
    """A parameter had no gradient, and the policy for `missing-gradient` is `stop`."""


class StragglerError(JobStoppedError):
    """A rank is persistently slow, and the policy for `straggler` is `stop`."""


class NonFiniteError(JobStoppedError):
    """A gradient that held NaN or infinity has reached an optimizer."""


class ReplicaDriftError(JobStoppedError):
    """The ranks' parameters are no longer equal."""


class BadDeviceError(JobStoppedError):
    """A rank lacks the GPU that it asked for, or shares a GPU, which NCCL refuses."""


class LateGradientError(JobStoppedError):
    """With `gradient_as_bucket_view`, a gradient changed after it had been sent."""


class AbortedError(JobStoppedError):
    """An operator stopped the job, with `gradsyncctl abort`."""


_BY_KIND = {
    "model-mismatch": ModelMismatchError,
    "operation-mismatch": OperationMismatchError,
    "rank-left": RankLeftError,
    "rank-died": RankDiedError,
    "rank-silent": RankSilentError,
    "stall": StallError,
    "missing-gradient": MissingGradientError,
    "straggler": StragglerError,
    "non-finite": NonFiniteError,
    "replica-drift": ReplicaDriftError,
    "bad-device": BadDeviceError,
    "late-gradient": LateGradientError,
    "aborted": AbortedError,
}
_BY_CODE = {
    "ALREADY_EXISTS": CoordinatorError,
    "INVALID_ARGUMENT": ValueError,
    "OUT_OF_RANGE": UnevenInputsError,
    "RESOURCE_EXHAUSTED": CoordinatorError,
    "UNAUTHENTICATED": CoordinatorError,
    "UNAVAILABLE": CoordinatorError,
    "UNIMPLEMENTED": UnsupportedError,
}


weight_judges: list[Callable[[Any], bool]] = []
"""Each is called with the `native.Finding` of a stop whose error is about to be raised. It returns
whether this rank's updates have all been completed, from valid gradients."""


def describe_trust(weights_trusted: bool) -> str:
    verb = "can" if weights_trusted else "cannot"
    return f"This rank's weights and optimizer state {verb} be trusted."


def finding_from(found: Any) -> Finding:
    """Converts a `native.Finding` into the public class, which can be pickled."""
    ranks, parameters = tuple(found.ranks), tuple(found.parameters)
    return Finding(
        found.kind,
        found.severity,
        found.summary,
        ranks,
        parameters,
        found.text,
        found.job,
        found.step,
    )


def from_status(code: str, message: str, found: Any) -> Exception:
    """Returns the exception for a failed call of the native module, which calls this by name.

    `code` is the name of an Abseil status code. `found` is the `native.Finding` that stopped the
    job, or None if the call failed for another reason.
    """
    if found is None:
        error: Exception = _BY_CODE.get(code, GradsyncError)(message)
        return error
    # The script may catch this error to save its work, and the launcher must not interrupt that.
    launch_environment.note_handling_stop(True)
    is_trusted = all(judge(found) for judge in weight_judges) and not found.spoils_weights
    kind = _BY_KIND.get(found.kind, JobStoppedError)
    return kind(f"{message}\n{describe_trust(is_trusted)}", finding_from(found), is_trusted)
