"""What an optimizer's `step` means for wrapped models.

That is the check for non-finite gradients, the count of updates whose gradients no step has
averaged, and the learning rates for a drift finding.
"""

import functools
import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradsync._ddp import non_finite
from gradsync._ddp.parameter_set import ParameterSet
from gradsync._watch import optimizer_steps

# Used as an ordered set of the optimizers that have stepped.
_stepped: "weakref.WeakKeyDictionary[Optimizer, None]" = weakref.WeakKeyDictionary()


def _applies_local_gradients(optimizer: Optimizer, parameter_set: ParameterSet) -> bool:
    if not parameter_set.local_updates.has_gradients:
        return False
    local = [t.parameter for t in parameter_set.owned if t.used and t.parameter.grad is not None]
    return bool(_groups_holding(local, [optimizer]))


def _before_update(optimizer: Optimizer) -> None:
    _stepped[optimizer] = None
    non_finite.before_update(optimizer)
    for each in ParameterSet.live():
        is_suspect = each.local_updates.spoil_average and each.keeps_replicas_equal
        if is_suspect and _applies_local_gradients(optimizer, each):
            each.unsynced_check.begin(
                each.ranks, each.steps, each.names, [t.parameter for t in each.tracked]
            )


def _after_update(optimizer: Optimizer) -> None:
    for each in ParameterSet.live():
        if _applies_local_gradients(optimizer, each):
            each.note_local_update()


@functools.cache
def install() -> None:
    optimizer_steps.before_update.append(_before_update)
    optimizer_steps.after_update.append(_after_update)


def notice_unseen_update(parameter_set: ParameterSet) -> None:
    """Before a backward: finds out whether an earlier, local backward's gradients were applied.

    Where no optimizer has been seen to hold the parameters, the script updates them in some other
    way. Gradients that the script has cleared or changed then count as applied.
    """
    local = parameter_set.local_updates
    if not local.were_touched:
        return
    if not _groups_holding([tracked.parameter for tracked in parameter_set.owned], list(_stepped)):
        parameter_set.note_local_update()
    elif local.were_cleared:
        local.forget_gradients()


def _groups_holding(values: list[Tensor], optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    wanted = set(map(id, values))
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [group for group in groups if not wanted.isdisjoint(map(id, group["params"]))]


def learning_rates(values: list[Tensor]) -> list[float]:
    """The rates of the groups that hold any of `values`, but for rates that are on a GPU."""
    rates: list[Any] = [group.get("lr") for group in _groups_holding(values, list(_stepped))]
    return [float(rate) for rate in rates if isinstance(rate, float) or _is_cpu_scalar(rate)]


def _is_cpu_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.numel() == 1
