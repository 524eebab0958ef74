"""Stops a job before NaN or infinity in a gradient spoils the weights, or as soon as it has.

On the CPU, a step tells every rank whether any rank's gradients were not finite. Only after such a
step are the gradients checked again, as the optimizer is about to apply them. So a script that
skips or cleans the step goes on. On a GPU the host learns of such a step only when the optimizer's
kernels are already queued, so there the weights are checked before a later forward or backward.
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

# For an optimizer that may skip or clean non-finite gradients itself: each parameter, and a copy of
# its value. If the optimizer spoils the weights after all, they are restored from the copies.
_before_step: MutableMapping[Optimizer, list[tuple[Tensor, Tensor]]] = weakref.WeakKeyDictionary()
# For a GPU model with a communication hook: each step's number, a flag that says whether its
# averages were finite, and the event after which the host may read that flag.
_hook_results: MutableMapping[ParameterSet, deque[tuple[int, Tensor, torch.cuda.Event]]]
_hook_results = weakref.WeakKeyDictionary()


def _is_guarded(parameter_set: ParameterSet) -> bool:
    reducer = parameter_set.reducer
    return reducer is not None and parameter_set.is_open and reducer.non_finite.guards_updates


def _suspects() -> list[ParameterSet]:
    """The CPU models whose present gradients are not known to be finite."""
    return [
        each
        for each in ParameterSet.live()
        if each.reducer is not None and each.device.type == "cpu" and _is_guarded(each)
        if each.reducer.non_finite.suspect_step() is not None
        or each.comm_hook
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


def _never_skips_update(optimizer: Optimizer) -> bool:
    """True only for PyTorch's own plain optimizers. Others may skip or clean inside `step`."""
    is_pytorchs = type(optimizer).step.__module__.startswith("torch.")
    is_plain = not isinstance(optimizer, (torch.optim.LBFGS, torch.optim.Rprop))
    return is_pytorchs and is_plain and not private.has_scripts_step_hooks(optimizer)


def before_update(optimizer: Optimizer) -> None:
    """Stops the job if `optimizer` is certain to apply a non-finite gradient next."""
    if optimizer in _before_step or not (suspects := _suspects()):
        return
    # GradScaler sets `found_inf` on a fused optimizer, which then skips such a step by itself.
    if getattr(optimizer, "found_inf", None) is not None:
        return
    spoiled = next((p for p, gradient in _updated_by(optimizer) if not _is_finite(gradient)), None)
    if spoiled is None:
        return
    if _never_skips_update(optimizer):
        _stop(suspects, spoiled, native.UpdateOutcome.PREVENTED)
    _before_step[optimizer] = [(p, p.detach().clone()) for p, _ in _updated_by(optimizer)]


def forget_update(optimizer: Optimizer) -> None:
    _before_step.pop(optimizer, None)


def after_update(optimizer: Optimizer) -> None:
    """If `optimizer` has spoiled the weights, restores them and stops the job."""
    saved = _before_step.pop(optimizer, [])
    spoiled = next((p for p, before in saved if (before.isfinite() & ~p.isfinite()).any()), None)
    if spoiled is None:
        return
    for parameter, before in saved:
        parameter.data.copy_(before)
    guarded = _suspects() or list(filter(_is_guarded, ParameterSet.live()))
    _stop(guarded, spoiled, native.UpdateOutcome.UNDONE)


def note_hook_results(parameter_set: ParameterSet, averages: Iterable[Tensor]) -> None:
    """Queues a check of a hook's averages on a GPU. The check in packing never sees them."""
    if parameter_set.device.type == "cuda" and parameter_set.reducer and _is_guarded(parameter_set):
        norm = torch.nn.utils.get_total_norm(list(averages))
        is_finite = norm.isfinite().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(parameter_set.device).record_event()
        pending = _hook_results.setdefault(parameter_set, deque())
        pending.append((parameter_set.reducer.steps - 1, is_finite, copied))


def check_weights(parameter_set: ParameterSet) -> None:
    """Stops the job if a step with non-finite gradients has spoiled the weights.

    This catches the updates that `before_update` cannot: on a GPU, compiled, or written by hand.
    """
    if (reducer := parameter_set.reducer) is None:
        return
    pending = _hook_results.get(parameter_set) if parameter_set.comm_hook else None
    while pending and pending[0][2].query():
        step, is_finite, _ = pending.popleft()
        if not is_finite:
            reducer.non_finite.note_suspect(step)
    if reducer.non_finite.suspect_step() is None or not _is_guarded(parameter_set):
        return
    for tracked in parameter_set.tracked:
        weight = tracked.parameter.detach()
        if tracked.parameter.requires_grad and weight.untyped_storage().nbytes():
            numbers = torch.view_as_real(weight.resolve_conj()) if weight.is_complex() else weight
            if not (numbers < torch.inf).all():  # Minus infinity is common, in masks.
                _stop([parameter_set], tracked.parameter, native.UpdateOutcome.APPLIED)
    if parameter_set.device.type != "cpu":
        reducer.non_finite.forget_suspect()


def _stop(sets: list[ParameterSet], parameter: Tensor, outcome: native.UpdateOutcome) -> NoReturn:
    named = (
        (each, name)
        for each in sets
        for name, tracked in zip(each.names, each.tracked, strict=True)
        if tracked.parameter is parameter
    )
    holder, name = next(named, (sets[0], ""))
    assert holder.reducer is not None
    holder.reducer.non_finite.stop_for_update(name, outcome)
