"""The adapter for `FullyShardedDataParallel`. See `sharding`.

FSDP1 puts the parameters of each wrapped module into one flat parameter, which a *handle* manages.
"""

import sys
from collections.abc import Hashable
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from gradsync._compat.torch_private import sharding
from gradsync._compat.torch_private.fsdp2 import GATHER_ADVICE
from gradsync._compat.torch_private.sharding import AroundMove, Move, Parameter, Sharding, weakly

MODULE = "torch.distributed.fsdp._runtime_utils"
"""The module to give to `surround_moves`."""


def _keys_of(handle: Any) -> list[Hashable]:
    return [(id(handle), index) for index in range(len(handle.flat_param._param_infos))]


def surround_moves(module: ModuleType, around: AroundMove) -> None:
    def gather(handle: Any, *_args: Any, **_kwargs: Any) -> Move:
        return Move(_keys_of(handle), None, GATHER_ADVICE)

    def reduce(_state: Any, handle: Any) -> Move:
        flat = handle.flat_param
        sizes = flat._numels_with_padding
        parts = flat.grad.detach()[: sum(sizes)].split(sizes)
        is_padding = flat._is_padding_mask
        gradients = [part for part, pads in zip(parts, is_padding, strict=True) if not pads]
        return Move(_keys_of(handle), gradients, GATHER_ADVICE)

    sharding.surround_function(module.FlatParamHandle, "_all_gather_flat_param", around, gather)
    sharding.surround_function(module, "_reduce_grad", around, reduce)
    sharding.surround_function(module, "_reduce_grad_no_shard", around, reduce)


def is_flattened(tensor: Tensor) -> bool:
    """Whether `tensor` is a flat parameter, or an original parameter that is a view into one."""
    return getattr(tensor, "_fsdp_flattened", False)


def _describe_parameter(handle: Any, index: int, replicas: sharding.Ranks) -> Parameter:
    def trained(alive: Any) -> Any:
        originals = alive.flat_param._params
        return alive.flat_param if originals is None else originals[index]

    def value(alive: Any) -> Any:
        where = alive.flat_param._shard_param_infos[index]
        shard = getattr(alive.flat_param, "_local_shard", None)
        if shard is None or not where.in_shard:
            return None
        return shard.narrow(0, where.offset_in_shard, where.numel_in_shard)

    info = handle.flat_param._param_infos[index]
    return Parameter(
        id(info.module),
        info.param_name,
        key=(id(handle), index),
        trained_as=id(trained(handle)),
        dtype=handle._orig_param_dtype,
        shape=tuple(handle.flat_param._shapes[index]),
        value=weakly(handle, value),
        gradient=None,
        is_frozen=weakly(handle, lambda alive: not trained(alive).requires_grad, True),
        replicas=replicas,
    )


def _unreduced(handle: Any) -> list[Hashable]:
    flat = handle.flat_param
    is_whole = flat.grad is not None and flat.grad.numel() > flat._sharded_size.numel()
    return _keys_of(handle) if handle.uses_sharded_strategy and is_whole else []


def describe(module: nn.Module) -> Sharding | None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(module, fsdp.FullyShardedDataParallel):
        return None
    if (handle := module._handle) is None:
        return None
    ranks = sharding.ranks_in(module.process_group)
    between_nodes = sharding.ranks_in(vars(module).get("_inter_node_pg"))
    spans_job = len(ranks) * len(between_nodes) == dist.get_world_size()
    replicas = between_nodes if handle.uses_sharded_strategy else ranks
    count = len(handle.flat_param._param_infos)
    return Sharding(
        "FSDP1",
        [_describe_parameter(handle, index, replicas) for index in range(count)],
        like_ranks=tuple(range(dist.get_world_size())) if spans_job else ranks,
        data_ranks=max(ranks, between_nodes, key=len),
        unreduced=weakly(handle, _unreduced, []),
        unwatched="missing gradients within a wrapped module, which FSDP1 fills with zeros",
    )
