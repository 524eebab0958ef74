"""Keeps a snapshot of spoiled or drifted weights from replacing a good one."""

import torch
from torch import Tensor

from gradsync._ddp.parameter_set import ParameterSet
from gradsync._recover.state.encoding import Encoder
from gradsync._watch import measures

# The coordinator stops a job for drift within two checks, which are 100 steps apart. If the job
# goes on for longer, the difference is one that it accepts, such as rounding or local updates.
_STEPS_UNTIL_ACCEPTED = 300


def first_spoiled(tensors: dict[str, Tensor]) -> str | None:
    """The key of a tensor that holds NaN or positive infinity. Masks hold negative infinity."""
    keys = list(tensors)
    positions, are_finite = measures.find_non_finite(list(tensors.values()))
    suspects = (
        keys[p] for p, is_finite in zip(positions, are_finite.wait(), strict=True) if not is_finite
    )
    return next((key for key in suspects if measures.is_spoiled(tensors[key])), None)


class DriftGuard:
    """Looks at the trainable parameters of the models that all ranks have wrapped together."""

    def __init__(self, world_size: int) -> None:
        self.is_accepted = False
        self._world_size = world_size
        self._since: int | None = None

    def first_drifted(
        self, encoder: Encoder, replicated: dict[str, Tensor], step: int
    ) -> str | None:
        """The key of such a parameter that is not in `replicated`, unless that is accepted."""
        keys = (
            encoder.key_of(tracked.parameter)
            for each in ParameterSet.live()
            if len(each.ranks) == self._world_size and each.keeps_replicas_equal
            for tracked in each.owned
            if tracked.parameter.requires_grad and tracked.parameter.layout is torch.strided
        )
        drifted = next((key for key in keys if key is not None and key not in replicated), None)
        if drifted is None:
            self._since = None
        elif self._since is None:
            self._since = step
        elif step - self._since >= _STEPS_UNTIL_ACCEPTED:
            self.is_accepted = True
        return None if self.is_accepted else drifted
