"""The private attributes of tensors."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

_C: Any = torch._C


# These two are called for every parameter in every step. As attrgetters, they run no Python frame.
hooks_of: Callable[[Tensor], object] = attrgetter("_post_accumulate_grad_hooks")
version_of: Callable[[Tensor], int] = attrgetter("_version")
IMPLEMENTATION = "_cdata"
"""The name of a tensor's attribute that changes when `torch.utils.swap_tensors` replaces it."""


def state_of(tensor: Tensor | None) -> tuple[int, int] | None:
    """A value that changes when a gradient is cleared, or changed in place, or replaced."""
    return None if tensor is None else (id(tensor), tensor._version)


def hook_first(parameter: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Registers a post-accumulate-grad hook that runs before the parameter's other such hooks."""
    handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
    hooks = parameter._post_accumulate_grad_hooks
    assert hooks is not None
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    # `Module.to` may have swapped in another underlying tensor, which does not know of these hooks.
    # Assigning the dict attaches them to the current tensor.
    parameter._post_accumulate_grad_hooks = hooks
    return handle


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` has no `__torch_dispatch__`, which subclasses such as DTensor define."""
    return cast(object, type(tensor).__torch_dispatch__) is _C._disabled_torch_dispatch_impl


def is_local_shard(tensor: Tensor) -> bool:
    """Whether `tensor` is the local shard that tensor parallelism puts in place of a DTensor.

    PyTorch turns such a parameter back into a DTensor at each forward.
    """
    return hasattr(tensor, "_st_info")


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target, in one call."""
    torch._foreach_copy_(targets, sources)


def largest_magnitudes(tensors: list[Tensor]) -> Tensor:
    """The largest absolute value in each tensor, none of which may be empty. NaN is the largest."""
    return torch.stack(torch._foreach_norm(tensors, torch.inf))


def runs_eagerly() -> bool:
    """False while tensor operations are being traced, counted, faked or captured into a graph."""
    return not (
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def stored_rows(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's indices and values as they are, whether or not it is coalesced."""
    return sparse._indices(), sparse._values()
