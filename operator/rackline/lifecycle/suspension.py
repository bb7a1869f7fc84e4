"""Handles external interruptions of a job: suspension, a spec change, and preemption."""

from rackline.lifecycle import failure, names
from rackline.lifecycle.phases import set_phase, start_next_attempt
from rackline.lifecycle.snapshot import JobSnapshot
from rackline.spec.status import FailureCause, Phase, Reason, Status


def check_interruption(snapshot: JobSnapshot) -> Status | None:
    """Return the new status if the job is suspended, resumed or preempted, and otherwise None."""
    job, status = snapshot.job, snapshot.job.status
    has_launched = bool(status.pod_count or snapshot.current_pods or snapshot.current_plan)
    transition = start_next_attempt if has_launched else set_phase
    if job.spec.suspend:
        message = "Suspended; set spec.suspend to false to resume."
        return _reset_retry_state(transition(snapshot, Phase.SUSPENDED, Reason.SUSPENDED, message))
    if (status.phase == Phase.SUSPENDED and not has_launched) or _has_spec_changed(snapshot):
        message = "Resumed; waiting for the planner."
        resumed = _reset_retry_state(transition(snapshot, Phase.QUEUED, Reason.RESUMED, message))
        # A size that was edited during the suspension sets a new global batch.
        return resumed if job.spec.workers == status.requested_workers else resumed.replace(base_workers=0)
    if snapshot.preempted_by:
        message = f"The job was preempted by {snapshot.preempted_by}, which has a higher priority"
        fault = failure.Fault(FailureCause.PREEMPTED, message, should_requeue=True)
        return failure.apply_failure_policy(snapshot, fault)
    return None


def _reset_retry_state(status: Status) -> Status:
    return status.replace(
        start_time=None,
        retry_time=None,
        backoff_count=0,
        unschedulable_count=0,
        rejection_count=0,
        quota_rejection=None,
        offload_disabled=False,
        kueue=None,
        gang_digest="",
    )


def _has_spec_changed(snapshot: JobSnapshot) -> bool:
    """Return whether the job was suspended, edited and resumed between two reconciles."""
    job, status = snapshot.job, snapshot.job.status
    if job.metadata.generation == status.observed_generation:
        return False
    if snapshot.current_plan:
        return not names.is_attempt_token(job, snapshot.current_plan.token)
    return bool(status.gang_digest) and not job.spec.has_gang_digest(status.gang_digest)
