"""Every strategy and offload: its runtime class, and its properties in the cost model."""

from collections.abc import Callable
from dataclasses import dataclass

from rackline.plan import traffic
from rackline.plan.model import Plan, Route
from rackline.plan.network import Network


@dataclass(frozen=True)
class StrategySpec:
    """The properties of a strategy that the planner uses without importing torch."""

    implementation: str
    """`module:Class`, a subclass of `rackline.sync.Strategy`."""
    get_load: Callable[[Network, traffic.Codecs], traffic.Load]
    summary: str
    efficiency: float = 0.93
    """The fraction of a link's rate that it reaches."""
    is_available: Callable[[Plan], bool] = lambda plan: True
    """Whether a placement has the members that it needs."""
    is_automatic: bool = True
    """Whether `auto` may select it."""
    supports_codec: Callable[[Plan, str], bool] = lambda plan, codec: True
    has_level_codecs: bool = False
    """Whether each level has a separate codec. Otherwise the single codec is stored at the widest level."""
    recompresses_each_hop: bool = False
    count_roundings: Callable[[Network, traffic.Codecs], int] = traffic.count_roundings
    """Returns the number of successive roundings of a value by the lowest-ratio codec."""
    is_exact: bool = True
    """Whether it meets fidelity `exact` when it has no codec."""
    runs_on_device: bool = False
    """Whether its codecs run on the GPU."""


def _is_codec_supported_by_switch(plan: Plan, codec: str) -> bool:
    """Return whether the switch route of `plan` supports `codec`.

    Codecs without integer levels or top-k apply only between aggregators, which keep no state for low rank's
    warm start.
    """
    return codec in ("none", "topk", *traffic.QUANTIZING_CODECS) or (
        len(plan.aggregators) > 1 and codec != "lowrank"
    )


STRATEGIES = {
    "allreduce": StrategySpec(
        "rackline.sync.hierarchical:HierarchicalStrategy",
        traffic.get_ring_load,
        "one all-reduce over all ranks",
        recompresses_each_hop=True,
        count_roundings=lambda network, codecs: network.plan.world_size,
        runs_on_device=True,
    ),
    "hierarchical": StrategySpec(
        "rackline.sync.hierarchical:HierarchicalStrategy",
        traffic.get_hierarchy_load,
        "gradients are summed inside each domain before they leave it",
        has_level_codecs=True,
        runs_on_device=True,
    ),
    "parameter-server": StrategySpec(
        "rackline.sync.offload.parameter_server:ParameterServerStrategy",
        traffic.get_server_load,
        "each server sums an equal share of the gradients",
        is_available=lambda plan: bool(plan.servers),
        count_roundings=lambda network, codecs: 2,
    ),
    # It gains on links that differ from their labels, which an estimate from labels cannot show.
    "decentralized": StrategySpec(
        "rackline.sync.decentralized.strategy:DecentralizedStrategy",
        traffic.get_ring_load,
        "peers measure their links and build their own trees",
        efficiency=0.8,
        is_automatic=False,
        recompresses_each_hop=True,
        count_roundings=lambda network, codecs: network.plan.world_size,
    ),
}

OFFLOADS = {
    "switch": StrategySpec(
        "rackline.sync.offload.switch:SwitchStrategy",
        traffic.get_aggregator_load,
        "aggregators sum the gradients on their way",
        is_available=lambda plan: bool(plan.aggregators),
        supports_codec=_is_codec_supported_by_switch,
        count_roundings=traffic.count_aggregator_roundings,
        is_exact=False,
    ),
    "nic": StrategySpec(
        "rackline.sync.offload.nic:NicStrategy",
        traffic.get_engine_load,
        "an engine beside each worker compresses and exchanges the gradients",
        is_available=lambda plan: plan.engine_cores > 0,
        count_roundings=lambda network, codecs: traffic.count_roundings(network.engine_network, codecs),
        has_level_codecs=True,
    ),
}


def get_strategy_spec(route: Route) -> StrategySpec:
    """Return the spec of the route's offload, or of its strategy if it has no offload."""
    return STRATEGIES[route.strategy] if route.offload == "none" else OFFLOADS[route.offload]
