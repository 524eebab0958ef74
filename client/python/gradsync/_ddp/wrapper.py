"""`gradsync.DistributedDataParallel`: DDP's interface, on top of a ParameterSet.

`gradsync run` copies this class's members onto PyTorch's own, so they must not use `super()`.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook

from gradsync._base.load import native
from gradsync._base.settings import averages_bypass
from gradsync._compat import torch_private as private
from gradsync._ddp import backward_pass, forward_pass, join, optimizers, wrapper_arguments
from gradsync._ddp.bucket_views import BucketViews
from gradsync._ddp.comm_hook import CommHook
from gradsync._ddp.gradients import Gradients, take_step
from gradsync._ddp.parameter_set import NOTHING_TO_TRAIN, Options, ParameterSet
from gradsync._errors import UnsupportedError
from gradsync._observe import observers
from gradsync._watch import backwards, hooks

_DDP_FIRST_BUCKET_BYTES = 2**20
_DDP_BUCKET_BYTES = 25 * 2**20


def _refused(feature: str, instead: str = "") -> Callable[..., NoReturn]:
    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise UnsupportedError(f"gradsync does not support {feature}{instead}")

    return refuse


class _Reducer:
    """Stands in for DDP's `reducer`, which frameworks call to run a backward inside a forward."""

    def __init__(self, parameter_set: ParameterSet) -> None:
        self._set = parameter_set

    def prepare_for_forward(self) -> None:
        pass

    def prepare_for_backward(self, outputs: object) -> None:
        forward_pass.note_forward(self._set, True, unmarked=True)

    def _rebuild_buckets(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UnsupportedError(f"gradsync does not support DDP's reducer.{name}")


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Averages a module's gradients over a process group, in place of PyTorch's class.

    It takes the same arguments. Parameters may go unused on any rank in any step, so
    `find_unused_parameters` and `static_graph` make no difference. Making one is a collective: the
    ranks' modules are compared by name, and all get the first rank's parameters and buffers.

    With `wire_dtype`, float32 gradients travel, and are added up, as bfloat16 or float16.
    """

    __module__ = "gradsync"  # So that pickles name the public module.

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: object = None,
        param_to_hook_all_reduce: object = None,
        mixed_precision: object = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool = False,
        *,
        wire_dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        if mixed_precision is not None:
            _refused("DDP's argument mixed_precision", "; use torch.autocast")()
        if (delay_all_reduce_named_params is None) != (param_to_hook_all_reduce is None):
            raise ValueError(
                "delay_all_reduce_named_params and param_to_hook_all_reduce need to be set at the "
                "same time."
            )
        if wire_dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(
                f"wire_dtype must be torch.bfloat16, float16 or float32, not {wire_dtype!r}"
            )
        caps = wrapper_arguments.bucket_caps(bucket_cap_mb, bucket_cap_mb_list)
        sync_buffers = broadcast_buffers is None or bool(broadcast_buffers)
        buffers_at_start = sync_buffers or forward_sync_buffers is not None
        if forward_sync_buffers is not None:
            sync_buffers = forward_sync_buffers

        # These are DDP's attributes. Frameworks and torch.compile read them, and so does DDP itself
        # when it loads a pickled wrapper.
        self.module = module
        self.process_group = wrapper_arguments.group_of(process_group, device_mesh)
        if device_mesh is not None:
            self.device_mesh = device_mesh
        self.parameters_to_ignore = private.ignored_names(module)
        self.dim = dim
        self.wire_dtype = wire_dtype
        self.find_unused_parameters = find_unused_parameters
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.static_graph = static_graph
        self.skip_all_reduce_unused_params = skip_all_reduce_unused_params
        self.batched_grad_copy = batched_grad_copy
        self.lazy_bucket_allocation = lazy_bucket_allocation
        self.bucket_bytes_cap = max(caps, default=_DDP_BUCKET_BYTES)
        self.bucket_bytes_cap_list = caps if bucket_cap_mb_list else []
        self.bucket_bytes_cap_default = not caps
        self.broadcast_bucket_size = 250 * 2**20
        self.is_multi_device_module = False
        self.mixed_precision = None
        self.require_forward_param_sync = True
        self.use_side_stream_for_tensor_copies = (
            os.getenv("PYTORCH_DDP_USE_SIDE_STREAM", "1") == "1"
        )
        private.add_stock_attributes(self, bucket_cap_mb, list(bucket_cap_mb_list or ()))

        self._adopt(sync_buffers)
        if not any(tracked.parameter.requires_grad for tracked in self._gradsync.tracked):
            raise RuntimeError(NOTHING_TO_TRAIN)
        self.device = self._gradsync.device
        self.device_type = self.device.type
        self.device_ids, self.output_device = wrapper_arguments.devices(
            self.device, device_ids, output_device
        )
        wrapper_arguments.check_layers(module, self.device)

        self._gradsync.register()
        if init_sync:
            self._gradsync.share_state(0, with_buffers=buffers_at_start)
        self._gradsync.activate()

    def _adopt(self, sync_buffers: bool) -> None:
        """The part of construction that needs no other rank, which unpickling shares."""
        observers.install()
        hooks.install()
        backward_pass.install()
        optimizers.install()
        self.logger = None
        bucket_bytes = 0 if self.bucket_bytes_cap_default else max(1, self.bucket_bytes_cap)
        options = Options(
            self.parameters_to_ignore,
            bucket_bytes,
            sync_buffers,
            self.wire_dtype,
            averages_bypass(),
        )
        views = BucketViews() if self.gradient_as_bucket_view else None
        self._gradsync = ParameterSet(self.module, self.process_group, options, views)
        # `replicate` runs the model's forward itself, between `_pre_forward` and `_post_forward`.
        if (model := private.replicated_model(self.module)) is not self.module:
            backwards.time_forward(model)

    @functools.partial(private.never_compiled, recursive=False)
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Runs the module. The first training forward after a step broadcasts the buffers."""
        inputs, kwargs = self._pre_forward(*inputs, **kwargs)
        return self._post_forward(self._run_ddp_forward(*inputs, **kwargs))

    # Forward has DDP's three parts, because subclasses override them and `replicate` calls them.

    @private.never_compiled
    def _pre_forward(self, /, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
        parameter_set = self._gradsync
        join.tell_join(self, parameter_set, parameter_set.syncing and torch.is_grad_enabled())
        forward_pass.prepare(parameter_set, (inputs, kwargs))
        if not self.device_ids:
            return inputs, kwargs
        device = torch.device(self.device_type, self.device_ids[0])
        return private.move_inputs(inputs, kwargs, device, self.use_side_stream_for_tensor_copies)

    @functools.partial(private.never_compiled, recursive=False)
    def _run_ddp_forward(self, /, *inputs: Any, **kwargs: Any) -> Any:
        phase_before = forward_pass.begin(self._gradsync)
        try:
            with private.inside_ddp_forward(self):
                return self.module(*inputs, **kwargs)
        finally:
            forward_pass.end(self._gradsync, phase_before)

    @private.never_compiled
    def _post_forward(self, output: Any) -> Any:
        forward_pass.mark(self._gradsync, output)
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forwards made inside accumulate locally, until the next step."""
        before, self._gradsync.syncing = self._gradsync.syncing, False
        try:
            yield
        finally:
            self._gradsync.syncing = before

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> AbstractContextManager[None]:
        """A context for a loop in which ranks take different numbers of steps.

        A rank that leaves it contributes zeros until all have. Then every rank gets the parameters
        and buffers of one that trained to the end.
        """
        if not enable:
            return nullcontext()
        leave_divisor = not divide_by_initial_world_size
        return join.joining(self._gradsync, leave_divisor, throw_on_early_termination)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For `torch.distributed.algorithms.Join`, which takes `divide_by_initial_world_size`."""
        return join.Follower(self._gradsync, not kwargs.get("divide_by_initial_world_size", True))

    def skip_step(self, divide_by_initial_world_size: bool = True) -> None:
        """Takes the place of a backward, or finishes one that raised, with zeros from this rank.

        The gradients become the other ranks' sum over the group's size, so step the optimizer as
        usual. With `divide_by_initial_world_size=False`, this rank is left out of that size.
        """
        parameter_set = self._gradsync
        ParameterSet.refresh_all()
        if not parameter_set.has_told_join:
            join.tell_join(self, parameter_set, will_step=True)
        if parameter_set.reducer is None:
            parameter_set.register()
        steps = [(parameter_set, Gradients(parameter_set))]
        take_step(steps, native.Role.SKIP, leave_divisor=not divide_by_initial_world_size)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Has `hook(state, bucket)` reduce the dense gradients, as in DDP."""
        if self._gradsync.comm_hook is not None:
            raise RuntimeError("register_comm_hook can only be called once.")
        if self.wire_dtype not in (None, torch.float32):
            raise UnsupportedError("a communication hook cannot be combined with wire_dtype")
        limits = [_DDP_FIRST_BUCKET_BYTES] * self.bucket_bytes_cap_default + [self.bucket_bytes_cap]
        by_definition = bool(self.find_unused_parameters) and not self.static_graph
        limits = self.bucket_bytes_cap_list or limits
        self._gradsync.set_hook(CommHook(self._gradsync, state, hook, limits, by_definition))

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hook = getattr(default_hooks, f"{comm_hook_type.name.lower()}_hook")
        self.register_comm_hook(self.process_group, hook)

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._gradsync.syncing

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._gradsync.syncing = value

    @property
    def broadcast_buffers(self) -> bool:
        return self._gradsync.options.sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self._gradsync.options.sync_buffers = value

    forward_sync_buffers = broadcast_buffers

    @property
    def reducer(self) -> _Reducer:  # type: ignore[override]
        return _Reducer(self._gradsync)

    def will_sync_module_buffers(self) -> bool:
        """Whether the next forward gives this rank the first rank's buffers."""
        parameter_set = self._gradsync
        has_buffers = self.broadcast_buffers and next(self.module.buffers(), None) is not None
        return has_buffers and parameter_set.buffer_sync.is_first_forward

    def _set_static_graph(self) -> None:
        reducer = self._gradsync.reducer
        if not self.static_graph and reducer is not None and reducer.steps > 0:
            self._last_error = "set_static_graph() should be called before training loop starts."
            raise RuntimeError(self._last_error)
        self.static_graph = True

    def _get_ddp_logging_data(self) -> dict[str, str | int]:
        """Those of DDP's entries that mean the same here. `gradsyncctl status` has the timings."""
        parameter_set, group = self._gradsync, self.process_group
        sizes = [t.parameter.nbytes for t in parameter_set.tracked if t.parameter.requires_grad]
        error = getattr(self, "_last_error", "")
        return {
            "module_name": type(self.module).__name__,
            "backend_name": dist.get_backend(group),
            "world_size": group.size(),
            "rank": group.rank(),
            "iteration": parameter_set.steps,
            "num_parameter_tensors": len(sizes),
            "total_parameter_size_bytes": sum(sizes),
            "bucket_cap_bytes": self.bucket_bytes_cap,
            "broadcast_buffers": int(self.broadcast_buffers),
            "find_unused_parameters": int(self.find_unused_parameters),
            "gradient_as_bucket_view": int(self.gradient_as_bucket_view),
            "static_graph": int(self.static_graph),
            **({"comm_hook": parameter_set.comm_hook.name} if parameter_set.comm_hook else {}),
            **({"has_error": 1, "error": error} if error else {}),
        }

    @property
    def require_manual_backward_finalization(self) -> bool:
        return False

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        if required:
            _refused("require_manual_backward_finalization")()

    finalize_backward = _refused("finalize_backward")
    _register_buffer_comm_hook = _refused("hooks for buffers (_register_buffer_comm_hook)")
    _register_fused_optim = _refused("an optimizer inside backward (_register_fused_optim)")
    _update_process_group = _refused("_update_process_group", "; wrap the module again")

    def __getstate__(self) -> dict[str, Any]:
        """Has DDP's format, so either class loads the other's. Neither keeps a comm hook."""
        if self.process_group is not dist.group.WORLD:
            raise UnsupportedError("only a wrapper on the default process group can be copied")
        state = dict(vars(self), require_backward_grad_sync=self.require_backward_grad_sync)
        state["broadcast_buffers"] = state["forward_sync_buffers"] = self.broadcast_buffers
        del state["process_group"], state["logger"], state["_gradsync"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """One rank alone may make a copy, so it is registered only when it takes a step."""
        state = {"wire_dtype": None, **state}
        syncing = state.pop("require_backward_grad_sync", True)
        sync_buffers = state.pop("forward_sync_buffers", state.pop("broadcast_buffers", True))
        if state.get("mixed_precision") is not None:
            _refused("DDP's argument mixed_precision", "; use torch.autocast")()
        nn.Module.__setstate__(self, state)
        self.process_group = wrapper_arguments.group_of(None, None)
        if private.has_delayed_parameters(self):  # DDP lists them among those to ignore.
            self.parameters_to_ignore = private.ignored_names(self.module)
        self._adopt(sync_buffers)
        self._gradsync.syncing = syncing
        self._gradsync.activate()
