"""Builders of scheduling constraints and of the objects that they refer to. All are valid API objects."""

from tests.unit.planner.clusters import REQUIRED_DURING_SCHEDULING

GPU_CLASS = "gpu.example.com"


def build_object(api_version, kind, name, namespace=None, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def build_term(key, match_labels, **fields):
    return {"topologyKey": key, "labelSelector": {"matchLabels": match_labels}, **fields}


def build_spread(key, match_labels, max_skew=1, **fields):
    return build_term(key, match_labels, maxSkew=max_skew, whenUnsatisfiable="DoNotSchedule", **fields)


def build_affinity(required=(), forbidden=()):
    """Return pod spec fields with the `required` affinity terms and the `forbidden` anti-affinity terms."""
    kinds = {"podAffinity": required, "podAntiAffinity": forbidden}
    return {
        "affinity": {
            kind: {REQUIRED_DURING_SCHEDULING: list(terms)} for kind, terms in kinds.items() if terms
        }
    }


def build_volume(name, node_labels=None, mode="ReadWriteMany", storage_class=""):
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": [mode],
        "storageClassName": storage_class,
        "csi": {"driver": "disk.example.com", "volumeHandle": name},
    }
    if node_labels:
        expressions = [
            {"key": key, "operator": "In", "values": [value]} for key, value in node_labels.items()
        ]
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": expressions}]}}
    return build_object("v1", "PersistentVolume", name, spec=spec)


def build_volume_claim(name, volume_name=None, mode="ReadWriteMany", storage_class="", namespace=None):
    spec = {
        "accessModes": [mode],
        "storageClassName": storage_class,
        "volumeName": volume_name,
        "resources": {"requests": {"storage": "1Gi"}},
    }
    return build_object("v1", "PersistentVolumeClaim", name, namespace, spec=spec)


def build_volume_mount(claim_name):
    return {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim_name}}]}


def build_device_class(name=GPU_CLASS, **spec):
    selectors = [{"cel": {"expression": f'device.driver == "{name}"'}}]
    return build_object("resource.k8s.io/v1", "DeviceClass", name, spec={"selectors": selectors, **spec})


def build_resource_slice(node_name, memory_sizes, driver=GPU_CLASS, **device_fields):
    """Return a slice with one device for each of `memory_sizes`, in GiB."""
    devices = [
        {"name": f"g{index}", "capacity": {"memory": {"value": f"{size}Gi"}}, **device_fields}
        for index, size in enumerate(memory_sizes)
    ]
    pool = {"name": node_name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node_name, "pool": pool, "devices": devices}
    return build_object("resource.k8s.io/v1", "ResourceSlice", f"{node_name}-{driver}", spec=spec)


def build_device_request(count=1, expression=None, name="gpu", class_name=GPU_CLASS):
    """Return a DRA device request. A `count` of None requests all matching devices of a node."""
    options = {"deviceClassName": class_name} | ({"count": count} if count else {"allocationMode": "All"})
    if expression:
        options["selectors"] = [{"cel": {"expression": expression}}]
    return {"name": name, "exactly": options}


def build_claim_template(name, *requests, namespace=None, **devices):
    spec = {"spec": {"devices": {"requests": list(requests), **devices}}}
    return build_object("resource.k8s.io/v1", "ResourceClaimTemplate", name, namespace, spec=spec)


def build_min_memory_selector(gibibytes):
    return f'device.capacity["{GPU_CLASS}"].memory.compareTo(quantity("{gibibytes}Gi")) >= 0'
