"""Stops a job before NaN or infinity in a gradient spoils the weights, or as soon as it has.

On the CPU, a step tells every rank whether any rank's gradients were not finite. Only after such a
step are the gradients checked again, as the optimizer is about to apply them. So a script that
skips or cleans the step goes on. On a GPU the host learns of such a step only when the optimizer's
kernels are already queued, so there the weights are checked before a later forward or backward.
"""

import functools
import weakref
from collections.abc import Iterable, MutableMapping
from typing import NoReturn

from torch import Tensor
from torch.optim import Optimizer

from gradsync._base.load import native
from gradsync._ddp.parameter_set import ParameterSet
from gradsync._watch import measures, update_guard
from gradsync._watch.readback import ReadbackQueue

# For each GPU model with a communication hook, the checks of its averages that are under way.
_hook_results: MutableMapping[ParameterSet, ReadbackQueue] = weakref.WeakKeyDictionary()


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


def before_update(optimizer: Optimizer) -> None:
    """Guards the weights if `optimizer` may be about to apply a non-finite gradient."""
    if suspects := _suspects():
        update_guard.before_update(optimizer, functools.partial(_stop, suspects))


def note_hook_results(parameter_set: ParameterSet, averages: Iterable[Tensor]) -> None:
    """Queues a check of a hook's averages on a GPU. The check in packing never sees them."""
    reducer = parameter_set.reducer
    if parameter_set.device.type != "cuda" or reducer is None or not _is_guarded(parameter_set):
        return
    guard, step = reducer.non_finite, reducer.steps - 1
    _hook_results.setdefault(parameter_set, ReadbackQueue()).add(
        [measures.find_non_finite(list(averages))[1]],
        lambda are_finite: None if all(are_finite) else guard.note_suspect(step),
    )


def check_weights(parameter_set: ParameterSet) -> None:
    """Stops the job if a step with non-finite gradients has spoiled the weights.

    This catches the updates that `before_update` cannot: on a GPU, compiled, or written by hand.
    """
    if (reducer := parameter_set.reducer) is None:
        return
    if parameter_set.comm_hook and parameter_set in _hook_results:
        _hook_results[parameter_set].poll()
    if reducer.non_finite.suspect_step() is None or not _is_guarded(parameter_set):
        return
    for tracked in parameter_set.tracked:
        if tracked.parameter.requires_grad and measures.is_spoiled(tracked.parameter):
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
