"""Selection of the switch route by the planner, and fallback to host routes by the ranks."""

from dataclasses import replace

import pytest

from rackline.plan import RouteRequest
from rackline.plan.routes import select_route
from rackline.plan.step_model import ComputeTimes, estimate_route_step_seconds
from rackline.sync.route_policy import Measurement, RoutePolicy, StepTimes
from tests.integration.offload.jobs import build_switch_plan

NIC_BANDWIDTH, GRADIENT_BYTES = 1e8, 2**26
COMPUTE_TIMES = ComputeTimes(total=0.2, backward=0.1)


def build_auto_plan(port_bandwidth):
    plan = build_switch_plan(racks=(8,), nic=NIC_BANDWIDTH)
    nodes, racks = plan.levels
    nodes = replace(nodes, bandwidths=nodes.bandwidths | {"a0": port_bandwidth})
    return select_route(replace(plan, levels=(nodes, racks)), RouteRequest())


@pytest.mark.parametrize(("port_bandwidth", "offload"), [(1e10, "switch"), (4 * NIC_BANDWIDTH, "none")])
def test_auto_selects_switch_only_with_sufficient_port_bandwidth(port_bandwidth, offload):
    route = build_auto_plan(port_bandwidth).route
    assert (route.offload, route.codecs[0]) == (offload, "adaptive")


@pytest.mark.parametrize(
    ("slowdowns", "offload"),
    [([1] * 8, "switch"), ([3] * 4, "none"), ([1] * 4 + [3] * 4, "none")],
    ids=["as-estimated", "slow-from-start", "slows-later"],
)
def test_policy_falls_back_to_host_route_only_if_switch_measures_slower(slowdowns, offload):
    plan = build_auto_plan(1e10)
    estimates = estimate_route_step_seconds(plan, plan.tuning, GRADIENT_BYTES, 4, COMPUTE_TIMES)
    policy = RoutePolicy(plan.route, lambda: Measurement({"node": NIC_BANDWIDTH}, 0.5), lambda *_: estimates)
    for slowdown in slowdowns:
        step = estimates[policy.route] * (slowdown if policy.route.offload == "switch" else 1)
        policy.update_route(StepTimes(step, step - COMPUTE_TIMES.total, COMPUTE_TIMES.backward), step_count=5)
    assert (policy.route.offload, policy.is_searching) == (offload, False)
