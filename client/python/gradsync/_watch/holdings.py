"""Says which of the process's models an optimizer updates."""

import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsync._compat import torch_private as private
from gradsync._compat.torch_private import fsdp1
from gradsync._watch import discovery
from gradsync._watch.model import WatchedModel
from gradsync._watch.replica_checks import distinct_names
from gradsync._watch.watcher import Watcher


@dataclass(frozen=True)
class Holdings:
    """It holds no tensor, because a hook on a parameter may refer to the optimizer."""

    models: dict[WatchedModel, set[int]]
    """For each watched model, the indices of the parameters that the optimizer updates."""
    has_wrapped: bool
    """Whether the optimizer updates a parameter of a wrapper."""
    unmanaged: dict[str, int]
    """Sorted by name: the position in `parameters_of` of each parameter that nothing averages."""
    is_complete: bool
    """False if some parameter's model has not been found yet."""


_known: MutableMapping[Optimizer, tuple[object, Holdings]] = weakref.WeakKeyDictionary()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _work_out(watcher: Watcher, optimizer: Optimizer) -> Holdings:
    for model in watcher.models:
        if any(each.optimizer_id == id(optimizer) for each in model.description.shardings):
            return Holdings({model: set(range(len(model.parameters)))}, False, {}, True)
    parameters = parameters_of(optimizer)
    held = set(map(id, parameters))
    wrapped = {key for wrapper in discovery.open_wrappers() for key in wrapper.parameter_ids()}
    models: dict[WatchedModel, set[int]] = {}
    known, names = set(wrapped), {}
    for model in filter(lambda model: model.root() is not None, watcher.models):
        for index, parameter in enumerate(model.parameters):
            if parameter.trained_as in held:
                models.setdefault(model, set()).add(index)
                known.add(parameter.trained_as)
                if index in model.description.unmanaged:
                    prefix = "" if model.is_shared else f"{model.name}."
                    names[parameter.trained_as] = prefix + model.description.names[index]

    unknown = [p for p in parameters if id(p) not in known and isinstance(p, nn.Parameter)]
    unmanaged = {
        position: names.get(id(p))
        or f"{type(optimizer).__name__}'s parameter {position} {list(p.shape)}"
        for position, p in enumerate(parameters)
        if id(p) in names or (id(p) not in known and isinstance(p, nn.Parameter))
        if private.is_plain(p) and not fsdp1.is_flattened(p) and id(p) not in wrapped
    }
    by_name = dict(sorted(zip(distinct_names(unmanaged.values()), unmanaged, strict=True)))
    return Holdings(models, not held.isdisjoint(wrapped), by_name, not unknown)


def holdings_of(watcher: Watcher, optimizer: Optimizer) -> Holdings:
    def state() -> object:
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        wrappers = sorted((id(each), each.revision) for each in discovery.open_wrappers())
        return id(watcher), watcher.searches, sizes, wrappers

    made_for, holdings = _known.get(optimizer, (None, None))
    if holdings is None or made_for != state():
        is_new = holdings is None or holdings.is_complete
        holdings = _work_out(watcher, optimizer)
        # A parameter that a search has not found belongs to no module, so it causes no more.
        if not holdings.is_complete and is_new and watcher.search():
            holdings = _work_out(watcher, optimizer)
        _known[optimizer] = state(), holdings
    return holdings
