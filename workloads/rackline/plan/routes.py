"""Selects the best permitted route for a gradient size."""

import math
from dataclasses import replace
from typing import cast

from rackline.plan.codec_registry import CODECS, RESIDUAL_FREE_CODEC
from rackline.plan.cost import ASSUMED_GRADIENT_BYTES, Cost, estimate_cost, is_native
from rackline.plan.document import DocumentError
from rackline.plan.model import Fidelity, Plan, Route, RouteRequest
from rackline.plan.network import Network
from rackline.plan.reasons import explain_route
from rackline.plan.route_candidates import list_permitted_codecs, list_permitted_routes
from rackline.plan.strategy_registry import STRATEGIES, get_strategy_spec

SAMPLED_GRADIENT_SIZES = [4**power for power in range(6, 19)]
"""The sizes, 4 KiB to 64 GiB, at which routes are compared. The Plan omits a route that is best at none."""

RUNTIME_PENALTY = 1.05
"""The speedup that a route needs to replace DDP's native all-reduce."""
LOSSY_PENALTY = 1.10
"""The additional speedup that a lossy route needs."""
PENALTY_PER_HALVING = 1.01
"""The additional speedup that a route needs for each halving of a level's bits per value."""


def select_route(plan: Plan, request: RouteRequest) -> Plan:
    """Return the placed `plan` with its best route, the alternatives for other sizes, and the reasons.

    Raises NoFeasibleRouteError if `request` permits no route.
    """
    tuning = request if _is_tunable(plan, request) else None
    plan = replace(plan, fidelity=cast(Fidelity, request.fidelity), tuning=tuning)
    network = Network(plan)
    costs = get_permitted_route_costs(network, request)
    gradient_bytes = plan.gradient_bytes or ASSUMED_GRADIENT_BYTES
    best = _find_best_route(costs, gradient_bytes)
    kept = {_find_best_route(costs, size) for size in SAMPLED_GRADIENT_SIZES}
    for kind in {(route.strategy, route.offload) for route in costs}:
        kind_costs = {route: cost for route, cost in costs.items() if (route.strategy, route.offload) == kind}
        kept |= {_find_best_route(kind_costs, gradient_bytes), next(iter(kind_costs))}
    alternatives = tuple(route for route in costs if route in kept and route != best)
    routed = replace(plan.with_route(best), alternatives=alternatives)
    return replace(routed, reasons=plan.reasons + explain_route(routed, network, request))


def estimate_best_route_seconds(plan: Plan, request: RouteRequest) -> float:
    """Return the estimated time of the route that `select_route` would select, to compare placements."""
    costs = get_permitted_route_costs(Network(plan), request)
    gradient_bytes = plan.gradient_bytes or ASSUMED_GRADIENT_BYTES
    return costs[_find_best_route(costs, gradient_bytes)].get_total_seconds(gradient_bytes)


def select_route_for_size(plan: Plan, gradient_bytes: int, value_bytes: float = 4) -> Plan:
    """Return `plan` with the best of its routes for `gradient_bytes` in values of `value_bytes` each."""
    best = _find_best_route(_get_planned_route_costs(plan, value_bytes), gradient_bytes)
    return replace(plan.with_route(best), gradient_bytes=gradient_bytes, alternatives=())


def is_route_permitted(plan: Plan, route: Route) -> bool:
    """Return whether the ranks of `plan` could have selected `route`, from labels or from measurements."""
    if not len(route.codecs) == len(route.stages) == len(plan.levels):
        return False
    if plan.tuning and route.strategy in STRATEGIES and get_strategy_spec(route).is_available(plan):
        return set(route.codecs) <= set(list_permitted_codecs(plan.tuning))
    return any(
        replace(route, codecs=planned.codecs) == planned
        and all(map(_is_codec_permitted, route.codecs, planned.codecs))
        for planned in (plan.route, *plan.alternatives)
    )


def list_candidate_routes(plan: Plan) -> list[tuple[Route, float]]:
    """Return the plan's routes with their estimated seconds, fastest first."""
    gradient_bytes = plan.gradient_bytes or ASSUMED_GRADIENT_BYTES
    costs = _get_planned_route_costs(plan)
    seconds = {route: cost.get_total_seconds(gradient_bytes) for route, cost in costs.items()}
    return sorted(seconds.items(), key=lambda item: item[1])


def validate_route_names(plan: Plan) -> None:
    """Raise DocumentError if `plan` names a strategy or codec that this release does not have."""
    for route in (plan.route, *plan.alternatives):
        unknown = [f"codec {codec}" for codec in route.codecs if codec not in CODECS]
        if route.strategy not in STRATEGIES:
            unknown.append(f"strategy {route.strategy}")
        if unknown:
            raise DocumentError(f"this release does not support {unknown[0]}")


def get_permitted_route_costs(network: Network, request: RouteRequest) -> dict[Route, Cost]:
    """Return the cost of every route that `request` permits on `network`."""
    return {route: estimate_cost(network, route) for route in list_permitted_routes(network, request)}


def drop_ineffective_codecs(network: Network, route: Route) -> Route:
    """Return `route` without the codecs that would not shrink values of `network.value_bytes`."""
    codecs = tuple(codec if network.get_wire_ratio(codec) < 1 else "none" for codec in route.codecs)
    return replace(route, codecs=codecs)


def get_log2_compression_factor(route: Route) -> float:
    """Return log2 of the compression factor of each codec of `route`, summed over its levels."""
    codecs = (codec for codec, stage in zip(route.codecs, route.stages, strict=True) if stage != "skip")
    return -sum(math.log2(CODECS[codec].ratio) for codec in codecs)


def get_route_penalty(route: Route) -> float:
    """Return the factor by which the time of `route` is multiplied before it is compared with another's."""
    if is_native(route):
        return 1.0
    log2_factor = get_log2_compression_factor(route)
    penalty: float = RUNTIME_PENALTY * PENALTY_PER_HALVING**log2_factor
    if log2_factor or not get_strategy_spec(route).is_exact:
        penalty *= LOSSY_PENALTY
    return penalty


def _is_codec_permitted(codec: str, planned_codec: str) -> bool:
    """Return whether `codec` may replace a `planned_codec` that is ineffective or needs too much memory."""
    return codec in ("none", planned_codec) or (codec == RESIDUAL_FREE_CODEC and planned_codec != "none")


def _is_tunable(plan: Plan, request: RouteRequest) -> bool:
    """Return whether `request` lets the ranks of `plan` tune the route from measurements.

    Timing must not change exact results, and the other strategies have one route or tune themselves.
    """
    spans_nodes = any(member.node != plan.workers[0].node for member in plan.members)
    return (
        spans_nodes
        and request.fidelity != "exact"
        and request.codec == "auto"
        and request.strategy in ("auto", "hierarchical", "parameter-server")
        and not plan.staleness
    )


def _get_planned_route_costs(plan: Plan, value_bytes: float = 4) -> dict[Route, Cost]:
    network = Network(plan, value_bytes=value_bytes)
    routes = (drop_ineffective_codecs(network, route) for route in (plan.route, *plan.alternatives))
    return {route: estimate_cost(network, route) for route in routes}


def _find_best_route(costs: dict[Route, Cost], gradient_bytes: int) -> Route:
    return min(
        costs, key=lambda route: costs[route].get_total_seconds(gradient_bytes) * get_route_penalty(route)
    )
