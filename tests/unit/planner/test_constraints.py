"""Tests of topology spread, pod affinity and volume constraints."""

import random
from collections import Counter
from itertools import combinations_with_replacement

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rackline.plan import Plan
from rackline.planner import QueueEntry, UnpinnedPlan, plan_job
from tests.unit.planner.clusters import (
    GPU_RESOURCE,
    HOSTNAME_LABEL,
    ZONE_LABEL,
    admit_and_reserve,
    build_inventory,
    build_job,
    build_node,
    build_pod,
    build_rack,
    count_workers_by_rack,
    expect_plan,
    expect_unschedulable,
    get_node_names,
    has_reason,
)
from tests.unit.planner.objects import (
    build_affinity,
    build_object,
    build_spread,
    build_term,
    build_volume,
    build_volume_claim,
    build_volume_mount,
)

RACK_LABEL = "rackline.dev/rack"
JOB_POD_LABELS = {"rackline.dev/job": "job"}
WORKER_LABELS = {"rackline.dev/role": "worker"}


def build_spread_job(workers, *rules, **options):
    return build_job(workers, pod_spec={"topologySpreadConstraints": list(rules)}, **options)


def build_two_racks(gpus=4):
    """Return nodes a0 and a1 in zone x, and b0 and b1 in zone y."""
    return [
        *build_rack("a", [gpus] * 2, labels={ZONE_LABEL: "x"}),
        *build_rack("b", [gpus] * 2, labels={ZONE_LABEL: "y"}),
    ]


def test_hostname_spread_places_one_worker_per_node():
    plan = expect_plan(
        build_spread_job(4, build_spread(HOSTNAME_LABEL, JOB_POD_LABELS)), build_inventory(build_two_racks())
    )
    assert get_node_names(plan.workers) == ["a0", "a1", "b0", "b1"]
    assert type(plan) is Plan
    assert has_reason(plan, "to satisfy the topology spread on kubernetes.io/hostname")


def test_full_domain_limits_spread_unless_policy_excludes_it():
    tainted = build_node("c0", "c", 4, spec={"taints": [{"key": "k", "effect": "NoSchedule"}]})
    inventory = build_inventory(build_two_racks(), tainted)
    message = expect_unschedulable(
        build_spread_job(3, build_spread(RACK_LABEL, JOB_POD_LABELS)), inventory
    ).message
    assert "no placement satisfies the topology spread on rackline.dev/rack" in message
    job = build_spread_job(6, build_spread(RACK_LABEL, JOB_POD_LABELS, nodeTaintsPolicy="Honor"))
    assert count_workers_by_rack(expect_plan(job, inventory)) == {"a": 3, "b": 3}


def test_soft_spread_is_ignored():
    rule = build_spread(HOSTNAME_LABEL, JOB_POD_LABELS) | {"whenUnsatisfiable": "ScheduleAnyway"}
    assert set(
        get_node_names(expect_plan(build_spread_job(4, rule), build_inventory(build_two_racks())).workers)
    ) == {"a0"}


def test_restart_does_not_reuse_placement_that_violates_spread():
    inventory = build_inventory(build_two_racks())
    previous = expect_plan(build_job(2), inventory)
    plan = expect_plan(
        build_spread_job(2, build_spread(ZONE_LABEL, JOB_POD_LABELS)), inventory, previous=previous
    )
    assert count_workers_by_rack(plan) == {"a": 1, "b": 1}


def test_servers_satisfy_anti_affinity_against_workers_and_each_other():
    job = build_job(1, pod_spec=build_affinity(forbidden=[build_term(RACK_LABEL, JOB_POD_LABELS)]), servers=2)
    inventory = build_inventory(*(build_rack(name, [1, 1]) for name in "abc"))
    assert len({member.domains[1] for member in expect_plan(job, inventory).members}) == 3
    expect_unschedulable(job, build_inventory(build_two_racks()))


def test_anti_affinity_of_existing_pod_excludes_its_domain():
    def build_existing_pod(**term_fields):
        affinity = build_affinity(forbidden=[build_term(ZONE_LABEL, WORKER_LABELS, **term_fields)])
        return build_pod("db", "a0", {"cpu": 1}, namespace="other", **affinity)

    assert count_workers_by_rack(
        expect_plan(build_job(1), build_inventory(build_two_racks(), build_existing_pod()))
    ) == {"a": 1}
    inventory = build_inventory(build_two_racks(), build_existing_pod(namespaceSelector={}))
    assert count_workers_by_rack(expect_plan(build_job(1), inventory)) == {"b": 1}
    assert (
        "2 nodes excluded by another pod's anti-affinity"
        in expect_unschedulable(build_job(9), inventory).message
    )


def test_anti_affinity_counts_reserved_pods_that_do_not_exist_yet():
    pod_spec = build_affinity(forbidden=[build_term(ZONE_LABEL, WORKER_LABELS)])
    entries = [QueueEntry(build_job(1, name, pod_spec=pod_spec)) for name in "pqr"]
    first, second, third = admit_and_reserve(entries, build_inventory(build_two_racks())).values()
    assert count_workers_by_rack(first) | count_workers_by_rack(second) == {"a": 1, "b": 1}
    assert "anti-affinity" in third.message


def test_affinity_colocates_with_matching_pod_and_queues_job_without_one():
    job = build_job(2, pod_spec=build_affinity([build_term(ZONE_LABEL, {"app": "cache"})]))
    inventory = build_inventory(build_two_racks())
    [failure] = admit_and_reserve([QueueEntry(job)], inventory).values()
    assert "4 nodes outside the pod affinity; position 1" in failure.message
    assert inventory.set_pod(build_pod("cache", "b1", {"cpu": 1}, labels={"app": "cache"}))
    assert count_workers_by_rack(expect_plan(job, inventory)) == {"b": 2}


def test_affinity_is_not_satisfied_by_pods_of_waiting_job():
    inventory = build_inventory(build_rack("a", [1, 1]))
    admit_and_reserve([QueueEntry(build_job(1, "backfilled", created=9))], inventory)
    pod_spec = build_affinity([build_term(RACK_LABEL, {"rackline.dev/job": "waiting"})])
    follower = build_job(1, "follower", created=2, resources={"requests": {"cpu": 1}}, pod_spec=pod_spec)
    entries = [QueueEntry(build_job(2, "waiting", created=1)), QueueEntry(follower)]
    waiting_decision, follower_decision = admit_and_reserve(entries, inventory).values()
    assert "it starts after 1 running job" in waiting_decision.message
    assert "outside the pod affinity" in follower_decision.message


def test_namespace_selector_matches_namespace_labels():
    term = build_term(ZONE_LABEL, {"app": "cache"}, namespaceSelector={"matchLabels": {"team": "data"}})
    namespace = build_object("v1", "Namespace", "other")
    namespace["metadata"]["labels"] = {"team": "data"}
    pods = [
        build_pod("cache", node, {"cpu": 1}, labels={"app": "cache"}, namespace=name)
        for node, name in (("a0", "default"), ("b0", "other"))
    ]
    job = build_job(2, pod_spec=build_affinity([term]))
    assert count_workers_by_rack(expect_plan(job, build_inventory(build_two_racks(), pods, namespace))) == {
        "b": 2
    }
    assert isinstance(expect_plan(job, build_inventory(build_two_racks(), pods)), UnpinnedPlan)


@pytest.mark.parametrize(
    "rules",
    [
        [build_spread(ZONE_LABEL, JOB_POD_LABELS), build_spread("pool", JOB_POD_LABELS)],
        [build_spread(ZONE_LABEL, JOB_POD_LABELS, matchLabelKeys=["rackline.dev/index"])],
        [
            build_spread(key, JOB_POD_LABELS, nodeAffinityPolicy="Ignore")
            for key in (ZONE_LABEL, HOSTNAME_LABEL)
        ],
        [build_spread(HOSTNAME_LABEL, JOB_POD_LABELS, minDomains=2)],
    ],
    ids=["crossing-keys", "per-pod-selector", "order-dependent", "min-domains"],
)
def test_plan_is_unpinned_if_pinning_cannot_guarantee_spread(rules):
    nodes = [
        build_node(zone + pool, "r", 4, labels={ZONE_LABEL: zone, "pool": pool})
        for zone in "xy"
        for pool in "pq"
    ]
    plan = expect_plan(build_spread_job(8, *rules), build_inventory(nodes))
    assert isinstance(plan, UnpinnedPlan)
    assert has_reason(plan, "kube-scheduler chooses the nodes")


def satisfies_rules(placement, existing, nodes, spreads, exclusive_key, colocation_key):
    """Return whether `placement` satisfies the constraints. `existing` lists the nodes of matching pods."""
    labels = {node["metadata"]["name"]: node["metadata"]["labels"] for node in nodes}
    for key, max_skew in spreads:
        counts = Counter(labels[name][key] for name in (*placement, *existing))
        minimum = min(counts[node_labels[key]] for node_labels in labels.values())
        if any(counts[labels[name][key]] - minimum > max_skew for name in placement):
            return False
    if exclusive_key and len({labels[name][exclusive_key] for name in placement}) < len(placement):
        return False
    if colocation_key and len({labels[name][colocation_key] for name in placement}) > 1:
        return False
    gpus = {node["metadata"]["name"]: int(node["status"]["allocatable"][GPU_RESOURCE]) for node in nodes}
    return Counter(placement) <= Counter(gpus)


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_plan_exists_exactly_when_brute_force_finds_valid_placement(seed):
    rng, keys = random.Random(seed), [HOSTNAME_LABEL, RACK_LABEL, ZONE_LABEL]
    nic = rng.choice([None, "10G"])
    nodes = [
        build_node(f"n{index}", f"r{rack}", rng.randint(0, 3), nic=nic, labels={ZONE_LABEL: f"z{rack // 2}"})
        for index, rack in enumerate(rng.choices(range(4), k=6))
    ]
    names = [node["metadata"]["name"] for node in nodes]
    existing = rng.choices(names, k=rng.randint(0, 4))
    spreads = [(key, rng.randint(1, 2)) for key in rng.sample(keys, rng.randint(0, 3))]
    exclusive_key, colocation_key = (rng.choice([None] * 6 + keys) for _ in range(2))
    pod_spec = build_affinity(
        *([build_term(key, JOB_POD_LABELS)] if key else [] for key in (colocation_key, exclusive_key))
    )
    pod_spec["topologySpreadConstraints"] = [
        build_spread(key, WORKER_LABELS, max_skew) for key, max_skew in spreads
    ]
    job = build_job(rng.randint(1, 6), pod_spec=pod_spec)
    pods = [
        build_pod(f"p{index}", name, {"cpu": 1}, labels=WORKER_LABELS) for index, name in enumerate(existing)
    ]

    result = plan_job(job, build_inventory(nodes, pods).take_snapshot())
    rules = (existing, nodes, spreads, exclusive_key, colocation_key)
    if isinstance(result, Plan):
        assert type(result) is Plan
        assert satisfies_rules(get_node_names(result.workers), *rules)
    else:
        assert not any(
            satisfies_rules(placement, *rules)
            for placement in combinations_with_replacement(names, job.spec.workers)
        )


def build_volume_job(workers, name="job", **options):
    return build_job(workers, name, pod_spec=build_volume_mount("data"), **options)


def test_volume_node_affinity_and_zone_label_restrict_nodes():
    zonal_volume = build_volume("disk")
    zonal_volume["metadata"]["labels"] = {ZONE_LABEL: "w__y"}
    for volume in (build_volume("disk", {RACK_LABEL: "b"}), zonal_volume):
        inventory = build_inventory(build_two_racks(), volume, build_volume_claim("data", "disk"))
        assert count_workers_by_rack(expect_plan(build_volume_job(8), inventory)) == {"b": 8}
        message = expect_unschedulable(build_volume_job(9), inventory).message
        assert message.endswith("2 nodes outside the node affinity of PersistentVolumeClaim data")


def test_read_write_once_volume_restricts_all_pods_to_one_node():
    objects = [
        build_volume("disk", mode="ReadWriteOnce"),
        build_volume_claim("data", "disk", "ReadWriteOnce"),
    ]
    inventory = build_inventory(build_two_racks(), objects)
    assert len(set(get_node_names(expect_plan(build_volume_job(4, servers=1), inventory).members))) == 1
    assert (
        "ReadWriteOnce PersistentVolumeClaim data"
        in expect_unschedulable(build_volume_job(5), inventory).message
    )
    inventory.set_pod(build_pod("reader", "b1", {"cpu": 1}, **build_volume_mount("data")))
    assert get_node_names(expect_plan(build_volume_job(2), inventory).workers) == ["b1", "b1"]


def test_read_write_once_pod_volume_allows_one_pod():
    mode = "ReadWriteOncePod"
    inventory = build_inventory(
        build_two_racks(), build_volume("disk", mode=mode), build_volume_claim("data", "disk", mode)
    )
    assert expect_unschedulable(build_volume_job(2), inventory).message.endswith("the job has 2 pods")
    inventory.reserve(build_volume_job(1, "first"), expect_plan(build_volume_job(1, "first"), inventory))
    assert expect_unschedulable(build_volume_job(1), inventory).message.endswith("another pod uses it")


@pytest.mark.parametrize(("claim_name", "cause"), [("other", "does not exist"), ("data", "is not bound")])
def test_missing_or_unbound_claim_keeps_job_queued(claim_name, cause):
    failure = expect_unschedulable(
        build_volume_job(1), build_inventory(build_two_racks(), build_volume_claim(claim_name))
    )
    assert (failure.message, failure.permanent) == (
        f"needs 1 worker; PersistentVolumeClaim data {cause}",
        False,
    )


def test_late_binding_volume_gives_unpinned_plan_unless_within_is_set():
    storage_class = build_object(
        "storage.k8s.io/v1",
        "StorageClass",
        "zonal",
        provisioner="disk.example.com",
        volumeBindingMode="WaitForFirstConsumer",
        allowedTopologies=[{"matchLabelExpressions": [{"key": ZONE_LABEL, "values": ["y"]}]}],
    )
    inventory = build_inventory(
        build_two_racks(), storage_class, build_volume_claim("data", storage_class="zonal")
    )
    assert isinstance(expect_plan(build_volume_job(2), inventory), UnpinnedPlan)
    plan = expect_plan(build_volume_job(2, within="rack"), inventory)
    assert (type(plan), count_workers_by_rack(plan)) == (Plan, {"b": 2})


def test_late_binding_claim_without_provisioner_uses_node_of_available_volume():
    storage_class = build_object(
        "storage.k8s.io/v1",
        "StorageClass",
        "local",
        provisioner="kubernetes.io/no-provisioner",
        volumeBindingMode="WaitForFirstConsumer",
    )
    volume = build_volume("disk", {HOSTNAME_LABEL: "b1"}, "ReadWriteOnce", "local")
    claim = build_volume_claim("data", None, "ReadWriteOnce", "local")
    plan = expect_plan(build_volume_job(2), build_inventory(build_two_racks(), storage_class, volume, claim))
    assert (type(plan), get_node_names(plan.workers)) == (Plan, ["b1", "b1"])


def test_plan_is_unpinned_if_volume_claims_cannot_be_listed():
    assert isinstance(expect_plan(build_volume_job(2), build_inventory(build_two_racks())), UnpinnedPlan)
