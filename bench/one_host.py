"""Places the ranks of a job on this host's devices, talking over loopback only."""

import os

import torch

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

_SOCKETS_ONLY = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
}


def ranks_share_a_gpu(world_size: int) -> bool:
    return torch.cuda.device_count() < world_size


def claim_device(device_type: str, rank: int, world_size: int) -> torch.device:
    """Returns this rank's device, and makes it current. Call before `init_process_group`."""
    os.environ.update(LOOPBACK)
    if device_type == "cpu":
        return torch.device("cpu")
    if ranks_share_a_gpu(world_size):
        # NCCL refuses two ranks on one GPU only if it believes that they are on one host.
        os.environ.update(_SOCKETS_ONLY, NCCL_HOSTID=f"rank{rank}")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
