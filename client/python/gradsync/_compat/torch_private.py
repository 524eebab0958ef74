"""Every use of PyTorch's private API. Importing this checks that all of it is there."""

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.hooks import RemovableHandle

from gradsync._errors import UnsupportedError

_OLDEST = (2, 11)
_DDP = "nn.parallel.DistributedDataParallel"
_C10D = "distributed.distributed_c10d"
_REQUIRED = f"""
    _disable_dynamo _utils._get_device_index autograd.Variable._execution_engine
    _C._ImperativeEngine _C._current_graph_task_id _C._disabled_torch_dispatch_impl _C.Future
    _C._get_obj_in_tls _C._is_key_in_tls _C._stash_obj_in_tls
    _C._dispatch_get_all_op_names _C._dispatch_keyset_full_after _C.DispatchKey.BackendSelect
    Tensor._cdata Tensor._post_accumulate_grad_hooks Tensor._version
    {_DDP}._inside_ddp_forward distributed.utils._to_kwargs
    {_C10D}._get_default_store {_C10D}._update_default_pg
    {_C10D}._new_process_group_helper {_C10D}._unregister_process_group {_C10D}.rendezvous
    distributed.ProcessGroup._start_coalescing distributed.ProcessGroup._end_coalescing
    utils.data.DataLoader._get_iterator utils.data.dataloader._BaseDataLoaderIter
    utils.data._utils.fetch._MapDatasetFetcher utils.data._utils.fetch._IterableDatasetFetcher
    distributed.ProcessGroup._device_types distributed.ProcessGroup._get_backend
    distributed.ProcessGroup.unbox distributed.Work.unbox
""".split()


def _require(root: object, prefix: str, names: list[str]) -> None:
    def has(name: str) -> bool:
        try:
            attrgetter(name)(root)
        except AttributeError:
            return False
        return True

    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST:
        problem = "is too old"
    elif not dist.is_available():
        problem = "was built without torch.distributed"
    elif missing := [f"{prefix}.{name}" for name in names if not has(name)]:
        problem = f"lacks {', '.join(missing)}"
    else:
        return
    raise UnsupportedError(
        f"gradsync cannot work with PyTorch {torch.__version__}, which {problem}. It is tested "
        "with 2.11 and 2.16. Install one of those or a newer gradsync, or set GRADSYNC_DISABLE=1."
    )


_require(torch, "torch", _REQUIRED)
distributed_c10d = dist.distributed_c10d

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C


def never_compiled(function: _Function, recursive: bool = True) -> _Function:
    """Keeps `torch.compile` from tracing `function` and, if `recursive`, whatever it calls."""
    return cast(_Function, torch._disable_dynamo(function, recursive=recursive))


# Autograd

_TLS_KEY = "gradsync"
engine_context_or_error = functools.partial(_C._get_obj_in_tls, _TLS_KEY)


def engine_context() -> Any:
    """What `set_engine_context` left. The engine carries it to the threads that run a backward."""
    return _C._get_obj_in_tls(_TLS_KEY) if _C._is_key_in_tls(_TLS_KEY) else None


@functools.cache
def _stashing_steals() -> bool:
    """Whether stashing takes over the caller's reference, as it does in PyTorch 2.11."""
    probe = object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))
    before = sys.getrefcount(probe)
    _C._stash_obj_in_tls(_TLS_KEY, probe)
    return sys.getrefcount(probe) == before


def set_engine_context(value: object) -> None:
    if _stashing_steals():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    elif value is None and hasattr(_C, "_remove_obj_from_tls"):
        _C._remove_obj_from_tls(_TLS_KEY)
        return
    _C._stash_obj_in_tls(_TLS_KEY, value)


@contextmanager
def outside_engine_context() -> Iterator[None]:
    outer = engine_context()
    set_engine_context(None)
    try:
        yield
    finally:
        set_engine_context(outer)


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def surround_backward(
    around: Callable[[Callable[[], Any], bool, tuple[Any, ...], tuple[Any, ...]], Any],
) -> None:
    """Sends every run of the engine through `around(run, accumulates, roots, inputs)`.

    `accumulates` is true for `backward()` and false for `autograd.grad`.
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
    """The number that `tensor` was last multiplied by, if that is how it was made."""
    node: Any = tensor.grad_fn
    if type(node).__name__ != "MulBackward0" or node.next_functions[1][0] is not None:
        return None
    saved = node._raw_saved_other
    # Unpacking a tensor that a hook saved could recompute it, or use it up.
    factor = saved.data if saved.unpack_hook is None else None
    if factor is None or not factor.is_cpu or factor.numel() != 1 or factor.is_complex():
        return None
    return float(factor)


def hook_first(parameter: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Calls `hook` when a gradient has been accumulated, before any other such hook."""
    handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
    hooks = parameter._post_accumulate_grad_hooks
    assert hooks is not None
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    # Attaches the table again, in case a conversion swapped the tensor under it.
    parameter._post_accumulate_grad_hooks = hooks
    return handle


# These run no Python frame.
hooks_of: Callable[[Tensor], object] = attrgetter("_post_accumulate_grad_hooks")
version_of: Callable[[Tensor], int] = attrgetter("_version")

IMPLEMENTATION = "_cdata"
"""An attribute that changes when a conversion swaps another tensor in."""


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's elements are simply in its memory, unlike a DTensor's."""
    return cast(object, type(tensor).__torch_dispatch__) is _C._disabled_torch_dispatch_impl


def is_local_shard(tensor: Tensor) -> bool:
    """Whether it stands in for a DTensor, and will leave its module at the next forward."""
    return hasattr(tensor, "_st_info")


def is_future(value: object) -> bool:
    return isinstance(value, _C.Future)


# Modules

MODULE_TABLES = "_parameters", "_modules"


def buffers(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, Tensor]]:
    """`named_buffers` with duplicates, for modules that have been listed already."""
    for prefix, module in modules:
        for name, buffer in module._buffers.items():
            if buffer is not None:
                yield (f"{prefix}.{name}" if prefix else name), buffer


def ignored_names(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def stream_of(ordinal: int) -> Callable[[], int]:
    """Gives a GPU's current stream, without running a Python frame."""
    return functools.partial(_C._cuda_getCurrentRawStream, ordinal)


def device_index(device: Any) -> int:
    return torch._utils._get_device_index(device, optional=True)


def move_inputs(inputs: Any, kwargs: Any, device: torch.device, aside: bool) -> tuple[Any, Any]:
    moved_inputs, moved_kwargs = dist.utils._to_kwargs(inputs, kwargs, device, aside)
    return (moved_inputs[0], moved_kwargs[0]) if moved_inputs else ((), {})


def inside_ddp_forward(wrapper: Any) -> AbstractContextManager[None]:
    """Makes `torch.compile` split its graphs at buckets, so that gradients arrive early."""
    return cast(AbstractContextManager[None], wrapper._inside_ddp_forward())


def is_in_join(wrapper: Any) -> bool:
    return bool(wrapper._join_config.enable)


def add_stock_attributes(wrapper: Any, bucket_cap_mb: float | None, caps: list[float]) -> None:
    """Those that DDP's inherited methods read, and that DDP needs to load a pickled wrapper."""
    config = getattr(nn.parallel.distributed, "_BucketCapacityConfig", None)
    if config is not None:
        wrapper._bucket_config = config.create(bucket_cap_mb, caps, False)
    vars(wrapper).update(
        _accum_grad_hooks=[],
        _comm_hooks=[],
        _ddp_sink_clone=True,
        _delay_all_reduce_all_params=False,
        _delay_all_reduce_params=[],
        _delay_grad_buffer=None,
        _delay_grad_views=[],
        _has_rebuilt_buckets=False,
        _lazy_init_ran=False,
        _module_parameters=[],
        _require_manual_backward_finalization=False,
        _static_graph_delay_allreduce_enqueued=False,
        _use_python_reducer=False,
    )


def has_delayed_parameters(wrapper: Any) -> bool:
    return bool(wrapper._delay_all_reduce_params)


# Optimizers and loaders


def has_scripts_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether any hook but gradsync's one runs before the optimizer's step."""
    return bool(optimizer._optimizer_step_pre_hooks) or len(_global_optimizer_pre_hooks) > 1


def _surround(owner: Any, name: str, around: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Sends each call of a method through `around(self, call)`."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def surrounded(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(self, lambda: method(self, *args, **kwargs))

    setattr(owner, name, surrounded)


def surround_loaders(
    start: Callable[[Any, Callable[[], object]], object],
    take: Callable[[object, Callable[[], Any]], Any],
) -> None:
    """Has DataLoaders call `start(loader, make_iterator)` and `take(iterator, next_batch)`."""
    _surround(torch.utils.data.DataLoader, "_get_iterator", start)
    _surround(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", take)


def surround_fetch(around: Callable[[Callable[[], Any]], Any]) -> None:
    """In a loader's worker: sends the making of each batch through `around(fetch)`."""
    fetchers = torch.utils.data._utils.fetch
    for fetcher in (fetchers._MapDatasetFetcher, fetchers._IterableDatasetFetcher):
        _surround(fetcher, "fetch", lambda _, fetch: around(fetch))


# The launcher


def surround_agent(
    start: Callable[[Any, Callable[[], dict[int, Any]]], dict[int, Any]],
    monitor: Callable[[Callable[[], Any], Callable[[], Any], float], Any],
    before_shutdown: Callable[[], None],
) -> None:
    """Has torchrun's agent call these when it starts, looks at and ends its workers.

    Their arguments are `start(group, start_workers)` and `monitor(poll, check_health, grace)`.
    """
    from unittest.mock import patch

    from torch.distributed.launcher import api

    needed = [
        f"LocalElasticAgent._{name}" for name in ("start_workers", "monitor_workers", "shutdown")
    ]
    _require(api, api.__name__, needed)
    launcher: Any = api

    class Agent(launcher.LocalElasticAgent):  # type: ignore[misc]
        def _rendezvous(self, worker_group: Any) -> None:
            # PyTorch publishes the address of the ranks' store only in a node's first round, so a
            # node that comes later would wait for it in vain. Without this cache, each round does.
            handler = worker_group.spec.rdzv_handler
            if hasattr(handler, "_bootstrap_store_info"):
                handler._bootstrap_store_info = None
            super()._rendezvous(worker_group)

        def _start_workers(self, worker_group: Any) -> dict[int, Any]:
            return start(worker_group, functools.partial(super()._start_workers, worker_group))

        def _monitor_workers(self, worker_group: Any) -> Any:
            poll = functools.partial(super()._monitor_workers, worker_group)

            def check_health() -> Any:
                with patch.object(self._pcontext, "wait", lambda *_: None):  # "All still run."
                    return poll()

            return monitor(poll, check_health, getattr(self, "_shutdown_timeout", 30))

        def _shutdown(self, *args: Any, **kwargs: Any) -> None:
            before_shutdown()
            super()._shutdown(*args, **kwargs)

    launcher.LocalElasticAgent = Agent


# torch.distributed


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def tcp_store_under(store: dist.Store) -> dist.TCPStore | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None


def surround_rendezvous(
    around: Callable[[dist.Store, int, int], tuple[dist.Store, Callable[[], object]]],
) -> None:
    """Has `init_process_group` use the store that `around(store, rank, world_size)` returns.

    The function that it returns beside the store is called once the default group has been made.
    """
    rendezvous = distributed_c10d.rendezvous
    when_made: list[Callable[[], object]] = []

    @functools.wraps(rendezvous)
    def surrounded(*args: Any, **kwargs: Any) -> Iterator[tuple[dist.Store, int, int]]:
        def substituted(found: tuple[dist.Store, int, int]) -> tuple[dist.Store, int, int]:
            store, made = around(*found)
            when_made[:] = [made]
            return store, *found[1:]

        return map(substituted, rendezvous(*args, **kwargs))

    distributed_c10d.rendezvous = surrounded
    on_default_group(created=lambda: when_made and when_made.pop()())


def timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """The longest that PyTorch would wait in this group, if its backends tell."""
    timeouts = []
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):
            timeouts.append(cast(Any, group._get_backend(device)).options._timeout)
    return max(timeouts, default=None)


def on_timeout_set(tell: Callable[[dist.ProcessGroup, timedelta], None]) -> None:
    """Calls `tell(group, timeout)` when the script has changed a group's timeout."""
    if set_on_group := getattr(dist.ProcessGroup, "set_timeout", None):

        def set_timeout(self: dist.ProcessGroup, timeout: timedelta) -> None:
            set_on_group(self, timeout)
            tell(self, timeout)

        dist.ProcessGroup.set_timeout = set_timeout  # type: ignore[method-assign]
    if set_on_backends := getattr(distributed_c10d, "_set_pg_timeout", None):

        def set_pg_timeout(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
            set_on_backends(timeout, group)
            tell(group or distributed_c10d._get_default_group(), timeout)

        distributed_c10d._set_pg_timeout = set_pg_timeout


@dataclass(frozen=True)
class NewGroup:
    name: str
    ranks: list[int]
    """Empty for the default group, and for one whose members PyTorch's ranks do not number."""
    is_member: bool
    backend: str
    timeout: timedelta | None


def surround_group_creation(around: Callable[[NewGroup, Callable[[], Any]], Any]) -> None:
    create = distributed_c10d._new_process_group_helper
    signature = inspect.signature(create)

    @functools.wraps(create)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        is_subgroup = dist.is_initialized() and given["store"] is default_store()
        group = NewGroup(
            given["group_name"],
            list(given["global_ranks_in_group"]) if is_subgroup else [],
            given["group_rank"] is not None,
            str(given["backend"]).replace("undefined", "gloo"),
            given.get("timeout"),
        )
        return around(group, lambda: create(*args, **kwargs))

    distributed_c10d._new_process_group_helper = surrounded


def on_group_destroyed(tell: Callable[[str], None]) -> None:
    """Calls `tell(name)` when the script has destroyed a group other than the default."""
    unregister = distributed_c10d._unregister_process_group

    def unregister_and_tell(group_name: Any) -> None:
        unregister(group_name)
        tell(group_name)

    distributed_c10d._unregister_process_group = unregister_and_tell


def on_default_group(
    created: Callable[[], object] = lambda: None, destroyed: Callable[[], object] = lambda: None
) -> None:
    update = distributed_c10d._update_default_pg

    def update_and_tell(group: dist.ProcessGroup | None) -> None:
        if group is None:
            destroyed()
        update(group)
        if group is not None:
            created()

    distributed_c10d._update_default_pg = update_and_tell  # type: ignore[assignment]


def surround_coalescing(
    started: Callable[[dist.ProcessGroup], None],
    end: Callable[[dist.ProcessGroup, torch.device, Callable[[], Any]], Any],
) -> None:
    """A backend may put off the calls between `started(group)` and `end(group, device, run)`."""
    group_type: Any = dist.ProcessGroup
    start_coalescing, end_coalescing = group_type._start_coalescing, group_type._end_coalescing

    @never_compiled
    def start_and_tell(group: dist.ProcessGroup, device_type: torch.device) -> None:
        start_coalescing(group, device_type)
        started(group)

    @never_compiled
    def surrounded(group: dist.ProcessGroup, device_type: torch.device) -> Any:
        return end(group, device_type, lambda: end_coalescing(group, device_type))

    group_type._start_coalescing, group_type._end_coalescing = start_and_tell, surrounded


def work_in(returned: Any) -> dist.Work | None:
    """The handle among what one of c10d's operators returned."""
    boxed = returned[-1] if isinstance(returned, tuple) else returned
    return None if boxed is None else dist.Work.unbox(boxed)


def surround_wait(around: Callable[[dist.Work, Callable[[], bool], bool], bool]) -> None:
    """Sends each `Work.wait` from Python through `around(work, wait, has_own_timeout)`."""
    wait = dist.Work.wait

    @never_compiled
    def surrounded(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        return around(work, lambda: wait(work, *args, **kwargs), bool(args or kwargs))

    dist.Work.wait = surrounded  # type: ignore[method-assign,assignment]


def on_completion_seen(tell: Callable[[dist.Work], None]) -> None:
    """Calls `tell(work)` before `Work.is_completed` returns true to Python."""

    @never_compiled
    def around(work: dist.Work, is_completed: Callable[[], bool]) -> bool:
        if completed := is_completed():
            tell(work)
        return completed

    _surround(dist.Work, "is_completed", around)


def substitute_futures(futures: Mapping[dist.Work, Any]) -> None:
    """Has `Work.get_future` from Python answer from `futures`, for the handles that it holds."""
    get_future = dist.Work.get_future

    @never_compiled
    def substituted(work: dist.Work) -> Any:
        return futures[work] if work in futures else get_future(work)

    dist.Work.get_future = substituted  # type: ignore[method-assign,assignment]


def intercept_collectives(
    around: Callable[
        [str, dist.ProcessGroup, dict[str, Any], Callable[[dict[str, Any]], Any]], Any
    ],
    resolves_views: Container[str],
) -> object:
    """Sends each collective, whoever makes it, through `around(operator, group, arguments, run)`.

    Arguments at their default value may be left out. For the operators in `resolves_views`, tensors
    may be conjugated or negated views. Lasts for as long as the result is kept.
    """
    library = torch.library.Library("c10d", "IMPL")
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

    def intercept(name: str, operator: Any, names: list[str]) -> None:
        @never_compiled
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            def run(arguments: dict[str, Any]) -> Any:
                return operator.redispatch(keys & below, **arguments)

            arguments = dict(zip(names, args, strict=False), **kwargs)
            if keys.has(_C.DispatchKey.Meta):
                return run(arguments)
            return around(name, dist.ProcessGroup.unbox(arguments["process_group"]), arguments, run)

        library.impl(name, kernel, "BackendSelect", with_keyset=True)
        # PyTorch would give the call a resolved copy of such a view, and drop what it writes.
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
