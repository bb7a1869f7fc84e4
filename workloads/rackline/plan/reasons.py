"""Formats user-facing descriptions of routes and of the reasons for their selection."""

import math
from itertools import pairwise

from rackline.plan.cost import (
    ASSUMED_GRADIENT_BYTES,
    estimate_sync_seconds,
    is_native,
    with_native_all_reduce,
)
from rackline.plan.model import Plan, RouteRequest
from rackline.plan.network import Network
from rackline.plan.sharded_cost import FSDP_GATHER_COUNT, estimate_sharded_cost, to_sharded_route
from rackline.plan.strategy_registry import get_strategy_spec


def _format_with_unit(value: float, base: int, units: tuple[str, ...]) -> str:
    power = min(int(math.log(max(value, 1), base) + 1e-9), len(units) - 1)
    return f"{round(value / base**power, 1):g} {units[power]}"


def format_bytes(count: float) -> str:
    """Return `count` bytes with a binary unit, such as `5.4 MiB`."""
    return _format_with_unit(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def format_bandwidth(bits_per_second: float) -> str:
    """Return a bandwidth with a decimal unit, such as `100 Mbit/s`."""
    return _format_with_unit(bits_per_second, 1000, ("bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"))


def format_seconds(seconds: float) -> str:
    """Return a duration in seconds or, below one second, in milliseconds."""
    return f"{seconds:.2f} s" if seconds >= 1 else f"{round(seconds * 1000, 1):g} ms"


def describe_route(plan: Plan) -> str:
    """Return a short description of the plan's route, such as `hierarchical, int8 between racks`."""
    if is_native(plan.route):
        return "DDP's own all-reduce, exact"
    parts = [plan.strategy]
    if plan.offload != "none":
        parts.append(f"{plan.offload} offload")
    codecs = [f"{level.codec} between {level.name}s" for level in plan.levels if level.codec != "none"]
    return ", ".join(parts + (codecs or [_describe_uncompressed_route(plan)]) + _describe_stages(plan))


def _describe_uncompressed_route(plan: Plan) -> str:
    """Return `exact` or `uncompressed`. An aggregator's fixed-point sum rounds even with no codec."""
    return "exact" if get_strategy_spec(plan.route).is_exact else "uncompressed"


def _describe_stages(plan: Plan) -> list[str]:
    """Describe the stages that differ from the default."""
    if plan.fabric:
        return []
    skipped = [
        f"no sum inside {above.name}s" for level, above in pairwise(plan.levels) if level.stage == "skip"
    ]
    others = [
        f"{level.stage} between {level.name}s" for level in plan.levels if level.stage in ("ring", "server")
    ]
    return skipped + others


def explain_route(plan: Plan, network: Network, request: RouteRequest) -> tuple[str, ...]:
    """Return sentences that explain the selection of `plan.route` on `network` under `request`."""
    rates = [network.get_min_rate(level) for level in range(len(plan.levels))]
    has_bandwidths = any(rate < math.inf for rate in rates)
    name = plan.strategy if plan.offload == "none" else f"{plan.strategy} with {plan.offload} offload"
    verb = "was chosen" if request.strategy == "auto" else "was asked for"
    reasons = [f"Strategy {name} {verb}: {get_strategy_spec(plan.route).summary}."]

    for index, (level, rate) in enumerate(zip(plan.levels, rates, strict=True)):
        cause = f"the slowest runs at {format_bandwidth(rate * 8)}" if rate < math.inf else "it was asked for"
        if index and plan.levels[index - 1].stage == "skip":
            reasons.append(
                f"Nothing is summed inside a {level.name} first: its uplink is fast enough without."
            )
        elif level.codec != "none":
            reasons.append(f"Links between {level.name}s use {level.codec}: {cause}.")
    if set(plan.route.codecs) <= {"none"}:
        cause = _explain_no_codec(plan, request, has_bandwidths)
        reasons.append(f"Gradients stay {_describe_uncompressed_route(plan)}: {cause}.")

    if has_bandwidths and not is_native(plan.route):
        size = format_bytes(plan.gradient_bytes or ASSUMED_GRADIENT_BYTES)
        seconds = format_seconds(estimate_sync_seconds(plan))
        native_seconds = format_seconds(estimate_sync_seconds(with_native_all_reduce(plan)))
        reasons.append(
            f"Averaging {size if plan.gradient_bytes else f'an assumed {size}'} should take {seconds}, "
            f"against {native_seconds} for plain all-reduce."
        )
        reasons.append(_describe_sharded_time(plan, network))
        if plan.accelerated:
            reasons.append(
                "Those times assume the speed of the GPUs' codecs and the cost of an NCCL message."
            )
    if plan.tuning:
        reasons.append("The ranks measure their links in the first steps, and may then change this route.")
    return tuple(reasons)


def _describe_sharded_time(plan: Plan, network: Network) -> str:
    seconds, native_seconds = (
        estimate_sharded_cost(network, route, FSDP_GATHER_COUNT).get_total_seconds(
            plan.gradient_bytes or ASSUMED_GRADIENT_BYTES
        )
        for route in (to_sharded_route(plan.route), with_native_all_reduce(plan).route)
    )
    return (
        f"If the script shards that model with FSDP2, a step's collectives should take "
        f"{format_seconds(seconds)}, against {format_seconds(native_seconds)} for FSDP's own."
    )


def _explain_no_codec(plan: Plan, request: RouteRequest, has_bandwidths: bool) -> str:
    if plan.fidelity == "exact" or request.codec == "none":
        return "that was asked for"
    if len({member.node for member in plan.members}) == 1:
        return "they never leave one node"
    if not has_bandwidths:
        return "no link's bandwidth is known" + (
            " yet" if plan.tuning else " (`rackline probe` measures them)"
        )
    return "on these links a codec would cost more time than it saves"
