"""Builds a job's child objects other than pods. Owner references delete them with the job."""

import base64
import gzip
import io
import zlib

from rackline.lifecycle import names
from rackline.lifecycle.phases import to_datetime
from rackline.lifecycle.untrusted import truncate_text
from rackline.plan import DocumentError, Plan
from rackline.plan.progress import get_progress_port
from rackline.spec import labels
from rackline.spec.base import API_VERSION, KIND, Object
from rackline.spec.job import TrainingJob
from rackline.spec.status import Reason, Status
from rackline.worker.injection import PLAN_KEY

OPERATOR_LABELS = {"app.kubernetes.io/name": "rackline", "app.kubernetes.io/component": "operator"}
_MAX_PLAN_BYTES = 16 << 20
_NORMAL_EVENT_REASONS = (
    *(Reason.WAITING_FOR_CAPACITY, Reason.DELEGATED, Reason.ADMITTED, Reason.STARTED),
    *(Reason.COMPLETED, Reason.SUSPENDED, Reason.RESUMED, Reason.RESIZED),
)


def get_selector_labels(job: TrainingJob) -> dict[str, str]:
    """Return the labels that select the job's children."""
    return {labels.JOB: job.name, labels.JOB_UID: job.metadata.uid or ""}


def build_metadata(job: TrainingJob, name: str, extra_labels: dict[str, str] | None = None) -> Object:
    """Return the ObjectMeta of the child `name`, with an owner reference to `job`."""
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "uid": job.metadata.uid}
    return {
        "name": name,
        "namespace": job.namespace,
        "labels": get_selector_labels(job) | (extra_labels or {}),
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }


def get_owner(child: Object) -> tuple[str, str] | None:
    """Return the key and UID of the TrainingJob that controls `child`, if any."""
    for owner in child["metadata"].get("ownerReferences", ()):
        if owner.get("controller") and (owner["apiVersion"], owner["kind"]) == (API_VERSION, KIND):
            return f"{child['metadata']['namespace']}/{owner['name']}", owner["uid"]
    return None


def build_service(job: TrainingJob) -> Object:
    """Return the headless Service. It publishes unready pods, because rendezvous precedes readiness."""
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": build_metadata(job, names.get_service_name(job)),
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": get_selector_labels(job)},
    }


def build_network_policy(job: TrainingJob, operator_namespace: str) -> Object:
    """Return the NetworkPolicy. Peers may use any port, because gloo and NCCL listen on ephemeral ones."""
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": OPERATOR_LABELS},
    }
    job_pods = {"matchLabels": get_selector_labels(job)}
    ingress: list[Object] = [
        {"from": [{"podSelector": job_pods}]},
        {"from": [operator], "ports": [{"protocol": "TCP", "port": get_progress_port(job.spec.port)}]},
    ]
    if open_ports := job.spec.network_policy.open_ports:
        ingress.append({"ports": [{"protocol": "TCP", "port": port} for port in open_ports]})
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": build_metadata(job, names.get_service_name(job)),
        "spec": {"podSelector": job_pods, "policyTypes": ["Ingress"], "ingress": ingress},
    }


def should_emit_event(old: Status, new: Status) -> bool:
    """Return whether the phase, reason or generation differs between `old` and `new`."""
    return (new.phase, new.reason, new.generation) != (old.phase, old.reason, old.generation)


def build_event(job: TrainingJob, status: Status, now: float) -> Object:
    """Return the Event that reports `status`."""
    job_reference = {"name": job.name, "namespace": job.namespace, "uid": job.metadata.uid}
    timestamp = to_datetime(now).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "metadata": {"name": f"{job.name}.{int(now * 1e9):x}", "namespace": job.namespace},
        "involvedObject": {"apiVersion": API_VERSION, "kind": KIND, **job_reference},
        "type": "Normal" if status.reason in _NORMAL_EVENT_REASONS else "Warning",
        "reason": status.reason,
        "message": truncate_text(status.message, 1000),
        "source": {"component": "rackline-operator"},
        "firstTimestamp": timestamp,
        "lastTimestamp": timestamp,
        "count": 1,
    }


def build_plan_config_map(job: TrainingJob, plan: Plan) -> Object:
    """Return the immutable ConfigMap that stores `plan`, gzip-compressed."""
    compressed = gzip.compress(plan.to_json().encode(), compresslevel=6, mtime=0)
    pod_labels = {labels.CONTENT: "plan", labels.ATTEMPT: str(plan.attempt)}
    name = names.get_plan_config_map_name(job, names.get_plan_revision(plan))
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": build_metadata(job, name, pod_labels),
        "immutable": True,
        "binaryData": {PLAN_KEY: base64.b64encode(compressed).decode()},
    }


def read_plan(config_map: Object) -> Plan:
    """Return the Plan in `config_map`, or raise DocumentError.

    The decompressed size is limited, because tenants can replace ConfigMaps.
    """
    try:
        with gzip.open(io.BytesIO(base64.b64decode(config_map["binaryData"][PLAN_KEY]))) as compressed:
            text = compressed.read(_MAX_PLAN_BYTES)
    except (KeyError, OSError, EOFError, zlib.error) as error:
        raise DocumentError(f"the ConfigMap holds no readable {PLAN_KEY}") from error
    return Plan.from_json(text)
