"""The private tables of optimizers' hooks."""

import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks


def has_scripts_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `optimizer.step` has a pre-hook other than the one global hook that is gradsync's."""
    return bool(optimizer._optimizer_step_pre_hooks) or len(_global_optimizer_pre_hooks) > 1
