"""An optimizer's state on this rank, taken without any collective."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer


def inner_optimizers(owner: object) -> list[Optimizer]:
    return [each for each in getattr(owner, "__dict__", {}).values() if isinstance(each, Optimizer)]


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate's wrapper only passes `state_dict` on."""
    is_wrapper = type(optimizer).__module__.startswith("accelerate.")
    return _unwrapped(optimizer.optimizer) if is_wrapper else optimizer


def _local(optimizer: Any) -> Any:
    """ZeroRedundancyOptimizer's own `state_dict` needs all ranks' shards to be gathered first."""
    return optimizer.optim if hasattr(optimizer, "consolidate_state_dict") else optimizer


def state_of(wrapper: Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    """`names` has the name of each registered parameter, by its `id`."""
    optimizer, scaler = _unwrapped(wrapper), vars(wrapper).get("scaler")
    groups = optimizer.param_groups
    return {
        **_local(optimizer).state_dict(),
        "gradsync": {
            "members": [[names.get(id(p)) for p in group["params"]] for group in groups],
            "settings": [{k: v for k, v in group.items() if k != "params"} for group in groups]
            if _local(optimizer) is not optimizer
            else [],
            "scaler": scaler.state_dict() if isinstance(scaler, GradScaler) else None,
        },
    }


def restore(
    wrapper: Optimizer, state: dict[str, Any], parameters: Mapping[str, Tensor], is_final: bool
) -> None:
    """Unless `is_final`, the script has yet to reach the snapshot's position."""
    optimizer, extras = _unwrapped(wrapper), state.pop("gradsync")
    # The script may have added groups in the steps that are now skipped.
    for members in extras["members"][len(optimizer.param_groups) :]:
        if None in members:
            raise ValueError("it had a further group of parameters, which no registered module has")
        optimizer.add_param_group({"params": [parameters[name] for name in members]})
        vars(optimizer)["add_param_group"] = functools.partial(_add_if_new, optimizer)
    if is_final:
        vars(optimizer).pop("add_param_group", None)
    local = _local(optimizer)
    local.load_state_dict(state)
    for group, settings in zip(optimizer.param_groups, extras["settings"], strict=False):
        group.update(settings)
    if extras["scaler"]:
        vars(wrapper)["scaler"].load_state_dict(extras["scaler"])
    if type(local).load_state_dict is Optimizer.load_state_dict:
        _undo_casts(local, state)


def _add_if_new(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Stands in for `add_param_group` while the script redoes what may have added a saved group."""
    members = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    known = {id(parameter) for each in optimizer.param_groups for parameter in each["params"]}
    if not known.issuperset(id(m[1] if isinstance(m, tuple) else m) for m in members):
        type(optimizer).add_param_group(optimizer, {**group, "params": members})


def _undo_casts(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """`load_state_dict` casts each value to its parameter's dtype, which would round wider ones."""
    for group, saved_group in zip(optimizer.param_groups, state["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            for name, saved in state["state"].get(index, {}).items():
                loaded = optimizer.state[parameter].get(name)
                if isinstance(saved, Tensor) and getattr(loaded, "dtype", None) != saved.dtype:
                    optimizer.state[parameter][name] = saved
