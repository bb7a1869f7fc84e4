"""In-place restarts, which start a new generation of processes in the attempt's existing pods."""

import enum

from rackline.lifecycle.cleanup import get_grace_period
from rackline.lifecycle.completion import get_finished_workers
from rackline.lifecycle.phases import set_phase, to_datetime
from rackline.lifecycle.pod import Pod
from rackline.lifecycle.snapshot import JobSnapshot
from rackline.plan.directive import Directive
from rackline.spec.status import Failure, FailureCause, Phase, Status, StatusReason

_GRACEFUL_CAUSES = (FailureCause.DELETED, FailureCause.EVICTED, FailureCause.PREEMPTED)
"""The causes that give the pod a grace period, during which all ranks can still communicate."""


class RestartScope(enum.Enum):
    """The set of pods or processes that a restart replaces."""

    PROCESSES = enum.auto()
    LOST_PODS = enum.auto()
    """Replans the job, and reuses the pods that the new Plan can use."""
    ALL_PODS = enum.auto()


def can_restart_in_place(snapshot: JobSnapshot) -> bool:
    """Return whether the launchers accept directives, and are known to be reachable."""
    plan = snapshot.current_plan
    if not plan or not plan.can_restart_in_place:
        return False
    if snapshot.job.status.can_restart_in_place:
        return True
    # An upgrade in the middle of a launch leaves some pods with the runtime of release 0.1.0.
    return all(pod.generation is not None for pod in snapshot.current_pods) and any(
        report.progress and report.progress.generation is not None
        for pod in snapshot.current_pods
        if (report := snapshot.progress_reports.get(pod.name))
    )


def get_narrowest_scope(snapshot: JobSnapshot, *, should_replan: bool) -> RestartScope:
    """Return the narrowest possible restart scope. With `should_replan`, that is at least LOST_PODS."""
    if not can_restart_in_place(snapshot) or get_finished_workers(snapshot):
        return RestartScope.ALL_PODS
    pods = snapshot.current_pods
    is_complete = len(pods) == snapshot.job.status.pod_count and all(map(is_reusable, pods))
    if is_complete and not should_replan:
        return RestartScope.PROCESSES
    # Another scheduler places a whole gang better than one pod, so only training state is worth that.
    if snapshot.job.is_delegated and not list_pods_with_snapshot(snapshot):
        return RestartScope.ALL_PODS
    return RestartScope.LOST_PODS


def is_reusable(pod: Pod) -> bool:
    """Return whether the pod's launcher is running or has not started yet."""
    return not pod.disruption and (not pod.container_exit or pod.container_exit.is_launcher_running)


def list_pods_with_snapshot(snapshot: JobSnapshot) -> list[str]:
    """Return the names of the reachable pods whose launchers hold training state."""
    return [
        pod.name
        for pod in snapshot.current_pods
        if is_reusable(pod)
        and (report := snapshot.progress_reports.get(pod.name))
        and report.progress
        and report.progress.has_snapshot
        and report.unreachable_since is None
    ]


def describe_state_loss(snapshot: JobSnapshot) -> str:
    """Return the suffix for the message of a restart that replaces all pods: empty unless they hold state."""
    if not list_pods_with_snapshot(snapshot):
        return ""
    return (
        " All pods are replaced, so the training state in their memory is lost, with any steps that were not "
        "saved to a directory."
    )


def start_next_generation(
    snapshot: JobSnapshot, scope: RestartScope, reason: StatusReason, message: str
) -> Status:
    """Return the Restarting status that begins a generation in the same attempt."""
    previous = snapshot.job.status
    status = set_phase(snapshot, Phase.RESTARTING, reason, message).replace(
        in_place_restarts=previous.in_place_restarts + 1, can_restart_in_place=True
    )
    if scope is RestartScope.PROCESSES:
        return status.replace(attempt_start_time=to_datetime(snapshot.now))
    return status.replace(plan_generation=status.generation, pod_count=0, attempt_start_time=None)


def get_preceding_failure(status: Status) -> Failure | None:
    """Return the failure that ended the previous generation, if one did."""
    failure = status.last_failure
    return failure if failure and failure.generation == status.generation - 1 else None


def list_surviving_pods(snapshot: JobSnapshot) -> list[Pod]:
    """Return the pods that were created for an earlier generation of the attempt, and so need a Directive."""
    generation = snapshot.job.status.generation
    return [
        pod for pod in snapshot.current_pods if pod.generation is not None and pod.generation < generation
    ]


def build_directive(snapshot: JobSnapshot) -> Directive | None:
    """Return the Directive for the surviving pods, or None. It depends only on the stored status."""
    job, status, plan = snapshot.job, snapshot.job.status, snapshot.plan
    if status.finished or not plan or not (pods := list_surviving_pods(snapshot)):
        return None
    failure = get_preceding_failure(status)
    should_start = bool(snapshot.current_plan and status.pod_count and not status.retry_time)
    has_new_plan = any((pod.generation or 0) < plan.generation for pod in pods)
    return Directive(
        token=plan.token,
        generation=status.generation,
        should_start=should_start,
        restart_count=status.restarts,
        is_graceful=failure is None or failure.cause in _GRACEFUL_CAUSES,
        grace_seconds=get_grace_period(job),
        plan=plan if should_start and has_new_plan else None,
    )
