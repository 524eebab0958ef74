"""The adapter for DeepSpeed's engine, with any stage of ZeRO. See `sharding`."""

import dataclasses
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from gradsync._compat.torch_private import sharding
from gradsync._compat.torch_private.sharding import AroundMove, Move, Parameter, Sharding, weakly

MODULE = "deepspeed"
"""The module to give to `surround_moves`."""

_ADVICE = (
    "ZeRO moves whichever parameters a rank uses, so all ranks must use the same ones, in the "
    "same order. Run every module on every rank, and multiply the output of those that a rank "
    "does not need by zero. All ranks must also run as many batches."
)


def _gradient_of(parameter: Any) -> Any:
    """With a wider dtype for accumulation, ZeRO moves a gradient into an attribute of its own."""
    return parameter.grad if parameter.grad is not None else getattr(parameter, "grad_accum", None)


def surround_moves(_: ModuleType, around: AroundMove) -> None:
    def move_of(parameters: list[Any]) -> Move:
        return Move(list(map(id, parameters)), list(map(_gradient_of, parameters)), _ADVICE)

    def average(optimizer: Any, _tensor: Any, communication_data_type: Any) -> Move:
        held = optimizer.ipg_buckets[communication_data_type].params
        return move_of([optimizer.bit16_groups[group][index] for group, index, _ in held])

    def partition(optimizer: Any, communication_data_type: Any) -> Move:
        held = optimizer.ipg_buckets[communication_data_type].params
        keeps_order = optimizer.contiguous_gradients and not optimizer.reduce_scatter
        return move_of(held if keeps_order else sorted(held, key=lambda each: each.ds_id))

    def gather(_coordinator: Any, parameters: Any, *_args: Any, **_kwargs: Any) -> Move:
        absent = [each for each in parameters if each.ds_status.name == "NOT_AVAILABLE"]
        return Move([id(each) for each in sorted(absent, key=lambda p: p.ds_id)], None, _ADVICE)

    early = import_module("deepspeed.runtime.zero.stage_1_and_2").DeepSpeedZeroOptimizer
    sharding.surround_function(early, "average_tensor", around, average)
    third = import_module("deepspeed.runtime.zero.stage3").DeepSpeedZeroOptimizer_Stage3
    name = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"
    sharding.surround_function(third, name, around, partition)
    fetching = import_module("deepspeed.runtime.zero.partitioned_param_coordinator")
    name = "_PartitionedParameterCoordinator__all_gather_params_"
    sharding.surround_function(fetching.PartitionedParameterCoordinator, name, around, gather)


def _describe_parameter(
    owner: nn.Module, tensor: Any, plain: Parameter, ranks: sharding.Ranks
) -> Parameter:
    name = plain.attribute
    gradient = weakly(owner, lambda alive: _gradient_of(alive._parameters[name]))
    if hasattr(tensor, "ds_id"):  # Stage 3 has partitioned it.
        value = weakly(owner, lambda alive: alive._parameters[name].ds_tensor)
        return dataclasses.replace(
            plain, gradient=gradient, value=value, shape=tuple(tensor.ds_shape)
        )
    is_expert = not getattr(tensor, "allreduce", True)
    return dataclasses.replace(plain, gradient=gradient, replicas=() if is_expert else ranks)


def describe(module: nn.Module) -> Sharding | None:
    engines = sys.modules.get("deepspeed.runtime.engine")
    if engines is None or not isinstance(module, engines.DeepSpeedEngine):
        return None
    ranks, stage = (
        sharding.ranks_in(module.data_parallel_group),
        int(module.zero_optimization_stage()),
    )
    return Sharding(
        f"DeepSpeed ZeRO-{stage}" if stage else "DeepSpeed",
        [
            _describe_parameter(owner, tensor, plain, ranks)
            for owner in module.module.modules()
            for tensor, plain in sharding.parameters_in(owner)
        ],
        like_ranks=ranks,
        data_ranks=ranks,
        optimizer_id=id(module.basic_optimizer),
        scales_loss=bool(
            module.fp16_enabled() or getattr(module, "torch_autocast_z0_gradscaler", 0)
        ),
    )
