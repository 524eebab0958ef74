"""Checks the wrapper's arguments as DDP does."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradsync._compat import torch_private as private


def group_of(process_group: dist.ProcessGroup | None, device_mesh: Any) -> dist.ProcessGroup:
    if device_mesh is not None:
        if process_group is not None:
            raise RuntimeError("Cannot specify both process_group and device_mesh arguments.")
        if device_mesh.ndim != 1:
            raise RuntimeError(f"Only 1D device mesh is supported, but got {device_mesh}.")
        process_group = device_mesh.get_group(mesh_dim=0)
    group = dist.group.WORLD if process_group is None else process_group
    if group is None:
        raise ValueError("call torch.distributed.init_process_group before wrapping a module")
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"rank {dist.get_rank()} is not a member of process_group")
    return group


def devices(
    device: torch.device,
    device_ids: Sequence[int | torch.device] | None,
    output_device: int | torch.device | None,
) -> tuple[list[int] | None, int | None]:
    if device_ids is not None and len(device_ids) > 1:
        raise ValueError("device_ids can only be None or contain a single element.")
    if device_ids and device.type != "cpu":
        output_device = device_ids[0] if output_device is None else output_device
        return [private.device_index(device_ids[0])], private.device_index(output_device)
    if device_ids or output_device:
        raise ValueError(
            f"device_ids {device_ids} and output_device {output_device} need a module on a GPU, "
            f"and each other, but the module is on {device}."
        )
    return None, None


def bucket_caps(single: float | None, several: Sequence[float] | None) -> list[int]:
    """`bucket_cap_mb_list`, or else `bucket_cap_mb`, in bytes. Empty if neither is given."""
    caps = several or ([] if single is None else [single])
    for cap in caps:
        if not 0 <= cap < 2**40:
            name = "bucket_cap_mb_list" if several else "bucket_cap_mb"
            raise ValueError(f"{name} takes sizes in MiB, not {cap}")
    return [max(1, int(cap * 2**20)) for cap in caps]


def check_layers(module: nn.Module, device: torch.device) -> None:
    if device.type == "cpu" and any(isinstance(m, nn.SyncBatchNorm) for m in module.modules()):
        raise ValueError("SyncBatchNorm layers only work with GPU modules")
