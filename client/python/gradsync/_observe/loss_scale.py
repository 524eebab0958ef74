"""Notices loss scaling, under which gradients overflow as a matter of routine."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from gradsync._compat import torch_private as private
from gradsync._compat.c10d_calls import tensors_in

_MIN_SCALE = 1024
# A script's own scaler halves its scale at each overflow, and may so go below the least.
_MAX_BACKOFF = 4
_last_scale = math.inf


@functools.cache
def install() -> None:
    scale = torch.amp.GradScaler.scale

    @functools.wraps(scale)
    def scale_and_mark(self: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        if self.is_enabled():
            _mark(scaled)
        return scaled

    torch.amp.GradScaler.scale = scale_and_mark  # type: ignore[method-assign]


@private.never_compiled
def _mark(scaled: object) -> None:
    for tensor in tensors_in(scaled):
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(_note_scaled_backward)


@private.never_compiled
def _note_scaled_backward(_: object) -> None:
    if (backward := private.engine_context()) is not None:
        backward.is_scaled = True


def _losses(roots: tuple[Any, ...]) -> list[Tensor]:
    return [root for root in roots if isinstance(root, Tensor) and root.numel() == 1]


def is_scaled_by_hand(roots: tuple[Any, ...]) -> bool:
    """A script's own scaler shows as a last multiplication by a large power of two."""
    global _last_scale
    for factor in filter(None, map(private.last_factor, _losses(roots))):
        least = min(_MIN_SCALE, _last_scale / _MAX_BACKOFF)
        if factor >= least and math.frexp(factor)[0] == 0.5:
            _last_scale = factor
            return True
    return False


def has_nan_loss(roots: tuple[Any, ...]) -> bool:
    """No scale explains that. A loss on a GPU is not looked at."""
    return any(loss.is_cpu and loss.isnan() for loss in _losses(roots))
