"""The routes that a request permits on a placement."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from rackline.plan.codec_registry import CODECS
from rackline.plan.cost import is_native
from rackline.plan.model import Offload, Route, RouteRequest
from rackline.plan.network import Network
from rackline.plan.stages import list_stage_choices
from rackline.plan.strategy_registry import OFFLOADS, STRATEGIES, StrategySpec, get_strategy_spec

FIDELITY_ORDER = ("exact", "high", "aggressive")
MIN_RATIO_FOR_REPEATED_ROUNDING = 8 / 32
"""The lowest ratio that `high` accepts where rounding errors accumulate: on rings, trees and fabrics, and on
every level but the slowest."""
MAX_DECENTRALIZED_RANKS = 128
"""The rank limit of the decentralized strategy, which measures the link between every pair of ranks."""


class NoFeasibleRouteError(ValueError):
    """No route meets the request. The message gives the cause."""


def list_permitted_routes(network: Network, request: RouteRequest) -> list[Route]:
    """Return the routes that `request` permits on `network`.

    Raises NoFeasibleRouteError if there is none.
    """
    if request.fidelity == "exact" and request.codec not in ("auto", "none"):
        raise NoFeasibleRouteError(
            f"fidelity exact is incompatible with the codec {request.codec}; remove one of the two"
        )
    if request.strategy == "decentralized" and network.plan.world_size > MAX_DECENTRALIZED_RANKS:
        raise NoFeasibleRouteError(
            f"strategy decentralized takes at most {MAX_DECENTRALIZED_RANKS} processes; use hierarchical"
        )
    routes = []
    for exact_route in _list_exact_routes(network, request):
        # With a codec, a flat all-reduce is always slower than a hierarchy.
        is_native_only = is_native(exact_route) and request.strategy == "auto"
        spec = get_strategy_spec(exact_route)
        choices = _list_codec_choices(network.with_stages(exact_route.stages), request, spec)
        for codecs in dict.fromkeys(choices):
            route = replace(exact_route, codecs=codecs)
            if is_native(route) or not is_native_only:
                routes.append(route)
    if not routes:
        raise NoFeasibleRouteError(
            f"offload {request.offload} does not support the codec {request.codec} on this placement"
        )
    has_bandwidths = any(network.get_min_rate(level) < math.inf for level in range(len(network.links)))
    if request.strategy == "auto" and request.offload in ("auto", "none") and not has_bandwidths:
        return list(filter(is_native, routes)) or routes
    return routes


def list_permitted_codecs(request: RouteRequest) -> list[str]:
    """Return the codecs that `request` permits, in descending order of precision."""
    limit = FIDELITY_ORDER.index(request.fidelity)
    names = [name for name, spec in CODECS.items() if FIDELITY_ORDER.index(spec.fidelity) <= limit]
    if request.codec != "auto":
        names = list(dict.fromkeys(["none", request.codec]))
    return sorted(names, key=lambda name: -CODECS[name].ratio)


def _list_exact_routes(network: Network, request: RouteRequest) -> list[Route]:
    """Return a route with no codec for each permitted strategy, offload and choice of stages."""
    plan = network.plan
    strategy = "parameter-server" if plan.staleness and request.strategy == "auto" else request.strategy
    kinds = []
    if request.offload in ("auto", "none"):
        kinds += [
            (name, "none")
            for name, spec in STRATEGIES.items()
            if name == strategy or (strategy == "auto" and spec.is_automatic)
        ]
    if strategy in ("auto", "hierarchical"):
        kinds += [("hierarchical", name) for name in OFFLOADS if request.offload in ("auto", name)]
    routes = [Route.exact(name, len(plan.levels), cast(Offload, offload)) for name, offload in kinds]
    if not routes:
        raise NoFeasibleRouteError(
            f"offload {request.offload} needs strategy auto or hierarchical, not {strategy}"
        )
    routes = [route for route in routes if get_strategy_spec(route).is_exact or request.fidelity != "exact"]
    if not routes:
        raise NoFeasibleRouteError(
            f"offload {request.offload} sums in fixed point, which fidelity exact does not permit"
        )
    routes = [route for route in routes if get_strategy_spec(route).is_available(plan)]
    if not routes:
        raise NoFeasibleRouteError(
            f"strategy {strategy} with offload {request.offload} needs members that were not placed"
        )
    stage_choices = list_stage_choices(network, dict(request.stages))
    return [
        replace(route, stages=stages)
        for route in routes
        for stages in (stage_choices if get_strategy_spec(route).has_level_codecs else [route.stages])
    ]


def _list_codec_choices(
    network: Network, request: RouteRequest, spec: StrategySpec
) -> Iterator[tuple[str, ...]]:
    """Yield each codec for the slowest level, with the most precise codecs that keep other levels as fast."""
    levels = range(len(network.links))
    exact_codecs = ("none",) * len(levels)
    seconds_by_level: dict[int, float] = {}
    for level, rate, fraction in spec.get_load(network, exact_codecs).flows:
        if fraction and (level in network.max_member_counts or not spec.has_level_codecs):
            level = level if spec.has_level_codecs else network.widest_level
            seconds_by_level[level] = max(seconds_by_level.get(level, 0.0), fraction / rate)
    if not seconds_by_level or (request.codec == "auto" and not any(seconds_by_level.values())):
        yield exact_codecs
        return
    slowest = max(seconds_by_level, key=lambda level: (seconds_by_level[level], level))
    permitted = [
        codec for codec in list_permitted_codecs(request) if spec.supports_codec(network.plan, codec)
    ]
    is_ratio_limited = request.fidelity == "high" and request.codec == "auto"
    has_repeated_rounding = (
        spec.recompresses_each_hop or network.plan.fabric or network.get_stage(slowest) == "ring"
    )
    for codec in permitted:
        ratio = CODECS[codec].ratio
        if request.codec not in ("auto", codec):
            continue
        if is_ratio_limited and has_repeated_rounding and ratio < MIN_RATIO_FOR_REPEATED_ROUNDING:
            continue
        min_ratio = max(ratio, MIN_RATIO_FOR_REPEATED_ROUNDING) if is_ratio_limited else ratio
        other_level_codecs = [other for other in permitted if CODECS[other].ratio >= min_ratio]
        for relative_load in (1, 1 / 4):
            max_seconds = seconds_by_level[slowest] * ratio * relative_load
            selected = {
                level: next(
                    (name for name in other_level_codecs if seconds * CODECS[name].ratio <= max_seconds),
                    other_level_codecs[-1],
                )
                for level, seconds in seconds_by_level.items()
            } | {slowest: codec}
            yield tuple(selected.get(network.get_reducing_level(level), "none") for level in levels)
