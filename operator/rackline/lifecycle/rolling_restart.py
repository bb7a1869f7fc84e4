"""Replaces all pods in two batches, so that some pod always holds the in-memory training state.

The first batch transfers its snapshots to the second when it terminates. The next generation runs no command,
whose setup steps would modify the new pods: the second batch only transfers its snapshots, and is replaced.
A job with one worker has no second batch; see `state_holder`.
"""

from rackline.lifecycle import in_place
from rackline.lifecycle.snapshot import JobSnapshot
from rackline.plan import Plan
from rackline.spec.status import Reason, Status


def is_rolling_restart_possible(snapshot: JobSnapshot) -> bool:
    """Return whether the job's pods can be replaced individually."""
    return in_place.get_narrowest_scope(snapshot, should_replan=True) is in_place.RestartScope.LOST_PODS


def select_batches(status: Status, previous: Plan) -> tuple[set[str], set[str]]:
    """Return the names of the pods in `previous` to replace in the next Plan, and in the one after it."""
    failure = in_place.get_preceding_failure(status)
    if previous.departing_indexes:
        departing = {worker.pod for worker in previous.workers if worker.index in previous.departing_indexes}
        # After a failure, the replacement of the failed pod has received no snapshots yet.
        return (set(), departing) if failure else (departing, set())
    if status.reason != Reason.ROLLING_RESTART or not failure:
        return set(), set()
    # A terminating pod transfers to the next rank that remains, so alternating spreads the snapshots evenly.
    names = [worker.pod for worker in previous.workers]
    parity = names.index(failure.pod) % 2 if failure.pod in names else 0
    return set(names[parity::2]), set(names[1 - parity :: 2])


def reconcile_provisional_plan(snapshot: JobSnapshot) -> Status | None:
    """Return the status once the pods of a provisional Plan have started, or None for any other Plan."""
    plan = snapshot.current_plan
    if not plan or not plan.is_provisional:
        return None
    departing_pods = (pod for pod in snapshot.current_pods if pod.index in plan.departing_indexes)
    reports = map(snapshot.get_current_progress, departing_pods)
    if not all(progress and progress.has_transferred_state for progress in reports):
        return snapshot.job.status
    if plan.departing_indexes:
        reason, message = Reason.ROLLING_RESTART, "The new pods of a rolling restart hold the training state."
    else:
        reason, message = (
            Reason.DELEGATED,
            "The new pods have started, so the job is planned for their nodes.",
        )
    return in_place.start_next_generation(snapshot, in_place.RestartScope.LOST_PODS, reason, message)
