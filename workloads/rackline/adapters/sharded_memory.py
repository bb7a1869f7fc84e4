"""Estimates the per-rank memory of a sharded model's route, and computes its budget."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist

from rackline.adapters.context import AdapterContext
from rackline.adapters.memory import (
    MAX_MEMORY_FACTOR,
    MemoryReservation,
    get_host_memory_headroom,
    is_gpu,
    without_residuals,
)
from rackline.adapters.sharded_parameter import ShardedParameter
from rackline.adapters.weight_cache import MAX_PREFETCHED_BUCKETS, list_cache_groups
from rackline.plan import Plan, Route
from rackline.plan.network import Network

HEADROOM_FRACTION = 0.5
"""The fraction of the headroom that all groups' buffers may use. The rest is reserved for larger batches."""
MAX_MMAP_THRESHOLD_BYTES = 2**25
"""The largest block size for which glibc adjusts its dynamic thresholds."""


def raise_malloc_thresholds() -> None:
    """Make glibc reuse the memory of freed messages, which it would unmap and fault in again in each step.

    Freeing a mapped block raises its dynamic thresholds, as any large tensor of the script would. The block
    is never written, so it takes no memory.
    """
    torch.empty(MAX_MMAP_THRESHOLD_BYTES - 2**20, dtype=torch.uint8, device="cpu")


def agree_on_memory_budget(
    context: AdapterContext, reservation: MemoryReservation, group: dist.ProcessGroup
) -> float | None:
    """Return the bytes that every rank of `group` can allocate, or None if one's peak is not known yet.

    The budget is for the owner of `reservation`, and excludes what the process's other groups have reserved.
    """
    budget_bytes, device = -1.0, reservation.device
    if reservation.is_peak_known:
        if is_gpu(device):
            headroom = context.memory.get_device_headroom(device)
        else:
            headroom = get_host_memory_headroom(context.plan.processes_per_worker)
        reserved_bytes = context.memory.sum_other_reservations(reservation)
        budget_bytes = max(0.0, HEADROOM_FRACTION * headroom - reserved_bytes)
    budget = torch.tensor([budget_bytes], dtype=torch.float64, device=device)
    dist.all_reduce(budget, dist.ReduceOp.MIN, group)
    return budget.item() if budget.item() >= 0 else None


def estimate_residual_bytes(plan: Plan, route: Route, gradient_numel: int) -> float:
    """Return a bound on a rank's residuals and messages.

    A domain's outbound values are sharded over its ranks.
    """
    residual_free_codecs = without_residuals(route).codecs
    return sum(
        MAX_MEMORY_FACTOR * torch.float32.itemsize * gradient_numel / len(list_cache_groups(plan, level))
        for level in Network(plan).max_member_counts
        if route.codecs[level] != residual_free_codecs[level]
    )


def estimate_max_buffer_bytes(
    plan: Plan, gradient_numel: int, cached_units: Sequence[Sequence[ShardedParameter]]
) -> float:
    """Return a bound on a rank's residuals, messages and cache of `cached_units`, on any route."""
    route = replace(plan.route, codecs=("adaptive",) * len(plan.levels))
    levels = Network(plan).max_member_counts if cached_units else ()
    cache_bytes = max((estimate_cache_bytes(plan, level, cached_units) for level in levels), default=0)
    return estimate_residual_bytes(plan, route, gradient_numel) + cache_bytes


def estimate_cache_bytes(plan: Plan, level: int, units: Sequence[Sequence[ShardedParameter]]) -> int:
    """Return a bound on a rank's cache for `level`: its cache group's shards and the in-flight buffers."""
    shard_bytes = [
        sum(parameter.shard_numel * parameter.dtype.itemsize for parameter in unit) for unit in units
    ]
    cache_group_size = max(map(len, list_cache_groups(plan, level)))
    update_bytes = (cache_group_size + 1) * sum(sorted(shard_bytes)[-MAX_PREFETCHED_BUCKETS:])
    gather_bytes = (cache_group_size + plan.world_size) * max(shard_bytes)
    return cache_group_size * sum(shard_bytes) + update_bytes + gather_bytes
