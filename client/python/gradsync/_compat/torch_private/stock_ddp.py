"""The private parts of PyTorch's DistributedDataParallel, the base class of gradsync's wrapper."""

from contextlib import AbstractContextManager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn


def move_inputs(
    inputs: Any, kwargs: Any, device: torch.device, use_side_stream: bool
) -> tuple[Any, Any]:
    """Moves the arguments of a forward to `device`, as DDP does when it has `device_ids`."""
    moved_inputs, moved_kwargs = dist.utils._to_kwargs(inputs, kwargs, device, use_side_stream)
    return (moved_inputs[0], moved_kwargs[0]) if moved_inputs else ((), {})


def inside_ddp_forward(wrapper: Any) -> AbstractContextManager[None]:
    """Makes `torch.compile` split its graphs between buckets, so that gradients arrive early."""
    return cast(AbstractContextManager[None], wrapper._inside_ddp_forward())


def is_in_join(wrapper: Any) -> bool:
    """Whether the wrapper has been given to an enabled `Join` context."""
    return bool(wrapper._join_config.enable)


def add_stock_attributes(wrapper: Any, bucket_cap_mb: float | None, caps: list[float]) -> None:
    """Sets the private attributes that DDP's own constructor would have set.

    The methods inherited from DDP read them, and stock DDP needs them to load a pickled wrapper.
    """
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
    """Whether a stock DDP was built with `delay_all_reduce_named_params`."""
    return bool(wrapper._delay_all_reduce_params)
