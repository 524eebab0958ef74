"""Notices loss scaling, under which gradients overflow as a matter of routine."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from gradsync import _torch_private as private

_LEAST_SCALE = 1024
_is_in_use = False


@functools.cache
def follow_from_now_on() -> None:
    scale = torch.amp.GradScaler.scale

    @functools.wraps(scale)
    def scale_and_note(self: torch.amp.GradScaler, outputs: Any) -> Any:
        global _is_in_use
        if not _is_in_use and self.is_enabled():
            _is_in_use = True
        return scale(self, outputs)

    torch.amp.GradScaler.scale = scale_and_note  # type: ignore[method-assign]


def excuses_overflow(roots: tuple[Any, ...]) -> bool:
    """Whether a backward from `roots` is scaled. No scale explains a loss that is NaN."""
    global _is_in_use
    losses = [root for root in roots if isinstance(root, Tensor) and root.numel() == 1]
    # A script's own scaler shows as a last multiplication by a large power of two.
    for factor in () if _is_in_use else filter(None, map(private.last_factor, losses)):
        _is_in_use |= factor >= _LEAST_SCALE and math.frexp(factor)[0] == 0.5
    return _is_in_use and not any(loss.is_cpu and loss.isnan() for loss in losses)
