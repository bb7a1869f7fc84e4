"""Builds one pod from the job's template. Fields that Rackline does not set pass through unchanged."""

from rackline.lifecycle import children, containers, kueue, names, volcano
from rackline.lifecycle.containers import RuntimeImage
from rackline.lifecycle.snapshot import PodSlot
from rackline.plan import Plan
from rackline.plan.progress import get_progress_port
from rackline.spec import labels
from rackline.spec.base import Object
from rackline.spec.job import SERVER_MANAGED_FIELDS, TrainingJob
from rackline.spec.labels import PodRole

_SHARED_MEMORY_MOUNT = {"name": "rackline-shm", "mountPath": "/dev/shm"}
_AUTOSCALER_ANNOTATIONS = frozendict(
    {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
)
"""Default annotations that disable node consolidation, since evicting one pod interrupts the gang."""
_WORKER_ONLY_FIELDS = ("initContainers", "resourceClaims", "resources", "readinessGates")
_RESTART_FIELDS = ("restartPolicy", "restartPolicyRules")
_REQUIRED_DURING_SCHEDULING = "requiredDuringSchedulingIgnoredDuringExecution"
_OBJECT_META_FIELDS = {
    *("name", "generateName", "namespace", "labels", "annotations", "finalizers", "ownerReferences"),
    *SERVER_MANAGED_FIELDS,
}


def build_pod(job: TrainingJob, slot: PodSlot, plan: Plan | None, runtime: RuntimeImage) -> Object:
    """Return the pod for `slot`. `plan` is None for unpinned pods, which wait for its ConfigMap."""
    is_holder = plan is not None and slot.index == plan.holder_index
    if is_holder:
        spec = _build_helper_spec(job, containers.build_holder_container(job, slot.index))
    elif slot.role == "worker":
        spec = _build_worker_spec(job, slot, plan)
    else:
        container = containers.build_helper_container(job, PodRole(slot.role).value, slot.index, plan)
        spec = _build_helper_spec(job, container)
    spec = _add_runtime(_add_shared_memory(spec), job, runtime)
    name = names.get_pod_name(job, slot.role, slot.index)
    spec |= {"restartPolicy": "Never", "hostname": name, "subdomain": names.get_service_name(job)}
    if spec.get("hostNetwork"):
        spec = _configure_host_network(spec, job.spec.port)
    if slot.node:
        spec["affinity"] = _pin_to_node(spec.get("affinity") or {}, slot.node)
    pod_labels = {
        labels.ROLE: str(slot.role),
        labels.INDEX: str(slot.index),
        labels.ATTEMPT: str(job.status.attempt),
        labels.GENERATION: str(job.status.generation),
    }
    template_metadata, metadata = (
        job.spec.template.get("metadata") or {},
        children.build_metadata(job, name, pod_labels),
    )
    metadata |= _get_unknown_fields(template_metadata)
    metadata["labels"] = (template_metadata.get("labels") or {}) | metadata["labels"]
    metadata["annotations"] = {
        "kubectl.kubernetes.io/default-container": spec["containers"][0]["name"],
        **_AUTOSCALER_ANNOTATIONS,
        **(template_metadata.get("annotations") or {}),
        labels.CONTAINER: spec["containers"][0]["name"],
    }
    # A state holder is not a member of the gang: Kueue would delete it as an excess pod.
    delegate = "none" if is_holder else job.delegate
    if delegate == "kueue":
        metadata = kueue.add_pod_metadata(job, metadata)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    return volcano.add_to_pod_group(job, pod) if delegate == "volcano" else pod


def build_dry_run_pod(job: TrainingJob) -> Object:
    """Return the unmodified template as a pod, for a dry run that shows the effect of admission."""
    template_metadata = job.spec.template.get("metadata") or {}
    metadata = {key: template_metadata.get(key) for key in ("labels", "annotations")} | {
        "name": names.get_service_name(job)
    }
    spec = {**job.spec.template["spec"], "restartPolicy": "Never"}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | _get_unknown_fields(template_metadata),
        "spec": spec,
    }


def _get_unknown_fields(metadata: Object) -> Object:
    """Return the fields of `metadata` that ObjectMeta lacks.

    They are passed through, so that the API server rejects them by name like misspelled spec fields.
    """
    return {key: value for key, value in metadata.items() if key not in _OBJECT_META_FIELDS}


def _build_worker_spec(job: TrainingJob, slot: PodSlot, plan: Plan | None) -> Object:
    spec: Object = dict(job.spec.template["spec"])
    spec["containers"] = [containers.build_training_container(job, slot, plan), *spec["containers"][1:]]
    spec = _remove_restart_policies(spec)
    if plan and plan.engine_cores:
        # As a native sidecar it is stopped when the trainer ends.
        engine = containers.build_helper_container(job, "engine", slot.index, plan) | {
            "restartPolicy": "Always"
        }
        spec["initContainers"] = [*(spec.get("initContainers") or ()), engine]
    return spec


def _remove_restart_policies(spec: Object) -> Object:
    """Remove the container-level policies under which the kubelet would restart training in a crash loop.

    Sidecars keep their policies, except for rules that restart the other containers too.
    """

    def remove_policy(container: Object) -> Object:
        return {key: value for key, value in container.items() if key not in _RESTART_FIELDS}

    def restrict_rules(sidecar: Object) -> Object:
        if not (rules := sidecar.get("restartPolicyRules")):
            return sidecar
        allowed_rules = [rule for rule in rules if rule.get("action") != "RestartAllContainers"]
        return sidecar | {"restartPolicyRules": allowed_rules}

    main_container, *sidecars = spec["containers"]
    spec = spec | {"containers": [remove_policy(main_container), *map(restrict_rules, sidecars)]}
    if init_containers := spec.get("initContainers"):
        spec["initContainers"] = [
            restrict_rules(container)
            if container.get("restartPolicy") == "Always"
            else remove_policy(container)
            for container in init_containers
        ]
    return spec


def _build_helper_spec(job: TrainingJob, container: Object) -> Object:
    spec = {key: value for key, value in job.spec.template["spec"].items() if key not in _WORKER_ONLY_FIELDS}
    return spec | {"containers": [container]}


def _add_runtime(spec: Object, job: TrainingJob, runtime: RuntimeImage) -> Object:
    main = spec["containers"][0]
    volumes = [{"name": containers.PLAN_VOLUME, "configMap": {"name": names.get_plan_config_map_name(job)}}]
    added: Object = {"volumes": [*(spec.get("volumes") or ()), *volumes]}
    if not main.get("command"):
        return spec | added
    added["volumes"].append({"name": containers.RUNTIME_VOLUME, "emptyDir": {}})
    added["initContainers"] = [
        containers.build_installer_container(runtime, main, spec),
        *(spec.get("initContainers") or ()),
    ]
    if runtime.pull_secrets:
        existing = [secret["name"] for secret in spec.get("imagePullSecrets") or ()]
        added["imagePullSecrets"] = [
            {"name": name} for name in dict.fromkeys([*existing, *runtime.pull_secrets])
        ]
    return spec | added


def _add_shared_memory(spec: Object) -> Object:
    """Mount one shared /dev/shm in all containers. The default of 64 MB is too small for a DataLoader."""
    if spec.get("hostIPC") or _has_shared_memory(spec["containers"][0]):
        return spec

    def add_mount(container: Object) -> Object:
        if _has_shared_memory(container):
            return container
        return {**container, "volumeMounts": [*(container.get("volumeMounts") or ()), _SHARED_MEMORY_MOUNT]}

    volume = {"name": _SHARED_MEMORY_MOUNT["name"], "emptyDir": {"medium": "Memory"}}
    container_lists = {
        key: list(map(add_mount, spec[key])) for key in ("initContainers", "containers") if spec.get(key)
    }
    return spec | container_lists | {"volumes": [*(spec.get("volumes") or ()), volume]}


def _has_shared_memory(container: Object) -> bool:
    return any(mount["mountPath"].rstrip("/") == "/dev/shm" for mount in container.get("volumeMounts") or ())


def _configure_host_network(spec: Object, port: int) -> Object:
    """Declare the job's ports, so that the scheduler keeps conflicting pods on different nodes."""
    main, *others = spec["containers"]
    declared = {entry["containerPort"] for item in spec["containers"] for entry in item.get("ports") or ()}
    added = [
        {"containerPort": item} for item in range(port, get_progress_port(port) + 1) if item not in declared
    ]
    spec = spec | {"containers": [{**main, "ports": [*(main.get("ports") or ()), *added]}, *others]}
    if spec.get("dnsPolicy", "ClusterFirst") == "ClusterFirst":
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"
    return spec


def _pin_to_node(affinity: Object, node: str) -> Object:
    """Return `affinity` with `node` required in every node selector term, since terms are ORed.

    Empty terms match no node, so they are dropped.
    """
    node_affinity = affinity.get("nodeAffinity") or {}
    node_requirement = {"key": "metadata.name", "operator": "In", "values": [node]}
    existing_terms = [
        term
        for term in (node_affinity.get(_REQUIRED_DURING_SCHEDULING) or {}).get("nodeSelectorTerms") or ()
        if any(term.values())
    ]
    terms = [
        {**term, "matchFields": [*(term.get("matchFields") or ()), node_requirement]}
        for term in existing_terms or [{}]
    ]
    return {
        **affinity,
        "nodeAffinity": {**node_affinity, _REQUIRED_DURING_SCHEDULING: {"nodeSelectorTerms": terms}},
    }
