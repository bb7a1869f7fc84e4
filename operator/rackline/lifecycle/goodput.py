"""Computes the steps and the time lost to restarts, from the first worker's reports."""

from datetime import UTC, datetime

from rackline.lifecycle.progress import get_latest_progress
from rackline.lifecycle.snapshot import JobSnapshot
from rackline.plan import Progress
from rackline.spec.labels import PodRole
from rackline.spec.recovery import ObservedStep, Recovery, RecoveryRecord
from rackline.spec.status import Phase, Reason, Status

_MAX_INT64 = 2**63 - 1


def update_recovery(status: Status, snapshot: JobSnapshot) -> Status:
    """Return `status`, which follows the stored one in `snapshot`, with `recovery` updated."""
    recovery = get_recovery(snapshot)
    if recovery and status.phase == Phase.SUSPENDED:
        recovery = recovery.model_copy(update={"pending_cause": Reason.SUSPENDED.value})
    elif recovery and not recovery.pending_cause and status.generation > recovery.latest_step.generation:
        recovery = recovery.model_copy(update={"pending_cause": str(status.reason)})
    return status.replace(recovery=recovery)


def get_recovery(snapshot: JobSnapshot) -> Recovery | None:
    """Return the stored Recovery, advanced to the first worker's latest step. None before any step."""
    recovery = snapshot.job.status.recovery
    if not snapshot.plan:
        return recovery
    first_index = snapshot.plan.workers[0].index
    pods = (pod for pod in snapshot.current_pods if (pod.role, pod.index) == (PodRole.WORKER, first_index))
    report = get_latest_progress(snapshot, pod) if (pod := next(pods, None)) else None
    if not (report and report.first_step_at and report.last_step_at):
        return recovery
    # A launcher that cannot restart in place runs only the generation of its Plan.
    generation = snapshot.plan.generation if report.generation is None else report.generation
    if not snapshot.plan.generation <= generation <= snapshot.job.status.generation:
        return recovery
    observed = ObservedStep(
        generation=generation,
        step=report.step,
        time=datetime.fromtimestamp(report.last_step_at, UTC),
        step_seconds=report.step_seconds or 0,
        workers=len(snapshot.plan.workers),
    )
    recovery = recovery or Recovery(latest_step=observed)
    if generation > recovery.latest_step.generation:
        recovery = _add_recovery(recovery, report, observed)
    elif generation == recovery.latest_step.generation and observed.time > recovery.latest_step.time:
        recovery = _add_elapsed_time(recovery, recovery.latest_step.time.timestamp(), observed)
    elif not snapshot.job.status.recovery:
        recovery = _add_elapsed_time(recovery, report.first_step_at, observed)
    return recovery


def _add_recovery(recovery: Recovery, report: Progress, observed: ObservedStep) -> Recovery:
    previous, first_step_at = recovery.latest_step, report.first_step_at or 0
    resumed_step = previous.step if report.resumed_step is None else report.resumed_step
    lost_steps = max(previous.step - resumed_step, 0)
    # The steps after the last report were kept, and so was the step that ends at `first_step_at`.
    kept_seconds = (max(resumed_step - previous.step, 0) + 1) * previous.step_seconds
    is_suspension = recovery.pending_cause == Reason.SUSPENDED
    started_at = first_step_at if is_suspension else previous.time.timestamp()
    record = RecoveryRecord(
        cause=recovery.pending_cause,
        time=datetime.fromtimestamp(first_step_at, UTC),
        step=resumed_step,
        lost_steps=lost_steps,
        seconds=round(max(first_step_at - started_at - kept_seconds, 0), 3),
        workers=observed.workers,
        previous_workers=previous.workers,
    )
    changes = {
        "count": recovery.count + 1,
        "lost_steps": min(recovery.lost_steps + lost_steps, _MAX_INT64),
        "lost_step_seconds": round(recovery.lost_step_seconds + lost_steps * previous.step_seconds, 3),
        "seconds": round(recovery.seconds + record.seconds, 3),
        "last": record,
        "furthest_step": max(recovery.furthest_step, previous.step),
        "pending_cause": "",
    }
    return _add_elapsed_time(recovery.model_copy(update=changes), started_at, observed)


def _add_elapsed_time(recovery: Recovery, since: float, observed: ObservedStep) -> Recovery:
    elapsed_seconds = round(recovery.elapsed_seconds + max(observed.time.timestamp() - since, 0), 3)
    wasted_seconds = recovery.seconds + recovery.lost_step_seconds
    goodput = round(max(1 - wasted_seconds / elapsed_seconds, 0), 4) if elapsed_seconds else None
    return recovery.model_copy(
        update={"elapsed_seconds": elapsed_seconds, "goodput": goodput, "latest_step": observed}
    )
