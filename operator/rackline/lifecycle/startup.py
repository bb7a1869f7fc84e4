"""Advances created pods to Running: binding, the Plan for unpinned pods, and the startup deadline."""

import math
from dataclasses import replace

from rackline.lifecycle import failure
from rackline.lifecycle.launch import assign_hostnames, list_pinned_slots
from rackline.lifecycle.phases import get_deadline, set_phase, to_datetime
from rackline.lifecycle.pod import UNSCHEDULABLE, WAITING_FOR_VOLUME, Pod
from rackline.lifecycle.root_cause import describe_pod
from rackline.lifecycle.snapshot import Clock, Decision, JobSnapshot
from rackline.planner import Unschedulable
from rackline.planner.outcomes import pluralize
from rackline.spec.labels import PodRole
from rackline.spec.status import FailureCause, Phase, Reason, Status, WaitingReason

_PINNED_SCHEDULING_TIMEOUT_SECONDS = 5
"""The timeout for an unschedulable pinned pod, which allows for lag in the scheduler's cache."""
_UNPINNED_SCHEDULING_TIMEOUT_SECONDS = 30
_VOLUME_TIMEOUT_SECONDS = 300
"""The volume timeout. A claim that never binds is indistinguishable from one being provisioned."""
_REPLACEMENT_TIMEOUT_SECONDS = 300
"""The timeout for binding a delegated job's replacement pod, which allows an autoscaler to add a node."""


def reconcile_startup(snapshot: JobSnapshot, clock: Clock) -> Decision | None:
    """Return the Decision for an attempt whose pods all exist, or None once all have started with a Plan."""
    job, pods, result = snapshot.job, snapshot.current_pods, snapshot.scheduling_result
    if job.status.phase == Phase.RUNNING or (snapshot.current_plan and all(pod.has_started for pod in pods)):
        return None
    # The first pod best explains the delay.
    pods = sorted(
        pods, key=lambda pod: (pod.has_started, not pod.waiting, pod.role != PodRole.WORKER, pod.name)
    )
    if not job.status.attempt_start_time and not any(pod.node for pod in pods):
        return Decision(_build_delegated_status(snapshot, pods[0]))
    if status := _check_scheduling(snapshot, pods, clock) or _check_startup_deadline(
        snapshot, pods[0], clock
    ):
        return Decision(status)

    status = _build_starting_status(snapshot, pods[0])
    if snapshot.current_plan or not all(pod.node for pod in pods):
        return Decision(status)
    if result is None:
        return Decision(status, should_request_plan=True)
    if not isinstance(result, Unschedulable):
        clock.add_deadline(snapshot.now)  # Storing the Plan triggers no reconcile if the status is unchanged.
        return Decision(status, plan=assign_hostnames(job, result))
    fault = failure.Fault(FailureCause.MISPLACED, result.message, should_requeue=True)
    if result.permanent:
        return Decision(failure.fail_job(snapshot, fault, Reason.INVALID_SPEC))
    return Decision(failure.apply_failure_policy(snapshot, fault))


def _describe_delay(pod: Pod) -> str:
    if not pod.waiting:
        return f"{describe_pod(pod)} has not started"
    return f"{describe_pod(pod)} cannot start: {pod.waiting.reason}: {pod.waiting.message}".rstrip(".: ")


def _build_delegated_status(snapshot: JobSnapshot, pod: Pod) -> Status:
    """Return the Queued status of a job in an external queue, where no deadline applies."""
    message = f"{_describe_delay(pod)}." if pod.waiting else snapshot.job.status.message
    return set_phase(snapshot, Phase.QUEUED, Reason.DELEGATED, message)


def _build_starting_status(snapshot: JobSnapshot, pod: Pod) -> Status:
    previous, now = snapshot.job.status, to_datetime(snapshot.now)
    if pod.waiting:
        reason = pod.waiting.reason
        if reason == "ErrImagePull":  # The kubelet alternates between the two, which would emit Events.
            reason = WaitingReason("ImagePullBackOff")
        status = set_phase(snapshot, Phase.STARTING, reason, f"{_describe_delay(pod)}.")
    else:
        message = f"Starting {pluralize(previous.pod_count, 'pod')}."
        status = set_phase(snapshot, Phase.STARTING, Reason.ADMITTED, message)
    return status.replace(
        start_time=previous.start_time or now, attempt_start_time=previous.attempt_start_time or now
    )


def _check_scheduling(snapshot: JobSnapshot, pods: list[Pod], clock: Clock) -> Status | None:
    if snapshot.job.is_delegated:
        # Unschedulable pods are what triggers an autoscaler.
        return _check_replacement_timeout(snapshot, pods, clock)
    plan = snapshot.current_plan
    timeouts = {
        UNSCHEDULABLE: _PINNED_SCHEDULING_TIMEOUT_SECONDS if plan else _UNPINNED_SCHEDULING_TIMEOUT_SECONDS,
        WAITING_FOR_VOLUME: _VOLUME_TIMEOUT_SECONDS,
    }
    for pod in pods:
        waiting = pod.waiting
        if (
            waiting
            and waiting.reason in timeouts
            and clock.has_reached(waiting.since + timeouts[waiting.reason])
        ):
            planned_nodes = (
                {(slot.role, slot.index): slot.node for slot in list_pinned_slots(plan)} if plan else {}
            )
            planned_pod = replace(pod, node=planned_nodes.get((pod.role, pod.index)))
            message = (
                f"{describe_pod(planned_pod)} could not be scheduled, so the job is planned again: "
                f"{waiting.message}"
            )
            fault = failure.Fault(FailureCause.UNSCHEDULABLE, message, planned_pod, should_requeue=True)
            return failure.apply_failure_policy(snapshot, fault)
    return None


def _check_replacement_timeout(snapshot: JobSnapshot, pods: list[Pod], clock: Clock) -> Status | None:
    """Requeue a delegated job whose surviving pods hold their nodes for a replacement that is not bound."""
    job, unbound_pod = snapshot.job, next((pod for pod in pods if not pod.node), None)
    if not (snapshot.current_plan and unbound_pod):
        return None
    timeout_seconds = min(_REPLACEMENT_TIMEOUT_SECONDS, job.spec.startup_deadline_seconds or math.inf)
    if not clock.has_reached(get_deadline(job.status.attempt_start_time, timeout_seconds)):
        return None
    message = f"{describe_pod(unbound_pod)} was not scheduled within {timeout_seconds} s"
    fault = failure.Fault(FailureCause.UNSCHEDULABLE, message, unbound_pod, should_requeue=True)
    return failure.apply_failure_policy(snapshot, fault)


def _check_startup_deadline(snapshot: JobSnapshot, pod: Pod, clock: Clock) -> Status | None:
    timeout_seconds = snapshot.job.spec.startup_deadline_seconds
    if not clock.has_reached(get_deadline(snapshot.job.status.attempt_start_time, timeout_seconds or None)):
        return None
    fault = failure.Fault(FailureCause.STARTUP_DEADLINE_EXCEEDED, _describe_delay(pod), pod)
    if failure.is_optional_helper_fault(snapshot.job, fault):
        return failure.apply_failure_policy(snapshot, fault)
    outcome = f"startupDeadlineSeconds ({timeout_seconds}) has passed."
    return failure.fail_job(snapshot, fault, fault.cause, outcome)
