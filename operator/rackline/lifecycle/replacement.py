"""Creates a generation's Plan, which keeps the surviving pods and adds new ones."""

import itertools
from collections import defaultdict
from dataclasses import replace

from rackline.lifecycle import cleanup, in_place, kueue, launch, rolling_restart, state_holder
from rackline.lifecycle.phases import get_deadline, start_next_attempt
from rackline.lifecycle.snapshot import Clock, Decision, JobSnapshot
from rackline.plan import Member, Plan
from rackline.planner import UnpinnedPlan
from rackline.spec.status import Phase, WaitingReason


def launch_generation(snapshot: JobSnapshot, clock: Clock) -> Decision:
    """Return the Decision for a generation that lacks pods: request or store a Plan, wait, or create pods."""
    job, previous, result = snapshot.job, snapshot.plan, snapshot.scheduling_result
    status = job.status
    if plan := snapshot.current_plan:
        is_delayed = status.retry_time and not clock.has_reached(get_deadline(status.retry_time, 0))
        if is_delayed or _has_blocking_obsolete_pod(snapshot, clock):
            return Decision(status)
        return launch.create_pods(snapshot, plan)
    if previous and state_holder.is_holder_required(status, previous):
        plan = state_holder.build_next_plan(job, previous)
    elif previous and job.is_delegated and (provisional_plan := _build_provisional_plan(snapshot, previous)):
        plan = provisional_plan
    elif result is None:
        return Decision(status, should_request_plan=True)
    elif previous and isinstance(result, Plan) and _can_keep_pods(previous, result):
        plan = (
            _copy_pod_names(previous, result)
            if job.is_delegated
            else _assign_pods(snapshot, previous, result)
        )
    if not plan:
        reason = WaitingReason(status.reason)
        message = status.message + in_place.describe_state_loss(snapshot)
        return Decision(start_next_attempt(snapshot, Phase.RESTARTING, reason, message))
    clock.add_deadline(snapshot.now)
    return Decision(status, plan=launch.assign_hostnames(job, plan, keep_pods=True))


def _has_blocking_obsolete_pod(snapshot: JobSnapshot, clock: Clock) -> bool:
    # A terminating pod may still run its rank, or be transferring its state to the other pods.
    return cleanup.has_terminating_obsolete_pod(snapshot, clock) or any(
        kueue.is_blocking_replacement(pod, snapshot, clock) for pod in snapshot.obsolete_pods
    )


def _can_keep_pods(previous: Plan, plan: Plan) -> bool:
    return not (isinstance(plan, UnpinnedPlan) or plan.has_helpers) and (
        (plan.env, plan.processes_per_worker) == (previous.env, previous.processes_per_worker)
    )


def _select_kept_pods(snapshot: JobSnapshot, previous: Plan) -> tuple[set[str], set[str]]:
    """Return the names of the pods that the next Plan may keep, and of those that are departing in it."""
    failure = in_place.get_preceding_failure(snapshot.job.status)
    reusable_names = {pod.name for pod in snapshot.current_pods if in_place.is_reusable(pod)}
    reusable_names -= {failure.pod} if failure else set()
    replaced_names, departing_names = rolling_restart.select_batches(snapshot.job.status, previous)
    return reusable_names - replaced_names, departing_names


def _build_provisional_plan(snapshot: JobSnapshot, previous: Plan) -> Plan | None:
    """Return `previous` with new pods for a delegated job, or None if it needs none.

    Their nodes are unknown until the other scheduler has bound them, so the job is planned afterward.
    """
    reusable_names, departing_names = _select_kept_pods(snapshot, previous)
    workers = tuple(
        worker if worker.pod in reusable_names else replace(worker, pod="") for worker in previous.workers
    )
    if workers == previous.workers:
        return None
    departing_indexes = tuple(worker.index for worker in workers if worker.pod in departing_names)
    return replace(previous, workers=workers, departing_indexes=departing_indexes, is_provisional=True)


def _copy_pod_names(previous: Plan, plan: Plan) -> Plan:
    """Give each worker of `plan`, which was made for the bound pods of `previous`, the pod of its index."""
    members = {member.index: member for member in previous.workers}
    workers = (
        replace(worker, pod=members[worker.index].pod, host=members[worker.index].host)
        for worker in plan.workers
    )
    return replace(plan, workers=tuple(workers))


def _assign_pods(snapshot: JobSnapshot, previous: Plan, plan: Plan) -> Plan:
    """Assign each worker of `plan` a surviving pod on its node, or a new pod with the lowest free index."""
    reusable_names, departing_names = _select_kept_pods(snapshot, previous)
    survivors_by_node: defaultdict[str, list[Member]] = defaultdict(list)
    for member in sorted(previous.workers, key=lambda member: member.index, reverse=True):
        if member.pod in reusable_names:
            survivors_by_node[member.node].append(member)

    survivors = [pool.pop() if (pool := survivors_by_node[worker.node]) else None for worker in plan.workers]
    used_indexes = {survivor.index for survivor in survivors if survivor}
    free_indexes = (index for index in itertools.count() if index not in used_indexes)
    workers = [
        replace(survivor, domains=worker.domains) if survivor else replace(worker, index=next(free_indexes))
        for worker, survivor in zip(plan.workers, survivors, strict=True)
    ]
    # A fabric's coordinates are listed in the planner's rank order.
    ordered_workers = workers if plan.fabric else _sort_by_index(workers)
    departing_indexes = tuple(worker.index for worker in ordered_workers if worker.pod in departing_names)
    return replace(
        plan,
        workers=tuple(ordered_workers),
        departing_indexes=departing_indexes,
        is_provisional=bool(departing_indexes),
    )


def _sort_by_index(workers: list[Member]) -> list[Member]:
    """Order the workers by index as far as consecutive domains allow, so that few ranks change."""
    lowest_indexes: dict[tuple[int, str], int] = {}
    for worker in sorted(workers, key=lambda worker: worker.index):
        for domain in enumerate(worker.domains):
            lowest_indexes.setdefault(domain, worker.index)

    def get_sort_key(worker: Member) -> list[int]:
        return [worker.index, *(lowest_indexes[domain] for domain in enumerate(worker.domains))][::-1]

    return sorted(workers, key=get_sort_key)
