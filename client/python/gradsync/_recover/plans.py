"""Carries the wrapped models' bucket plans across a restart.

Where three or more ranks add up a bucket over NCCL or Gloo, an element's place in it decides
the order of its sum, and so its last bits. A plan adapts to what earlier steps have shown, so a
resumed job must start from what the planner had learnt.
"""

from collections.abc import Iterator

from gradsync._ddp.parameter_set import ParameterSet


def _registered() -> list[ParameterSet]:
    return [each for each in ParameterSet.live() if each.reducer is not None and each.is_open]


def save() -> list[bytes | None]:
    """One entry for each model. None means that the model's sums do not depend on its plan."""
    return [
        each.reducer.save_planner()
        if each.reducer and len(each.ranks) > 2 and not (each.reducer.is_direct or each.comm_hook)
        else None
        for each in _registered()
    ]


def restore(planners: list[bytes | None]) -> None:
    """A collective of each model's group."""
    ParameterSet.refresh_all()
    for each, planner in zip(_registered(), planners, strict=False):
        if planner is not None:
            each.register(planner)


def inexact_hooks() -> Iterator[str]:
    """Says why each communication hook that may change a resumed job's bits may do so."""
    for each in _registered():
        if (hook := each.comm_hook) is None:
            continue
        if not hook.is_stateless:
            yield f"the state of the communication hook {hook.name} is not in the snapshot"
        elif len(each.ranks) > 2:
            yield f"the communication hook {hook.name} gets other buckets in a first step"
