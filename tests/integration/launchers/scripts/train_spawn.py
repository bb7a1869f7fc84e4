"""Spawns two ranks in each pod: as a multi-node world, or as the single-node world of the DDP tutorial."""

import os
import sys

import torch.distributed as dist
import torch.multiprocessing as mp
from train_ddp import train_model

PROCESS_COUNT = 2


def run_multi_node_rank(index, node_rank, node_count):
    dist.init_process_group(
        "gloo", rank=node_rank * PROCESS_COUNT + index, world_size=node_count * PROCESS_COUNT
    )
    train_model()


def run_single_node_rank(index):
    # Test pods share one loopback interface, so each has its own port.
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=os.environ["LOCAL_PORT"])
    dist.init_process_group("gloo", rank=index, world_size=PROCESS_COUNT)
    train_model()


if __name__ == "__main__":
    if sys.argv[1] == "multi-node":
        node_rank, node_count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        mp.spawn(run_multi_node_rank, args=(node_rank, node_count), nprocs=PROCESS_COUNT)
    else:
        mp.start_processes(run_single_node_rank, nprocs=PROCESS_COUNT, start_method=sys.argv[2])
