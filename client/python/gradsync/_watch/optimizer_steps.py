"""Hooks every optimizer's `step`, to time that phase and to tell listeners of each update."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._session import rank_session
from gradsync._watch import update_guard

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

before_update: list[Callable[[Optimizer], None]] = []
"""Each is called once the optimizer has its gradients, which is after each run of a closure."""
after_update: list[Callable[[Optimizer], None]] = []


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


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
    rank_session.enter(native.Phase.OPTIMIZER)
    update_guard.forget_update(optimizer)
    if callable(closure := kwargs.get("closure")):
        return args, {**kwargs, "closure": _checked(optimizer, closure)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _checked(optimizer, args[1]), *args[2:]), kwargs
    _before_update(optimizer)
    return None


def _before_update(optimizer: Optimizer) -> None:
    for listener in before_update:
        listener(optimizer)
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
    update_guard.after_update(optimizer)
    for listener in after_update:
        listener(optimizer)
