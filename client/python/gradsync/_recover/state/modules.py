"""A module's state: its `state_dict`, and what that leaves out."""

from typing import Any

import torch
from torch import Tensor, nn

from gradsync._compat import torch_private as private
from gradsync._compat.tensor_views import dtype_name
from gradsync._ddp.tracked_parameter import TrackedParameter


def shapes_of(module: nn.Module) -> dict[str, str]:
    """Describes each parameter, as in "float32 [8, 4]". A lazy one has an empty description."""
    return {
        name: "" if nn.parameter.is_lazy(p) else f"{dtype_name(p)} {[*p.shape]}"
        for name, p in module.named_parameters()
    }


def first_difference(saved: dict[str, str], module: nn.Module) -> str | None:
    """Compares an earlier result of `shapes_of` with the module."""
    present = shapes_of(module)
    for name in {**saved, **present}:
        then, now = saved.get(name, "missing"), present.get(name, "missing")
        if then != now and then and now:
            return f"{name} is {then} in the snapshot, and {now} in this job"
    return None


def extras_of(module: nn.Module, in_state_dict: Any) -> dict[str, Any]:
    parameters, layers = dict(module.named_parameters()), dict(module.named_modules())
    return {
        "gradients": {name: p.grad for name, p in parameters.items() if p.grad is not None},
        "frozen": [name for name, p in parameters.items() if not p.requires_grad],
        "unaveraged": [
            name for name, p in parameters.items() if (t := TrackedParameter.find(p)) and t.used
        ],
        "evaluating": [name for name, layer in layers.items() if not layer.training],
        "buffers": {name: b for name, b in module.named_buffers() if name not in in_state_dict},
        # The metrics of torchmetrics keep their sums outside of both.
        "metrics": {
            name: sums for name, layer in layers.items() if (sums := private.metric_state(layer))
        },
    }


def restore_extras(module: nn.Module, extras: dict[str, Any]) -> None:
    frozen, unaveraged, evaluating = (
        set(extras[k]) for k in ("frozen", "unaveraged", "evaluating")
    )
    for name, parameter in module.named_parameters():
        if parameter.requires_grad == (name in frozen):
            parameter.requires_grad_(name not in frozen)
        parameter.grad = extras["gradients"].get(name)
        if (tracked := TrackedParameter.find(parameter)) is not None:
            tracked.used = name in unaveraged
    for name, layer in module.named_modules():
        layer.training = name not in evaluating
        vars(layer).update(extras["metrics"].get(name, {}))
    for name, saved in extras["buffers"].items():
        owner, _, attribute = name.rpartition(".")
        layer = module.get_submodule(owner)
        if not copy_into(getattr(layer, attribute, None), saved):
            layer.register_buffer(attribute, saved, persistent=False)


def copy_into(target: object, saved: Tensor) -> bool:
    """Overwrites `target` if it is a tensor like `saved`, and returns whether it was."""
    if not isinstance(target, Tensor) or (target.shape, target.dtype) != (saved.shape, saved.dtype):
        return False
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if 0 not in target.stride() or not torch.equal(target, saved):  # It may be expanded.
            target.copy_(saved)
    return True
