"""Differential tests against the real kube-scheduler, with the pods that the operator builds."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from rackline.lifecycle.containers import RuntimeImage
from rackline.lifecycle.launch import list_pinned_slots
from rackline.lifecycle.pod_builder import build_pod
from rackline.lifecycle.snapshot import PodSlot
from rackline.plan import Plan
from rackline.planner import OBJECT_KINDS, Inventory, UnpinnedPlan, plan_job
from rackline.spec import TrainingJob
from tests.cluster import wait_until
from tests.unit.planner.clusters import GPU_RESOURCE, HOSTNAME_LABEL, REQUIRED_DURING_SCHEDULING, ZONE_LABEL
from tests.unit.planner.objects import (
    build_affinity,
    build_claim_template,
    build_device_class,
    build_device_request,
    build_min_memory_selector,
    build_object,
    build_resource_slice,
    build_spread,
    build_term,
    build_volume,
    build_volume_claim,
    build_volume_mount,
)

RACK_LABEL = "rackline.dev/rack"


def build_container(name, kind="requests", **amounts):
    return {"name": name, "image": "image", "command": ["run"], "resources": {kind: amounts}}


def build_sidecar(name, **amounts):
    return build_container(name, **amounts) | {"restartPolicy": "Always"}


def build_node_affinity(*terms):
    return {"affinity": {"nodeAffinity": {REQUIRED_DURING_SCHEDULING: {"nodeSelectorTerms": list(terms)}}}}


def build_node_term(*rules):
    return {
        "matchExpressions": [
            {"key": key, "operator": operator, "values": values} for key, operator, *values in rules
        ]
    }


RESOURCE_CASES = [
    {"containers": [build_container("train", cpu="1500m")]},
    {"containers": [build_container("train", "limits", **{GPU_RESOURCE: 1, "memory": "3Gi"})]},
    {"containers": [build_container("train", cpu=1), build_container("logs", cpu="700m", memory="2.5G")]},
    {"containers": [build_container("train", cpu=1)], "initContainers": [build_container("fetch", cpu=3)]},
    {
        "containers": [build_container("train", cpu=1)],
        "initContainers": [build_sidecar("a", cpu=1), build_container("b", cpu=2)],
    },
    {
        "containers": [build_container("train", cpu=1)],
        "initContainers": [build_container("b", cpu=2), build_sidecar("a", cpu=1)],
    },
    {"containers": [build_container("train", cpu=1)], "resources": {"requests": {"cpu": "2500m"}}},
    {"containers": [build_container("train")], "resources": {"limits": {"cpu": 2, "memory": "1Gi"}}},
    {"containers": [build_container("train", **{"ephemeral-storage": "30Gi"})]},
    {"containers": [build_container("train", "limits", cpu=1, **{"hugepages-2Mi": "512Mi"})]},
    {"containers": [build_container("train")]},
    {"containers": [build_container("train") | {"ports": [{"containerPort": 80, "hostPort": 8080}]}]},
    {
        "containers": [
            build_container("train") | {"ports": [{"containerPort": 80, "hostPort": 8080, "protocol": "UDP"}]}
        ]
    },
]
NODE_FILTER_CASES = [
    {},
    {"hostNetwork": True},
    {"nodeSelector": {"pool": "a"}},
    {"tolerations": [{"operator": "Exists"}]},
    {"tolerations": [{"key": "team", "value": "x", "effect": "NoSchedule"}]},
    {"tolerations": [{"key": "team", "operator": "Exists"}]},
    {"tolerations": [{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]},
    build_node_affinity(build_node_term(("pool", "NotIn", "a"))),
    build_node_affinity(build_node_term(("generation", "Gt", "2"), ("pool", "Exists"))),
    build_node_affinity(
        build_node_term(("pool", "DoesNotExist")), build_node_term(("generation", "Lt", "3"))
    ),
    build_node_affinity(
        {}, {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["n1"]}]}
    ),
    build_affinity(forbidden=[build_term(HOSTNAME_LABEL, {"app": "train"})]),
]
HELPER_CASES = [{"servers": 2}, {"offload": "nic"}, {"offload": "switch"}]
NODE_TAINTS = [
    *([], [], [], []),
    [{"key": "team", "value": "x", "effect": "NoSchedule"}],
    [{"key": "team", "value": "y", "effect": "NoSchedule"}],
    [{"key": "team", "value": "x", "effect": "NoExecute"}],
    [{"key": "busy", "effect": "PreferNoSchedule"}],
]


def add_varied_nodes(cluster, nodes, namespace, rng):
    for index, taints in enumerate(rng.sample(NODE_TAINTS, len(NODE_TAINTS))):
        resources = {
            "cpu": rng.choice(["3", "3900m", "6"]),
            "memory": rng.choice(["4Gi", "7500M", "16Gi"]),
            "pods": rng.choice(["2", "3", "4"]),
            "ephemeral-storage": rng.choice(["20Gi", "70Gi"]),
            "hugepages-2Mi": rng.choice(["0", "1Gi"]),
            GPU_RESOURCE: rng.choice("024"),
        }
        labels = {
            "generation": rng.choice(["1", "3", "10", "old"]),
            "rackline.dev/nic-offload-cores": "2",
            "rackline.dev/aggregator-memory": "8Mi",
            **rng.choice([{}, {"pool": "a"}, {"pool": "b"}]),
        }
        nodes.add_node(f"n{index}", f"r{index % 2}", resources=resources, labels=labels, taints=taints)
        if rng.random() < 0.6:
            container = build_container("main", cpu=rng.choice(["100m", "1"]), memory="1Gi")
            container["ports"] = [{"containerPort": 1, "hostPort": rng.choice([8080, 9090, 29501])}]
            spec = {
                "nodeName": f"n{index}",
                "containers": [container],
                "tolerations": [{"operator": "Exists"}],
            }
            cluster.create(build_object("v1", "Pod", f"t{index}", spec=spec), namespace)
    cluster.patch("Node", "n0", {"spec": {"unschedulable": True}})

    def are_nodes_ready():
        keys = [taint["key"] for node in cluster.list("Node") for taint in node["spec"].get("taints", ())]
        return "node.kubernetes.io/not-ready" not in keys

    wait_until(are_nodes_ready, "the not-ready taints to be removed")


def build_job(name, namespace, pod_labels, pod_spec, sync):
    template = {"metadata": {"labels": pod_labels}, "spec": pod_spec}
    metadata = {"name": name, "namespace": namespace, "uid": f"uid-{name}"}
    return TrainingJob.model_validate(
        {"metadata": metadata, "spec": {"workers": 1, "template": template, "sync": sync}}
    )


def take_snapshot(cluster):
    kinds = ("Node", "Pod", *(kind.name for kind in OBJECT_KINDS))
    return Inventory.from_objects(
        manifest | {"kind": kind} for kind in kinds for manifest in cluster.list(kind)
    ).take_snapshot()


def plan_each_size(job, snapshot, max_workers):
    """Return the Plan for each worker count that can be placed with the job's offload."""
    plans = {}
    for workers in range(1, max_workers + 1):
        plan = plan_job(
            job.model_copy(update={"spec": job.spec.model_copy(update={"workers": workers})}), snapshot
        )
        if isinstance(plan, Plan) and job.spec.sync.offload in ("auto", plan.offload):
            plans[workers] = plan
    return plans


def create_pod(cluster, job, plan, slot):
    pod = build_pod(job, slot, plan, RuntimeImage("runtime"))
    pod["metadata"].pop("ownerReferences")
    return cluster.create(pod)["metadata"]["name"]


def assert_plan_binds(cluster, job, plan):
    slots = list_pinned_slots(plan)
    with ThreadPoolExecutor(4) as pool:
        names = pool.map(lambda slot: create_pod(cluster, job, plan, slot), slots)
    expected = dict(zip(names, (slot.node for slot in slots), strict=True))

    def get_bindings():
        pods = cluster.list("Pod", job.namespace, labels=f"rackline.dev/job={job.name}")
        return {pod["metadata"]["name"]: pod["spec"].get("nodeName") for pod in pods}

    wait_until(
        lambda: get_bindings() == expected, f"{expected} to bind, with {job.spec.template}", interval=0.02
    )


def schedule_unpinned_pod(cluster, job, index):
    """Create one unpinned worker, and return the node that kube-scheduler selects, or None."""
    name = create_pod(cluster, job, None, PodSlot("worker", index))

    def get_attempted_pod():
        pod = cluster.get("Pod", name, job.namespace)
        return pod if pod["status"].get("conditions") else None

    return wait_until(get_attempted_pod, "a scheduling attempt", interval=0.01)["spec"].get("nodeName")


def delete_pods(cluster, job):
    params = {"labelSelector": f"rackline.dev/job={job.name}", "gracePeriodSeconds": 0}
    cluster.request("DELETE", cluster.get_resource_path("Pod", None, job.namespace), params=params)
    wait_until(
        lambda: (
            not any(
                claim["status"].get("allocation") for claim in cluster.list("ResourceClaim", job.namespace)
            )
        ),
        "the devices to be deallocated",
        interval=0.02,
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_planner_and_scheduler_agree_on_node_capacity(control_plane, nodes, namespace, seed):
    rng = random.Random(seed)
    add_varied_nodes(control_plane, nodes, namespace, rng)
    filters = rng.sample(NODE_FILTER_CASES, len(NODE_FILTER_CASES))
    cases = [
        (spec | filters[index % len(filters)], {"offload": "none"})
        for index, spec in enumerate(RESOURCE_CASES)
    ]
    cases += [(RESOURCE_CASES[0] | {"tolerations": [{"operator": "Exists"}]}, sync) for sync in HELPER_CASES]
    snapshot, largest_plans = take_snapshot(control_plane), []

    for index, (pod_spec, sync) in enumerate(cases):
        if pod_spec.get("hostNetwork"):
            pod_spec |= {"containers": [container | {"ports": []} for container in pod_spec["containers"]]}
        job = build_job(f"job{index}", namespace, {"app": "train"}, pod_spec, sync)
        if plans := plan_each_size(job, snapshot, max_workers=40):
            largest_plans.append(plans[max(plans)])
            assert_plan_binds(control_plane, job, largest_plans[-1])
        if sync == {"offload": "none"}:
            assert schedule_unpinned_pod(control_plane, job, 99) is None, job.spec.template
        delete_pods(control_plane, job)

    assert sum(len(plan.workers) for plan in largest_plans) > 50
    server_plan, nic_plan, switch_plan = largest_plans[-3:]
    assert [bool(server_plan.servers), nic_plan.offload, switch_plan.offload] == [True, "nic", "switch"]


MAX_WORKERS = 7
TEMPLATE_COUNT = 14
NEIGHBOR_LABELS = {"app": "neighbor"}


def create_constrained_cluster(nodes, namespace, create_objects, rng):
    """Create six nodes in three racks and two zones, with devices, volumes and other pods."""
    for index in range(6):
        taints = [{"key": "team", "effect": "NoSchedule"}] if index == 5 else []
        labels = {ZONE_LABEL: f"z{index // 4}", "pool": rng.choice("ab")}
        nodes.add_node(
            f"n{index}", f"r{index // 2}", resources={"cpu": rng.choice("234")}, labels=labels, taints=taints
        )
        create_objects(build_resource_slice(f"n{index}", rng.choices([40, 80], k=rng.randint(1, 4))))
    create_objects(
        build_device_class(),
        build_claim_template("one", build_device_request(1)),
        build_claim_template("two", build_device_request(2)),
        build_claim_template("large", build_device_request(1, build_min_memory_selector(64))),
        build_volume(f"{namespace}-zonal", {ZONE_LABEL: "z0"}),
        build_volume_claim("zonal", f"{namespace}-zonal"),
        build_volume(f"{namespace}-exclusive", mode="ReadWriteOncePod"),
        build_volume_claim("exclusive", f"{namespace}-exclusive", "ReadWriteOncePod"),
    )
    for index in range(3):
        spec = {"nodeName": f"n{rng.randrange(5)}", "containers": [build_container("main")]}
        if index == 0:
            spec |= build_affinity(forbidden=[build_term(RACK_LABEL, {"noisy": "true"})])
        pod = build_object("v1", "Pod", f"neighbor{index}", spec=spec)
        pod["metadata"]["labels"] = NEIGHBOR_LABELS | {"group": "shared"}
        create_objects(pod)


def draw_template(rng, name):
    """Return the labels and spec of a pod with a random combination of hard constraints."""
    keys, own = [HOSTNAME_LABEL, RACK_LABEL, ZONE_LABEL], {"app": name}
    pod_labels = own | {"group": "shared", "noisy": rng.choice(["true", "false", "false"])}
    affinity = (
        [build_term(rng.choice(keys), rng.choice([own, NEIGHBOR_LABELS]))] if rng.random() < 0.3 else []
    )
    anti_affinity = (
        [build_term(rng.choice(keys[:2]), rng.choice([own, NEIGHBOR_LABELS]))] if rng.random() < 0.3 else []
    )
    spec = {"containers": [build_container("train", cpu=1)], **build_affinity(affinity, anti_affinity)}
    spec["topologySpreadConstraints"] = [
        build_spread(
            key,
            rng.choice([own, own, {"group": "shared"}, NEIGHBOR_LABELS]),
            rng.randint(1, 2),
            nodeTaintsPolicy=rng.choice(["Honor", "Ignore"]),
            nodeAffinityPolicy=rng.choice(["Honor", "Honor", "Ignore"]),
        )
        for key in rng.sample(keys, rng.choice([0, 1, 1, 2]))
    ]
    if rng.random() < 0.2:
        spec["nodeSelector"] = {"pool": rng.choice("ab")}
    if rng.random() < 0.3:
        spec |= build_volume_mount(rng.choice(["zonal", "zonal", "exclusive"]))
    if rng.random() < 0.3:
        spec["resourceClaims"] = [
            {"name": "gpus", "resourceClaimTemplateName": rng.choice(["one", "two", "large"])}
        ]
        spec["containers"][0]["resources"]["claims"] = [{"name": "gpus"}]
    return pod_labels, spec


def assert_spread_holds(cluster, job):
    """Assert that the bound pods satisfy the spread constraints.

    Pinned pods bypass kube-scheduler's filter.
    """
    spec, pods = job.spec.template["spec"], cluster.list("Pod", job.namespace)
    nodes = {node["metadata"]["name"]: node for node in cluster.list("Node")}
    for rule in spec["topologySpreadConstraints"]:
        domains = {
            name: node["metadata"]["labels"][rule["topologyKey"]]
            for name, node in nodes.items()
            if rule["nodeTaintsPolicy"] == "Ignore" or not node["spec"].get("taints")
            if rule["nodeAffinityPolicy"] == "Ignore"
            or spec.get("nodeSelector", {}).items() <= node["metadata"]["labels"].items()
        }
        counts = Counter(
            domains.get(pod["spec"]["nodeName"])
            for pod in pods
            if rule["labelSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        )
        minimum = min(counts[domain] for domain in domains.values())
        for pod in pods:
            if pod["metadata"]["labels"]["app"] == job.name:
                assert counts[domains[pod["spec"]["nodeName"]]] - minimum <= rule["maxSkew"], spec


@pytest.mark.parametrize("seed", [1, 2])
def test_first_plan_binds_whenever_scheduler_can_place_gang(
    control_plane, nodes, namespace, create_objects, seed
):
    rng, pinned_worker_count = random.Random(seed), 0
    create_constrained_cluster(nodes, namespace, create_objects, rng)
    snapshot = take_snapshot(control_plane)

    for index in range(TEMPLATE_COUNT):
        job = build_job(f"job{index}", namespace, *draw_template(rng, f"job{index}"), {"offload": "none"})
        plans = plan_each_size(job, snapshot, MAX_WORKERS)

        # Each pod that kube-scheduler places by itself proves that a gang of that size has a placement.
        for worker_count in range(1, MAX_WORKERS + 1):
            if not schedule_unpinned_pod(control_plane, job, 100 + worker_count):
                break
            assert worker_count in plans, job.spec.template
        delete_pods(control_plane, job)

        if plans and not isinstance(plan := plans[max(plans)], UnpinnedPlan):
            assert_plan_binds(control_plane, job, plan)
            assert_spread_holds(control_plane, job)
            pinned_worker_count += len(plan.workers)
            delete_pods(control_plane, job)

    assert pinned_worker_count > 2 * TEMPLATE_COUNT
