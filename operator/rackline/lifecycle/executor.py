"""Applies a Decision, in an order that is safe to interrupt at any point."""

from dataclasses import dataclass, replace
from typing import Protocol

from rackline.lifecycle.decide import compute_decision
from rackline.lifecycle.launch import get_partial_launch_status
from rackline.lifecycle.pod import Pod
from rackline.lifecycle.snapshot import Decision, JobSnapshot, PodSlot, Rejection
from rackline.plan import Plan
from rackline.spec.status import Status


class RejectionError(Exception):
    """Raised by an Executor when the API server rejects one of the job's objects."""

    def __init__(self, rejection: Rejection) -> None:
        super().__init__(rejection.message)
        self.rejection = rejection


class Executor(Protocol):
    """The side effects of reconciling one job, on a cluster or on local processes.

    Every method must be idempotent. `request_plan`, `store_plan` and `create_pods` may raise RejectionError.
    """

    def get_snapshot(self) -> JobSnapshot:
        """Return the job's current state, including the effects of earlier calls."""

    async def request_plan(self, snapshot: JobSnapshot, /) -> None:
        """Request a Plan. The result appears in the next snapshot or, for a queued job, in a later one."""

    async def store_plan(self, snapshot: JobSnapshot, plan: Plan, /) -> bool:
        """Store `plan`. Return False if the attempt already has another, which later snapshots must show."""

    async def create_pods(
        self, snapshot: JobSnapshot, slots: tuple[PodSlot, ...], plan: Plan | None, /
    ) -> bool:
        """Create a pod for each slot, the last after all others. Return False if some remain to create."""

    async def store_status(self, snapshot: JobSnapshot, status: Status, /) -> None:
        """Store `status`, which may equal the stored one."""

    def release_reservation(self) -> None:
        """Release the capacity reserved for the job, and remove the job from the queue."""

    async def delete_pods(self, snapshot: JobSnapshot, pods: tuple[Pod, ...], /) -> None:
        """Start the graceful deletion of `pods`."""

    async def stop_pods(self, snapshot: JobSnapshot, pods: tuple[Pod, ...], /) -> None:
        """Terminate the containers of `pods` gracefully, keeping the pods and their logs."""

    async def delete_job(self, snapshot: JobSnapshot, /) -> None:
        """Delete the job, unless it has changed since `snapshot`."""


@dataclass(frozen=True)
class ReconcileResult:
    """The decision that was applied, and the snapshot on which it was made."""

    snapshot: JobSnapshot
    decision: Decision

    @property
    def requeue_at(self) -> float | None:
        """When to reconcile again even if nothing changes, in seconds since the epoch."""
        return self.decision.requeue_at


async def reconcile_job(executor: Executor) -> ReconcileResult:
    """Compute and apply the Decision for the snapshot of `executor`. Only RejectionError is handled."""
    snapshot = executor.get_snapshot()
    decision = compute_decision(snapshot)
    try:
        if decision.should_request_plan:
            await executor.request_plan(snapshot)
            snapshot = executor.get_snapshot()
            decision = compute_decision(snapshot)
        if decision.plan and not await executor.store_plan(snapshot, decision.plan):
            retry = Decision(snapshot.job.status, should_keep_reservation=True, requeue_at=snapshot.now)
            return ReconcileResult(snapshot, retry)
        slots, plan = decision.pods_to_create, decision.plan or snapshot.current_plan
        if slots and not await executor.create_pods(snapshot, slots, plan):
            status = get_partial_launch_status(snapshot.job.status, decision.status)
            decision = replace(decision, status=status, requeue_at=snapshot.now)
    except RejectionError as error:
        snapshot = replace(executor.get_snapshot(), rejection=error.rejection)
        decision = compute_decision(snapshot)

    await executor.store_status(snapshot, decision.status)
    if not decision.should_keep_reservation:
        executor.release_reservation()
    if decision.pods_to_stop:
        await executor.stop_pods(snapshot, decision.pods_to_stop)
    if decision.pods_to_delete:
        await executor.delete_pods(snapshot, decision.pods_to_delete)
    if decision.should_delete_job:
        await executor.delete_job(snapshot)
    return ReconcileResult(snapshot, decision)
