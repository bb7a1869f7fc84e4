"""Tests of planning for servers, aggregators, engines, fabrics and NCCL settings."""

import random
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackline.plan import Plan
from rackline.planner import QueueEntry, count_delegated_servers, plan_bound_pods
from rackline.planner.resources import get_role_resources
from tests.unit.planner.clusters import (
    GPU_RESOURCE,
    admit_and_reserve,
    build_inventory,
    build_job,
    build_node,
    build_rack,
    count_workers_by_rack,
    expect_plan,
    expect_unschedulable,
    get_node_names,
    has_reason,
)

AGGREGATOR_MEMORY_LABEL, OFFLOAD_CORES_LABEL = (
    "rackline.dev/aggregator-memory",
    "rackline.dev/nic-offload-cores",
)
SERVER_SYNC_OPTIONS = {"strategy": "parameter-server"}


@pytest.mark.parametrize("nic", [None, "1G"])
def test_servers_get_separate_nodes_in_workers_rack(nic):
    inventory = build_inventory(build_rack("a", [1] * 4, nic=nic), build_rack("b", [1] * 8, nic=nic))
    plan = expect_plan(build_job(4, fidelity="exact", **SERVER_SYNC_OPTIONS), inventory)
    assert len(set(get_node_names(plan.members))) == 8
    assert {member.domains[1] for member in plan.members} == {"b"}
    assert (plan.strategy, plan.world_size) == ("parameter-server", 4)


def test_one_server_with_fast_nic_is_sufficient():
    inventory = build_inventory(
        build_rack("a", [1] * 4 + [0] * 4, nic="1G"), build_node("fat", "a", 0, nic="100G")
    )
    assert get_node_names(
        expect_plan(build_job(4, fidelity="exact", **SERVER_SYNC_OPTIONS), inventory).servers
    ) == ["fat"]


def test_capacity_is_counted_across_roles():
    failure = expect_unschedulable(build_job(1, servers=1), build_inventory(build_rack("a", [1], pods="1")))
    assert failure.message == "needs 1 worker and 1 server; the workers fit, but not both"
    inventory = build_inventory(build_rack("a", [1], pods="3"))
    inventory.reserve(
        build_job(1, "first", servers=2), expect_plan(build_job(1, "first", servers=2), inventory)
    )
    assert inventory.describe_nodes()[0].free["pods"] == 0


def test_workers_avoid_only_node_that_fits_server():
    inventory = build_inventory(build_node("big", "a", 2, cpu="8"), build_rack("a", [1, 1], cpu="2"))
    large_server = {"servers": 1, "server_resources": {"requests": {"cpu": 8}}}
    plan = expect_plan(
        build_job(2, resources={"limits": {GPU_RESOURCE: 1, "cpu": 1}}, **large_server), inventory
    )
    assert (get_node_names(plan.workers), get_node_names(plan.servers)) == (["a0", "a1"], ["big"])


def test_auto_uses_idle_nodes_for_servers_only_when_queue_is_empty():
    def count_servers(*names):
        inventory = build_inventory(build_rack("a", [1] * 4 + [0] * 4, nic="1G"))
        queue = [QueueEntry(build_job(4, name, fidelity="exact")) for name in names]
        return len(admit_and_reserve(queue, inventory)["default/a"].servers)

    assert (count_servers("a"), count_servers("a", "b")) == (4, 0)


def test_bound_servers_keep_their_pod_indices():
    stale_job = build_job(2, staleness=2)
    assert (count_delegated_servers(stale_job), count_delegated_servers(build_job(2))) == (2, 0)
    plan = plan_bound_pods(
        stale_job,
        build_inventory(build_rack("a", [1] * 4)).take_snapshot(),
        {0: "a0", 1: "a1"},
        {0: "a3", 1: "a2"},
    )
    assert ([server.index for server in plan.servers], plan.staleness) == ([1, 0], 2)


def test_helpers_inherit_trainer_limits():
    assert "limits" not in get_role_resources(build_job(1), "server")
    limited_job = build_job(1, resources={"limits": {"cpu": "500m", "memory": "1Gi"}}, gradient_size="1Gi")
    amounts = {"cpu": "500m", "memory": str(2**30)}
    assert get_role_resources(limited_job, "server") == {"requests": amounts, "limits": amounts}


def build_aggregator_rack(name, memory="8Mi"):
    links = {"nic": "1G", "uplink": "10G"}
    return [
        *build_rack(name, [2] * 4, **links),
        build_node(f"{name}-switch", name, 0, nic="100G", labels={AGGREGATOR_MEMORY_LABEL: memory}),
    ]


def test_aggregators_form_tree_with_one_per_rack():
    plan = expect_plan(
        build_job(12, offload="switch"),
        build_inventory(build_aggregator_rack("a"), build_aggregator_rack("b"), build_rack("c", [8] * 4)),
    )
    assert plan.offload == "switch"
    assert get_node_names(plan.aggregators) == ["a-switch", "b-switch"]
    assert [aggregator.parent for aggregator in plan.aggregators] == [None, 0]
    for aggregator in plan.aggregators:
        assert {plan.workers[node_rank].domains[1] for node_rank in aggregator.workers} == {
            aggregator.domains[1]
        }
    assert sorted(node_rank for aggregator in plan.aggregators for node_rank in aggregator.workers) == list(
        range(12)
    )


def test_aggregator_memory_is_shared_until_exhausted():
    inventory = build_inventory(build_aggregator_rack("a"), build_rack("x", [1] * 3, nic="1G"))
    queue = [QueueEntry(build_job(3, name, offload="switch")) for name in "pqr"]
    first, second, third = admit_and_reserve(queue, inventory).values()
    assert [plan.aggregators[0].memory for plan in (first, second)] == [4 * 2**20] * 2
    assert (third.offload, third.aggregators) == ("none", ())
    assert has_reason(third, "No switch offload: no node has aggregator memory free")


def test_restart_after_helper_failure_omits_aggregator():
    plan = expect_plan(
        build_job(8, offload="switch"), build_inventory(build_aggregator_rack("a")), helper_failed=True
    )
    assert (plan.offload, plan.aggregators) == ("none", ())
    assert has_reason(plan, "a helper of an earlier attempt failed")


def test_job_without_command_gets_no_helpers():
    def build_job_without_command(**sync):
        trainer = {"name": "train", "image": "train", "resources": {"limits": {GPU_RESOURCE: 1}}}
        return build_job(4, pod_spec={"containers": [trainer]}, **sync)

    idle_nodes = build_inventory(build_rack("a", [1] * 4 + [0] * 4, nic="1G"))
    assert expect_plan(build_job_without_command(fidelity="exact"), idle_nodes).servers == ()
    assert expect_unschedulable(build_job_without_command(servers=2), idle_nodes).permanent
    assert has_reason(
        expect_plan(build_job_without_command(offload="switch"), build_inventory(build_aggregator_rack("a"))),
        "it needs the runtime",
    )


def test_unsupported_codec_disables_switch_offload():
    plan = expect_plan(
        build_job(8, offload="switch", codec="lowrank"), build_inventory(build_aggregator_rack("a"))
    )
    assert (plan.offload, plan.levels[0].codec) == ("none", "lowrank")
    assert has_reason(plan, "does not support the codec lowrank")


def test_rack_without_aggregator_disables_switch_offload():
    plan = expect_plan(
        build_job(10, offload="switch"), build_inventory(build_aggregator_rack("a"), build_rack("b", [1, 1]))
    )
    assert plan.offload == "none"
    assert has_reason(plan, "do not fit in racks that each have an aggregator")


def test_engine_cores_are_included_in_pod_request():
    def reserve_engines(cpu):
        inventory = build_inventory(
            build_rack("a", [1, 1], nic="1G", cpu=cpu, labels={OFFLOAD_CORES_LABEL: "4"})
        )
        offload_job = build_job(2, resources={"limits": {GPU_RESOURCE: 1, "cpu": 2}}, offload="nic")
        inventory.reserve(offload_job, plan := expect_plan(offload_job, inventory))
        return plan.offload, plan.engine_cores, inventory.describe_nodes()[0].free["cpu"]

    assert [reserve_engines(cpu) for cpu in ("8", "3", "2500m")] == [
        ("nic", 4, 2000),
        ("nic", 1, 0),
        ("none", 0, 500),
    ]


def test_nic_offload_requires_cores_on_every_node():
    inventory = build_inventory(
        build_rack("a", [1, 1], labels={OFFLOAD_CORES_LABEL: "1"}), build_rack("b", [1, 1, 1])
    )
    assert count_workers_by_rack(expect_plan(build_job(2, offload="nic"), inventory)) == {"a": 2}
    assert has_reason(expect_plan(build_job(3, offload="nic"), inventory), "No nic offload: too few nodes")


def test_plan_omits_helpers_that_route_does_not_use():
    inventory = build_inventory(
        build_rack("a", [1] * 4, labels={OFFLOAD_CORES_LABEL: "2", AGGREGATOR_MEMORY_LABEL: "64Mi"})
    )
    for plan in (
        expect_plan(build_job(4), inventory),
        expect_plan(build_job(4, fidelity="exact"), inventory),
    ):
        assert (plan.offload, plan.engine_cores, plan.aggregators) == ("none", 0, ())


def build_fabric(kind, label_overrides=None):
    nodes = []
    for x, y in product(range(3), repeat=2):
        labels = {"fabric": kind, "fabric-coordinate": f"{x}.{y}", "fabric-interfaces": "eth1_eth2"}
        labels |= (label_overrides or {}) if (x, y) == (2, 2) else {}
        nodes.append(
            build_node(f"h{x}{y}", nic="1G", labels={f"rackline.dev/{k}": v for k, v in labels.items()})
        )
    return nodes


def build_cpu_job(workers, host_network=True):
    """Return a job with one worker per node.

    NCCL selects its own interfaces, so only CPU jobs use a fabric.
    """
    return build_job(
        workers,
        resources={"requests": {"cpu": "32"}},
        pod_spec={"hostNetwork": host_network},
        fidelity="exact",
    )


@pytest.mark.parametrize("kind", ["bcube", "torus"])
def test_job_uses_complete_fabric(kind):
    plan = expect_plan(build_cpu_job(9), build_inventory(build_fabric(kind)))
    assert (plan.strategy, plan.fabric.kind, plan.fabric.shape) == ("hierarchical", kind, (3, 3))
    assert [f"h{x}{y}" for x, y in plan.fabric.coordinates] == get_node_names(plan.workers)


def test_fabric_requires_access_to_its_interfaces():
    plan = expect_plan(build_cpu_job(9, host_network=False), build_inventory(build_fabric("bcube")))
    assert plan.fabric is None
    assert has_reason(plan, "No fabric: the pods cannot see its interfaces")


def test_bcube_allows_subgrids_and_torus_requires_whole_rings():
    plan = expect_plan(build_cpu_job(4), build_inventory(build_fabric("bcube")[1:]))
    assert (plan.fabric.shape, plan.fabric.coordinates) == ((2, 2), ((0, 0), (0, 1), (1, 0), (1, 1)))
    assert has_reason(
        expect_plan(build_cpu_job(4), build_inventory(build_fabric("torus"))),
        "No fabric: no whole grid of 4 hosts",
    )
    assert expect_plan(build_cpu_job(3), build_inventory(build_fabric("torus"))).fabric.interfaces == (
        "eth2",
    )


@pytest.mark.parametrize(
    ("label_overrides", "reason"),
    [
        ({"fabric-coordinate": "0.1"}, "nodes h01 and h22 have the same coordinate, 0.1"),
        ({"fabric-coordinate": ""}, "node h22 needs a rackline.dev/fabric-coordinate like 0.0"),
        ({"fabric-coordinate": "2.3"}, "no node has the coordinate 0.3"),
        ({"fabric-interfaces": "eth1"}, "node h22 needs the same rackline.dev/fabric-interfaces"),
        ({"fabric": "ring"}, "no node has the coordinate 2.2"),
    ],
)
def test_invalid_fabric_labels_fall_back_with_reason(label_overrides, reason):
    plan = expect_plan(build_job(9), build_inventory(build_fabric("torus", label_overrides)))
    assert plan.fabric is None
    assert has_reason(plan, reason)


RDMA_LABELS, SHARP_LABELS = (
    {"feature.node.kubernetes.io/rdma.available": "true"},
    {"rackline.dev/sharp": "true"},
)
EFA_RESOURCE = "vpc.amazonaws.com/efa"
AWS_LABELS = {"eks.amazonaws.com/nodegroup": "gpu"}
GKE_LABELS = {"cloud.google.com/gke-nodepool": "gpu"}


@pytest.mark.parametrize(
    ("first", "second", "devices", "env"),
    [
        ({}, {}, {}, {}),
        (RDMA_LABELS, RDMA_LABELS, {}, {"NCCL_IB_DISABLE": "0"}),
        (RDMA_LABELS, {}, {}, {"NCCL_IB_DISABLE": "1"}),
        (RDMA_LABELS, {}, {"example.com/hca": 1}, {}),
        (SHARP_LABELS, SHARP_LABELS, {}, {"NCCL_IB_DISABLE": "0", "NCCL_COLLNET_ENABLE": "1"}),
        (RDMA_LABELS | SHARP_LABELS, RDMA_LABELS, {}, {"NCCL_IB_DISABLE": "0"}),
        ({}, {}, {EFA_RESOURCE: 1}, {"FI_PROVIDER": "efa", "FI_EFA_USE_HUGE_PAGE": "0"}),
        (AWS_LABELS, AWS_LABELS, {}, {"NCCL_SOCKET_NTHREADS": "2", "NCCL_NSOCKS_PERTHREAD": "8"}),
        (GKE_LABELS, GKE_LABELS, {}, {"NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "1"}),
        (AWS_LABELS, {}, {}, {}),
    ],
)
def test_nccl_variables_depend_on_node_capabilities(first, second, devices, env):
    inventory = build_inventory(
        build_node("a", labels=first, **devices), build_node("b", labels=second, **devices)
    )
    assert expect_plan(build_job(2, resources={"limits": {GPU_RESOURCE: 1} | devices}), inventory).env == env


SLOW_POD_NETWORK_LINKS = {"nic": "1G", "uplink": "1G"}


@pytest.mark.parametrize(
    ("node_labels", "devices", "network"),
    [
        (RDMA_LABELS, {}, "RDMA"),
        (SHARP_LABELS, {}, "RDMA"),
        ({}, {"rdma/ib": 1}, "RDMA"),
        ({}, {"nvidia.com/resibp24s0": 1}, "RDMA"),
        ({}, {"nvidia.com/mlnxnics": 1}, "RDMA"),
        ({}, {EFA_RESOURCE: 1}, "EFA"),
    ],
)
def test_rdma_job_omits_pod_network_bandwidths(node_labels, devices, network):
    inventory = build_inventory(
        *(build_rack(name, [1, 1], labels=node_labels, **SLOW_POD_NETWORK_LINKS, **devices) for name in "ab")
    )
    rdma_job = build_job(4, resources={"limits": {GPU_RESOURCE: 1} | devices})
    bound_nodes = dict(enumerate(["a0", "a1", "b0", "b1"]))
    for plan in (
        expect_plan(rdma_job, inventory),
        plan_bound_pods(rdma_job, inventory.take_snapshot(), bound_nodes),
    ):
        assert [level.bandwidths for level in plan.levels] == [{}, {}]
        assert plan.route.codecs == ("none", "none")
        assert has_reason(plan, f"The tensors travel over {network}")


@pytest.mark.parametrize(
    ("second_labels", "container"),
    [
        ({}, {"resources": {"limits": {GPU_RESOURCE: 1}}}),
        (RDMA_LABELS, {"resources": {"limits": {"cpu": 32}}}),
        (
            RDMA_LABELS,
            {"resources": {"limits": {GPU_RESOURCE: 1}}, "env": [{"name": "NCCL_IB_DISABLE", "value": "1"}]},
        ),
    ],
    ids=["some-nodes-lack-rdma", "gloo", "rdma-disabled"],
)
def test_job_on_pod_network_keeps_bandwidths(second_labels, container):
    inventory = build_inventory(
        build_node("a", nic="1G", labels=RDMA_LABELS), build_node("b", nic="1G", labels=second_labels)
    )
    pod_spec = {"containers": [{"name": "train", "command": ["python"]} | container]}
    assert expect_plan(build_job(2, pod_spec=pod_spec), inventory).levels[0].bandwidths == {
        "a": 1e9,
        "b": 1e9,
    }


SYNC_OPTIONS = [
    *(
        {},
        {"fidelity": "aggressive"},
        {"codec": "topk"},
        {"strategy": "decentralized"},
        {"strategy": "allreduce"},
    ),
    *(SERVER_SYNC_OPTIONS, {"servers": 3}, {"staleness": 1}, {"offload": "switch"}, {"offload": "nic"}),
]


def generate_node_fields(rng, name):
    """Return random labels, any of which the caller may drop, and random resources."""
    labels = {
        "topology.kubernetes.io/zone": rng.choice("xy"),
        "cloud.google.com/gce-topology-host": rng.choice("hij"),
        "rackline.dev/rack": rng.choice("abc"),
        "rackline.dev/nic-bandwidth": rng.choice(["1G", "100G"]),
        "rackline.dev/uplink-bandwidth": rng.choice(["100M", "40G"]),
        "rackline.dev/fabric": "bcube",
        "rackline.dev/fabric-coordinate": f"{int(name) // 3}.{int(name) % 3}",
        "rackline.dev/fabric-interfaces": "eth1_eth2",
        AGGREGATOR_MEMORY_LABEL: rng.choice(["1Mi", "6Mi"]),
        OFFLOAD_CORES_LABEL: rng.choice("13"),
    }
    return labels, {"cpu": rng.choice("248"), "pods": rng.choice("139"), "gpus": rng.randint(0, 3)}


@given(st.integers(0, 2**32))
def test_random_jobs_never_overcommit_node_or_violate_scope(seed):
    rng = random.Random(seed)
    node_fields = {str(number): generate_node_fields(rng, number) for number in range(rng.randint(1, 12))}
    label_probabilities = {key: rng.choice([0, 0.7, 1, 1]) for key in node_fields["0"][0]}
    inventory = build_inventory(
        [
            build_node(
                name,
                labels={
                    key: value for key, value in labels.items() if rng.random() < label_probabilities[key]
                },
                **resources,
            )
            for name, (labels, resources) in node_fields.items()
        ]
    )
    worker = {"limits": {GPU_RESOURCE: 1, "cpu": 1}}
    jobs = [
        build_job(
            rng.randint(1, 6),
            f"j{n}",
            resources=worker,
            within=rng.choice([None, None, "rack"]),
            **sync,
        )
        for n, sync in enumerate(rng.sample(SYNC_OPTIONS, 4))
    ]
    for job in jobs:
        result = admit_and_reserve([QueueEntry(job)], inventory)[job.key]
        if not isinstance(result, Plan):
            assert result.message.startswith("needs ")
            continue
        assert Plan.from_json(result.to_json()) == result
        assert bool(result.servers) == (result.strategy == "parameter-server")
        assert bool(result.aggregators) == (result.offload == "switch")
        assert bool(result.engine_cores) == (result.offload == "nic")
        if job.spec.placement.within:
            rack_by_node = {
                view.name: view.domains.get("rack", view.name) for view in inventory.describe_nodes()
            }
            assert len({rack_by_node[member.node] for member in result.members}) == 1
    assert all(
        amount >= 0 for name in node_fields for amount in inventory.take_snapshot().nodes[name].free.values()
    )
