"""The route policy, against a model of a job whose true step times differ from the estimates."""

from dataclasses import dataclass

import pytest

from rackline.plan import RouteRequest
from rackline.plan.cost import estimate_cost, is_native
from rackline.plan.network import Network
from rackline.plan.step_model import (
    ComputeTimes,
    estimate_route_step_seconds,
    estimate_step_seconds,
    with_bandwidths,
)
from rackline.sync.route_policy import Measurement, RoutePolicy, StepTimes
from tests.plans import build_placed_plan, build_routed_plan, with_codecs

GRADIENT_BYTES = 2**26
COMPUTE_TIMES = ComputeTimes(total=1.0, backward=0.6)


@dataclass
class ModeledJob:
    bandwidth: float
    runtime_slowdown: float = 1.0
    """The slowdown of every non-native route, which the estimates omit."""
    measurement_count: int = 0

    def __post_init__(self):
        self.plan = build_routed_plan((2, 2))
        self.policy = RoutePolicy(self.plan.route, self.measure_links, self.estimate_routes)

    def get_bandwidths(self):
        return {"node": 1e11, "rack": self.bandwidth}

    def measure_links(self):
        self.measurement_count += 1
        return Measurement(self.get_bandwidths(), seconds=0.5)

    def estimate_routes(self, bandwidths, compute):
        plan = with_bandwidths(self.plan, bandwidths)
        return estimate_route_step_seconds(plan, RouteRequest(), GRADIENT_BYTES, 4, compute)

    def get_step_seconds(self):
        """Return the step time on the current route, and on the fastest."""
        route, network = self.policy.route, Network(with_bandwidths(self.plan, self.get_bandwidths()))
        seconds = estimate_step_seconds(estimate_cost(network, route), GRADIENT_BYTES, COMPUTE_TIMES)
        fastest = min(self.estimate_routes(self.get_bandwidths(), COMPUTE_TIMES).values())
        return seconds * (1 if is_native(route) else self.runtime_slowdown), fastest

    def run_windows(self, count):
        for _ in range(count):
            step, _ = self.get_step_seconds()
            self.policy.update_route(
                StepTimes(step, step - COMPUTE_TIMES.total, COMPUTE_TIMES.backward), step_count=5
            )
        return self.policy.route


@pytest.mark.parametrize("bandwidth", [2e7, 1e8, 5e8, 2e9])
def test_policy_converges_to_near_optimal_route_in_four_windows(bandwidth):
    job = ModeledJob(bandwidth)
    job.run_windows(4)
    seconds, fastest = job.get_step_seconds()
    assert not job.policy.is_searching
    assert seconds < 1.1 * fastest


def test_policy_keeps_native_all_reduce_on_a_fast_network_and_measures_once():
    job = ModeledJob(1e11)
    assert [is_native(job.run_windows(1)) for _ in range(100)] == [True] * 100
    assert job.measurement_count == 1


def test_policy_prefers_higher_precision_when_transfer_overlaps_backward():
    assert [ModeledJob(bandwidth).run_windows(4).codecs[1] for bandwidth in (2e7, 7e8)] == [
        "adaptive",
        "bf16",
    ]


def test_policy_returns_to_native_all_reduce_when_trials_are_slower_than_estimated():
    job = ModeledJob(5e8, runtime_slowdown=3)
    assert not is_native(job.run_windows(1))
    assert is_native(job.run_windows(4))


def test_policy_switches_route_when_bandwidth_drops_and_recovers():
    job = ModeledJob(1e11)
    job.run_windows(3)
    job.bandwidth = 5e7
    assert job.run_windows(4).codecs[1] == "adaptive"
    job.bandwidth = 1e11
    assert is_native(job.run_windows(40))


@pytest.mark.parametrize(
    ("waits", "expected_count"), [([0.5, 0, 0.5, 0], 0), ([0.5, 0.5], 1), ([0.5, 0.5, 0.5], 1), ([1.5], 1)]
)
def test_policy_measures_links_only_after_large_or_lasting_slowdown(waits, expected_count):
    job = ModeledJob(1e11)
    job.run_windows(2)
    job.measurement_count = 0
    for wait in waits:
        job.policy.update_route(StepTimes(COMPUTE_TIMES.total + wait, wait, COMPUTE_TIMES.backward), 5)
    assert job.measurement_count == expected_count


@pytest.mark.parametrize(
    ("speedup", "deviation", "expected_codec"),
    [(1.15, 0.0, "int8"), (1.15, 0.1, "adaptive"), (1.3, 10.0, "int8")],
    ids=["low-noise", "within-noise", "beyond-margin"],
)
def test_policy_overrides_estimates_only_with_speedup_beyond_noise(speedup, deviation, expected_codec):
    plan = build_placed_plan((2, 2))
    adaptive, int8 = (with_codecs(plan, ("none", codec)).route for codec in ("adaptive", "int8"))
    estimates, seconds = {adaptive: 1.0, int8: 1.15}, {adaptive: 1.0, int8: 1 / speedup}
    policy = RoutePolicy(adaptive, lambda: Measurement({"rack": 1e8}, 0.5), lambda *_: estimates)
    for _ in range(2):
        policy.update_route(StepTimes(seconds[policy.route], 0.2, 0.5, deviation), step_count=5)
    assert (policy.route.codecs[1], policy.is_searching) == (expected_codec, False)


def test_policy_searches_again_after_slow_first_steps():
    job = ModeledJob(1e8)
    wait = job.get_step_seconds()[0] - COMPUTE_TIMES.total
    assert is_native(job.policy.update_route(StepTimes(1000 + wait, wait, 1.0), step_count=5))
    assert job.run_windows(4).codecs[1] == "adaptive"
    job.measurement_count = 0
    job.run_windows(5)
    assert job.measurement_count == 0
