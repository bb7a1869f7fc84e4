"""Converts a Plan to the tiers of a schedule.

A switched network has one tier sequence; a fabric has one per port.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from rackline.plan.codec_registry import get_lowest_ratio_codec
from rackline.plan.model import Fabric, Plan, Stage


class Tier(NamedTuple):
    """One stage of the reduction, over all ranks."""

    domains: tuple[int, ...]
    """For each rank, the domain within which this tier sums."""
    codec: str = "none"
    stage: Stage = "mesh"
    transport_index: int = 0
    order: tuple[int, ...] | None = None
    """For each rank, its domain's index among the siblings, and so in a ring. None is rank order."""
    is_local: bool = False
    """Whether its messages stay within a node."""


TierSequence = tuple[Tier, ...]
"""The tiers that one chunk passes through, narrowest first."""


class TransportGroup(NamedTuple):
    """Ranks that share a transport, and the network interface that it is bound to."""

    ranks: tuple[int, ...]
    interface: str | None = None


def build_tier_sequences(plan: Plan) -> list[TierSequence]:
    """Return the tier sequences of `plan.route`. Chunks are assigned to them round-robin."""
    if fabric := _get_usable_fabric(plan):
        return _build_fabric_tier_sequences(plan, fabric)
    if plan.strategy != "allreduce" or not plan.levels:
        return [build_level_tiers(plan)]
    ring = Tier((0,) * plan.world_size, get_lowest_ratio_codec(plan.route.codecs), "ring")
    return [(Tier(_get_domains(plan, 0), is_local=True), ring)]


def build_level_tiers(plan: Plan) -> TierSequence:
    """Return a tier for the processes of a node, and one for each level whose stage is not skipped."""
    tiers = [Tier(_get_domains(plan, 0), is_local=bool(plan.levels))]
    for parent_index, level in enumerate(plan.levels, 1):
        if level.stage != "skip" or parent_index == len(plan.levels):
            tiers.append(Tier(_get_domains(plan, parent_index), level.codec, level.stage))
    return tuple(tiers)


def list_transport_groups(plan: Plan, rank: int) -> list[TransportGroup]:
    """Return the groups that `rank` belongs to, in the order of `Tier.transport_index`."""
    fabric = _get_usable_fabric(plan)
    if not fabric:
        return [TransportGroup(tuple(range(plan.world_size)))]

    def list_neighbors(dimensions: list[int]) -> tuple[int, ...]:
        domains = _get_fabric_domains(plan, fabric, dimensions)
        return tuple(peer for peer, domain in enumerate(domains) if domain == domains[rank])

    groups = [
        TransportGroup(list_neighbors([dimension]), fabric.interfaces[dimension])
        for dimension in range(len(fabric.shape))
    ]
    return [*groups, TransportGroup(list_neighbors([]))]


def _enumerate_domains(names: Iterable[Hashable], plan: Plan) -> tuple[int, ...]:
    """Number the workers' domain `names`, and repeat each number for the worker's processes."""
    indexes: dict[Hashable, int] = {}
    return tuple(
        indexes.setdefault(name, len(indexes)) for name in names for _ in range(plan.processes_per_worker)
    )


def _get_domains(plan: Plan, level_index: int) -> tuple[int, ...]:
    return _enumerate_domains((worker.domains[level_index:] for worker in plan.workers), plan)


def _get_usable_fabric(plan: Plan) -> Fabric | None:
    """Return the fabric if the workers fill a grid of it. Otherwise some host has no peer in a stage."""
    if not (plan.fabric and plan.levels) or plan.strategy == "allreduce":
        return None
    worker_counts = Counter(plan.fabric.coordinates)
    grid_size = math.prod(len(set(digits)) for digits in zip(*worker_counts, strict=True))
    is_full_grid = len(worker_counts) == grid_size and len(set(worker_counts.values())) == 1
    return plan.fabric if is_full_grid else None


def _get_fabric_domains(plan: Plan, fabric: Fabric, merged_dimensions: list[int]) -> tuple[int, ...]:
    names = (
        tuple(digit for dimension, digit in enumerate(coordinate) if dimension not in merged_dimensions)
        for coordinate in fabric.coordinates
    )
    return _enumerate_domains(names, plan)


def _build_fabric_tier_sequences(plan: Plan, fabric: Fabric) -> list[TierSequence]:
    """Return one tier sequence per dimension, and per direction on a torus.

    Sequence t uses the dimensions in the order t, t + 1, ..., so that no two use one port concurrently.
    """
    dimensions = range(len(fabric.shape))
    coordinates = [fabric.coordinates[rank // plan.processes_per_worker] for rank in range(plan.world_size)]
    host_tier = Tier(_get_fabric_domains(plan, fabric, []), transport_index=len(dimensions), is_local=True)
    codec, stage = get_lowest_ratio_codec(plan.route.codecs), plan.levels[0].stage
    tier_sequences = []
    for direction in (1, -1) if fabric.kind == "torus" else (1,):
        for first in dimensions:
            dimension_order = [*dimensions[first:], *dimensions[:first]]
            tiers = [host_tier]
            for count, dimension in enumerate(dimension_order, 1):
                # Ordered by digit and not by rank, the owners of one range differ only in the next digit.
                order = tuple(direction * coordinate[dimension] for coordinate in coordinates)
                domains = _get_fabric_domains(plan, fabric, dimension_order[:count])
                tiers.append(Tier(domains, codec, stage, dimension, order))
            tier_sequences.append(tuple(tiers))
    return tier_sequences
