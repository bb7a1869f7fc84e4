"""The cost model: estimates a route's all-reduce time for a given gradient size.

Links, trainers and helpers form a pipeline: the slowest dominates, and any that is nearly as slow adds time.
The CPU constants were fitted on other networks and sizes than those of `python -m benchmarks.predictions`.
"""

import math
from dataclasses import dataclass

from rackline.plan.model import Plan, Route
from rackline.plan.network import Network
from rackline.plan.strategy_registry import get_strategy_spec
from rackline.plan.traffic import estimate_codec_seconds

ASSUMED_GRADIENT_BYTES = 100 * 2**20
"""The size assumed for a job with no `gradientSize` until its ranks attach: about that of ResNet-50."""
HOST_BYTES_PER_SECOND = 1.5e9
"""The rate at which one core copies gradients into a bucket and through the sockets, on any network."""


@dataclass(frozen=True)
class DeviceCosts:
    """The cost constants of the device type that runs the codecs."""

    message_seconds: float
    """The fixed cost of one message."""
    shard_seconds: float
    """The fixed cost of decompressing one shard."""
    chunk_bytes: int
    """The chunk size. Both fixed costs apply once per chunk."""
    speedup: float
    """The throughput of copies and codecs, relative to one CPU thread's."""


CPU_COSTS = DeviceCosts(message_seconds=2.0e-4, shard_seconds=2.1e-4, chunk_bytes=18 * 2**20, speedup=1)
GPU_COSTS = DeviceCosts(message_seconds=4e-5, shard_seconds=4e-5, chunk_bytes=16 * 2**20, speedup=30)
"""Assumed costs, from a kernel launch in Python and the memory bandwidth of a small data-center GPU."""


@dataclass(frozen=True)
class Cost:
    """The time of a route, in seconds: a fixed part, and three that are per byte of gradient."""

    fixed: float
    trainer: float
    wire: float
    helper: float = 0.0

    def get_trainer_seconds(self, gradient_bytes: int) -> float:
        """Return the seconds that the training process spends on `gradient_bytes`."""
        return self.fixed + self.trainer * gradient_bytes

    def get_total_seconds(self, gradient_bytes: int) -> float:
        """Return the seconds of an all-reduce of `gradient_bytes` that overlaps no computation."""
        return math.hypot(
            self.get_trainer_seconds(gradient_bytes), self.wire * gradient_bytes, self.helper * gradient_bytes
        )


def is_native(route: Route) -> bool:
    """Return whether `route` is DDP's native all-reduce, which the runtime does not replace."""
    return route.strategy == "allreduce" and route.offload == "none" and set(route.codecs) <= {"none"}


def with_native_all_reduce(plan: Plan) -> Plan:
    """Return `plan` with DDP's native all-reduce as its route."""
    return plan.with_route(Route.exact("allreduce", len(plan.levels)))


def estimate_cost(network: Network, route: Route) -> Cost:
    """Return the cost of `route` on the links of `network`."""
    plan, spec = network.plan, get_strategy_spec(route)
    load = spec.get_load(network.with_stages(route.stages), route.codecs)
    wire = max((flow.fraction / flow.rate for flow in load.flows), default=0.0) / spec.efficiency
    device = GPU_COSTS if plan.accelerated and spec.runs_on_device else CPU_COSTS
    if is_native(route) and plan.accelerated:
        # NCCL switches to trees where a ring's latency would dominate.
        return Cost(2 * math.log2(plan.world_size) * device.message_seconds, 0, wire)
    fixed = load.message_count * device.message_seconds + load.shard_count * device.shard_seconds
    trainer = (1 / HOST_BYTES_PER_SECOND + estimate_codec_seconds(load.trainer_work)) / device.speedup
    if not is_native(route):
        trainer += fixed / device.chunk_bytes
    helper = estimate_codec_seconds(load.helper_work)
    return Cost(fixed / plan.cpu_share, trainer / plan.cpu_share, wire, helper / plan.cpu_share)


def estimate_sync_seconds(plan: Plan, gradient_bytes: int | None = None) -> float:
    """Return the estimated seconds of `plan.route` for `gradient_bytes`, by default the plan's size."""
    cost = estimate_cost(Network(plan), plan.route)
    return cost.get_total_seconds(gradient_bytes or plan.gradient_bytes or ASSUMED_GRADIENT_BYTES)
