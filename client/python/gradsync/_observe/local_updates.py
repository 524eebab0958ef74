"""Counts how often a model is updated with gradients that were never averaged across ranks.

A backward is local if it ran under `no_sync`, or if it bypassed the wrapper because its forward
called the inner module directly. Applying its gradients makes the ranks' models differ, so these
counts help to explain a `replica-drift` finding.
"""

import weakref
from dataclasses import dataclass

from torch import Tensor

from gradsync._compat import torch_private as private


@dataclass(frozen=True)
class _LocalBackward:
    """A local backward, with one of its gradients as a sample by which to notice changes."""

    bypass_site: str | None
    """The user's line that ran the backward, or None if the backward was under `no_sync`."""
    parameter: Tensor
    gradient: "weakref.ref[Tensor]"
    version: int
    """The gradient's version counter when the backward ended."""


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
        self._pending: _LocalBackward | None = None

    @property
    def has_gradients(self) -> bool:
        """Whether a local backward's gradients have been neither averaged, applied nor dropped."""
        return self._pending is not None

    def note_backward(self, parameter: Tensor, bypass_site: str | None) -> None:
        """Records a local backward that gave `parameter` a gradient.

        `bypass_site` is None for a backward under `no_sync`.
        """
        if (gradient := parameter.grad) is not None:
            if bypass_site is None and self._pending is not None:
                bypass_site = self._pending.bypass_site
            version = private.version_of(gradient)
            self._pending = _LocalBackward(bypass_site, parameter, weakref.ref(gradient), version)

    @property
    def were_cleared(self) -> bool:
        """Whether the script has set the local gradients to None."""
        return self._pending is not None and self._pending.parameter.grad is None

    @property
    def were_touched(self) -> bool:
        """Whether the script has cleared, zeroed or otherwise changed the local gradients."""
        if (pending := self._pending) is None:
            return False
        gradient = pending.parameter.grad
        if gradient is None or gradient is not pending.gradient():
            return True
        return private.version_of(gradient) != pending.version

    def forget_gradients(self) -> None:
        """Records that the local gradients were averaged or dropped, and not applied."""
        self._pending = None

    def note_update(self) -> bool:
        """Counts an update with the local gradients. Returns whether any bypassed the wrapper."""
        pending, self._pending = self._pending, None
        if pending is None or pending.bypass_site is None:
            self.unsynced += 1
            return False
        self.bypassed += 1
        self.bypass_site = pending.bypass_site
        return True
