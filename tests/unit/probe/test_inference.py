import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rackline.cli.probe.inference import estimate_links
from rackline.cli.probe.job import MAX_NODES, ProbeOptions, build_probe_job, estimate_duration
from rackline.cli.probe.labeling import format_quantity
from rackline.cli.probe.schedule import ProbeSchedule
from rackline.planner import Inventory
from rackline.spec.quantity import parse_quantity
from tests.probe_model import build_schedule, simulate_measurements
from tests.unit.planner.clusters import ZONE_LABEL, build_node

GIGABIT = 1e9


def get_measured_gigabits(schedule, get_bandwidth, **options):
    results = estimate_links(schedule, simulate_measurements(schedule, get_bandwidth, **options))
    return {
        estimate.link.name: round(estimate.bandwidth / GIGABIT, 2)
        for estimate in results
        if estimate.is_measured
    }


@settings(max_examples=150)
@given(
    st.lists(st.integers(1, 6), min_size=2, max_size=5),
    st.integers(),
    st.sampled_from([2 * GIGABIT, 1000 * GIGABIT]),
)
def test_measured_bandwidth_is_accurate_and_lower_bound_holds(sizes, seed, connection_limit):
    schedule, rng = build_schedule(*sizes), random.Random(seed)
    nics, uplinks = (
        rng.choice([[10], [10, 25], [1, 10, 100]]),
        rng.choice([[5], [40], [1, 10, 40, 400]]),
    )
    actual = {leaf: GIGABIT * rng.choice(nics) for leaf in schedule.leaves}
    actual |= {rack: GIGABIT * rng.choice(uplinks) for rack in schedule.topology.root.children}
    results = simulate_measurements(
        schedule, actual.get, connection_limit, draw_noise=lambda: rng.uniform(0.95, 1)
    )
    for estimate in estimate_links(schedule, results):
        assert estimate.bandwidth <= actual[estimate.link] * 1.001
        if estimate.is_measured:
            links = estimate.link.ancestors[0].children if estimate.note else [estimate.link]
            assert estimate.bandwidth == pytest.approx(min(map(actual.get, links)), rel=0.18)


def test_all_links_of_typical_racks_are_measured():
    results = get_measured_gigabits(
        build_schedule(4, 4, 3),
        lambda link: {"r1-n2": 1, "r0": 4}.get(link.name, 10 if link.level else 25) * GIGABIT,
    )
    assert (results["r0"], results["r1"], results["r2"], results["r1-n2"]) == (4, 10, 10, 1)
    assert sorted(rate for name, rate in results.items() if "-n" in name) == [1] + [25] * 10


def test_uplink_faster_than_its_nics_is_not_labeled():
    results = get_measured_gigabits(
        build_schedule(3, 3, 3), lambda link: 40 * GIGABIT if link.level else 10 * GIGABIT
    )
    assert set(results.values()) == {10} and len(results) == 9


def test_uplink_faster_than_all_other_uplinks_is_not_labeled():
    results = get_measured_gigabits(
        build_schedule(4, 4, 4), lambda link: {"r0": 20}.get(link.name, 2 if link.level else 25) * GIGABIT
    )
    assert "r0" not in results and results["r1"] == results["r2"] == 2


def test_two_racks_share_estimate_only_without_third_rack():
    def get_bandwidth(link):
        return 5 * GIGABIT if link.level else 25 * GIGABIT

    assert get_measured_gigabits(build_schedule(3, 3), get_bandwidth)["r1"] == 5
    assert "r1" not in get_measured_gigabits(
        build_schedule(3, 3, 3, node_names=build_schedule(3, 3).node_names), get_bandwidth
    )


def test_connection_or_cpu_limit_is_not_reported_as_bandwidth():
    assert (
        get_measured_gigabits(build_schedule(4, 4, 4), lambda link: 100 * GIGABIT, connection_limit=GIGABIT)
        == {}
    )
    assert get_measured_gigabits(build_schedule(4, 4, 4), lambda link: 100 * GIGABIT, cpu_demand=0.9) == {}


def test_zone_links_are_measured():
    nodes = [
        build_node(f"{z}{r}{n}", f"{z}{r}", labels={ZONE_LABEL: z})
        for z in "abc"
        for r in range(3)
        for n in range(3)
    ]
    inventory = Inventory.from_objects(nodes)
    results = get_measured_gigabits(
        ProbeSchedule(inventory.topology, inventory.nodes), lambda link: (25, 10, 2)[link.level] * GIGABIT
    )
    assert (results["a00"], results["a0"], results["a"], len(results)) == (25, 10, 2, 39)


@pytest.mark.parametrize("size", [1, 2, 8, 32, 128])
def test_largest_schedule_has_bounded_duration_and_argument_size(size):
    schedule = build_schedule(*[size] * (MAX_NODES // size))
    job = build_probe_job(schedule, ProbeOptions("image", 2, (), 600))
    assert len(job.spec.template["spec"]["containers"][0]["command"][-1]) < 64 * 1024
    assert estimate_duration(schedule, 2) < 240


@pytest.mark.parametrize(
    ("rate", "text"), [(24.13e9, "24.1G"), (999.7e6, "1G"), (95.64e6, "95.6M"), (4e11, "400G")]
)
def test_format_quantity_rounds_to_three_digits(rate, text):
    assert format_quantity(rate) == text and parse_quantity(text) == pytest.approx(rate, rel=0.005)
