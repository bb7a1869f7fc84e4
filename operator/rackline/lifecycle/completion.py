"""Detects job completion: all workers have exited with code 0, or the active deadline has passed."""

from rackline.lifecycle.phases import get_deadline, set_phase
from rackline.lifecycle.snapshot import Clock, JobSnapshot
from rackline.planner.outcomes import pluralize
from rackline.spec.labels import PodRole
from rackline.spec.status import Phase, Reason, Status


def get_finished_workers(snapshot: JobSnapshot) -> set[int]:
    """Return the indexes of the workers that succeeded, including those whose pods were garbage-collected."""
    indexes = {pod.index for pod in snapshot.current_pods if pod.role == PodRole.WORKER and pod.has_succeeded}
    return indexes.union(snapshot.job.status.finished_workers)


def check_success(snapshot: JobSnapshot) -> Status | None:
    """Return the Succeeded status if every worker has succeeded, and otherwise None."""
    job = snapshot.job
    if not job.status.pod_count or len(get_finished_workers(snapshot)) < job.worker_count:
        return None
    if not job.spec.has_gang_digest(job.status.gang_digest):
        return None  # These workers were built from an earlier spec.
    message = f"{pluralize(job.worker_count, 'worker')} finished."
    return set_phase(snapshot, Phase.SUCCEEDED, Reason.COMPLETED, message)


def check_active_deadline(snapshot: JobSnapshot, clock: Clock) -> Status | None:
    """Return the Failed status if activeDeadlineSeconds has passed, and otherwise None."""
    timeout_seconds = snapshot.job.spec.active_deadline_seconds
    if not clock.has_reached(get_deadline(snapshot.job.status.start_time, timeout_seconds)):
        return None
    message = f"The job exceeded activeDeadlineSeconds ({timeout_seconds})."
    return set_phase(snapshot, Phase.FAILED, Reason.DEADLINE_EXCEEDED, message)


def build_running_status(snapshot: JobSnapshot) -> Status:
    """Return the status of a job whose pods have all started."""
    finished_workers = tuple(sorted(get_finished_workers(snapshot)))
    worker_count, requested_count = snapshot.job.worker_count, snapshot.job.spec.workers
    if finished_workers:
        message = f"{len(finished_workers)} of {worker_count} workers finished."
    elif worker_count < requested_count:
        message = f"{worker_count} of {requested_count} workers running; the job grows when capacity is free."
    else:
        message = f"{pluralize(worker_count, 'worker')} running."
    return set_phase(snapshot, Phase.RUNNING, Reason.STARTED, message).replace(
        workers=worker_count, finished_workers=finished_workers, unschedulable_count=0, rejection_count=0
    )
