import random
from itertools import groupby

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rackline.plan import Plan
from rackline.plan.cost import estimate_sync_seconds
from rackline.planner import Inventory, plan_bound_pods, plan_job
from tests.unit.planner.clusters import (
    GPU_RESOURCE,
    ZONE_LABEL,
    build_inventory,
    build_job,
    build_node,
    build_pod,
    build_rack,
    build_random_nodes,
    count_workers_by_rack,
    expect_plan,
    get_node_names,
)
from tests.unit.planner.reference import ReferencePlanner

SEED_STRATEGY = st.integers(0, 2**32)


def build_rack_inventory(*sizes, **options):
    return build_inventory(
        *(build_rack(name, [1] * size, **options) for name, size in zip("abcdefgh", sizes, strict=False))
    )


def test_ranks_are_consecutive_within_each_rack():
    plan = expect_plan(build_job(10), build_rack_inventory(4, 4, 4))
    assert [len(list(run)) for _, run in groupby(worker.domains[1] for worker in plan.workers)] == [4, 3, 3]
    assert [worker.index for worker in plan.workers] == list(range(10))


@pytest.mark.parametrize("links", [{}, {"nic": "25G", "uplink": "10G"}])
def test_best_fit_selects_smallest_sufficient_racks(links):
    assert count_workers_by_rack(expect_plan(build_job(3), build_rack_inventory(8, 3, 2, 5, **links))) == {
        "b": 3
    }
    assert count_workers_by_rack(expect_plan(build_job(8), build_rack_inventory(7, 4, 1, 4, **links))) == {
        "b": 4,
        "d": 4,
    }


def test_workers_are_split_evenly_across_racks():
    assert count_workers_by_rack(
        expect_plan(build_job(8), build_rack_inventory(7, 7, nic="2G", uplink="100M"))
    ) == {"a": 4, "b": 4}


def test_one_zone_is_preferred_at_equal_rack_count():
    inventory = build_inventory(
        *(
            build_rack(name, [1, 1], labels={ZONE_LABEL: zone})
            for name, zone in zip("abc", "xyy", strict=True)
        )
    )
    assert count_workers_by_rack(expect_plan(build_job(4), inventory)) == {"b": 2, "c": 2}


def test_more_racks_are_chosen_for_faster_uplinks():
    slow = [build_rack(name, [1] * 3, nic="25G", uplink="1G") for name in "ab"]
    fast = [build_rack(name, [1] * 2, nic="25G", uplink="40G") for name in "cde"]
    plan = expect_plan(build_job(6), build_inventory(*slow, *fast))
    assert count_workers_by_rack(plan) == {"c": 2, "d": 2, "e": 2}
    assert "faster than the 2 that it would fit in" in plan.reasons[0]


@pytest.mark.parametrize("size", ["5M", "400Mi"])
@pytest.mark.parametrize("fidelity", ["exact", "high"])
@pytest.mark.parametrize("uplink", [{"uplink": "400G"}, {}])
def test_fast_or_unlabeled_uplinks_do_not_increase_rack_count(size, fidelity, uplink):
    inventory = build_rack_inventory(2, 2, 2, 2, nic="10G", **uplink)
    assert (
        len(
            count_workers_by_rack(expect_plan(build_job(4, gradient_size=size, fidelity=fidelity), inventory))
        )
        == 2
    )


def test_configured_stages_propagate_to_plan_and_unknown_level_is_reported():
    stages = {"rack": "ring", "node": "server", "row": "mesh"}
    plan = expect_plan(
        build_job(6, strategy="hierarchical", stages=stages),
        build_rack_inventory(2, 2, 2, nic="2G", uplink="100M"),
    )
    assert plan.route.stages == ("server", "ring")
    assert "sync.stages names row, which is not a level here; the levels are node, rack." in plan.reasons


def test_unlabeled_uplink_is_assumed_slowest():
    labeled = [
        build_rack(name, [1, 1], uplink=uplink)
        for name, uplink in zip("cde", ("10G", "10G", "1G"), strict=True)
    ]
    assert count_workers_by_rack(
        expect_plan(build_job(4), build_inventory(build_rack("a", [1, 1]), build_rack("b", [1, 1]), *labeled))
    ) == {
        "c": 2,
        "d": 2,
    }


def test_link_bandwidth_is_divided_among_running_jobs():
    other_pods = [
        build_pod(f"w{node_name}", node_name, {"cpu": 1}, labels={"rackline.dev/job": "other"})
        for node_name in ("a0", "b0")
    ]
    inventory = build_inventory(*(build_rack(name, [1, 1], uplink="1G") for name in "abcd"), other_pods)
    assert count_workers_by_rack(expect_plan(build_job(4), inventory)) == {"c": 2, "d": 2}
    assert expect_plan(build_job(8), inventory).levels[1].bandwidths == {
        "a": 5e8,
        "b": 5e8,
        "c": 1e9,
        "d": 1e9,
    }
    inventory.remove_pod("default", "wa0")
    assert set(expect_plan(build_job(8), inventory).levels[1].bandwidths.values()) == {1e9}


def test_within_takes_precedence_over_predicted_time():
    inventory = build_inventory(
        build_rack("a", [1] * 4, nic="1G"), *(build_rack(n, [1, 1], nic="100G", uplink="400G") for n in "bc")
    )
    assert count_workers_by_rack(expect_plan(build_job(4), inventory)) == {"b": 2, "c": 2}
    assert count_workers_by_rack(expect_plan(build_job(4, within="rack"), inventory)) == {"a": 4}


def test_restart_reuses_nodes_and_replaces_lost_node_in_same_rack():
    inventory = build_rack_inventory(3, 6)
    previous = plan_bound_pods(build_job(3), inventory.take_snapshot(), {0: "b1", 1: "b3", 2: "b5"})
    inventory.reserve(build_job(3), previous)
    assert expect_plan(build_job(3), inventory, previous=previous).workers == previous.workers
    inventory.remove_node("b3")
    assert get_node_names(expect_plan(build_job(3), inventory, previous=previous).workers) == [
        "b0",
        "b1",
        "b5",
    ]


def test_restart_replans_placement_when_reuse_would_add_rack():
    inventory = build_rack_inventory(2, 2)
    previous = expect_plan(build_job(2), inventory)
    assert count_workers_by_rack(
        expect_plan(build_job(2), inventory, previous=previous, avoid=frozenset({"a1"}))
    ) == {"b": 2}


def test_avoided_node_is_used_only_when_required():
    inventory, avoided = build_rack_inventory(3), frozenset({"a0"})
    assert get_node_names(expect_plan(build_job(2), inventory, avoid=avoided).workers) == ["a1", "a2"]
    assert "a0" in get_node_names(expect_plan(build_job(3), inventory, avoid=avoided).workers)


def test_bound_pods_are_ranked_by_rack():
    inventory, bound = (
        build_rack_inventory(2, 2, nic="2G", uplink="100M"),
        {0: "b0", 1: "a0", 2: "b1", 3: "a1"},
    )
    plan = plan_bound_pods(build_job(4), inventory.take_snapshot(), bound)
    assert [(worker.node, worker.index) for worker in plan.workers] == [
        ("a0", 1),
        ("a1", 3),
        ("b0", 0),
        ("b1", 2),
    ]
    assert plan.route == expect_plan(build_job(4), inventory).route
    assert plan_bound_pods(build_job(4, within="rack"), inventory.take_snapshot(), bound).message.endswith(
        "were bound in 2"
    )
    assert (
        plan_bound_pods(build_job(1), inventory.take_snapshot(), {0: "new"}).message
        == "waiting to see node new"
    )


def generate_case(seed, shapes, max_gpus, max_workers):
    rng = random.Random(seed)
    nodes = build_random_nodes(rng, *rng.choice(shapes), max_gpus=max_gpus)
    free = sum(int(manifest["status"]["allocatable"][GPU_RESOURCE]) for manifest in nodes)
    sync = {"fidelity": rng.choice(["exact", "high"]), "gradient_size": rng.choice(["8Mi", "2Gi"])}
    return nodes, build_job(rng.randint(1, max(1, min(free, max_workers))), **sync), free


@given(SEED_STRATEGY)
def test_placement_is_optimal_on_small_clusters(seed):
    nodes, job, free = generate_case(seed, [(1, 3, 2), (2, 2, 2), (1, 2, 3)], max_gpus=2, max_workers=5)
    assume(free)
    reference, plan = (
        ReferencePlanner(nodes, job),
        expect_plan(job, build_inventory(nodes), may_use_idle_nodes=False),
    )
    assert estimate_sync_seconds(plan) == pytest.approx(
        reference.predict_seconds(get_node_names(plan.workers))
    )
    assert estimate_sync_seconds(plan) == pytest.approx(
        min(map(reference.predict_seconds, reference.enumerate_placements())), rel=1e-8
    )


LARGE_CLUSTER_SHAPES = [(1, 6, 5), (3, 4, 4), (2, 10, 3)]


@given(SEED_STRATEGY)
def test_plan_fits_has_contiguous_ranks_and_is_no_slower_than_best_fit(seed):
    nodes, job, _ = generate_case(seed, LARGE_CLUSTER_SHAPES, max_gpus=4, max_workers=60)
    reference, plan = (
        ReferencePlanner(nodes, job),
        expect_plan(job, build_inventory(nodes), may_use_idle_nodes=False),
    )
    placement = get_node_names(plan.workers)
    assert len(placement) == job.spec.workers
    assert all(placement.count(name) <= reference.free_gpus[name] for name in placement)
    for level in range(len(plan.levels)):
        runs = [domain for domain, _ in groupby(worker.domains[level] for worker in plan.workers)]
        assert len(runs) == len(set(runs))
    assert estimate_sync_seconds(plan) <= reference.predict_seconds(reference.place_best_fit()) * (1 + 1e-8)
    assert Plan.from_json(plan.to_json()) == plan


@given(SEED_STRATEGY)
def test_rack_count_is_minimal_without_bandwidths(seed):
    rng = random.Random(seed)
    free = {f"r{n}-": [rng.randint(0, 3) for _ in range(4)] for n in range(9)}
    inventory = build_inventory(
        *(build_rack(name, gpus, labels={ZONE_LABEL: rng.choice("xyz")}) for name, gpus in free.items())
    )
    capacities = sorted(map(sum, free.values()), reverse=True)
    workers = rng.randint(1, sum(capacities))
    expected_rack_count = next(count for count in range(1, 10) if sum(capacities[:count]) >= workers)
    assert len(count_workers_by_rack(expect_plan(build_job(workers), inventory))) == expected_rack_count


@settings(max_examples=25)
@given(SEED_STRATEGY)
def test_plan_is_independent_of_inventory_update_order(seed):
    nodes, job, _ = generate_case(seed, LARGE_CLUSTER_SHAPES, max_gpus=4, max_workers=20)
    rng, updated_inventory = random.Random(seed), Inventory()
    names = [manifest["metadata"]["name"] for manifest in nodes]

    def build_tenant_pod(number):
        return build_pod(f"p{number}", rng.choice(names), labels={"rackline.dev/job": f"j{number % 3}"})

    pods = [build_tenant_pod(number) for number in range(8)]
    temporary_manifests = [
        *map(build_tenant_pod, range(10)),
        build_node("gone", "r", 9),
        *(build_node(name, "r", 9) for name in names[:3]),
    ]
    for changes in (temporary_manifests, nodes + pods):
        for index, manifest in enumerate(rng.sample(changes, len(changes))):
            updated_inventory.add_manifest(manifest)
            if index % 7 == 0:
                plan_job(job, updated_inventory.take_snapshot())
    updated_inventory.remove_node("gone")
    plan_job(job, updated_inventory.take_snapshot())
    for name in ("p8", "p9"):
        updated_inventory.remove_pod("default", name)
    assert plan_job(job, updated_inventory.take_snapshot()) == plan_job(
        job, build_inventory(nodes, pods).take_snapshot()
    )
