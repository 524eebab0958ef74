"""Counts how often a model is updated with gradients that no step has averaged."""

import weakref
from dataclasses import dataclass

from torch import Tensor

from gradsync._compat import torch_private as private


@dataclass(frozen=True)
class _LocalBackward:
    """A backward that was not a step, and one of the gradients as that backward left it."""

    bypass_site: str | None
    parameter: Tensor
    gradient: "weakref.ref[Tensor]"
    version: int


class LocalUpdates:
    def __init__(self) -> None:
        self.unsynced = 0
        """Updates by gradients that were wholly under `no_sync`."""
        self.bypassed = 0
        """Updates by gradients of a backward that bypassed the wrapper."""
        self.bypass_site = ""
        """The line of the latest such backward."""
        self.bypassed_at_fingerprint = 0
        self._pending: _LocalBackward | None = None

    @property
    def has_gradients(self) -> bool:
        """Whether a local backward's gradients have been neither averaged, applied nor dropped."""
        return self._pending is not None

    def note_backward(self, parameter: Tensor, bypass_site: str | None) -> None:
        """`parameter` is one that the backward reached. Without a site, it was under `no_sync`."""
        if (gradient := parameter.grad) is not None:
            if bypass_site is None and self._pending is not None:
                bypass_site = self._pending.bypass_site
            version = private.version_of(gradient)
            self._pending = _LocalBackward(bypass_site, parameter, weakref.ref(gradient), version)

    @property
    def were_cleared(self) -> bool:
        return self._pending is not None and self._pending.parameter.grad is None

    @property
    def were_touched(self) -> bool:
        """Whether the script has cleared, zeroed or otherwise changed those gradients."""
        if (pending := self._pending) is None:
            return False
        gradient = pending.parameter.grad
        if gradient is None or gradient is not pending.gradient():
            return True
        return private.version_of(gradient) != pending.version

    def forget_gradients(self) -> None:
        self._pending = None

    def note_update(self) -> bool:
        """Those gradients have been applied. Returns whether any had bypassed the wrapper."""
        pending, self._pending = self._pending, None
        if pending is None or pending.bypass_site is None:
            self.unsynced += 1
            return False
        self.bypassed += 1
        self.bypass_site = pending.bypass_site
        return True
