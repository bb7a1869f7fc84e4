"""Schedules on random topologies, checked symbolically: no ranks and no tensors."""

import random
from collections import Counter, defaultdict, deque
from fractions import Fraction
from itertools import pairwise, product

import pytest

from rackline.plan import Fabric, Level, Member, Plan, patterns
from rackline.plan.codec_registry import CODECS
from rackline.plan.network import Network
from rackline.plan.schedule import build_all_reduce_schedule
from rackline.plan.sharded_schedule import build_sharded_schedules
from rackline.plan.tiers import build_level_tiers, build_tier_sequences, list_transport_groups
from rackline.plan.traffic import count_roundings, get_hierarchy_load
from tests.plans import build_placed_plan, with_codecs

CODEC_NAMES = ("none", "none", "bf16", "int8", "int4")
STAGE_NAMES = ("mesh", "ring", "server")


def build_random_plan(seed):
    rng = random.Random(seed)
    depth, paths = rng.randint(1, 3), [()]
    for _ in range(depth):
        paths = [(f"{index}{path}", *path) for path in paths for index in range(rng.randint(1, 3))]
    workers = tuple(Member(path[0], domains=path) for path in paths for _ in range(rng.choice((1, 1, 1, 2))))
    levels = tuple(
        Level(f"l{index}", rng.choice(CODEC_NAMES), rng.choice(STAGE_NAMES)) for index in range(depth)
    )
    strategy = rng.choice(("hierarchical",) * 4 + ("allreduce",))
    return Plan(
        workers=workers[:12], levels=levels, strategy=strategy, processes_per_worker=rng.randint(1, 2)
    )


def build_schedules(plan, sequence_index=0, **options):
    tier_sequence = build_tier_sequences(plan)[sequence_index]
    return [build_all_reduce_schedule(tier_sequence, rank, **options) for rank in range(plan.world_size)]


def match_messages(rounds):
    """Return one round's (sender, receiver, message), after matching each send with a receive in order."""
    posted = defaultdict(deque)
    for rank, own_round in enumerate(rounds):
        for message in own_round.receives:
            posted[message.peer, rank].append(message[1:])
    sent = [(rank, message.peer, message) for rank, round_ in enumerate(rounds) for message in round_.sends]
    assert all(posted[sender, receiver].popleft() == message[1:] for sender, receiver, message in sent)
    assert not any(posted.values())
    return sent


def assert_all_ranks_sum_every_rank_once(schedules):
    reduce_rounds, gather_rounds = (
        [match_messages(rounds) for rounds in zip(*by_rank, strict=True)]
        for by_rank in (
            [schedule.reduce_rounds for schedule in schedules],
            [schedule.gather_rounds for schedule in schedules],
        )
    )
    is_compressed, ranks = schedules[0].result_codec != "none", range(len(schedules))
    bounds = {
        bound for sent in reduce_rounds + gather_rounds for *_, message in sent for bound in message[1:3]
    }
    for point, _ in pairwise(sorted(bounds | {0, 1})):
        sums = [Counter([rank]) for rank in ranks]
        for sent in reduce_rounds:
            previous = list(sums)
            for sender, receiver, message in sent:
                if message.start <= point < message.stop:
                    sums[receiver] = sums[receiver] + previous[sender]
        owners = {shard.rank for shard in schedules[0].results if shard.start <= point < shard.stop}
        totals = [sums[owner] for owner in owners]
        if is_compressed:
            totals = [sum(totals, Counter())]
        assert all(total == Counter(ranks) for total in totals)

        received = [owners & {rank} for rank in ranks]
        for sent in gather_rounds:
            previous = list(received)
            for sender, receiver, message in sent:
                if message.start <= point < message.stop:
                    assert previous[sender]
                    received[receiver] = received[receiver] | previous[sender]
        assert all(results == owners or (results and not is_compressed) for results in received)


@pytest.mark.parametrize("seed", range(60))
def test_all_reduce_sums_every_rank_once_on_random_topologies(seed):
    assert_all_ranks_sum_every_rank_once(build_schedules(build_random_plan(seed)))


@pytest.mark.parametrize("seed", range(30))
def test_all_reduce_with_limited_owners_sums_every_rank_once(seed, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SHARD_COUNT", 2)
    assert_all_ranks_sum_every_rank_once(build_schedules(build_random_plan(1000 + seed), rotation=seed))


def list_sends(schedule):
    rounds = [*schedule.reduce_rounds, *schedule.gather_rounds]
    return [(round_.tier, message) for round_ in rounds for message in round_.sends]


def sum_uplink_fractions(plan, schedules):
    """Return the fraction of the values that leaves each rack."""
    fractions = Counter()
    for rank, schedule in enumerate(schedules):
        rack = plan.get_worker(rank).domains[1]
        for _, message in list_sends(schedule):
            if plan.get_worker(message.peer).domains[1] != rack:
                fractions[rack] += message.stop - message.start
    return fractions


@pytest.mark.parametrize("racks", [(4, 4), (2, 2, 2), (4, 3, 2), (1, 5)])
def test_all_reduce_sends_minimum_bytes_per_uplink(racks):
    plan = with_codecs(build_placed_plan(racks), ("none", "none"))
    fractions = sum_uplink_fractions(plan, build_schedules(plan))
    assert set(fractions.values()) == {Fraction(2 * (len(racks) - 1), len(racks))}


@pytest.mark.parametrize("racks", [(4, 4), (2, 2, 2), (4, 3, 2), (1, 5)])
def test_reduce_scatter_sends_each_remote_shard_over_an_uplink_once(racks):
    plan = build_placed_plan(racks)
    tier_sequence = build_level_tiers(plan)
    schedules = [
        build_sharded_schedules(tier_sequence, rank).reduce_scatter for rank in range(plan.world_size)
    ]
    expected = {f"r{rack}": 1 - Fraction(count, plan.world_size) for rack, count in enumerate(racks)}
    assert sum_uplink_fractions(plan, schedules) == expected


def test_reduce_scatter_on_equal_racks_sends_one_message_per_peer():
    tier_sequence = build_level_tiers(build_placed_plan((4,) * 4, processes_per_worker=2))
    schedule = build_sharded_schedules(tier_sequence, 5).reduce_scatter
    assert [len(round_.sends) for round_ in schedule.reduce_rounds] == [1, 3, 3]


@pytest.mark.parametrize("racks", [(2, 2), (3, 3, 3), (4, 3, 2), (1, 5)])
@pytest.mark.parametrize("codec", ["none", "int8"])
@pytest.mark.parametrize("stages", [("mesh", "mesh"), ("ring", "ring"), ("skip", "mesh"), ("mesh", "server")])
def test_cost_model_matches_schedule_uplink_bytes(racks, codec, stages):
    plan = with_codecs(build_placed_plan(racks), ("none", codec), stages)
    load = get_hierarchy_load(Network(plan, stages), plan.route.codecs)
    estimated = max(flow.fraction for flow in load.flows if flow.level == 1)
    scheduled = max(sum_uplink_fractions(plan, build_schedules(plan)).values())
    assert estimated == pytest.approx(scheduled * CODECS[codec].ratio)


@pytest.mark.parametrize(
    ("racks", "codecs", "expected"),
    [((2, 2), ("none", "int8"), 1), ((2,) * 4, ("bf16", "int8"), 2), ((2,) * 4, ("int8", "int8"), 3)],
)
def test_rounding_count_includes_every_stage_of_the_lowest_ratio_codec(racks, codecs, expected):
    assert count_roundings(Network(build_placed_plan(racks)), codecs) == expected


@pytest.mark.parametrize(
    ("kind", "stage", "shape"),
    [("bcube", "mesh", (3, 3)), ("bcube", "mesh", (2, 2, 2)), ("torus", "ring", (4, 4))],
)
def test_tier_sequences_load_all_ports_equally_for_any_rank_order(kind, stage, shape):
    coordinates = list(product(*map(range, shape)))
    random.Random(0).shuffle(coordinates)
    fabric = Fabric(kind, shape, tuple(coordinates), tuple(f"eth{index}" for index in range(len(shape))))
    plan = with_codecs(build_placed_plan((len(coordinates),), fabric=fabric), ("none",) * 2, (stage,) * 2)
    groups, sequence_count = list_transport_groups(plan, 0), len(build_tier_sequences(plan))
    port_loads = Counter()
    for sequence_index in range(sequence_count):
        schedules = build_schedules(plan, sequence_index)
        assert_all_ranks_sum_every_rank_once(schedules)
        for tier, message in list_sends(schedules[0]):
            assert message.peer in groups[tier.transport_index].ranks
            port = (tier.transport_index, message.peer if kind == "torus" else None)
            port_loads[port] += message.stop - message.start
    assert len(port_loads) == sequence_count == len(shape) * (2 if kind == "torus" else 1)
    assert set(port_loads.values()) == {Fraction(2 * (len(coordinates) - 1), len(coordinates))}
