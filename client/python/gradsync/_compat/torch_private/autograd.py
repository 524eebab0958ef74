"""The autograd engine: seeing each backward, and passing a value to the threads that run it.

That value is the engine context. It is kept in PyTorch's thread-local state, which the engine
copies to its own threads, so a hook can tell which backward it belongs to.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradsync._compat.torch_private.patching import never_compiled

_C: Any = torch._C


_TLS_KEY = "gradsync"
engine_context_or_error = functools.partial(_C._get_obj_in_tls, _TLS_KEY)
"""Like `engine_context`, but raises if none was set. Calling it runs no Python frame."""


def engine_context() -> Any:
    """Returns the value given to `set_engine_context`, or None."""
    return _C._get_obj_in_tls(_TLS_KEY) if _C._is_key_in_tls(_TLS_KEY) else None


@functools.cache
def _stash_steals_reference() -> bool:
    """Whether `_stash_obj_in_tls` keeps its argument without counting the reference, as in 2.11."""
    probe = object()
    # The extra reference keeps a PyTorch that steals one from freeing the probe too early.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))
    before = sys.getrefcount(probe)
    _C._stash_obj_in_tls(_TLS_KEY, probe)
    return sys.getrefcount(probe) == before


def set_engine_context(value: object) -> None:
    """Sets the engine context of this thread, and of the backwards that it starts."""
    if _stash_steals_reference():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    elif value is None and hasattr(_C, "_remove_obj_from_tls"):
        _C._remove_obj_from_tls(_TLS_KEY)
        return
    _C._stash_obj_in_tls(_TLS_KEY, value)


@contextmanager
def outside_engine_context() -> Iterator[None]:
    """Clears the engine context for the length of the block."""
    outer = engine_context()
    set_engine_context(None)
    try:
        yield
    finally:
        set_engine_context(outer)


def in_backward() -> bool:
    """Whether the autograd engine is running a backward on this thread."""
    return bool(_C._current_graph_task_id() != -1)


def current_node() -> Any:
    """The node that the engine is running on this thread. None in a backward's final callbacks."""
    return _C._current_autograd_node()


def surround_backward(
    around: Callable[[Callable[[], Any], bool, tuple[Any, ...], tuple[Any, ...]], Any],
) -> None:
    """Sends every run of the engine through `around(run, accumulates, roots, inputs)`.

    `accumulates` is true for `backward()` and false for `autograd.grad`. `roots` are the tensors
    that are differentiated, and `inputs` is the caller's argument of that name, or empty.
    """
    variable: Any = torch.autograd.Variable
    engine = variable._execution_engine
    names = ["tensors", "grad_tensors", "keep_graph", "create_graph", "inputs"]
    names += ["allow_unreachable", "accumulate_grad"]

    class Engine(_C._ImperativeEngine):  # type: ignore[misc]
        @never_compiled
        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False), **kwargs)
            run = functools.partial(engine.run_backward, *args, **kwargs)
            accumulates, inputs = given.get("accumulate_grad", False), given.get("inputs") or ()
            return around(run, accumulates, given.get("tensors") or (), inputs)

    variable._execution_engine = Engine()


def last_factor(tensor: Tensor) -> float | None:
    """If `tensor` was computed as `x * c`, for a constant scalar `c` on the CPU, returns `c`."""
    node: Any = tensor.grad_fn
    if type(node).__name__ != "MulBackward0" or node.next_functions[1][0] is not None:
        return None
    saved = node._raw_saved_other
    # A tensor that was saved through hooks, as checkpointing does, must not be unpacked here. That
    # could recompute the tensor, or take it away from the backward that needs it.
    factor = saved.data if saved.unpack_hook is None else None
    if factor is None or not factor.is_cpu or factor.numel() != 1 or factor.is_complex():
        return None
    return float(factor)
