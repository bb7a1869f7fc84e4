"""Tests of GPU allocation through Dynamic Resource Allocation."""

import pytest

from rackline.plan import Plan
from rackline.planner import QueueEntry, UnpinnedPlan, plan_bound_pods
from rackline.planner.objects import DEVICE_CLAIM_KIND
from tests.unit.planner.clusters import (
    admit_and_reserve,
    build_inventory,
    build_job,
    build_node,
    build_pod,
    build_rack,
    expect_plan,
    expect_unschedulable,
    get_node_names,
    has_reason,
)
from tests.unit.planner.objects import (
    GPU_CLASS,
    build_claim_template,
    build_device_class,
    build_device_request,
    build_min_memory_selector,
    build_object,
    build_resource_slice,
)


def build_claim_job(workers, name="job", reference="resourceClaimTemplateName", **options):
    pod_spec = {"resourceClaims": [{"name": "devices", reference: "gpus"}]}
    return build_job(workers, name, resources={"claims": [{"name": "devices"}]}, pod_spec=pod_spec, **options)


def build_device_inventory(*objects, **device_fields):
    """Return an inventory in which a0 has two 40 GiB GPUs, and a1 has one of 40 GiB and one of 80 GiB."""
    slices = [build_resource_slice("a0", [40, 40], **device_fields), build_resource_slice("a1", [40, 80])]
    return build_inventory(build_rack("a", [0, 0], nic="1G"), build_device_class(), slices, *objects)


def build_claim(name, request, node_name=None, devices=(), pod_name=None):
    """Return a ResourceClaim. With `node_name`, it is allocated `devices` on that node."""
    claim = build_object(
        "resource.k8s.io/v1", "ResourceClaim", name, "default", spec={"devices": {"requests": [request]}}
    )
    if node_name:
        results = [{"driver": GPU_CLASS, "pool": node_name, "device": device} for device in devices]
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node_name]}]}
        claim["status"] = {
            "allocation": {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [term]}},
            "reservedFor": [{"resource": "pods", "name": pod_name}] if pod_name else [],
        }
    return claim


@pytest.mark.parametrize("count", [2, None])
def test_claim_template_determines_fit_processes_and_cost_model(count):
    inventory = build_device_inventory(build_claim_template("gpus", build_device_request(count)))
    plan = expect_plan(build_claim_job(2), inventory)
    assert (type(plan), get_node_names(plan.workers)) == (Plan, ["a0", "a1"])
    assert (plan.processes_per_worker, plan.accelerated) == (2, True)
    assert (
        plan_bound_pods(
            build_claim_job(2), inventory.take_snapshot(), {0: "a0", 1: "a1"}
        ).processes_per_worker
        == 2
    )
    assert "the cluster fits 2" in expect_unschedulable(build_claim_job(3), inventory).message


def test_request_selector_is_evaluated_against_device_capacity():
    inventory = build_device_inventory(
        build_claim_template("gpus", build_device_request(1, build_min_memory_selector(64)))
    )
    assert get_node_names(expect_plan(build_claim_job(1), inventory).workers) == ["a1"]
    assert expect_unschedulable(build_claim_job(2), inventory).message.endswith(
        f"1 node short of {GPU_CLASS} devices"
    )


def test_tainted_devices_are_not_used():
    taints = [{"key": "unhealthy", "effect": "NoSchedule"}]
    inventory = build_device_inventory(build_claim_template("gpus", build_device_request(2)), taints=taints)
    assert get_node_names(expect_plan(build_claim_job(1), inventory).workers) == ["a1"]


def test_reserved_and_allocated_devices_are_counted_once():
    request = build_device_request(1)
    inventory, first = (
        build_device_inventory(build_claim_template("gpus", request)),
        build_claim_job(1, "first"),
    )
    inventory.reserve(first, expect_plan(first, inventory))
    assert "fits 3" in expect_unschedulable(build_claim_job(4), inventory).message
    inventory.set_pod(build_pod("first-0", "a0", {"cpu": 1}, labels={"rackline.dev/job": "first"}))
    inventory.add_manifest(build_claim("first-0-gpus", request, "a0", ["g1"], "first-0"))
    assert "fits 3" in expect_unschedulable(build_claim_job(4), inventory).message
    expect_plan(build_claim_job(4, "first"), inventory)
    inventory.add_manifest(build_claim("notebook", request, "a1", ["g0"]))
    assert "fits 2" in expect_unschedulable(build_claim_job(4), inventory).message
    inventory.remove_object(DEVICE_CLAIM_KIND, "default/notebook")
    assert "fits 3" in expect_unschedulable(build_claim_job(4), inventory).message


def test_devices_of_deleted_pod_are_awaited_instead_of_preempting():
    request = build_device_request(2)
    claim = build_claim("leftover", request, "a0", ["g0", "g1"], "deleted-pod")
    inventory = build_device_inventory(build_claim_template("gpus", request), claim)
    admit_and_reserve([QueueEntry(build_claim_job(1, "low"))], inventory)
    [decision] = admit_and_reserve([QueueEntry(build_claim_job(1), priority=1)], inventory).values()
    assert decision.victims == ()
    [decision] = admit_and_reserve([QueueEntry(build_claim_job(2), priority=1)], inventory).values()
    assert decision.victims == ("default/low",)


def test_shared_claim_colocates_all_workers_on_device_node():
    request, job = (
        build_device_request(1, build_min_memory_selector(64)),
        build_claim_job(3, reference="resourceClaimName"),
    )
    assert (
        get_node_names(expect_plan(job, build_device_inventory(build_claim("gpus", request))).workers)
        == ["a1"] * 3
    )
    allocated = build_claim("gpus", build_device_request(1), "a1", ["g0"])
    assert get_node_names(expect_plan(job, build_device_inventory(allocated)).workers) == ["a1"] * 3


@pytest.mark.parametrize(
    "resource", ["example.com/accelerator", f"deviceclass.resource.kubernetes.io/{GPU_CLASS}"]
)
def test_extended_resource_is_satisfied_by_devices_or_by_device_plugin(resource):
    inventory = build_inventory(
        build_node("dra", gpus=0),
        build_node("plugin", gpus=0, **{resource: "2"}),
        build_node("without", gpus=0),
        build_device_class(extendedResourceName="example.com/accelerator"),
        build_resource_slice("dra", [40, 40]),
    )
    job = build_job(2, resources={"limits": {resource: 2}})
    plan = expect_plan(job, inventory)
    assert (get_node_names(plan.workers), plan.processes_per_worker, plan.accelerated) == (
        ["dra", "plugin"],
        2,
        True,
    )
    inventory.reserve(job, plan)
    assert (
        "fits 0"
        in expect_unschedulable(build_job(1, "next", resources={"limits": {resource: 1}}), inventory).message
    )


def test_claimed_rdma_nic_is_not_gpu_and_bypasses_pod_network():
    nic_class = "rdma.example.com"
    nic_request = build_device_request(1, name="nic", class_name=nic_class)
    inventory = build_device_inventory(
        build_device_class(nic_class),
        [build_resource_slice(name, [0], nic_class) for name in ("a0", "a1")],
        build_claim_template("gpus", build_device_request(2), nic_request),
    )
    plan = expect_plan(build_claim_job(2), inventory)
    assert (plan.processes_per_worker, plan.levels[0].bandwidths) == (2, {})
    assert has_reason(plan, "travel over RDMA")


@pytest.mark.parametrize(
    "template",
    [
        build_claim_template("gpus", build_device_request(2, "semver('1.0.0').major() == 1")),
        build_claim_template(
            "gpus", build_device_request(2), constraints=[{"matchAttribute": "example.com/numa"}]
        ),
        build_claim_template(
            "gpus", {"name": "gpu", "firstAvailable": [{"deviceClassName": GPU_CLASS, "count": 2}]}
        ),
    ],
    ids=["unknown-function", "constraints", "first-available"],
)
def test_unmodeled_claim_gives_unpinned_plan(template):
    plan = expect_plan(build_claim_job(2), build_device_inventory(template))
    assert (type(plan), plan.processes_per_worker) == (UnpinnedPlan, 2)


def test_missing_claim_template_keeps_job_queued():
    failure = expect_unschedulable(build_claim_job(1), build_device_inventory())
    assert (failure.message, failure.permanent) == (
        "needs 1 worker; ResourceClaimTemplate gpus does not exist",
        False,
    )
