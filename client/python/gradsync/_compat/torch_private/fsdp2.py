"""The adapter for `fully_shard`, and for the `replicate` that is built on it. See `sharding`."""

import sys
from collections.abc import Hashable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from gradsync._compat.torch_private import sharding
from gradsync._compat.torch_private.sharding import AroundMove, Move, Parameter, Sharding, weakly

MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
"""The module to give to `surround_moves`."""

GATHER_ADVICE = (
    "Under FSDP, all ranks must call the same sharded modules in the same order, and as often. "
    "Look for a module, an evaluation or a state_dict that only some ranks run, and for ranks "
    "with different numbers of batches."
)
_REDUCE_ADVICE = (
    "FSDP2 reduces whichever gradients a rank has, so all ranks must have the same ones. Call "
    "set_reduce_scatter_unused_params(True) on the model, if your PyTorch has it, or add "
    "0 * parameter.sum() to the output for each parameter that a rank does not use. All ranks must "
    "also call the same sharded modules, and as often."
)


def surround_moves(module: ModuleType, around: AroundMove) -> None:
    def gather(fsdp_params: list[Any], *_args: Any, **_kwargs: Any) -> Move:
        return Move(list(map(id, fsdp_params)), None, GATHER_ADVICE)

    def reduce(
        fsdp_params: list[Any], gradients: list[Tensor], *_args: Any, **_kwargs: Any
    ) -> Move:
        return Move(list(map(id, fsdp_params)), gradients, _REDUCE_ADVICE)

    sharding.surround_function(module, "foreach_all_gather", around, gather)
    sharding.surround_function(module, "foreach_reduce", around, reduce)


def _groups_of(state: Any) -> list[Any]:
    """Older versions of PyTorch have at most one group of parameters in a module."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _describe_parameter(fsdp_param: Any) -> Parameter:
    sharded, where = fsdp_param.sharded_param, fsdp_param._module_info
    return Parameter(
        id(where.module),
        where.param_name,
        key=id(fsdp_param),
        trained_as=id(sharded),
        dtype=sharded.dtype,
        shape=tuple(sharded.shape),
        value=weakly(fsdp_param, lambda alive: sharding.local_part(alive.sharded_param)),
        gradient=None,
        is_frozen=weakly(fsdp_param, lambda alive: not alive.sharded_param.requires_grad, True),
        replicas=sharding.replica_ranks(sharded) if sharding.is_dtensor(sharded) else (),
    )


def _unreduced(state: Any) -> list[Hashable]:
    return [
        id(each)
        for group in _groups_of(state)
        for each in group.fsdp_params
        if getattr(getattr(each, "_unsharded_param", None), "grad", None) is not None
        or getattr(each, "unsharded_accumulated_grad", None) is not None
        or group._partial_reduce_output is not None
    ]


def describe(module: nn.Module) -> Sharding | None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(module, fsdp.FSDPModule):
        return None
    state = module._get_fsdp_state()
    groups = _groups_of(state)
    fsdp_params = [each for group in groups for each in group.fsdp_params]
    dtensors = filter(sharding.is_dtensor, (each.sharded_param for each in fsdp_params))
    data_ranks = [
        sharding.ranks_in(getattr(group.mesh_info, name, None))
        for group in groups
        for name in ("shard_process_group", "replicate_process_group")
    ]
    return Sharding(
        "replicate" if "Replicate" in type(state).__name__ else "FSDP2",
        list(map(_describe_parameter, fsdp_params)),
        like_ranks=max([*map(sharding.mesh_ranks, dtensors), *data_ranks], key=len, default=()),
        data_ranks=max(data_ranks, key=len, default=()),
        unreduced=weakly(state, _unreduced, []),
    )
