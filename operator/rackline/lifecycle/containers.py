"""Builds the containers of a job's pods, without modifying the template."""

from dataclasses import dataclass

from rackline.lifecycle import names
from rackline.lifecycle.snapshot import PodSlot
from rackline.plan import Plan
from rackline.plan.model import Role
from rackline.planner.resources import get_processes_per_worker, get_role_resources
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob
from rackline.spec.quantity import parse_quantity
from rackline.worker import injection
from rackline.worker.environment import build_rank_environment, build_restart_environment, get_thread_count
from rackline.worker.references import defer_rank_references

RUNTIME_VOLUME = "rackline-runtime"
PLAN_VOLUME = "rackline-plan"

_RUNTIME_MOUNT = {"name": RUNTIME_VOLUME, "mountPath": injection.RUNTIME_DIR}
_PLAN_MOUNT = {"name": PLAN_VOLUME, "mountPath": injection.PLAN_DIR, "readOnly": True}
NONROOT_UID = 65532
"""A numeric UID, since an image's user may be root, or a name that the kubelet cannot verify as non-root."""
RESTRICTED_SECURITY_CONTEXT: Object = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}
"""The settings that the `restricted` Pod Security level requires of a container."""
_POD_MESSAGE_BYTES = 12 * 1024
_MAX_ADDED_CONTAINERS = 4
"""The maximum number of added containers: the installer, an engine, and two from a service mesh."""
_HELPER_INHERITED_FIELDS = (
    "image",
    "imagePullPolicy",
    "workingDir",
    "env",
    "envFrom",
    "volumeMounts",
    "securityContext",
)
_NO_GPU_ENV = {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class RuntimeImage:
    """The image that the runtime is copied from."""

    image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()


def build_installer_container(runtime: RuntimeImage, main: Object, pod_spec: Object) -> Object:
    """Return the init container that copies the runtime.

    It has the CPU and memory of `main`, so the pod's requests, QoS class and quota usage do not change.
    """
    security_context = RESTRICTED_SECURITY_CONTEXT | {"readOnlyRootFilesystem": True}
    if (pod_spec.get("securityContext") or {}).get("runAsUser") == 0:
        security_context["runAsUser"] = NONROOT_UID
    resources = main.get("resources") or {}
    return {
        "name": "rackline-runtime",
        "image": runtime.image,
        "imagePullPolicy": runtime.pull_policy,
        "command": injection.INSTALL_COMMAND,
        "resources": {
            kind: {name: amount for name, amount in amounts.items() if name in ("cpu", "memory")}
            for kind in ("requests", "limits")
            if (amounts := resources.get(kind))
        },
        "securityContext": security_context,
        "volumeMounts": [_RUNTIME_MOUNT],
    }


def build_training_container(job: TrainingJob, slot: PodSlot, plan: Plan | None) -> Object:
    """Return a worker's first container, wrapped by the launcher if it has a command."""
    container = _copy_first_container(job)
    if not container.get("command"):
        return _merge_env(container, {}, defaults=_build_rank_variables(job, slot, plan))
    container = defer_rank_references(container)
    container["command"] = injection.wrap_command(container["command"])
    if job.delegate == "kueue":
        # Kueue accepts no replacement for a Succeeded pod, so a stopped script must not exit with code 0.
        container = _merge_env(container, {"RACKLINE_FAIL_ON_STOP": "1"})
    return _add_launcher_settings(job, container, slot.role, slot.index)


def build_helper_container(job: TrainingJob, role: Role, index: int, plan: Plan | None) -> Object:
    """Return a server, aggregator or engine container: the training image and env, without probes or GPUs."""
    source = _copy_first_container(job)
    container = {key: source[key] for key in _HELPER_INHERITED_FIELDS if key in source} | {
        "name": names.ENGINE_CONTAINER if role == "engine" else source["name"],
        "command": injection.build_launcher_command(source.get("command") or []),
        "resources": get_role_resources(job, role, plan),
    }
    return _merge_env(_add_launcher_settings(job, container, role, index), _NO_GPU_ENV)


def build_holder_container(job: TrainingJob, index: int) -> Object:
    """Return the container of a state holder: a worker's launcher without probes, GPUs or requests."""
    source = defer_rank_references(_copy_first_container(job))
    limits = (source.get("resources") or {}).get("limits") or {}
    container = {key: source[key] for key in _HELPER_INHERITED_FIELDS if key in source} | {
        "name": source["name"],
        "command": injection.wrap_command(source["command"]),
        # A request that is omitted defaults to the limit, and a ResourceQuota may require the limits.
        "resources": {
            "requests": {"cpu": "0", "memory": "0"},
            "limits": {name: amount for name, amount in limits.items() if name in ("cpu", "memory")},
        },
    }
    return _merge_env(_add_launcher_settings(job, container, "worker", index), _NO_GPU_ENV)


def _copy_first_container(job: TrainingJob) -> Object:
    return dict(job.spec.template["spec"]["containers"][0])


def _add_launcher_settings(job: TrainingJob, container: Object, role: str, index: int) -> Object:
    """Add the launcher's mounts and variables. It writes its last Progress to the default message path.

    terminationMessagePolicy keeps its default, File: FallbackToLogsOnError would copy the log into the pod's
    status, which is readable without access to pods/log.
    """
    mounts = [*(container.get("volumeMounts") or ()), _RUNTIME_MOUNT, _PLAN_MOUNT]
    container = container | {
        "volumeMounts": mounts,
        "terminationMessagePath": "/dev/termination-log",
    }
    cpus = {"RACKLINE_CPUS": f"{cpus:g}"} if (cpus := _get_cpu_count(container)) else {}
    overrides = {
        "RACKLINE_ROLE": role,
        "RACKLINE_INDEX": index,
        "RACKLINE_MESSAGE_BYTES": _get_termination_message_limit(job),
    }
    return _merge_env(container, {name: str(value) for name, value in overrides.items()}, defaults=cpus)


def _get_termination_message_limit(job: TrainingJob) -> int:
    """Return the byte limit of one container's termination message.

    The kubelet divides the pod's limit equally among its containers, even if the other messages are empty.
    """
    spec = job.spec.template["spec"]
    count = len(spec["containers"]) + len(spec.get("initContainers") or ()) + _MAX_ADDED_CONTAINERS
    return _POD_MESSAGE_BYTES // count


def _get_cpu_count(container: Object) -> float:
    resources = container.get("resources") or {}
    amounts = (resources.get("requests") or {}) | (resources.get("limits") or {})
    return float(parse_quantity(amounts.get("cpu", 0)))


def _build_rank_variables(job: TrainingJob, slot: PodSlot, plan: Plan | None) -> dict[str, str]:
    """Return the env for an image entrypoint, which cannot be wrapped. A pinned pod's index is its rank."""
    process_count = plan.processes_per_worker if plan else get_processes_per_worker(job)
    variables = build_rank_environment(
        node_rank=slot.index,
        node_count=job.spec.workers,
        processes_per_node=process_count,
        master_address=names.get_hostname(job, "worker", 0),
        master_port=job.spec.port,
    )
    # By default torchrun kills its workers 30 s after SIGTERM, whatever the pod's grace period.
    if grace_period := job.spec.template["spec"].get("terminationGracePeriodSeconds"):
        variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(grace_period)
    if cpu_count := _get_cpu_count(_copy_first_container(job)):
        variables["OMP_NUM_THREADS"] = str(get_thread_count(cpu_count, process_count))
    variables |= build_restart_environment(job.status.generation, job.status.restarts)
    return (plan.env if plan else {}) | variables


def _merge_env(
    container: Object, overrides: dict[str, str], defaults: dict[str, str] | None = None
) -> Object:
    """Prepend `defaults` and `overrides` to the env of `container`, so its values can reference them."""
    existing = [entry for entry in container.get("env") or () if entry["name"] not in overrides]
    existing_names = {entry["name"] for entry in existing}
    added = [
        {"name": name, "value": value}
        for name, value in ((defaults or {}) | overrides).items()
        if name not in existing_names
    ]
    return {**container, "env": added + existing}
