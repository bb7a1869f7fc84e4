"""Estimates the time of a whole training step on each route, from measured bandwidths and compute time."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from rackline.plan.cost import Cost, estimate_cost, is_native
from rackline.plan.model import Plan, Route, RouteRequest
from rackline.plan.network import Network
from rackline.plan.route_candidates import list_permitted_routes
from rackline.plan.routes import drop_ineffective_codecs, get_log2_compression_factor
from rackline.plan.strategy_registry import get_strategy_spec

STEP_PENALTY = 1.03
"""The step speedup that a route needs to replace the native all-reduce. It applies twice to a lossy route."""
STEP_PENALTY_PER_HALVING = 1.015
"""The additional speedup needed for each halving of a level's bits, which favors higher precision."""
EXPOSED_TRANSFER_FRACTION = 1 / 4
"""The fraction of an overlappable transfer that is exposed, as the last bucket starts after backward."""


class ComputeTimes(NamedTuple):
    """The compute seconds of a step, excluding the gradient wait."""

    total: float
    backward: float
    """The part of `total` that communication can overlap."""


def with_bandwidths(plan: Plan, bandwidths: Mapping[str, float]) -> Plan:
    """Return `plan` with the workers' links at `bandwidths`, in bit/s by level name."""
    levels = []
    for index, level in enumerate(plan.levels):
        if level.name in bandwidths:
            measured = {worker.domains[index]: bandwidths[level.name] for worker in plan.workers}
            level = replace(level, bandwidths=level.bandwidths | measured)
        levels.append(level)
    return replace(plan, levels=tuple(levels))


def get_step_penalty(route: Route) -> float:
    """Return the factor by which a step time on `route` is multiplied before it is compared."""
    if is_native(route):
        return 1.0
    log2_factor = get_log2_compression_factor(route)
    is_lossy = log2_factor > 0 or not get_strategy_spec(route).is_exact
    return float(STEP_PENALTY ** (2 if is_lossy else 1) * STEP_PENALTY_PER_HALVING**log2_factor)


def estimate_step_seconds(cost: Cost, gradient_bytes: int, compute: ComputeTimes) -> float:
    """Return the time of a step whose all-reduce has `cost` and overlaps the backward pass."""
    busy = compute.backward + cost.get_trainer_seconds(gradient_bytes)
    transfer = max(cost.wire, cost.helper) * gradient_bytes
    return (
        compute.total
        - compute.backward
        + max(busy, transfer)
        + EXPOSED_TRANSFER_FRACTION * min(busy, transfer)
    )


def estimate_route_step_seconds(
    plan: Plan, request: RouteRequest, gradient_bytes: int, value_bytes: float, compute: ComputeTimes
) -> dict[Route, float]:
    """Return the estimated step seconds of each route that `request` permits."""
    network = Network(plan, value_bytes=value_bytes)
    routes = {
        drop_ineffective_codecs(network, route): None for route in list_permitted_routes(network, request)
    }
    return {
        route: estimate_step_seconds(estimate_cost(network, route), gradient_bytes, compute)
        for route in routes
    }
