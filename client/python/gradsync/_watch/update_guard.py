"""Keeps an optimizer on the CPU from leaving NaN or infinity in the weights."""

import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._compat.torch_private.sharding import local_part
from gradsync._watch import measures

Stop = Callable[[Tensor, native.UpdateOutcome], NoReturn]
"""Stops the job because of a parameter's gradient."""

# For an optimizer that may skip or clean non-finite gradients itself: how to stop the job, and each
# parameter with a copy of its value. If the optimizer spoils the weights after all, they are
# restored from the copies.
_saved: MutableMapping[Optimizer, tuple[Stop, list[tuple[Tensor, Tensor]]]]
_saved = weakref.WeakKeyDictionary()


def _updated_by(optimizer: Optimizer) -> Iterator[tuple[Tensor, Tensor]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (numbers := measures.numbers_of(parameter.grad)) is not None and numbers.is_cpu:
                yield parameter, numbers


def _never_skips_update(optimizer: Optimizer) -> bool:
    """True only for PyTorch's own plain optimizers. Others may skip or clean inside `step`."""
    is_pytorchs = type(optimizer).step.__module__.startswith("torch.")
    is_plain = not isinstance(optimizer, (torch.optim.LBFGS, torch.optim.Rprop))
    return is_pytorchs and is_plain and not private.has_scripts_step_hooks(optimizer)


def skips_by_itself(optimizer: Optimizer) -> bool:
    """GradScaler sets `found_inf` on a fused optimizer, which then skips a non-finite step."""
    return getattr(optimizer, "found_inf", None) is not None


def before_update(optimizer: Optimizer, stop: Stop) -> None:
    """Stops the job if `optimizer` is certain to apply a non-finite gradient next."""
    if optimizer in _saved or skips_by_itself(optimizer):
        return
    updated = list(_updated_by(optimizer))
    spoiled = next((p for p, numbers in updated if not measures.is_finite_on_host(numbers)), None)
    if spoiled is None:
        return
    if _never_skips_update(optimizer):
        stop(spoiled, native.UpdateOutcome.PREVENTED)
    _saved[optimizer] = stop, [(p, local_part(p).detach().clone()) for p, _ in updated]


def forget_update(optimizer: Optimizer) -> None:
    _saved.pop(optimizer, None)


def after_update(optimizer: Optimizer) -> None:
    """If `optimizer` has spoiled the weights, restores them and stops the job."""
    if optimizer not in _saved:
        return
    stop, saved = _saved.pop(optimizer)
    spoiled = next(
        (p for p, was in saved if (was.isfinite() & ~local_part(p).isfinite()).any()), None
    )
    if spoiled is None:
        return
    for parameter, before in saved:
        local_part(parameter).data.copy_(before)
    stop(spoiled, native.UpdateOutcome.UNDONE)
