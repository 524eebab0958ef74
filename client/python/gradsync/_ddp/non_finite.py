"""Stops a job before NaN or infinity in a gradient spoils the weights, or as soon as it has.

A step tells every CPU rank whether any rank's gradients were not finite. Only then are gradients
and weights looked at, so a script that skips or cleans such a step goes on. The host learns of a
GPU's gradients only once the GPU has got there, when the optimizer's kernels are already queued.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from typing import NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._ddp.parameter_set import ParameterSet

# For an optimizer that may deal with such gradients itself: its parameters and their values.
_before_step: MutableMapping[Optimizer, list[tuple[Tensor, Tensor]]] = weakref.WeakKeyDictionary()
# For a GPU model with a hook: each step's number, whether it was finite, and when that is known.
_hook_results: MutableMapping[ParameterSet, deque[tuple[int, Tensor, torch.cuda.Event]]]
_hook_results = weakref.WeakKeyDictionary()


def _is_guarded(parameters: ParameterSet) -> bool:
    reducer = parameters.reducer
    return reducer is not None and parameters.is_open and reducer.guards_updates


def _suspects() -> list[ParameterSet]:
    """The CPU models whose gradients no step has found to be finite."""
    return [
        each
        for each in ParameterSet.live()
        if each.reducer is not None and each.device.type == "cpu" and _is_guarded(each)
        if each.reducer.non_finite_step() is not None
        or each.hook
        or each.local_updates.has_gradients
    ]


def _updated_by(optimizer: Optimizer) -> Iterator[tuple[Tensor, Tensor]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is not None and gradient.is_cpu and private.is_plain(gradient):
                yield parameter, gradient


def _is_finite(gradient: Tensor) -> bool:
    values = gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()
    return bool(values.sum().isfinite() or values.isfinite().all())


def _applies_any_gradient(optimizer: Optimizer) -> bool:
    """Certain only of PyTorch's own plain optimizers. Others may skip or clean inside `step`."""
    is_pytorchs = type(optimizer).step.__module__.startswith("torch.")
    is_plain = not isinstance(optimizer, (torch.optim.LBFGS, torch.optim.Rprop))
    return is_pytorchs and is_plain and not private.has_scripts_step_hooks(optimizer)


def before_update(optimizer: Optimizer) -> None:
    """To be called when the gradients that `optimizer` is about to apply are in place."""
    if optimizer in _before_step or not (suspects := _suspects()):
        return
    if getattr(optimizer, "found_inf", None) is not None:  # GradScaler has a fused step skip.
        return
    spoiled = next((p for p, gradient in _updated_by(optimizer) if not _is_finite(gradient)), None)
    if spoiled is None:
        return
    if _applies_any_gradient(optimizer):
        _stop(suspects, spoiled, native.UpdateOutcome.PREVENTED)
    _before_step[optimizer] = [(p, p.detach().clone()) for p, _ in _updated_by(optimizer)]


def forget_update(optimizer: Optimizer) -> None:
    _before_step.pop(optimizer, None)


def after_update(optimizer: Optimizer) -> None:
    saved = _before_step.pop(optimizer, [])
    spoiled = next((p for p, before in saved if (before.isfinite() & ~p.isfinite()).any()), None)
    if spoiled is None:
        return
    for parameter, before in saved:
        parameter.data.copy_(before)
    guarded = _suspects() or list(filter(_is_guarded, ParameterSet.live()))
    _stop(guarded, spoiled, native.UpdateOutcome.UNDONE)


def note_hook_results(parameters: ParameterSet, averages: Iterable[Tensor]) -> None:
    """What a hook reduces on a GPU is never packed, and so has not been checked."""
    if parameters.device.type == "cuda" and parameters.reducer and _is_guarded(parameters):
        norm = torch.nn.utils.get_total_norm(list(averages))
        is_finite = norm.isfinite().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(parameters.device).record_event()
        pending = _hook_results.setdefault(parameters, deque())
        pending.append((parameters.reducer.steps - 1, is_finite, copied))


def check_weights(parameters: ParameterSet) -> None:
    """Catches what `before_update` cannot: a GPU's, a compiled or a hand-written update."""
    if (reducer := parameters.reducer) is None:
        return
    pending = _hook_results.get(parameters) if parameters.hook else None
    while pending and pending[0][2].query():
        step, is_finite, _ = pending.popleft()
        if not is_finite:
            reducer.note_non_finite_step(step)
    if reducer.non_finite_step() is None or not _is_guarded(parameters):
        return
    for tracked in parameters.tracked:
        weight = tracked.parameter.detach()
        if tracked.parameter.requires_grad and weight.untyped_storage().nbytes():
            numbers = torch.view_as_real(weight.resolve_conj()) if weight.is_complex() else weight
            if not (numbers < torch.inf).all():  # Minus infinity is common, in masks.
                _stop([parameters], tracked.parameter, native.UpdateOutcome.APPLIED)
    if parameters.device.type != "cpu":
        reducer.forget_non_finite_step()


def _stop(sets: list[ParameterSet], parameter: Tensor, outcome: native.UpdateOutcome) -> NoReturn:
    named = (
        (each, name)
        for each in sets
        for name, tracked in zip(each.names, each.tracked, strict=True)
        if tracked.parameter is parameter
    )
    holder, name = next(named, (sets[0], ""))
    assert holder.reducer is not None
    holder.reducer.stop_for_update(name, outcome)
