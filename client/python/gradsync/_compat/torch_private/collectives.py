"""Intercepts `torch.distributed` calls, and the `Work` handles of those that are asynchronous."""

import functools
import threading
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
import torch.distributed as dist

from gradsync._compat.torch_private.patching import never_compiled, surround_method

_C: Any = torch._C


class _Thread(threading.local):
    is_unseen = False


_thread = _Thread()
plain_wait = dist.Work.wait
"""`Work.wait` as it is without `surround_wait`."""


def call_unseen(method: Callable[..., dist.Work], *args: Any) -> dist.Work:
    """Calls a method of a process group, past the hook of `intercept_collectives`."""
    _thread.is_unseen = True
    try:
        return method(*args)
    finally:
        _thread.is_unseen = False


def unseen_all_reduce(
    group: dist.ProcessGroup, device: torch.device, operation: dist.ReduceOp.RedOpType
) -> Callable[[torch.Tensor], dist.Work]:
    """Returns a function that starts an all-reduce as `call_unseen` would, but sooner.

    It enters the dispatcher below the hook, which saves converting the arguments to Python and
    back. The group's own hooks and the flight recorder lie further down, and still see the call.
    """
    # A subclass may have its own `allreduce`, and PyTorch 2.11 cannot box a reduction.
    if type(group) is not dist.ProcessGroup or not hasattr(dist.ReduceOp, "boxed"):
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(operation)
        return lambda tensor: call_unseen(group.allreduce, [tensor], options)
    keys = _C.DispatchKeySet(getattr(_C.DispatchKey, device.type.upper()))
    redispatch = functools.partial(torch.ops.c10d.allreduce_.default.redispatch, keys)
    boxed_group, boxed_operation = group.boxed(), dist.ReduceOp(operation).boxed()
    unbox = dist.Work.unbox
    return lambda tensor: unbox(redispatch([tensor], boxed_group, boxed_operation, None)[1])


def intercept_collectives(
    around: Callable[
        [str, dist.ProcessGroup, dict[str, Any], Callable[[dict[str, Any]], Any]], Any
    ],
    resolves_views: Container[str],
) -> object:
    """Sends each collective through `around(operator_name, group, arguments, run)`.

    This registers kernels in PyTorch's dispatcher, so it also sees the calls of native code. They
    stay registered for as long as the caller keeps the returned object.

    `around` must call `run(arguments)`. Arguments at their default value may be absent. For the
    operators named in `resolves_views`, `around` gets lazily conjugated or negated tensors as they
    are, and must resolve them itself.
    """
    library = torch.library.Library("c10d", "IMPL")
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

    def intercept(name: str, operator: Any, names: list[str]) -> None:
        @never_compiled
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if _thread.is_unseen:
                return operator.redispatch(keys & below, *args, **kwargs)

            def run(arguments: dict[str, Any]) -> Any:
                return operator.redispatch(keys & below, **arguments)

            arguments = dict(zip(names, args, strict=False), **kwargs)
            # Meta tensors have no data, so such a call communicates with no other rank.
            if keys.has(_C.DispatchKey.Meta):
                return run(arguments)
            return around(name, dist.ProcessGroup.unbox(arguments["process_group"]), arguments, run)

        library.impl(name, kernel, "BackendSelect", with_keyset=True)
        # PyTorch's fallback would pass on a resolved copy of a conjugated or negated view, and the
        # result written to that copy would be lost.
        for view in ("Conjugate", "Negative") if name in resolves_views else ():
            library.impl(name, torch.library.fallthrough_kernel, view)

    for qualified in _C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d" and "." not in name:
            operator = getattr(torch.ops.c10d, name).default
            names = [argument.name for argument in operator._schema.arguments]
            if "process_group" in names:
                intercept(name, operator, names)
    return library


def intercept_functional_waits(around: Callable[[Any, Callable[[], Any]], Any]) -> object:
    """Sends each wait for functional collectives, which DTensors use, through `around`.

    That gets the awaited tensor or list of tensors, and a function that it must call. The caller
    must keep the returned object.
    """
    library = torch.library.Library("_c10d_functional", "IMPL")
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

    def intercept(name: str, operator: Any) -> None:
        @never_compiled
        def kernel(keys: Any, awaited: Any) -> Any:
            wait = functools.partial(operator.redispatch, keys & below, awaited)
            return wait() if keys.has(_C.DispatchKey.Meta) else around(awaited, wait)

        library.impl(name, kernel, "BackendSelect", with_keyset=True)

    for name in ("wait_tensor", "wait_tensors"):
        if hasattr(torch.ops._c10d_functional, name):
            intercept(name, getattr(torch.ops._c10d_functional, name).default)
    return library


def surround_coalescing(
    start: Callable[[dist.ProcessGroup, torch.device, Callable[[], Any]], None],
    end: Callable[[dist.ProcessGroup, torch.device, Callable[[], Any]], Any],
) -> None:
    """Reports the blocks in which a backend may collect calls, to run them together at the end.

    Such a block begins through `start(group, device, run)`, and ends through `end` likewise.
    """
    group_type: Any = dist.ProcessGroup
    start_coalescing, end_coalescing = group_type._start_coalescing, group_type._end_coalescing

    @never_compiled
    def surrounded_start(group: dist.ProcessGroup, device_type: torch.device) -> None:
        start(group, device_type, lambda: start_coalescing(group, device_type))

    @never_compiled
    def surrounded_end(group: dist.ProcessGroup, device_type: torch.device) -> Any:
        return end(group, device_type, lambda: end_coalescing(group, device_type))

    group_type._start_coalescing, group_type._end_coalescing = surrounded_start, surrounded_end


def work_in(returned: Any) -> dist.Work | None:
    """Returns the `Work` handle in the result of a c10d operator, if there is one."""
    boxed = returned[-1] if isinstance(returned, tuple) else returned
    return None if boxed is None else dist.Work.unbox(boxed)


def is_future(value: object) -> bool:
    return isinstance(value, _C.Future)


def surround_wait(around: Callable[[dist.Work, Callable[[], bool], bool], bool]) -> None:
    """Sends each `Work.wait` from Python through `around(work, wait, has_own_timeout)`."""

    @never_compiled
    def surrounded(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        return around(work, lambda: plain_wait(work, *args, **kwargs), bool(args or kwargs))

    dist.Work.wait = surrounded  # type: ignore[method-assign,assignment]


def on_completion_seen(callback: Callable[[dist.Work], None]) -> None:
    """Calls `callback(work)` just before `Work.is_completed` returns true to Python code."""

    @never_compiled
    def around(work: dist.Work, is_completed: Callable[[], bool]) -> bool:
        if completed := is_completed():
            callback(work)
        return completed

    surround_method(dist.Work, "is_completed", around)


def substitute_futures(futures: Mapping[dist.Work, Any]) -> None:
    """Makes `Work.get_future` return `futures[work]` to Python code, for any work in `futures`."""
    get_future = dist.Work.get_future

    @never_compiled
    def substituted(work: dist.Work) -> Any:
        return futures[work] if work in futures else get_future(work)

    dist.Work.get_future = substituted  # type: ignore[method-assign,assignment]
