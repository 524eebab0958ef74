"""Describes this rank's GPUs, for findings about a GPU that is missing or shared."""

import os
import re
import socket

import torch

from gradsync._base.frames import as_text
from gradsync._base.load import native
from gradsync._base.settings import setting

_NO_SUCH_GPU = re.compile(
    r"invalid device ordinal|invalid device id|no cuda gpus are available|no gpus found"
    r"|found no nvidia driver|device_id .* is out of range|requires at least one cuda device",
    re.IGNORECASE,
)
_FAILED_GPU = "_gradsync_failed_gpu"


def describe_visible_gpus() -> str:
    """Returns a clause that gives this rank's LOCAL_RANK, and the GPUs that it can see."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return as_text(
        f"its local rank is {setting('LOCAL_RANK') or 'not set'}, and it sees {count} "
        f"GPU{'' if count == 1 else 's'} (CUDA_VISIBLE_DEVICES "
        + ("is not set)" if visible is None else f'is "{visible}")')
    )


def missing_gpu_problem(error: BaseException | None) -> str:
    """If `error` says that a GPU does not exist, describes the visible GPUs. Otherwise empty."""
    has_cuda_error_type = isinstance(error, (RuntimeError, ValueError, AssertionError))
    return (
        describe_visible_gpus() if has_cuda_error_type and _NO_SUCH_GPU.search(str(error)) else ""
    )


def note_failed_creation(error: BaseException, device_id: torch.device | None) -> None:
    """Records in `error` the GPU on which PyTorch has just failed to make an NCCL group.

    `device_id` is the script's argument of that name. Without it, PyTorch goes by LOCAL_RANK.
    """
    local_rank, count = setting("LOCAL_RANK"), torch.cuda.device_count()
    if device_id is None and local_rank.isdecimal() and count:
        device_id = torch.device("cuda", int(local_rank) % count)
    if device_id is not None and (device_id.index or 0) < count:
        setattr(error, _FAILED_GPU, device_id)


def gpu_of_failed_creation(error: BaseException | None) -> torch.device | None:
    return getattr(error, _FAILED_GPU, None)


def claim_gpu(group: native.Group, device: torch.device) -> None:
    """Tells the coordinator that this rank uses `device` in an NCCL group, which no other may."""
    if gpu := gpu_identity(device):
        group.claim_device(gpu, f"on {device}; {describe_visible_gpus()}")


def gpu_identity(device: torch.device) -> str:
    """Returns a string that is equal on ranks which NCCL would refuse for sharing a GPU.

    The string is empty if NCCL has been told to allow sharing, or if the GPU's UUID is unknown.
    """
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
    if uuid is None or setting("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return ""
    return as_text(f"{setting('NCCL_HOSTID') or socket.gethostname()}/{uuid}")
