"""Tensors."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

_C: Any = torch._C


# These run no Python frame.
hooks_of: Callable[[Tensor], object] = attrgetter("_post_accumulate_grad_hooks")
version_of: Callable[[Tensor], int] = attrgetter("_version")
IMPLEMENTATION = "_cdata"
"""An attribute that changes when a conversion swaps another tensor in."""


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


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's elements are simply in its memory, unlike a DTensor's."""
    return cast(object, type(tensor).__torch_dispatch__) is _C._disabled_torch_dispatch_impl


def is_local_shard(tensor: Tensor) -> bool:
    """Whether it stands in for a DTensor, and will leave its module at the next forward."""
    return hasattr(tensor, "_st_info")
