"""Notices a backward whose loss was scaled for mixed precision.

Under loss scaling, gradients overflow now and then by design, and the scaler skips those steps. So
an infinite gradient in such a backward is no reason for a finding.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from gradsync._base.imports import when_imported
from gradsync._compat import torch_private as private
from gradsync._compat.c10d_calls import tensors_in

_MIN_SCALE = 1024
# A script's own scaler reduces its scale at each overflow, and may go below _MIN_SCALE. So a factor
# also counts as a scale if it is at most this many times smaller than the last scale seen.
_MAX_BACKOFF = 4
_last_scale = math.inf
# Grows whenever a backward reaches a loss that one of PyTorch's scalers has scaled.
_scaled_losses_reached = 0


@functools.cache
def install() -> None:
    """Patches PyTorch's scalers, so that a backward from a scaled loss is marked as scaled."""
    _patch(torch.amp.GradScaler)
    # FSDP1's subclass does not call the method that it overrides.
    when_imported(
        "torch.distributed.fsdp.sharded_grad_scaler",
        lambda module: _patch(module.ShardedGradScaler),
    )


def _patch(scaler: Any) -> None:
    scale = scaler.scale

    @functools.wraps(scale)
    def scale_and_mark(self: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        if self.is_enabled():
            _mark(scaled)
        return scaled

    scaler.scale = scale_and_mark


@private.never_compiled
def _mark(scaled: object) -> None:
    for tensor in tensors_in(scaled):
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(_note_scaled_backward)


@private.never_compiled
def _note_scaled_backward(_: object) -> None:
    global _scaled_losses_reached
    _scaled_losses_reached += 1


def _losses(roots: tuple[Any, ...]) -> list[Tensor]:
    return [root for root in roots if isinstance(root, Tensor) and root.numel() == 1]


def _is_scaled_by_hand(roots: tuple[Any, ...]) -> bool:
    """Whether the script scaled one of the losses among a backward's `roots` without GradScaler.

    The sign of that is a loss whose last operation multiplied it by a large power of two.
    """
    global _last_scale
    for factor in filter(None, map(private.last_factor, _losses(roots))):
        least = min(_MIN_SCALE, _last_scale / _MAX_BACKOFF)
        if factor >= least and math.frexp(factor)[0] == 0.5:
            _last_scale = factor
            return True
    return False


class LossScaling:
    """Made just before a backward from `roots`, to learn whether its loss is scaled."""

    def __init__(self, roots: tuple[Any, ...]) -> None:
        self._roots, self._reached_before = roots, _scaled_losses_reached
        self._by_hand = _is_scaled_by_hand(roots)

    def explains_overflow(self, is_known_scaled: bool = False) -> bool:
        """After the backward: whether the loss was scaled, and was not NaN itself.

        A loss on a GPU is not examined, because reading it would wait for the GPU.
        """
        is_scaled = (
            is_known_scaled or self._by_hand or _scaled_losses_reached > self._reached_before
        )
        return is_scaled and not any(loss.is_cpu and loss.isnan() for loss in _losses(self._roots))
