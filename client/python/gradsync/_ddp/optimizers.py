"""Hooks every optimizer's `step`.

That gives the optimizer phase, the learning rates for a drift finding, the check for non-finite
gradients, and the count of updates whose gradients no step has averaged.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._ddp import non_finite
from gradsync._ddp.parameter_set import ParameterSet
from gradsync._session import rank_session

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# Used as an ordered set of the optimizers that have stepped.
_stepped: "weakref.WeakKeyDictionary[Optimizer, None]" = weakref.WeakKeyDictionary()


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> _Arguments | None:
    return None if torch.compiler.is_compiling() else _begin(optimizer, args, kwargs)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _end(optimizer)


@private.never_compiled
def _begin(optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> _Arguments | None:
    """Returns new arguments for `step` if it has a closure. `args` begin with the optimizer.

    A closure computes the gradients inside `step`, so it is wrapped, to check them after it ran.
    """
    if private.in_backward():
        return None
    _stepped[optimizer] = None
    rank_session.enter(native.Phase.OPTIMIZER)
    non_finite.forget_update(optimizer)
    if callable(closure := kwargs.get("closure")):
        return args, {**kwargs, "closure": _checked(optimizer, closure)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _checked(optimizer, args[1]), *args[2:]), kwargs
    _before_update(optimizer)
    return None


def _before_update(optimizer: Optimizer) -> None:
    non_finite.before_update(optimizer)
    if (session := rank_session.current()) is not None:
        session.updates.updating.add(optimizer)


def _checked(optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    check = private.never_compiled(_before_update)

    @functools.wraps(closure)
    def run_and_check(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        check(optimizer)
        return loss

    return run_and_check


@private.never_compiled
def _end(optimizer: Optimizer) -> None:
    if private.in_backward():
        return
    rank_session.enter(native.Phase.OTHER)
    if (session := rank_session.current()) is not None:
        session.updates.mark()
        session.updates.updating.discard(optimizer)
    non_finite.after_update(optimizer)
    for each in ParameterSet.live():
        if each.local_updates.has_gradients:
            local = [t.parameter for t in each.owned if t.used and t.parameter.grad is not None]
            if _groups_holding(local, [optimizer]):
                each.note_local_update()


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def notice_unseen_update(parameter_set: ParameterSet) -> None:
    """Before a backward: finds out whether an earlier, local backward's gradients were applied.

    Where no optimizer has been seen to hold the parameters, the script updates them in some other
    way. Gradients that the script has cleared or changed then count as applied.
    """
    local = parameter_set.local_updates
    if not local.were_touched:
        return
    if not _groups_holding([tracked.parameter for tracked in parameter_set.owned], list(_stepped)):
        parameter_set.note_local_update()
    elif local.were_cleared:
        local.forget_gradients()


def _groups_holding(values: list[Tensor], optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    wanted = set(map(id, values))
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [group for group in groups if not wanted.isdisjoint(map(id, group["params"]))]


def learning_rates(values: list[Tensor]) -> list[float]:
    """The rates of the groups that hold any of `values`, but for rates that are on a GPU."""
    rates: list[Any] = [group.get("lr") for group in _groups_holding(values, list(_stepped))]
    return [float(rate) for rate in rates if isinstance(rate, float) or _is_cpu_scalar(rate)]


def _is_cpu_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.numel() == 1
