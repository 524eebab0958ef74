"""The private parts of Hugging Face's Trainer that recovery needs."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

MODULE = "transformers.trainer"

SUMS = (
    "_tr_loss",
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "current_flos",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
)
"""The attributes from which a trainer logs its mean loss and its speed."""
LOADERS = (
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_rng_state",
)
"""The methods that read a checkpoint's files other than `trainer_state.json`."""


def on_train(
    module: ModuleType, adapt: Callable[[Any, ExitStack, dict[str, Any]], dict[str, Any]]
) -> None:
    """Calls `adapt(trainer, patches, arguments)` before each run of the training loop.

    The loop gets the arguments that `adapt` returns, and `patches` is closed after it. This does
    nothing for a version of Trainer that lacks the loop or `get_batch_samples`.
    """
    if not all(hasattr(module.Trainer, n) for n in ("_inner_training_loop", "get_batch_samples")):
        return
    train = module.Trainer._inner_training_loop

    @functools.wraps(train)
    def run(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as patches:
            return train(trainer, *args, **adapt(trainer, patches, kwargs))

    module.Trainer._inner_training_loop = run
