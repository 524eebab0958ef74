"""Optimizers."""

import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks


def has_scripts_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether any hook but gradsync's one runs before the optimizer's step."""
    return bool(optimizer._optimizer_step_pre_hooks) or len(_global_optimizer_pre_hooks) > 1
