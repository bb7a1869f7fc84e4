"""Runs a job as a Volcano PodGroup."""

from rackline.lifecycle import children, names
from rackline.planner import count_delegated_servers
from rackline.planner.amounts import compute_pod_requests, scale_amounts, sum_amounts
from rackline.planner.resources import get_server_resources
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob

_GROUP_NAME_ANNOTATION = "scheduling.k8s.io/group-name"
_QUEUE_ANNOTATION = "scheduling.volcano.sh/queue-name"


def add_to_pod_group(job: TrainingJob, pod: Object) -> Object:
    """Return `pod` as a member of the job's PodGroup, with Volcano as its default scheduler."""
    annotations = pod["metadata"]["annotations"] | {_GROUP_NAME_ANNOTATION: names.get_service_name(job)}
    return pod | {
        "metadata": pod["metadata"] | {"annotations": annotations},
        "spec": {"schedulerName": "volcano", **pod["spec"]},
    }


def build_pod_group(job: TrainingJob) -> Object:
    """Return the PodGroup that all attempts of `job` share."""
    template_annotations = (job.spec.template.get("metadata") or {}).get("annotations") or {}
    annotated_queue = (job.metadata.annotations | template_annotations).get(_QUEUE_ANNOTATION)
    server_count = count_delegated_servers(job)
    spec = {
        "minMember": job.spec.workers + server_count,
        # Without it, Volcano enqueues the group whether or not its queue has the capacity.
        "minResources": _compute_min_resources(job, server_count),
        "queue": job.spec.placement.queue or annotated_queue or "default",
    }
    if priority_class := job.spec.template["spec"].get("priorityClassName"):
        spec["priorityClassName"] = priority_class
    return {
        "apiVersion": "scheduling.volcano.sh/v1beta1",
        "kind": "PodGroup",
        "metadata": children.build_metadata(job, names.get_service_name(job)),
        "spec": spec,
    }


def _compute_min_resources(job: TrainingJob, server_count: int) -> dict[str, str]:
    worker_requests = compute_pod_requests(job.spec.template["spec"])
    server_requests = compute_pod_requests({"containers": [{"resources": get_server_resources(job)}]})
    total = sum_amounts(
        [scale_amounts(worker_requests, job.spec.workers), scale_amounts(server_requests, server_count)]
    )
    return {name: f"{amount}m" if name == "cpu" else str(amount) for name, amount in total.items() if amount}
