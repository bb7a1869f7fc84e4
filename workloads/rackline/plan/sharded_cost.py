"""The cost of a route for a sharded model, which gathers its weights as well as reducing its gradients."""

from dataclasses import replace

from rackline.plan.codec_registry import CODECS
from rackline.plan.cost import Cost, estimate_cost, is_native
from rackline.plan.model import Route
from rackline.plan.network import Network
from rackline.plan.traffic import get_hierarchy_load

FSDP_GATHER_COUNT = 2
"""The all-gathers of each weight per FSDP step: one for forward and one for backward."""


def to_sharded_route(route: Route) -> Route:
    """Return the sharded equivalent of `route`: the framework's native collectives, or a mesh hierarchy."""
    if is_native(route):
        return route
    return replace(Route.exact("hierarchical", len(route.codecs)), codecs=route.codecs)


def list_cache_levels(network: Network, route: Route) -> list[int]:
    """Return the levels whose links the weights could cross once a step: the slowest, then all wider ones.

    A wider level has larger domains, in which each rank caches less.
    """
    levels = list(network.max_member_counts)
    if not levels:
        return []

    def get_sort_key(level: int) -> tuple[float, float, int]:
        codec = route.codecs[level]
        if codec == "none":
            return 1, network.get_min_rate(level), -level
        return CODECS[codec].ratio, 0, level

    return levels[levels.index(min(levels, key=get_sort_key)) :]


def estimate_sharded_cost(network: Network, route: Route, gather_count: int) -> Cost:
    """Return the cost of a step that reduces the gradients and gathers the weights `gather_count` times.

    A reduce-scatter and an all-gather each move half the bytes of an all-reduce.
    """
    cost = estimate_cost(network, route)
    if not gather_count:
        return cost
    if is_native(route):
        # Gloo's reduce-scatter is a whole all-reduce.
        factor = (0.5 if network.plan.accelerated else 1) + gather_count / 2
        return Cost(cost.fixed * factor, cost.trainer * factor, cost.wire * factor)
    # The weights cross the slowest level once, which completes one all-reduce. Each gather stays below it.
    exact_route = Route.exact("hierarchical", len(route.codecs))
    exact_cost, cache_levels = estimate_cost(network, exact_route), list_cache_levels(network, route)
    flows = get_hierarchy_load(network, exact_route.codecs).flows
    local_flows = [flow for flow in flows if cache_levels and flow.level < cache_levels[0]]
    local_wire = max((flow.fraction / flow.rate for flow in local_flows), default=0.0)
    return Cost(
        cost.fixed + exact_cost.fixed * gather_count / 2,
        cost.trainer + exact_cost.trainer * gather_count / 2,
        max(cost.wire, local_wire * (1 + gather_count) / 2),
    )
