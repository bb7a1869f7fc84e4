"""Tests of kube-scheduler's filter rules. tests/integration/planner compares with the real scheduler."""

import pytest

from rackline.planner import Inventory
from rackline.planner.amounts import compute_pod_requests
from rackline.planner.resources import get_processes_per_worker
from tests.unit.planner.clusters import (
    GPU_RESOURCE,
    build_inventory,
    build_job,
    build_node,
    build_pod,
    build_rack,
    expect_plan,
    expect_unschedulable,
    get_node_names,
)


def build_container(amount, **fields):
    return {"name": f"c{amount}", "resources": {"requests": {"cpu": amount}}, **fields}


def build_sidecar(amount):
    return build_container(amount, restartPolicy="Always")


@pytest.mark.parametrize(
    ("spec", "millicores"),
    [
        ({"containers": [build_container(1), build_container("500m")]}, 1500),
        ({"containers": [{"resources": {"limits": {"cpu": 2}}}]}, 2000),
        ({"containers": [{"resources": {"limits": {"cpu": 2}, "requests": {"cpu": 0}}}]}, 0),
        (
            {"containers": [build_container(1)], "initContainers": [build_container(3), build_container(2)]},
            3000,
        ),
        (
            {"containers": [build_container(1)], "initContainers": [build_sidecar(2), build_container(3)]},
            5000,
        ),
        (
            {"containers": [build_container(2)], "initContainers": [build_container(3), build_sidecar(2)]},
            4000,
        ),
        ({"containers": [build_container(1)], "overhead": {"cpu": "250m"}}, 1250),
        ({"containers": [build_container(1)], "resources": {"requests": {"cpu": 4}}}, 4000),
        ({"containers": [build_container(1)], "resources": {"limits": {"cpu": 4}}}, 1000),
        ({"containers": [{}], "resources": {"limits": {"cpu": 4}}}, 4000),
    ],
)
def test_effective_request_matches_kubernetes_rules(spec, millicores):
    assert compute_pod_requests(spec).get("cpu", 0) == millicores


def test_resizing_pod_uses_larger_request_unless_resize_is_infeasible():
    def build_status(actual, **fields):
        return {"containerStatuses": [{"name": "c2", "resources": {"requests": {"cpu": actual}}}], **fields}

    infeasible = [{"type": "PodResizePending", "reason": "Infeasible"}]
    statuses = [build_status(3), build_status(1), build_status(1, conditions=infeasible)]
    assert [
        compute_pod_requests({"containers": [build_container(2)]}, status)["cpu"] for status in statuses
    ] == [
        3000,
        2000,
        1000,
    ]


def test_failure_message_reports_capacity_and_filter_counts():
    taint = {"taints": [{"key": "dedicated", "effect": "NoSchedule"}]}
    inventory = build_inventory(
        build_rack("r3", [1] * 12), build_rack("r4", [0] * 20), build_rack("r5", [8] * 4, spec=taint)
    )
    assert expect_unschedulable(build_job(16, within="rack"), inventory).message == (
        "needs 16 workers in one rack; the best, r3, fits 12; 20 nodes short of nvidia.com/gpu, 4 tainted"
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"spec": {"unschedulable": True}}, "cordoned"),
        ({"ready": "Unknown"}, "not ready"),
        ({"spec": {"taints": [{"key": "a", "effect": "NoExecute"}]}}, "tainted"),
        ({"pods": "0"}, "out of pod slots"),
        ({"cpu": "lots"}, "not ready"),
    ],
)
def test_filtered_nodes_are_skipped_and_reported(options, reason):
    inventory = build_inventory(build_rack("a", [2], **options), build_rack("b", [1]), build_rack("c", [1]))
    assert get_node_names(expect_plan(build_job(2), inventory).workers) == ["b0", "c0"]
    assert expect_unschedulable(build_job(3), inventory).message.endswith(f"1 node {reason}")


def test_pods_use_capacity_until_finished_or_deleted():
    inventory = build_inventory(
        build_rack("a", [2]), build_pod("other", "a0"), build_pod("done", "a0", status={"phase": "Succeeded"})
    )
    assert "fits 1" in expect_unschedulable(build_job(2), inventory).message
    assert not inventory.set_pod(build_pod("other", "a0", status={"phase": "Running", "podIP": "10.0.0.1"}))
    assert inventory.set_pod(build_pod("other", "a0", status={"phase": "Failed"}))
    expect_plan(build_job(2), inventory)
    inventory.set_pod(build_pod("preemptor", None, status={"nominatedNodeName": "a0"}))
    expect_unschedulable(build_job(2), inventory)
    assert inventory.remove_pod("default", "preemptor")
    expect_plan(build_job(2), inventory)


def test_reservation_and_its_pods_are_counted_once():
    inventory, first = build_inventory(build_rack("a", [4])), build_job(2, "first")
    inventory.reserve(first, expect_plan(first, inventory))
    for name in ("w0", "w1"):
        assert "fits 2" in expect_unschedulable(build_job(3), inventory).message
        inventory.set_pod(build_pod(name, "a0", labels={"rackline.dev/job": "first"}))
    inventory.release(first.key)
    assert "fits 2" in expect_unschedulable(build_job(3), inventory).message
    expect_plan(build_job(4, "first"), inventory)


def test_host_network_reserves_job_ports_on_each_node():
    listener = build_pod("dns", "a0", {"cpu": 1})
    listener["spec"]["containers"][0]["ports"] = [{"hostPort": 29501, "hostIP": "10.0.0.1"}]
    inventory, host_network = build_inventory(build_rack("a", [4, 4, 4]), listener), {"hostNetwork": True}
    assert get_node_names(expect_plan(build_job(2, pod_spec=host_network), inventory).workers) == ["a1", "a2"]
    assert (
        "1 node with a host port in use"
        in expect_unschedulable(build_job(3, pod_spec=host_network), inventory).message
    )


def test_hostname_anti_affinity_places_one_worker_per_node():
    term = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {"rackline.dev/job": "job"}},
    }
    anti_affinity = {
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    }
    assert get_node_names(
        expect_plan(build_job(2, pod_spec=anti_affinity), build_inventory(build_rack("a", [4, 4]))).workers
    ) == ["a0", "a1"]


def test_admitted_pod_spec_overrides_template():
    inventory = build_inventory(
        build_node(
            "gpu", spec={"taints": [{"key": GPU_RESOURCE, "value": "present", "effect": "NoSchedule"}]}
        )
    )
    admitted = build_job(1).spec.template["spec"] | {
        "tolerations": [{"key": GPU_RESOURCE, "operator": "Exists"}]
    }
    expect_unschedulable(build_job(1), inventory)
    expect_plan(build_job(1), inventory, pod_spec=admitted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resources": {"limits": {"memory": "4GB"}}}, "limits.memory: '4GB' is not a quantity"),
        ({"pod_spec": {"tolerations": "all"}}, "tolerations: expected a list"),
        ({"pod_spec": {"nodeSelector": {"a": ["b"]}}}, "nodeSelector.a: expected a string"),
    ],
)
def test_malformed_template_fails_permanently(options, message):
    failure = expect_unschedulable(build_job(1, **options), build_inventory(build_rack("a", [1])))
    assert failure.permanent
    assert message in failure.message


@pytest.mark.parametrize(
    ("limits", "processes"),
    [
        ({"cpu": 96}, 1),
        ({GPU_RESOURCE: 8, "nvidia.com/rdma_shared_device_0": 1, "rdma/ib": 1}, 8),
        ({"amd.com/gpu": 4}, 4),
        ({"nvidia.com/a40": 2}, 2),
        ({"nvidia.com/mig-1g.5gb": 1, "nvidia.com/gpumem": 3000}, 1),
        ({GPU_RESOURCE: 8, "nvidia.com/resibp24s0": 1, "nvidia.com/resibp64s0": 1}, 8),
        (
            {
                GPU_RESOURCE: 4,
                "nvidia.com/cx7_p0": 2,
                "nvidia.com/bf3_vfs": 2,
                "nvidia.com/eth0": 1,
                "nvidia.com/p0": 1,
            },
            4,
        ),
        ({"nvidia.com/GA102GL_A10": 2, "nvidia.com/mlnxnics": 8}, 2),
        ({"nvidia.com/h100-80gb": 8, "vpc.amazonaws.com/efa": 32}, 8),
        ({GPU_RESOURCE: 2, "nvidia.com/gpucores": 50, "nvidia.com/gpumem-percentage": 50}, 2),
        ({"volcano.sh/vgpu-number": 2, "volcano.sh/vgpu-memory": 3000, "volcano.sh/vgpu-cores": 50}, 2),
        ({"nvidia.com/gpu.shared": 4}, 1),
        ({"nvidia.com/mig-1g.5gb.shared": 2}, 1),
        ({"nvidia.com/a100-memory": 40}, 1),
        ({"aliyun.com/gpu-mem": 16}, 1),
        ({"koordinator.sh/gpu": 50}, 1),
        ({"koordinator.sh/gpu": 200}, 2),
        ({"tencent.com/vcuda-core": 30, "tencent.com/vcuda-memory": 16}, 1),
    ],
)
def test_process_count_equals_whole_gpu_count(limits, processes):
    assert get_processes_per_worker(build_job(1, resources={"limits": limits})) == processes


@pytest.mark.parametrize(
    ("resource", "is_gpu"), [("aliyun.com/gpu-mem", True), ("nvidia.com/resibp24s0", False)]
)
def test_gpu_fraction_is_accelerated_and_nic_is_not(resource, is_gpu):
    plan = expect_plan(
        build_job(1, resources={"limits": {resource: 4}}),
        build_inventory(build_node("a", **{resource: "16"})),
    )
    assert (plan.accelerated, plan.processes_per_worker) == (is_gpu, 1)


def test_local_inventory_fits_any_job():
    job = build_job(3, pod_spec={"nodeSelector": {"a": "b"}, "hostNetwork": True}, within="zone", servers=2)
    plan = expect_plan(job, Inventory.create_local())
    assert len(set(get_node_names(plan.members))) == 5
