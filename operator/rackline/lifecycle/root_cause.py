"""Finds the root cause of a failed attempt.

One rank's failure makes its peers fail too, and their exits are often observed first.
"""

from collections.abc import Iterator
from dataclasses import replace

from rackline.lifecycle import names
from rackline.lifecycle.completion import get_finished_workers
from rackline.lifecycle.failure import SIGKILL_EXIT_CODE, Fault
from rackline.lifecycle.launch import list_pinned_slots, list_unpinned_slots
from rackline.lifecycle.pod import Pod
from rackline.lifecycle.snapshot import Clock, JobSnapshot, PodSlot
from rackline.spec.labels import PodRole
from rackline.spec.status import FailureCause

_ROOT_CAUSE_TIMEOUT_SECONDS = 90
"""The timeout for finding the root cause of a peer loss, about equal to the node loss detection time."""
_HELPER_ROOT_CAUSE_TIMEOUT_SECONDS = 3
"""The root cause timeout when only servers and aggregators are still running."""

_DISRUPTION_DESCRIPTIONS = frozendict(
    {
        FailureCause.DELETED: "was deleted",
        FailureCause.EVICTED: "was evicted",
        FailureCause.PREEMPTED: "was preempted",
        FailureCause.NODE_LOST: "was lost with its node",
        FailureCause.NODE_REFUSED: "was rejected by its kubelet",
        FailureCause.LIMIT_EXCEEDED: "exceeded a limit",
    }
)


def describe_pod(pod: Pod) -> str:
    """Return the pod's name and node, as the subject of a status message."""
    return f"Pod {pod.name} on {pod.node}" if pod.node else f"Pod {pod.name}"


def find_world_mismatch(snapshot: JobSnapshot) -> Fault | None:
    """Return a fault if a pod's termination message reports that the ranks do not form the planned world."""
    for pod in snapshot.current_pods:
        progress = pod.container_exit.progress if pod.container_exit else None
        if progress and progress.world_error:
            return Fault(FailureCause.WORLD_MISMATCH, progress.world_error, pod)
    return None


def find_root_cause(snapshot: JobSnapshot, clock: Clock) -> Fault | None:
    """Return the attempt's first fault, or None if there is none or only peer losses have been observed."""
    finished_workers = get_finished_workers(snapshot)
    pods = [
        pod for pod in snapshot.current_pods if _is_required(pod, finished_workers) and not pod.has_succeeded
    ]
    for pod in pods:
        if not pod.container_exit and pod.node and clock.has_reached(snapshot.node_loss_times.get(pod.node)):
            return _build_disruption_fault(pod, FailureCause.NODE_LOST)
        if engine_exit := pod.engine_exit:
            outcome = (
                "ran out of memory" if engine_exit.is_oom_killed else f"exited with code {engine_exit.code}"
            )
            message = f"{describe_pod(pod)} has a NIC engine that {outcome}"
            return Fault(FailureCause.HELPER_FAILED, message, replace(pod, container_exit=engine_exit))

    failed_pods = [pod for pod in pods if pod.container_exit or pod.disruption]
    first_failed = min(failed_pods, key=_get_sort_key, default=None)
    # A missing pod has no timestamp. It precedes any crash, because a pod that crashes is not removed.
    if not (first_failed and first_failed.disruption) and (
        missing_pod := next(_find_missing_pods(snapshot, finished_workers), None)
    ):
        return _build_disruption_fault(missing_pod, FailureCause.DELETED)
    if first_failed is None:
        return None

    running_roles = {pod.role for pod in pods if not pod.container_exit}
    if first_failed.container_exit and _is_secondary_failure(first_failed) and running_roles:
        has_workers = PodRole.WORKER in running_roles
        timeout_seconds = _ROOT_CAUSE_TIMEOUT_SECONDS if has_workers else _HELPER_ROOT_CAUSE_TIMEOUT_SECONDS
        if not clock.has_reached(first_failed.container_exit.observed_at + timeout_seconds):
            return None
    return _build_fault(first_failed)


def _is_required(pod: Pod | PodSlot, finished_workers: set[int]) -> bool:
    """Return whether `pod` must still be running.

    Once any worker has finished, no collective remains, so servers and aggregators may exit.
    """
    if pod.role == PodRole.WORKER:
        return pod.index not in finished_workers
    return not finished_workers


def _find_missing_pods(snapshot: JobSnapshot, finished_workers: set[int]) -> Iterator[Pod]:
    job, plan = snapshot.job, snapshot.current_plan
    if len(snapshot.current_pods) >= job.status.pod_count:
        return
    if plan:
        expected_slots = list_pinned_slots(plan)
    else:
        expected_slots = list_unpinned_slots(job.worker_count, job.status.pod_count - job.worker_count)
    existing = {(pod.role, pod.index) for pod in snapshot.current_pods}
    for slot in expected_slots:
        if (slot.role, slot.index) not in existing and _is_required(slot, finished_workers):
            name = slot.name or names.get_pod_name(job, slot.role, slot.index)
            yield Pod(name, slot.role, slot.index, job.status.attempt, slot.node)


def _is_secondary_failure(pod: Pod) -> bool:
    """Return whether the pod failed only because a peer did."""
    container_exit = pod.container_exit
    if not container_exit or not pod.has_exited_undisrupted:
        return False
    was_killed = container_exit.code == SIGKILL_EXIT_CODE or container_exit.is_oom_killed
    return container_exit.has_lost_peer and not was_killed


def _get_sort_key(pod: Pod) -> tuple[bool, float, int, str]:
    """Return a key that sorts root causes before secondary failures, and then by time.

    Kubernetes timestamps are whole seconds, so ties are common: disruptions take precedence, then SIGKILL.
    """
    if pod.container_exit and pod.has_exited_undisrupted:
        tie_breaker = 1 if pod.container_exit.code == SIGKILL_EXIT_CODE else 2
        return _is_secondary_failure(pod), pod.container_exit.finished_at, tie_breaker, pod.name
    return False, pod.disruption.time if pod.disruption else 0.0, 0, pod.name


def _build_fault(pod: Pod) -> Fault:
    if (container_exit := pod.container_exit) and pod.has_exited_undisrupted:
        if container_exit.is_oom_killed:
            message = f"{describe_pod(pod)} ran out of memory (exit code {container_exit.code})"
            return Fault(FailureCause.OOM_KILLED, message, pod)
        location = "" if pod.has_started else f" in init container {container_exit.container}"
        message = f"{describe_pod(pod)} exited with code {container_exit.code}{location}"
        if start_error := container_exit.progress and container_exit.progress.start_error:
            return Fault(FailureCause.ERROR, f"{message}: {start_error}", pod, is_start_error=True)
        return Fault(FailureCause.ERROR, message, pod)
    assert pod.disruption
    return _build_disruption_fault(pod, pod.disruption.cause, pod.disruption.message)


def _build_disruption_fault(pod: Pod, cause: FailureCause, detail: str = "") -> Fault:
    message = f"{describe_pod(pod)} {_DISRUPTION_DESCRIPTIONS[cause]}"
    return Fault(cause, f"{message}: {detail}" if detail else message, pod)
