"""Selects the pods to delete or stop, and deletes a job whose TTL has expired.

Deleting a pod deletes its log, so a pod whose log is needed is stopped and retained instead. Once it has
terminated, it uses no node capacity, no compute quota and no Kueue quota.
"""

from datetime import datetime
from typing import NamedTuple

from rackline.lifecycle import quota
from rackline.lifecycle.phases import get_deadline
from rackline.lifecycle.pod import Pod
from rackline.lifecycle.snapshot import Clock, Decision, JobSnapshot
from rackline.spec.job import TrainingJob

_DEFAULT_GRACE_PERIOD_SECONDS = 30
_KUBELET_MARGIN_SECONDS = 15
"""Time beyond a pod's grace period for the kubelet to report that it has terminated."""


class PodCleanup(NamedTuple):
    """The pods to delete, and the pods to stop and retain."""

    pods_to_delete: tuple[Pod, ...] = ()
    pods_to_stop: tuple[Pod, ...] = ()


def get_grace_period(job: TrainingJob) -> int:
    """Return the template's terminationGracePeriodSeconds."""
    grace_period = job.spec.template["spec"].get("terminationGracePeriodSeconds")
    # The CRD does not validate the template.
    return grace_period if isinstance(grace_period, int) else _DEFAULT_GRACE_PERIOD_SECONDS


def has_terminating_obsolete_pod(snapshot: JobSnapshot, clock: Clock) -> bool:
    """Return whether an obsolete pod may still be running its rank or writing a checkpoint.

    A pod on a lost node counts until it is deleted, since the node could return and keep it running.
    """
    return any(
        pod.node
        and not pod.is_terminated
        and not (pod.deletion_deadline and clock.has_reached(snapshot.node_loss_times.get(pod.node)))
        and not clock.has_reached(pod.deletion_deadline and pod.deletion_deadline + _KUBELET_MARGIN_SECONDS)
        for pod in snapshot.obsolete_pods
    )


def select_obsolete_pods(snapshot: JobSnapshot, clock: Clock) -> PodCleanup:
    """Select the obsolete pods for deletion, except the last failure's root-cause pod."""
    status = snapshot.job.status
    pods = [pod for pod in snapshot.obsolete_pods if not pod.deletion_deadline]
    failure = status.last_failure
    if failure is None or quota.is_blocked_by_pod_count(snapshot, clock):
        return PodCleanup(tuple(pods))
    retained_names = {pod.name for pod in pods if pod.name == failure.pod and pod.has_log}
    # A pod that restarted in place becomes obsolete at a later transition than its failure.
    times = [failure.time, *(condition.last_transition_time for condition in status.conditions)]
    return _partition_pods(snapshot, clock, pods, retained_names, max(filter(None, times), default=None))


def reconcile_finished_job(snapshot: JobSnapshot, clock: Clock) -> Decision:
    """Apply ttlSecondsAfterFinished and cleanPodPolicy to a job that has succeeded or failed."""
    spec, status = snapshot.job.spec, snapshot.job.status
    if clock.has_reached(get_deadline(status.completion_time, spec.ttl_seconds_after_finished)):
        return Decision(status, should_delete_job=True)
    if spec.clean_pod_policy == "All":
        return Decision(
            status, pods_to_delete=tuple(pod for pod in snapshot.pods if not pod.deletion_deadline)
        )

    active_pods = [pod for pod in snapshot.current_pods if not (pod.is_terminated or pod.deletion_deadline)]
    failed_pod_name = status.last_failure.pod if status.last_failure else None
    # These pods' logs hold the result or the root cause.
    retained_names = {
        pod.name for pod in active_pods if pod.has_log and (pod.container_exit or pod.name == failed_pod_name)
    }
    current = _partition_pods(snapshot, clock, active_pods, retained_names, status.completion_time)
    previous = select_obsolete_pods(snapshot, clock)
    return Decision(
        status,
        pods_to_delete=previous.pods_to_delete + current.pods_to_delete,
        pods_to_stop=previous.pods_to_stop + current.pods_to_stop,
    )


def _partition_pods(
    snapshot: JobSnapshot, clock: Clock, pods: list[Pod], retained_names: set[str], stop_time: datetime | None
) -> PodCleanup:
    """Stop the pods in `retained_names` and delete the rest. A pod that fails to stop is deleted too."""
    stop_deadline = get_deadline(stop_time, get_grace_period(snapshot.job) + _KUBELET_MARGIN_SECONDS)

    pods_to_delete, pods_to_stop = [], []
    for pod in pods:
        if pod.name not in retained_names:
            pods_to_delete.append(pod)
        elif pod.is_terminated:
            continue
        elif clock.has_reached(snapshot.node_loss_times.get(pod.node or "")) or (
            clock.has_reached(stop_deadline) and pod.is_stop_requested
        ):
            pods_to_delete.append(pod)
        elif not pod.is_stop_requested:
            pods_to_stop.append(pod)
    return PodCleanup(tuple(pods_to_delete), tuple(pods_to_stop))
