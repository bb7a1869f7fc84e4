"""Selects the route of a sharded model, from labels or from measurements."""

from collections.abc import Iterable
from dataclasses import replace

from rackline.plan.cost import Cost, with_native_all_reduce
from rackline.plan.model import Plan, Route, RouteRequest
from rackline.plan.network import Network
from rackline.plan.route_candidates import list_permitted_routes
from rackline.plan.routes import drop_ineffective_codecs, get_route_penalty
from rackline.plan.sharded_cost import estimate_sharded_cost, to_sharded_route
from rackline.plan.step_model import ComputeTimes, estimate_step_seconds


def select_sharded_route(plan: Plan, model_bytes: int, value_bytes: float, gather_count: int) -> Plan:
    """Return `plan` with the best of its routes for a model that gathers `gather_count` times a step."""
    network = Network(plan, value_bytes=value_bytes)
    routes = (plan.route, *plan.alternatives)
    if not network.max_member_counts:  # The ranks are on one node.
        routes = (with_native_all_reduce(plan).route,)
    costs = _estimate_costs(network, routes, gather_count)
    best = min(
        costs, key=lambda route: costs[route].get_total_seconds(model_bytes) * get_route_penalty(route)
    )
    return replace(plan.with_route(best), gradient_bytes=model_bytes, alternatives=())


def estimate_sharded_step_seconds(
    gather_count: int,
    plan: Plan,
    request: RouteRequest,
    model_bytes: int,
    value_bytes: float,
    compute: ComputeTimes,
) -> dict[Route, float]:
    """Return the estimated step seconds of each route that `request` permits for a sharded model."""
    network = Network(plan, value_bytes=value_bytes)
    costs = _estimate_costs(network, list_permitted_routes(network, request), gather_count)
    return {route: estimate_step_seconds(cost, model_bytes, compute) for route, cost in costs.items()}


def _estimate_costs(network: Network, routes: Iterable[Route], gather_count: int) -> dict[Route, Cost]:
    sharded_routes = (drop_ineffective_codecs(network, to_sharded_route(route)) for route in routes)
    return {route: estimate_sharded_cost(network, route, gather_count) for route in sharded_routes}
