"""Evaluates the lifecycle policies in priority order. The first one that applies determines the status."""

from dataclasses import replace

from rackline.lifecycle import (
    cleanup,
    completion,
    elastic,
    failure,
    in_place,
    kueue,
    launch,
    rejoin,
    replacement,
    rolling_restart,
    root_cause,
    stall,
    startup,
    suspension,
)
from rackline.lifecycle.goodput import update_recovery
from rackline.lifecycle.progress import update_progress
from rackline.lifecycle.snapshot import Clock, Decision, JobSnapshot
from rackline.spec.status import Phase

_PHASES_WITH_RESERVATION = (Phase.STARTING, Phase.RUNNING, Phase.RESTARTING)


def compute_decision(snapshot: JobSnapshot) -> Decision:
    """Return the next status and actions for the job in `snapshot`."""
    job, clock = snapshot.job, Clock(snapshot.now)
    if job.metadata.deletion_timestamp:
        return Decision(job.status)  # Releases the reservation. The garbage collector deletes the pods.
    if job.status.finished:
        return replace(cleanup.reconcile_finished_job(snapshot, clock), requeue_at=clock.next_deadline)

    decision = _reconcile_active_job(snapshot, clock)
    should_keep = decision.should_request_plan or decision.status.phase in _PHASES_WITH_RESERVATION
    decision = replace(decision, should_keep_reservation=should_keep)
    if decision.status.phase is None:
        return decision  # Waiting for the planner's first result saves one status write.
    status = update_progress(kueue.update_deactivation(decision.status), snapshot, decision.plan)
    status = update_recovery(status, snapshot)
    pods_to_delete, pods_to_stop = cleanup.select_obsolete_pods(snapshot, clock)
    return replace(
        decision,
        status=status.replace(observed_generation=job.metadata.generation),
        pods_to_delete=pods_to_delete,
        pods_to_stop=pods_to_stop,
        requeue_at=clock.next_deadline,
    )


def _reconcile_active_job(snapshot: JobSnapshot, clock: Clock) -> Decision:
    # Checked first, because processes with a mismatched world size may still exit with code 0.
    if fault := root_cause.find_world_mismatch(snapshot):
        return Decision(failure.fail_job(snapshot, fault, fault.cause))
    if status := (
        completion.check_success(snapshot)
        or suspension.check_interruption(snapshot)
        or completion.check_active_deadline(snapshot, clock)
        or kueue.check_implicit_delegation(snapshot)
        or kueue.check_eviction(snapshot)
        or elastic.check_fixed_size(snapshot)
    ):
        return Decision(status)
    if snapshot.rejection:
        return Decision(launch.handle_rejection(snapshot, snapshot.rejection, clock))
    if snapshot.job.status.pod_count:
        return _reconcile_gang(snapshot, clock)
    if snapshot.job.status.can_restart_in_place:
        return replacement.launch_generation(snapshot, clock)
    return launch.launch_attempt(snapshot, clock)


def _reconcile_gang(snapshot: JobSnapshot, clock: Clock) -> Decision:
    """Return the Decision for a generation whose pods have all been created."""
    if fault := (
        rejoin.find_exited_launcher(snapshot)
        or root_cause.find_root_cause(snapshot, clock)
        or stall.detect_stall(snapshot, clock)
    ):
        return Decision(failure.apply_failure_policy(snapshot, fault))
    if decision := startup.reconcile_startup(snapshot, clock):
        return decision
    if status := (
        rejoin.wait_for_surviving_pods(snapshot, clock)
        or rolling_restart.reconcile_provisional_plan(snapshot)
        or elastic.check_resize(snapshot)
    ):
        return Decision(status)
    status = completion.build_running_status(snapshot)
    return Decision(
        status.replace(can_restart_in_place=in_place.can_restart_in_place(snapshot)),
        should_request_plan=elastic.should_request_growth(snapshot, clock),
    )
