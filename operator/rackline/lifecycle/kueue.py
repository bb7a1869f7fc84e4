"""Runs a job as a Kueue pod group.

A Workload holds the job's quota, its position in the queue, its requeue count and its execution time. So a
new attempt joins the previous attempt's Workload, as replacement pods, whenever Kueue would accept that.
"""

from collections.abc import Iterable, Mapping

from rackline.lifecycle import failure, names
from rackline.lifecycle.kueue_pod import GROUP_NAME_LABEL, GROUP_SIZE_ANNOTATION, RETRIABLE_ANNOTATION
from rackline.lifecycle.phases import set_phase, start_next_attempt
from rackline.lifecycle.pod import Pod
from rackline.lifecycle.snapshot import Clock, JobSnapshot
from rackline.planner import count_delegated_servers
from rackline.spec import labels
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob
from rackline.spec.status import FailureCause, KueueStatus, Phase, Reason, Status

RELEASE_PATCH = frozendict(metadata={"annotations": {RETRIABLE_ANNOTATION: "false"}})
"""The pod patch that makes Kueue finish the Workload and remove its finalizers once all pods terminate."""
LOST_POD_STATUS_PATCH = frozendict(status={"phase": "Failed"})
"""The patch that fails a pod. Until then, Kueue neither accepts a replacement nor finishes the Workload."""

_COPIED_LABELS = (labels.KUEUE_QUEUE, "kueue.x-k8s.io/priority-class", "kueue.x-k8s.io/max-exec-time-seconds")
_COPIED_ANNOTATION_PREFIXES = ("provreq.kueue.x-k8s.io/", "kueue.x-k8s.io/wait-for-pods-ready")
_REQUIRED_TOPOLOGY_ANNOTATION = "kueue.x-k8s.io/podset-required-topology"
_TOPOLOGY_ANNOTATIONS = (
    _REQUIRED_TOPOLOGY_ANNOTATION,
    "kueue.x-k8s.io/podset-preferred-topology",
    "kueue.x-k8s.io/podset-unconstrained-topology",
)
"""Kueue's mutually exclusive topology annotations. It rejects a pod that has more than one."""
_WORKLOAD_DELETED_REASON = "WorkloadDeleted"


def add_pod_metadata(job: TrainingJob, metadata: Object) -> Object:
    """Return a pod's `metadata` with the job's Kueue settings and its pod group."""
    kueue_status = job.status.kueue or KueueStatus()
    pod_labels = metadata["labels"] | {
        key: value for key, value in job.metadata.labels.items() if key in _COPIED_LABELS
    }
    if job.spec.placement.queue:
        pod_labels[labels.KUEUE_QUEUE] = job.spec.placement.queue
    pod_labels[GROUP_NAME_LABEL] = kueue_status.workload or _build_workload_name(job)
    annotations = metadata["annotations"] | {
        key: value
        for key, value in job.metadata.annotations.items()
        if key.startswith(_COPIED_ANNOTATION_PREFIXES)
    }
    annotations[GROUP_SIZE_ANNOTATION] = _format_group_size(job)
    if kueue_status.topology_label and annotations.keys().isdisjoint(_TOPOLOGY_ANNOTATIONS):
        annotations[_REQUIRED_TOPOLOGY_ANNOTATION] = kueue_status.topology_label
    return metadata | {"labels": pod_labels, "annotations": annotations}


def check_implicit_delegation(snapshot: JobSnapshot) -> Status | None:
    """Delegate the job if Kueue gates its pods implicitly, as in a namespace with a default LocalQueue.

    Kueue would otherwise admit each pod separately. Returns None if nothing changes.
    """
    job, pods = snapshot.job, snapshot.current_pods
    if job.delegate not in ("none", "scheduler") or job.status.phase == Phase.RUNNING:
        return None
    if not (snapshot.is_dry_run_gated or any(pod.kueue and pod.kueue.is_gated for pod in pods)):
        return None
    transition = start_next_attempt if job.status.pod_count or pods or snapshot.current_plan else set_phase
    message = "Kueue manages the pods of this namespace, so the job is delegated to it."
    return transition(snapshot, Phase.QUEUED, Reason.DELEGATED, message).replace(
        kueue=KueueStatus(), start_time=None
    )


def check_eviction(snapshot: JobSnapshot) -> Status | None:
    """Return the new status if Kueue has stopped a pod of the current attempt, and otherwise None."""
    for pod in snapshot.current_pods:
        if not (pod.kueue and pod.kueue.stop_reason):
            continue
        # The reason is WorkloadEvictedDueTo<reason>, which may continue with DueTo<underlying cause>.
        reason = pod.kueue.stop_reason
        # No finalizer holds the pods of a deleted Workload, so their deletion may never be observed.
        if not (pod.disruption or reason == _WORKLOAD_DELETED_REASON):
            continue
        cause = FailureCause.PREEMPTED if "Preempted" in reason else FailureCause.EVICTED
        message = f"Kueue stopped Workload {pod.kueue.workload}: {pod.kueue.stop_message or reason}"
        fault = failure.Fault(cause, message, pod, should_requeue=True)
        if "MaximumExecutionTimeExceeded" in reason:
            return failure.fail_job(snapshot, fault, Reason.DEADLINE_EXCEEDED)
        status = failure.apply_failure_policy(snapshot, fault)
        if reason == _WORKLOAD_DELETED_REASON:
            # Kueue marks the pods one by one, so the remaining ones may still look replaceable.
            return status.replace(kueue=KueueStatus(deactivated=True))
        if "Deactivated" in reason:
            kueue_status = (status.kueue or KueueStatus()).model_copy(update={"deactivated": True})
            return status.replace(kueue=kueue_status)
        return status
    return None


def prepare_workload(snapshot: JobSnapshot, clock: Clock) -> Status | None:
    """Select the Workload for an attempt that has no pods yet.

    Returns None once the stored status names it, so that pods can be created, and otherwise the status.
    """
    job = snapshot.job
    kueue_status, new_name = job.status.kueue or KueueStatus(), _build_workload_name(job)
    if kueue_status.workload == new_name:
        return None
    members = [
        pod
        for pod in snapshot.pods
        if kueue_status.workload and pod.kueue and pod.kueue.workload == kueue_status.workload
    ]
    if any(is_blocking_replacement(pod, snapshot, clock) for pod in members):
        return job.status
    if _can_replace_pods(job, members):
        return None
    if kueue_status.deactivated:
        return job.status.replace(kueue=KueueStatus(deactivated=True))
    status = set_phase(snapshot, Phase.QUEUED, Reason.DELEGATED, f"Creating the pods of Workload {new_name}.")
    return status.replace(kueue=KueueStatus(workload=new_name, topology_label=snapshot.within_label))


def is_blocking_replacement(pod: Pod, snapshot: JobSnapshot, clock: Clock) -> bool:
    """Return whether Kueue would delete a replacement for the obsolete `pod`, although that runs nothing.

    An unbound pod becomes replaceable once it is deleted, and one on a lost node with LOST_POD_STATUS_PATCH.
    """
    is_unbound = pod.kueue is not None and not (pod.node or pod.deletion_deadline or pod.is_terminated)
    return is_unbound or _is_active_on_lost_node(pod, snapshot.node_loss_times, clock)


def update_deactivation(status: Status) -> Status:
    """Return `status` with a deactivation as its reason. Leaving the queue clears the deactivation."""
    if not (status.kueue and status.kueue.deactivated):
        return status
    if status.phase != Phase.QUEUED:
        return status.replace(kueue=status.kueue.model_copy(update={"deactivated": False}))
    if workload := status.kueue.workload:
        message = f"Kueue deactivated Workload {workload}. Set its spec.active to true to continue."
    else:
        message = (
            "The job's Kueue Workload was deactivated or deleted. Suspend and resume the job to requeue it."
        )
    return status.replace(reason=Reason.DEACTIVATED, message=message)


def select_pods_to_release(job: TrainingJob | None, pods: Iterable[Pod]) -> list[Pod]:
    """Return the pods that no attempt will replace and that need `RELEASE_PATCH`. A deleted `job` is None."""
    active_workload = None
    if job and job.status.kueue and not (job.status.finished or job.metadata.deletion_timestamp):
        active_workload = job.status.kueue.workload
    return [
        pod
        for pod in pods
        if pod.kueue and pod.kueue.is_retriable and pod.kueue.workload not in (None, active_workload)
    ]


def select_lost_pods(pods: Iterable[Pod], node_loss_times: Mapping[str, float], clock: Clock) -> list[Pod]:
    """Return the deleted pods that need `LOST_POD_STATUS_PATCH`, because no kubelet reports their exit."""
    return [
        pod for pod in pods if pod.deletion_deadline and _is_active_on_lost_node(pod, node_loss_times, clock)
    ]


def _is_active_on_lost_node(pod: Pod, node_loss_times: Mapping[str, float], clock: Clock) -> bool:
    is_active = pod.kueue is not None and pod.kueue.has_finalizer and not pod.is_terminated
    return is_active and clock.has_reached(node_loss_times.get(pod.node or ""))


def _can_replace_pods(job: TrainingJob, members: list[Pod]) -> bool:
    """Return whether new pods can join the Workload of `members`.

    The Workload exists only while Kueue's finalizer holds one of its pods.
    """
    states, group_size = [pod.kueue for pod in members if pod.kueue], _format_group_size(job)
    return any(state.has_finalizer for state in states) and all(
        state.is_replaceable
        and state.is_retriable
        and state.group_size == group_size
        and state.stop_reason != _WORKLOAD_DELETED_REASON
        for state in states
    )


def _build_workload_name(job: TrainingJob) -> str:
    return f"{names.get_service_name(job)}-{job.status.attempt}"


def _format_group_size(job: TrainingJob) -> str:
    return str(job.spec.workers + count_delegated_servers(job))
