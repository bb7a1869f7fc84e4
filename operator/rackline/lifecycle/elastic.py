"""Resizes a job after `kubectl scale`, when capacity becomes free, or for a higher-priority job."""

from rackline.lifecycle import in_place
from rackline.lifecycle.completion import get_finished_workers
from rackline.lifecycle.phases import get_deadline, start_next_attempt
from rackline.lifecycle.snapshot import Clock, JobSnapshot
from rackline.plan import Plan
from rackline.spec.job import TrainingJob
from rackline.spec.status import Phase, Reason, Status

GROWTH_COOLDOWN_SECONDS = 60
"""The minimum time from a restart to an automatic scale-up, which prevents flapping."""


def get_sized_job(job: TrainingJob) -> TrainingJob:
    """Return `job` with the worker range to plan for in its current phase.

    A running job requests a scale-up. A restarting job bypasses the queue, so it must not scale up.
    """
    spec, status = job.spec, job.status
    if not job.is_resizable:
        return job.with_worker_range(spec.workers, spec.workers)
    if status.phase == Phase.RUNNING:
        return job.with_worker_range(max(job.min_worker_count, job.worker_count + 1), spec.workers)
    if status.phase == Phase.RESTARTING:
        max_count = min(job.worker_count, spec.workers)
        return job.with_worker_range(min(job.min_worker_count, max_count), max_count)
    return job


def get_shrunk_job(job: TrainingJob) -> TrainingJob | None:
    """Return `job` with the sizes to which it can shrink instead of being preempted, or None if none."""
    if not (job.is_resizable and job.spec.min_workers and job.status.can_restart_in_place):
        return None
    if job.status.finished_workers:
        return None
    max_count = min(job.worker_count, job.spec.workers)
    return job.with_worker_range(min(job.spec.min_workers, max_count), max_count)


def check_fixed_size(snapshot: JobSnapshot) -> Status | None:
    """Requeue a job that cannot be resized in place if spec.workers has changed. Otherwise return None."""
    job = snapshot.job
    if job.is_resizable or job.worker_count == job.spec.workers:
        return None
    return start_next_attempt(snapshot, Phase.QUEUED, Reason.RESIZED, _describe_resize(job, job.spec.workers))


def check_resize(snapshot: JobSnapshot) -> Status | None:
    """Return the status that starts a resize if the job exceeds spec.workers or has a new Plan, or None."""
    job, result = snapshot.job, snapshot.scheduling_result
    if job.status.phase != Phase.RUNNING or get_finished_workers(snapshot):
        return None
    if isinstance(result, Plan):
        worker_count = len(result.workers)
    elif job.worker_count > job.spec.workers:
        worker_count = job.spec.workers
    else:
        return None
    scope, message = (
        in_place.get_narrowest_scope(snapshot, should_replan=True),
        _describe_resize(job, worker_count),
    )
    if scope is in_place.RestartScope.ALL_PODS:
        status = start_next_attempt(snapshot, Phase.RESTARTING, Reason.RESIZED, message)
    else:
        status = in_place.start_next_generation(snapshot, scope, Reason.RESIZED, message)
    return status.replace(workers=worker_count, requested_workers=job.spec.workers)


def should_request_growth(snapshot: JobSnapshot, clock: Clock) -> bool:
    """Return whether the job runs with fewer than spec.workers, and is eligible for a scale-up."""
    job, status = snapshot.job, snapshot.job.status
    if status.phase != Phase.RUNNING or job.worker_count >= job.spec.workers or status.finished_workers:
        return False
    was_scaled = job.spec.workers != status.requested_workers
    return was_scaled or clock.has_reached(get_deadline(status.attempt_start_time, GROWTH_COOLDOWN_SECONDS))


def _describe_resize(job: TrainingJob, worker_count: int) -> str:
    message = f"Resizing from {job.worker_count} to {worker_count} workers"
    is_scaled_down_for_priority = worker_count <= job.worker_count and worker_count < job.spec.workers
    return f"{message}, for a job of higher priority." if is_scaled_down_for_priority else f"{message}."
