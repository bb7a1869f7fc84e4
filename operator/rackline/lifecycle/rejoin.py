"""Waits for the pods that survived a restart to enter the new generation."""

from rackline.lifecycle import failure
from rackline.lifecycle.in_place import list_surviving_pods
from rackline.lifecycle.phases import get_deadline, to_datetime
from rackline.lifecycle.root_cause import describe_pod
from rackline.lifecycle.snapshot import Clock, JobSnapshot, ProgressReport
from rackline.spec.status import FailureCause, Phase, Status

_UNREACHABLE_TIMEOUT_SECONDS = 120
"""The timeout for reaching a launcher. It exceeds node loss detection, which replaces only that node's pods.
"""


def find_exited_launcher(snapshot: JobSnapshot) -> failure.Fault | None:
    """Return a fault if a launcher exited before it received the Directive, whatever its exit code."""
    for pod in list_surviving_pods(snapshot):
        progress = pod.container_exit.progress if pod.container_exit else None
        if progress and progress.generation != snapshot.job.status.generation and not pod.disruption:
            message = f"{describe_pod(pod)} exited before it could restart in place"
            return failure.Fault(FailureCause.RESTART_FAILED, message, pod)
    return None


def wait_for_surviving_pods(snapshot: JobSnapshot, clock: Clock) -> Status | None:
    """Return the status during the backoff and while a launcher has not rejoined, and otherwise None."""
    status = snapshot.job.status
    if status.phase == Phase.RUNNING:
        return None
    if status.retry_time:
        if not clock.has_reached(get_deadline(status.retry_time, 0)):
            return status
        return status.replace(retry_time=None, attempt_start_time=to_datetime(snapshot.now))
    absent_pods = [
        pod
        for pod in list_surviving_pods(snapshot)
        if not (pod.container_exit or snapshot.get_current_progress(pod))
    ]
    for pod in absent_pods:
        since = snapshot.progress_reports.get(pod.name, ProgressReport()).unreachable_since
        if clock.has_reached(since and since + _UNREACHABLE_TIMEOUT_SECONDS):
            message = f"{describe_pod(pod)} could not be reached to restart in place"
            return failure.apply_failure_policy(
                snapshot, failure.Fault(FailureCause.RESTART_FAILED, message, pod)
            )
    return status if absent_pods else None
