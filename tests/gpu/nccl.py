"""NCCL groups for any number of ranks, also where they must share a GPU."""

import os

import torch
import torch.distributed as dist


def create_nccl_group(interface="lo"):
    """Return an NCCL group of all ranks, and this rank's device, which becomes the current one.

    NCCL rejects two ranks on one GPU of one host. With a host id each, they use sockets on `interface`.
    """
    rank = dist.get_rank()
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME=interface, NCCL_IB_DISABLE="1")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return dist.new_group(backend="nccl"), device
