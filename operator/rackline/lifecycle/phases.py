"""Phase transitions, with the conditions and timestamps that they update."""

from datetime import UTC, datetime

from rackline.lifecycle.snapshot import JobSnapshot
from rackline.lifecycle.untrusted import truncate_text
from rackline.spec.status import Condition, Phase, Reason, Status, StatusReason

_CONDITION_TYPES = (Phase.RUNNING, Phase.SUSPENDED, Phase.SUCCEEDED, Phase.FAILED)
_MAX_MESSAGE_LENGTH = 1200


def to_datetime(timestamp: float) -> datetime:
    """Convert seconds since the epoch to UTC, truncated to whole seconds as Kubernetes stores them."""
    return datetime.fromtimestamp(int(timestamp), UTC)


def get_deadline(start: datetime | None, timeout_seconds: float | None) -> float | None:
    """Return `start + timeout_seconds` in seconds since the epoch, or None if either is None."""
    if start is None or timeout_seconds is None:
        return None
    return start.timestamp() + timeout_seconds


def set_phase(snapshot: JobSnapshot, phase: Phase, reason: StatusReason, message: str) -> Status:
    """Return the job's status in `phase`. Conditions and timestamps change only if the phase does."""
    previous, now = snapshot.job.status, to_datetime(snapshot.now)
    message = truncate_text(message, _MAX_MESSAGE_LENGTH)
    status = previous.replace(phase=phase, reason=reason, message=message)
    if phase == previous.phase:
        return status

    conditions = {condition.type: condition for condition in previous.conditions}
    for condition_type in _CONDITION_TYPES:
        if condition_type in (phase, previous.phase):
            conditions[condition_type] = Condition(
                type=condition_type,
                status="True" if condition_type == phase else "False",
                reason=reason,
                message=message,
                last_transition_time=now,
            )
    status = status.replace(conditions=tuple(conditions.values()))
    if phase == Phase.QUEUED:
        return status.replace(queued_time=now)
    if status.finished:
        return status.replace(completion_time=now, retry_time=None, finished_workers=(), quota_rejection=None)
    return status


def start_next_attempt(snapshot: JobSnapshot, phase: Phase, reason: StatusReason, message: str) -> Status:
    """Return the status in `phase` with the attempt incremented, which marks the current pods for cleanup."""
    previous = snapshot.job.status
    return set_phase(snapshot, phase, reason, message).replace(
        attempt=previous.attempt + 1,
        plan_generation=previous.generation + 1,
        can_restart_in_place=False,
        workers=previous.workers if phase == Phase.RESTARTING else 0,
        pod_count=0,
        attempt_start_time=None,
        finished_workers=(),
        quota_rejection=None,
    )


def build_invalid_job_status(problem: str, now: float) -> Status:
    """Return the Failed status for a stored job that does not pass model validation."""
    reason, message, time = Reason.INVALID_SPEC, truncate_text(problem), to_datetime(now)
    failed = Condition(
        type=Phase.FAILED, status="True", reason=reason, message=message, last_transition_time=time
    )
    return Status(
        phase=Phase.FAILED, reason=reason, message=message, conditions=(failed,), completion_time=time
    )
