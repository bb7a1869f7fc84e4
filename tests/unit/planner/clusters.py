"""Builders of nodes, pods and jobs for the planner's tests."""

from collections import Counter

from rackline.plan import Plan
from rackline.planner import Hints, Inventory, Unschedulable, admit_jobs, plan_job
from rackline.spec import TrainingJob

GPU_RESOURCE = "nvidia.com/gpu"
ZONE_LABEL = "topology.kubernetes.io/zone"
HOSTNAME_LABEL = "kubernetes.io/hostname"
REQUIRED_DURING_SCHEDULING = "requiredDuringSchedulingIgnoredDuringExecution"


def build_node(
    name, rack=None, gpus=1, *, nic=None, uplink=None, labels=None, spec=None, ready="True", **resources
):
    values = {"rack": rack, "nic-bandwidth": nic, "uplink-bandwidth": uplink}
    topology_labels = {
        f"rackline.dev/{key}": str(value) for key, value in values.items() if value is not None
    }
    return {
        "kind": "Node",
        "metadata": {"name": name, "labels": {HOSTNAME_LABEL: name} | topology_labels | (labels or {})},
        "spec": spec or {},
        "status": {
            "allocatable": {"cpu": "32", "memory": "128Gi", "pods": "110", GPU_RESOURCE: str(gpus)}
            | resources,
            "conditions": [{"type": "Ready", "status": ready}],
        },
    }


def build_rack(name, gpu_counts, **options):
    """Return one rack's nodes: `build_rack("a", [1, 1, 0])` gives a0, a1 and a2 with those GPU counts."""
    return [build_node(f"{name}{index}", name, count, **options) for index, count in enumerate(gpu_counts)]


def build_pod(name, node_name, requests=None, *, labels=None, status=None, namespace="default", **spec):
    containers = [{"name": "main", "resources": {"requests": requests or {GPU_RESOURCE: 1}}}]
    return {
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": labels or {}},
        "spec": {"nodeName": node_name, "containers": containers} | spec,
        "status": status or {"phase": "Running"},
    }


def build_job(
    workers, name="job", *, namespace=None, created=0, resources=None, pod_spec=None, within=None, **sync
):
    """Return a TrainingJob. Each worker requests one GPU unless `resources` is given."""
    container = {"name": "train", "image": "train", "command": ["python"]}
    container["resources"] = {"limits": {GPU_RESOURCE: 1}} if resources is None else resources
    spec = {
        "workers": workers,
        "template": {"spec": {"containers": [container]} | (pod_spec or {})},
        "placement": {"within": within},
        "sync": sync,
    }
    metadata = {"name": name, "namespace": namespace, "creationTimestamp": created}
    return TrainingJob.model_validate({"metadata": metadata, "spec": spec})


def build_inventory(*manifests, settings=None):
    """Return an inventory of `manifests`. Each is a manifest or a list of manifests."""
    flattened = [*(entry if isinstance(entry, list) else [entry]) for entry in manifests]
    return Inventory.from_objects(flattened, settings)


def build_random_nodes(rng, zone_count, racks_per_zone, nodes_per_rack, max_gpus=4):
    """Return nodes with random links and random numbers of GPUs. Their names sort in topology order."""
    nics = rng.choice([["10G"], ["10G", "25G"], ["1G", "10G", "25G", "100G"]])
    uplinks = rng.choice([["10G"], ["1G", "10G"], ["1G", "10G", "40G", "100G"]])
    nodes = []
    for zone in range(zone_count):
        labels = {ZONE_LABEL: f"z{zone}", "rackline.dev/zone-bandwidth": rng.choice(["1G", "5G", "20G"])}
        for rack_index in range(racks_per_zone):
            rack, uplink, rack_nic = f"z{zone}r{rack_index:03}", rng.choice(uplinks), rng.choice(nics)
            for node_index in range(nodes_per_rack):
                nic = rack_nic if rng.random() < 0.8 else rng.choice(nics)
                gpus = rng.randint(0, max_gpus)
                nodes.append(
                    build_node(f"{rack}n{node_index:03}", rack, gpus, nic=nic, uplink=uplink, labels=labels)
                )
    return nodes


def expect_plan(job, inventory, **hints):
    result = plan_job(job, inventory.take_snapshot(), Hints(**hints))
    assert isinstance(result, Plan), result
    return result


def expect_unschedulable(job, inventory, **hints):
    result = plan_job(job, inventory.take_snapshot(), Hints(**hints))
    assert isinstance(result, Unschedulable), result
    return result


def admit_and_reserve(entries, inventory, **options):
    """Run one admission pass and apply its reservations, as the operator does."""
    entries = list(entries)
    decisions = admit_jobs(entries, inventory.take_snapshot(), **options)
    for entry in entries:
        if isinstance(plan := decisions.get(entry.job.key), Plan):
            inventory.reserve(entry.job, plan, entry.priority, entry.hints.pod_spec)
    return decisions


def get_node_names(members):
    return [member.node for member in members]


def count_workers_by_rack(plan):
    level = [level.name for level in plan.levels].index("rack")
    return dict(Counter(worker.domains[level] for worker in plan.workers))


def has_reason(plan, text):
    return any(text in reason for reason in plan.reasons)
