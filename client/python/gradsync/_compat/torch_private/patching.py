"""Helpers for putting gradsync's code around PyTorch's functions."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function, recursive: bool = True) -> _Function:
    """Keeps `torch.compile` from tracing `function` and, if `recursive`, whatever it calls."""
    return cast(_Function, torch._disable_dynamo(function, recursive=recursive))


def never_compiled_when_called_natively(function: _Function, recursive: bool = True) -> _Function:
    """Like `never_compiled`, at no cost for each call, for a function that no traced code calls.

    It would not keep `torch.compile` from tracing into the function from code that it compiles.
    """
    frames = cast(Any, torch._C)._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(
        actions.SKIP, actions.SKIP if recursive else actions.DEFAULT
    )
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def surround_method(owner: Any, name: str, around: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Patches the class `owner`, so that its method `name` goes through `around(self, call)`."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def surrounded(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(self, lambda: method(self, *args, **kwargs))

    setattr(owner, name, surrounded)
