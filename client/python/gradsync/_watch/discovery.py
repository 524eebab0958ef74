"""Finds the models in this process, and which framework moves each of their parameters.

Nothing tells gradsync of a model that it does not wrap, so the garbage collector is asked for all
modules. A model is a module that no other module contains.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from torch import nn

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._compat.torch_private import deepspeed_zero, fsdp1, fsdp2, sharding
from gradsync._compat.torch_private.sharding import Parameter, Sharding
from gradsync._watch.replica_checks import distinct_names

ADAPTERS = fsdp1, fsdp2, deepspeed_zero
# The attributes under which wrappers keep a model. They are left out of parameters' names.
_WRAPPED = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


class Wrapper(Protocol):
    """A model inside gradsync's own DistributedDataParallel, which averages its gradients."""

    ranks: sharding.Ranks
    revision: int

    @property
    def is_open(self) -> bool: ...

    @property
    def steps(self) -> int: ...

    def parameter_ids(self) -> set[int]:
        """The `id` of each parameter that the wrapper averages, or has been told to ignore."""


wrappers: "weakref.WeakSet[Wrapper]" = weakref.WeakSet()


def open_wrappers() -> list[Wrapper]:
    return [wrapper for wrapper in wrappers if wrapper.is_open] if wrappers else []


@dataclass(frozen=True)
class Description:
    """A model's parameters, but for those in wrappers. The lists are sorted by name."""

    name: str
    names: list[str]
    parameters: list[Parameter]
    shardings: list[Sharding]
    unmanaged: frozenset[int]
    """The indices of the parameters that are in none of `shardings`."""


def _modules_in(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, but a name ends with a dot, and leaves out the wrappers on its way."""
    if id(module) in seen or not _has_plain_tables(module):
        return
    seen.add(id(module))
    yield prefix, module
    for name, child in list(vars(module)["_modules"].items()):
        if child is not None:
            is_wrapped = name in _WRAPPED and (
                name != "module" or len(vars(module)["_modules"]) == 1
            )
            yield from _modules_in(child, prefix if is_wrapped else f"{prefix}{name}.", seen)


def _has_plain_tables(module: nn.Module) -> bool:
    """False for a module that is being built, and for TorchScript's, which hide their tables."""
    return all(isinstance(vars(module).get(table), dict) for table in ("_modules", "_parameters"))


def _describe(root: nn.Module, taken: set[object]) -> Description:
    """Leaves out the parameters whose keys are in `taken`, and adds the keys of the rest to it."""
    modules = list(_modules_in(root, "", set()))
    prefixes = {id(module): prefix for prefix, module in modules}
    shardings = [
        found for _, m in modules for a in ADAPTERS if (found := a.describe(m)) is not None
    ]
    managed = [parameter for each in shardings for parameter in each.parameters]
    slots = {(parameter.module_id, parameter.attribute) for parameter in managed}
    tensors = {parameter.trained_as for parameter in managed}
    others = [
        (tensor, parameter)
        for _, module in modules
        for tensor, parameter in sharding.parameters_in(module)
        if (id(module), parameter.attribute) not in slots and id(tensor) not in tensors
        if not fsdp1.is_flattened(tensor)
    ]
    if dtensors := [pair for pair in others if sharding.is_dtensor(pair[0])]:
        like_ranks = max((sharding.mesh_ranks(tensor) for tensor, _ in dtensors), key=len)
        shardings.append(Sharding("tensor parallelism", [p for _, p in dtensors], like_ranks))
        managed += shardings[-1].parameters

    managed_keys = {parameter.key for parameter in managed}
    kept = []
    for parameter in managed + [parameter for _, parameter in others]:
        if parameter.key not in taken:
            taken.add(parameter.key)
            kept.append(parameter)
    names = distinct_names(prefixes.get(p.module_id, "") + p.attribute for p in kept)
    order = sorted(range(len(kept)), key=names.__getitem__)
    innermost = [module for prefix, module in modules if not prefix][-1]
    return Description(
        frames.as_text(private.class_name(innermost)),
        [names[index] for index in order],
        [kept[index] for index in order],
        shardings,
        frozenset(at for at, index in enumerate(order) if kept[index].key not in managed_keys),
    )


def find_models() -> list[tuple[nn.Module, Description]]:
    """The models with parameters outside wrappers. A shared parameter goes to the larger model."""
    modules = list(filter(_has_plain_tables, native.instances_of(nn.Module)))
    children = {id(child) for module in modules for child in vars(module)["_modules"].values()}
    roots = [module for module in modules if id(module) not in children]
    roots.sort(
        key=lambda root: (-sum(1 for _ in _modules_in(root, "", set())), type(root).__name__)
    )
    taken: set[object] = {key for wrapper in open_wrappers() for key in wrapper.parameter_ids()}
    described = [(root, _describe(root, taken)) for root in roots]
    return [(root, description) for root, description in described if description.names]
