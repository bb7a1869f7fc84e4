"""The decentralized strategy's trees, built from simulated measurements."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackline.sync.decentralized.link_measurement import MeasurementTrigger, infer_link_rates
from rackline.sync.decentralized.trees import build_schedule, build_stars, build_trees, estimate_seconds


def simulate_measurement(racks, get_rate):
    """Return the links that are measured if `get_rate(source, destination)` holds between two ranks."""
    domains = [(f"n{rank}", f"r{rack}") for rank, rack in enumerate(racks)]
    size = len(racks)
    rates = [[get_rate((rank - shift) % size, rank) for shift in range(1, size)] for rank in range(size)]
    return infer_link_rates(domains, rates)


@st.composite
def generate_links(draw):
    size = draw(st.integers(2, 7))
    racks = sorted(draw(st.lists(st.integers(0, 2), min_size=size, max_size=size)))
    rates = {pair: draw(st.sampled_from([1e6, 1e7, 1e8])) for pair in itertools.permutations(range(size), 2)}
    return simulate_measurement(racks, lambda *pair: rates[pair])


@given(generate_links())
def test_built_trees_are_never_estimated_slower_than_stars(links):
    stars = build_stars(len(links.domains))
    assert estimate_seconds(build_trees(links), links) <= estimate_seconds(stars, links)


@given(generate_links())
def test_schedule_reduces_each_shard_once_and_broadcasts_it(links):
    forest, ranks = build_trees(links), range(len(links.domains))
    schedules = [build_schedule(forest, rank, "none") for rank in ranks]
    terms = {(rank, shard.start): [rank] for rank in ranks for shard in schedules[0].results}
    for phase in ("reduce_rounds", "gather_rounds"):
        for rounds in zip(*(getattr(schedule, phase) for schedule in schedules), strict=True):
            sent = {
                (rank, message.peer, message.start): terms[rank, message.start]
                for rank in ranks
                for message in rounds[rank].sends
            }
            for rank in ranks:
                for message in rounds[rank].receives:
                    own_terms = terms[rank, message.start] if phase == "reduce_rounds" else []
                    terms[rank, message.start] = own_terms + sent.pop((message.peer, rank, message.start))
            assert not sent
    assert all(sorted(shard_terms) == list(ranks) for shard_terms in terms.values())


@pytest.mark.parametrize("size", [4, 8, 16])
def test_uniform_links_produce_stars(size):
    assert build_trees(simulate_measurement([0] * size, lambda *pair: 1e8)) == build_stars(size)


@pytest.mark.parametrize("size", [4, 6, 12])
def test_one_slow_link_increases_estimate_by_under_30_percent(size):
    uniform_links = simulate_measurement([0] * size, lambda *pair: 1e8)
    links = simulate_measurement([0] * size, lambda *pair: 1e6 if set(pair) == {0, 1} else 1e8)
    assert estimate_seconds(build_trees(links), links) < 1.3 * estimate_seconds(
        build_stars(size), uniform_links
    )


def test_each_tree_crosses_slow_uplink_once():
    racks = [0, 0, 0, 1, 1, 1]
    links = simulate_measurement(racks, lambda source, target: 1e8 if racks[source] == racks[target] else 1e6)
    for tree in build_trees(links):
        assert sum(racks[rank] != racks[parent] for rank, parent in enumerate(tree)) == 1


def test_measurement_is_triggered_by_sustained_slowdown_only():
    trigger, decisions = MeasurementTrigger(), []
    for seconds in [1, 1, 1, 1, 9, 1, 1, 1, 2, 2, 2]:
        trigger.record_step(seconds, seconds, measurement_seconds=100)
        decisions.append(trigger.is_due())
    assert decisions == [False] * 10 + [True]
