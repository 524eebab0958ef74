"""Follows optimizers' steps, for the phase that findings name and the learning rates."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradsync import _session
from gradsync import _torch_private as private
from gradsync._load import native

_stepped: "weakref.WeakKeyDictionary[Optimizer, None]" = weakref.WeakKeyDictionary()


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _enter(optimizer, native.Phase.OPTIMIZER)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _enter(optimizer, native.Phase.OTHER)


@private.never_compiled
def _enter(optimizer: Optimizer, phase: native.Phase) -> None:
    if not private.in_backward():
        _stepped[optimizer] = None
        _session.enter(phase)


@functools.cache
def follow_from_now_on() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def learning_rates(parameters: list[Tensor]) -> list[float]:
    """Of the groups that hold any of `parameters`. One that is on a GPU is left out."""
    wanted = set(map(id, parameters))
    rates: list[Any] = [
        group.get("lr")
        for optimizer in list(_stepped)
        for group in optimizer.param_groups
        if not wanted.isdisjoint(map(id, group["params"]))
    ]
    return [float(rate) for rate in rates if isinstance(rate, float) or _is_cpu_scalar(rate)]


def _is_cpu_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.numel() == 1
