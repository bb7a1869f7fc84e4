"""Emulated links, under real gloo groups."""

import asyncio
import os
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from rackline.local.links import LinkEmulator, find_emulation_error
from rackline.plan import Fabric
from rackline.worker.link_emulation import patch_gloo
from tests.plans import build_placed_plan
from tests.ranks import create_context, run_ranks

UPLINK_BITS_PER_SECOND = 40e6
PLAN = build_placed_plan((2, 2), nic=2e9, uplink=UPLINK_BITS_PER_SECOND)
TENSOR_BYTES = 1 << 20


def time_all_reduce():
    """Return the start and end times of an all-reduce on a group that the script creates."""
    group, tensor = dist.new_group(), torch.full((TENSOR_BYTES // 4,), float(dist.get_rank()))
    start_time = time.monotonic()
    dist.all_reduce(tensor, group=group)
    assert tensor.unique().tolist() == [6]
    return start_time, time.monotonic()


def time_transfers_between_racks():
    """Return the start and end times of two simultaneous sends, on a group like those of the runtime."""
    rank, tensor = dist.get_rank(), torch.zeros(TENSOR_BYTES, dtype=torch.uint8)
    group = dist.ProcessGroupGloo(create_context().store, rank, 4)
    start_time = time.monotonic()
    (group.send([tensor], rank + 2, 0) if rank < 2 else group.recv([tensor], rank - 2, 0)).wait()
    end_time = time.monotonic()
    dist.barrier()
    return start_time, end_time


def run_on_emulated_node(rank, environments, function):
    os.environ.update(environments[rank])
    patch_gloo(dist)
    return function()


@pytest.mark.parametrize(
    ("function", "uplink_bytes", "total_bytes"),
    [
        # Each rank of a ring sends 2 * 3/4 of the tensor to its neighbor.
        (time_all_reduce, 1.5 * TENSOR_BYTES, 6 * TENSOR_BYTES),
        (time_transfers_between_racks, 2 * TENSOR_BYTES, 2 * TENSOR_BYTES),
    ],
)
async def test_all_gloo_traffic_is_relayed_and_shares_uplink(function, uplink_bytes, total_bytes):
    emulator = LinkEmulator(lambda: PLAN)
    async with emulator.serve_relays():
        environments = [emulator.build_environment(worker.node) for worker in PLAN.workers]
        intervals = await asyncio.to_thread(run_ranks, 4, run_on_emulated_node, environments, function)
    start_times, end_times = zip(*intervals, strict=True)
    assert max(end_times) - min(start_times) >= uplink_bytes * 8 / UPLINK_BITS_PER_SECOND
    assert emulator.relayed_bytes == pytest.approx(total_bytes, rel=0.01)


def test_path_has_links_of_each_level_that_it_crosses():
    emulator = LinkEmulator(lambda: PLAN)

    def list_bandwidths(source, destination):
        return [link.bytes_per_second * 8 for link in emulator.list_links(source, destination)]

    assert list_bandwidths("n0", "n0") == []
    assert list_bandwidths("n0", "n1") == [2e9] * 2
    assert list_bandwidths("n0", "n2") == [2e9] * 2 + [UPLINK_BITS_PER_SECOND] * 2
    forward_links, reverse_links = emulator.list_links("n0", "n2"), emulator.list_links("n2", "n0")
    assert set(map(id, forward_links)).isdisjoint(map(id, reverse_links))


@pytest.mark.parametrize(
    ("plan", "expected_cause"),
    [
        (build_placed_plan(), "--nodes"),
        (build_placed_plan((1,), nic=1e9), "one node"),
        (replace(PLAN, accelerated=True), "GPUs"),
        (replace(PLAN, processes_per_worker=5), "has 20"),
        (replace(PLAN, fabric=Fabric("torus", (4,), ((0,), (1,), (2,), (3,)), ("eth1",))), "torus"),
    ],
)
def test_unsupported_plan_is_rejected_with_cause(plan, expected_cause):
    assert expected_cause in find_emulation_error(plan)
