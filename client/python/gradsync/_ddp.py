"""The wrapper.

`gradsync run` copies this class's members onto PyTorch's own, so they must not use `super()`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from gradsync import _backward, _collectives, _forward, _join, _loss_scale, _optimizers, _takeover
from gradsync import _torch_private as private
from gradsync._errors import UnsupportedError
from gradsync._gradients import Gradients, finish_step
from gradsync._load import native
from gradsync._parameter_set import Options, ParameterSet

_MIB = 1024 * 1024
_DDP_BUCKET_MIB = 25


def _refused(feature: str, instead: str = "") -> Callable[..., NoReturn]:
    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise UnsupportedError(f"gradsync does not support {feature}{instead}")

    return refuse


class _Reducer:
    """What training frameworks call on DDP's reducer to run a backward inside forward."""

    def __init__(self, parameters: ParameterSet) -> None:
        self._parameters = parameters

    def prepare_for_backward(self, outputs: object) -> None:
        _forward.arm(self._parameters, True, opaque=True)

    def _rebuild_buckets(self) -> bool:
        return False


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Averages a module's gradients over a process group, in place of PyTorch's class.

    It takes the same arguments. Parameters may go unused on any rank in any step, so
    `find_unused_parameters` and `static_graph` make no difference. Making one is a collective: the
    ranks' modules are compared by name, and all get the first rank's parameters and buffers.
    """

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
    ) -> None:
        nn.Module.__init__(self)
        for name, value in {
            "delay_all_reduce_named_params": delay_all_reduce_named_params,
            "param_to_hook_all_reduce": param_to_hook_all_reduce,
            "mixed_precision": mixed_precision,
        }.items():
            if value is not None:
                _refused(f"DDP's argument {name}")()
        if bucket_cap_mb_list:
            bucket_cap_mb = max(bucket_cap_mb_list)
        if bucket_cap_mb is not None and not 0 <= bucket_cap_mb < 2**40:
            raise ValueError(f"bucket_cap_mb must be a size in MiB, not {bucket_cap_mb}")
        sync_buffers = broadcast_buffers is None or bool(broadcast_buffers)
        buffers_at_start = sync_buffers or forward_sync_buffers is not None
        if forward_sync_buffers is not None:
            sync_buffers = forward_sync_buffers

        self.module = module
        self.process_group = _group_of(process_group, device_mesh)
        if device_mesh is not None:
            self.device_mesh = device_mesh
        self.parameters_to_ignore = private.ignored_names(module)
        bucket_bytes = 0 if bucket_cap_mb is None else max(1, int(bucket_cap_mb * _MIB))
        self._adopt(Options(self.parameters_to_ignore, bucket_bytes, sync_buffers))
        if not any(tracked.parameter.requires_grad for tracked in self._gradsync.tracked):
            raise RuntimeError(
                "DistributedDataParallel is not needed when a module doesn't have any parameter "
                "that requires a gradient."
            )
        self.device = self._gradsync.device
        self.device_type = self.device.type
        self.device_ids, self.output_device = _devices(self.device, device_ids, output_device)

        # Frameworks and torch.compile read these.
        self.dim = dim
        self.find_unused_parameters = find_unused_parameters
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.static_graph = static_graph
        self.mixed_precision = None
        self.require_forward_param_sync = True
        self.bucket_bytes_cap = bucket_bytes or _DDP_BUCKET_MIB * _MIB
        self._use_python_reducer = False

        self._gradsync.register()
        if init_sync:
            self._gradsync.share_state(0, with_buffers=buffers_at_start)
        self._gradsync.activate()

    def _adopt(self, options: Options) -> None:
        _backward.follow_from_now_on()
        _optimizers.follow_from_now_on()
        _loss_scale.follow_from_now_on()
        _collectives.check_from_now_on()
        _takeover.watch_data_parallel()
        self._gradsync = ParameterSet(self.module, self.process_group, options)

    @functools.partial(private.never_compiled, recursive=False)
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Runs the module. Never communicates."""
        phase_before = _forward.begin(self._gradsync)
        try:
            if self.device_ids:
                device = torch.device(self.device_type, self.device_ids[0])
                inputs, kwargs = private.move_inputs(inputs, kwargs, device)
            with private.inside_ddp_forward(self):
                output = self.module(*inputs, **kwargs)
        finally:
            _forward.end(self._gradsync, phase_before)
        _forward.mark(self._gradsync, output)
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
        return _join.joining(self._gradsync, leave_divisor, throw_on_early_termination)

    def skip_step(self) -> None:
        """Takes the place of a backward, or finishes one that raised, with zeros from this rank.

        The gradients become the others' sum over the group's size, so step the optimizer as usual.
        """
        ParameterSet.refresh_all()
        finish_step([(self._gradsync, Gradients(self._gradsync), native.Role.SKIP)])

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
        """Whether the next forward will, which it never does."""
        return False

    def _set_static_graph(self) -> None:
        self.static_graph = True

    register_comm_hook = _refused("communication hooks (register_comm_hook)")
    _register_builtin_comm_hook = _refused("communication hooks (_register_builtin_comm_hook)")
    _register_buffer_comm_hook = _refused("communication hooks (_register_buffer_comm_hook)")
    _register_fused_optim = _refused("an optimizer that steps inside backward")
    _get_ddp_logging_data = _refused("_get_ddp_logging_data", "; see `gradsyncctl status`")
    _update_process_group = _refused("_update_process_group", "; wrap the module again")
    finalize_backward = _refused("finalize_backward")
    require_manual_backward_finalization = property(
        lambda _: False, _refused("require_manual_backward_finalization")
    )
    join_hook = _refused("torch.distributed.algorithms.Join", "; use `with model.join():`")

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not dist.group.WORLD:
            raise UnsupportedError("only a wrapper on the default process group can be copied")
        state = {**self.__dict__, "_gradsync": self._gradsync.options}
        del state["process_group"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """One rank alone may make a copy, so it is registered only when it takes a step."""
        nn.Module.__setstate__(self, state)
        self.process_group = _group_of(None, None)
        self._adopt(state["_gradsync"])
        self._gradsync.activate()


def _group_of(process_group: dist.ProcessGroup | None, device_mesh: Any) -> dist.ProcessGroup:
    if device_mesh is not None:
        if process_group is not None:
            raise RuntimeError("Cannot specify both process_group and device_mesh arguments.")
        if device_mesh.ndim != 1:
            raise RuntimeError(f"Only 1D device mesh is supported, but got {device_mesh}.")
        process_group = device_mesh.get_group(mesh_dim=0)
    group = dist.group.WORLD if process_group is None else process_group
    if group is None:
        raise ValueError("call torch.distributed.init_process_group before wrapping a module")
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"rank {dist.get_rank()} is not a member of process_group")
    return group


def _devices(
    device: torch.device,
    device_ids: Sequence[int | torch.device] | None,
    output_device: int | torch.device | None,
) -> tuple[list[int] | None, int | None]:
    if device_ids is not None and len(device_ids) > 1:
        raise ValueError("device_ids can only be None or contain a single element.")
    if device_ids and device.type != "cpu":
        output_device = device_ids[0] if output_device is None else output_device
        return [private.device_index(device_ids[0])], private.device_index(output_device)
    if device_ids or output_device:
        raise ValueError(
            f"device_ids {device_ids} and output_device {output_device} need a module on a GPU, "
            f"and each other, but the module is on {device}."
        )
    return None, None


def replace_stock_class() -> None:
    """Makes PyTorch's class behave as this one.

    It stays the same object, so `type(model) is DDP`, subclasses and earlier imports all hold.
    """
    stock = nn.parallel.DistributedDataParallel
    for name, member in vars(DistributedDataParallel).items():
        if callable(member) or isinstance(member, property):
            setattr(stock, name, member)
    _takeover.take_over()
