"""Launches a queued job: stores its Plan and creates all its pods.

The Plan is stored first and `status.pod_count` last. The first worker, without which no rank starts, is the
last pod created. An interrupted launch can therefore always be completed from the objects that exist.
"""

from dataclasses import replace

from rackline.lifecycle import cleanup, failure, in_place, kueue, names, quota
from rackline.lifecycle.phases import get_deadline, set_phase, to_datetime
from rackline.lifecycle.snapshot import Clock, Decision, JobSnapshot, PodSlot, Rejection
from rackline.plan import Member, Plan
from rackline.planner import Hints, UnpinnedPlan, Unschedulable, count_delegated_servers
from rackline.planner.outcomes import pluralize
from rackline.spec.job import TrainingJob
from rackline.spec.labels import PodRole
from rackline.spec.status import FailureCause, Phase, Reason, Status

MAX_PINNED_ATTEMPTS = 3
"""The unschedulable Plan count after which pods are unpinned, since the scheduler may run other plugins."""


def get_planner_hints(job: TrainingJob, previous: Plan | None) -> Hints:
    """Return the planner's hints from earlier attempts. `previous` is the last stored Plan."""
    scores = job.status.node_failure_scores
    avoided_nodes = frozenset(node for node, score in scores.items() if score >= failure.AVOID_NODE_SCORE)
    hints = Hints(previous=previous, avoid=avoided_nodes, helper_failed=job.status.offload_disabled)
    if not (previous and job.status.can_restart_in_place):
        return hints
    kept_nodes = {worker.node for worker in previous.workers}
    if last_failure := in_place.get_preceding_failure(job.status):
        kept_nodes -= {last_failure.node}
    return replace(hints, avoid=avoided_nodes - kept_nodes, must_keep_nodes=True, may_use_idle_nodes=False)


def is_repeatedly_rejected(job: TrainingJob) -> bool:
    """Return whether the scheduler or API server keeps rejecting the pods, so preemption would be futile."""
    return job.status.rejection_count > 1 or job.status.unschedulable_count > MAX_PINNED_ATTEMPTS


def assign_hostnames(job: TrainingJob, plan: Plan, *, keep_pods: bool = False) -> Plan:
    """Return `plan` with the pod names, hostnames, attempt, generation, restart count and token of `job`.

    With `keep_pods`, a member that already names a pod keeps it.
    """

    def assign_to_member[M: Member](role: PodRole, member: M) -> M:
        if keep_pods and member.pod:
            return member
        pod, host = names.get_pod_name(job, role, member.index), names.get_hostname(job, role, member.index)
        return replace(member, pod=pod, host=host)

    def assign_to_members[M: Member](role: PodRole, members: tuple[M, ...]) -> tuple[M, ...]:
        return tuple(assign_to_member(role, member) for member in members)

    return replace(
        plan,
        attempt=job.status.attempt,
        generation=job.status.generation,
        restart_count=job.status.restarts,
        # Servers, aggregators and engines run in their launchers' own processes, which cannot restart.
        can_restart_in_place=not plan.has_helpers,
        base_worker_count=job.status.base_workers or job.spec.workers,
        token=names.get_attempt_token(job),
        independent_workers=job.spec.independent_workers,
        workers=assign_to_members(PodRole.WORKER, plan.workers),
        servers=assign_to_members(PodRole.SERVER, plan.servers),
        aggregators=assign_to_members(PodRole.AGGREGATOR, plan.aggregators),
    )


def list_pinned_slots(plan: Plan) -> list[PodSlot]:
    """Return a slot for each member of `plan`: the workers in rank order, then servers and aggregators."""
    return [
        *(PodSlot(PodRole.WORKER, member.index, member.node, member.pod) for member in plan.workers),
        *(PodSlot(PodRole.SERVER, member.index, member.node) for member in plan.servers),
        *(PodSlot(PodRole.AGGREGATOR, member.index, member.node) for member in plan.aggregators),
    ]


def list_unpinned_slots(worker_count: int, server_count: int) -> list[PodSlot]:
    """Return slots without nodes: the workers, then the servers."""
    return [
        *(PodSlot(PodRole.WORKER, index) for index in range(worker_count)),
        *(PodSlot(PodRole.SERVER, index) for index in range(server_count)),
    ]


def launch_attempt(snapshot: JobSnapshot, clock: Clock) -> Decision:
    """Return the Decision for an attempt with missing pods: wait, request a Plan, or create the pods."""
    job, result = snapshot.job, snapshot.scheduling_result
    if job.validation_error:
        return Decision(set_phase(snapshot, Phase.FAILED, Reason.INVALID_SPEC, job.validation_error))
    if snapshot.current_plan:
        return create_pods(snapshot, snapshot.current_plan)
    if snapshot.current_pods:
        return create_pods(snapshot, plan=None)
    if cleanup.has_terminating_obsolete_pod(snapshot, clock):
        if job.status.phase:
            return Decision(job.status)
        message = "Waiting for the pods of a deleted job of the same name to stop."
        return Decision(set_phase(snapshot, Phase.QUEUED, Reason.WAITING_FOR_PODS, message))
    if quota.is_quota_exceeded(snapshot):
        return Decision(job.status)
    if job.status.retry_time and not clock.has_reached(get_deadline(job.status.retry_time, 0)):
        return Decision(job.status)
    if job.delegate == "kueue" and (workload_status := kueue.prepare_workload(snapshot, clock)):
        return Decision(workload_status)
    if job.is_delegated:
        return create_pods(snapshot, plan=None)
    if result is None:
        return Decision(job.status, should_request_plan=True)
    if isinstance(result, Unschedulable):
        if result.permanent:
            return Decision(set_phase(snapshot, Phase.FAILED, Reason.INVALID_SPEC, result.message))
        status = set_phase(snapshot, Phase.QUEUED, Reason.WAITING_FOR_CAPACITY, result.message)
        return Decision(status, should_request_plan=True)
    has_exhausted_attempts = job.status.unschedulable_count >= MAX_PINNED_ATTEMPTS
    if isinstance(result, UnpinnedPlan) or (has_exhausted_attempts and not job.spec.placement.within):
        return create_pods(snapshot, plan=None, worker_count=len(result.workers))
    plan = assign_hostnames(job, result)
    return replace(create_pods(snapshot, plan), plan=plan)


def get_partial_launch_status(stored: Status, launched: Status) -> Status:
    """Return the status while only some pods exist. `launched` is the status for when all of them do."""
    if stored.phase == Phase.RESTARTING:
        return stored  # The wait for quota accounting applies only in this phase.
    return launched.replace(pod_count=0)


def handle_rejection(snapshot: JobSnapshot, rejection: Rejection, clock: Clock) -> Status:
    """Return the status after the API server rejected one of the attempt's objects."""
    status = snapshot.job.status
    quota_rejection = quota.parse_quota_rejection(rejection.message, snapshot.now)
    if quota_rejection and status.phase == Phase.RESTARTING:
        if status.quota_rejection:
            quota_rejection = quota_rejection.model_copy(update={"time": status.quota_rejection.time})
        if quota.should_wait_for_accounting(quota_rejection, clock):
            return status.replace(quota_rejection=quota_rejection)

    cause = FailureCause.QUOTA_EXCEEDED if quota_rejection else FailureCause.REJECTED
    message = f"The API server rejected the job's pods: {rejection.message}"
    fault = failure.Fault(cause, message, should_requeue=True)
    # An admission policy may reject a state holder, although the job's template is valid.
    has_holder = snapshot.current_plan is not None and snapshot.current_plan.holder_index is not None
    if _is_caused_by_optional_helpers(snapshot, rejection):
        fault, quota_rejection = replace(fault, cause=FailureCause.HELPER_FAILED), None
    elif rejection.permanent and not has_holder:
        return failure.fail_job(snapshot, fault, Reason.INVALID_SPEC)
    return failure.apply_failure_policy(snapshot, fault).replace(
        gang_digest=snapshot.job.spec.compute_gang_digest(), quota_rejection=quota_rejection
    )


def _is_caused_by_optional_helpers(snapshot: JobSnapshot, rejection: Rejection) -> bool:
    """Return whether optional helpers may have caused a ResourceQuota or LimitRange `rejection`."""
    plan, sync = snapshot.current_plan or snapshot.scheduling_result, snapshot.job.spec.sync
    has_helpers = isinstance(plan, Plan) and plan.has_helpers
    are_helpers_optional = not sync.requires_servers and sync.offload in ("auto", "none")
    is_resource_rejection = (
        rejection.permanent or quota.is_quota_rejection(rejection.message) or "usage per" in rejection.message
    )
    return has_helpers and are_helpers_optional and is_resource_rejection


def create_pods(snapshot: JobSnapshot, plan: Plan | None, worker_count: int | None = None) -> Decision:
    """Create the missing pods of `plan`, or else `worker_count` workers.

    The pods are pinned to the nodes of `plan`, except for the workers of a delegated job.
    """
    job, now = snapshot.job, to_datetime(snapshot.now)
    worker_count = len(plan.without_holder().workers) if plan else worker_count or job.worker_count
    if plan:
        slots = list_pinned_slots(plan)
        if job.is_delegated:
            slots = [slot if slot.index == plan.holder_index else replace(slot, node=None) for slot in slots]
    else:
        slots = list_unpinned_slots(worker_count, count_delegated_servers(job))

    pods_text = pluralize(len(slots), "pod")
    if job.is_delegated and not plan:
        message = f"Waiting for {job.delegate} to place {pods_text}."
        status = set_phase(snapshot, Phase.QUEUED, Reason.DELEGATED, message)
    else:
        status = set_phase(snapshot, Phase.STARTING, Reason.ADMITTED, f"Starting {pods_text}.").replace(
            start_time=job.status.start_time or now, attempt_start_time=job.status.attempt_start_time or now
        )
    status = status.replace(
        pod_count=len(slots),
        workers=worker_count,
        requested_workers=job.spec.workers,
        base_workers=job.status.base_workers or job.spec.workers,
        gang_digest=job.spec.compute_gang_digest(),
        retry_time=None,
        quota_rejection=None,
    )

    new_slots = [slot for slot in slots if slot.name in ("", names.get_pod_name(job, slot.role, slot.index))]
    if not new_slots:
        return Decision(status)
    first_worker, *other_slots = new_slots
    existing = {(pod.role, pod.index) for pod in snapshot.current_pods}
    if (first_worker.role, first_worker.index) in existing:
        return Decision(status)  # All pods were created, so a missing one was deleted: that is a failure.
    missing_slots = [slot for slot in other_slots if (slot.role, slot.index) not in existing]
    return Decision(status, pods_to_create=(*missing_slots, first_worker))
