"""Counts how often a model is updated with gradients that were never averaged across ranks.

A backward is local if it ran under `no_sync`, or if it bypassed the wrapper because its forward
called the inner module directly. Applying its gradients makes the ranks' models differ, so these
counts help to explain a `replica-drift` finding.
"""

from torch import Tensor

from gradsync._compat import torch_private as private


class _Sample:
    """One gradient of a model as it is now, by which to notice that the script has changed them."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self._state = private.state_of(parameter.grad)

    @property
    def is_unchanged(self) -> bool:
        return private.state_of(self.parameter.grad) == self._state


class LocalUpdates:
    """The local updates of one parameter set."""

    def __init__(self) -> None:
        self.unsynced = 0
        """The number of updates whose gradients all came from backwards under `no_sync`."""
        self.bypassed = 0
        """The number of updates with gradients from a backward that bypassed the wrapper."""
        self.bypass_site = ""
        """The user's line that ran the latest such backward."""
        self.bypassed_at_fingerprint = 0
        """The value of `bypassed` when a bypass last caused a fingerprint to be taken."""
        self._starts_from_average = False
        self._pending: _Sample | None = None
        # The user's line that ran the pending local backward, or None if that was under `no_sync`.
        self._pending_site: str | None = None
        self._average: _Sample | None = None

    @property
    def has_gradients(self) -> bool:
        """Whether a local backward's gradients have been neither averaged, applied nor dropped."""
        return self._pending is not None

    def note_step(self, parameter: Tensor) -> None:
        """Records a step that gave `parameter` an averaged gradient."""
        self._average = _Sample(parameter)

    def begin_backward(self) -> None:
        if self._average is not None:
            self._starts_from_average = self._average.is_unchanged
        elif self.were_touched:
            self._starts_from_average = False

    def note_backward(self, parameter: Tensor, bypass_site: str | None) -> None:
        """Records a local backward that gave `parameter` a gradient.

        `bypass_site` is None for a backward under `no_sync`.
        """
        if parameter.grad is not None:
            if bypass_site is not None or self._pending is None:
                self._pending_site = bypass_site
            self._pending, self._average = _Sample(parameter), None

    @property
    def spoil_average(self) -> bool:
        """Whether a backward under `no_sync` has added to the averages of the last step."""
        return (
            self._pending is not None and self._pending_site is None and self._starts_from_average
        )

    @property
    def were_cleared(self) -> bool:
        """Whether the script has set the local gradients to None."""
        return self._pending is not None and self._pending.parameter.grad is None

    @property
    def were_touched(self) -> bool:
        """Whether the script has cleared, zeroed or otherwise changed the local gradients."""
        return self._pending is not None and not self._pending.is_unchanged

    def forget_gradients(self) -> None:
        """Records that the local gradients were averaged or dropped, and not applied."""
        self._pending = None

    def note_update(self) -> bool:
        """Counts an update with the local gradients. Returns whether any bypassed the wrapper."""
        site = None if self._pending is None else self._pending_site
        self._pending, self._starts_from_average = None, False
        if site is None:
            self.unsynced += 1
            return False
        self.bypassed += 1
        self.bypass_site = site
        return True
