"""Admission: which queued jobs start now, which wait, and which running jobs are preempted.

A job may be backfilled past one that does not fit while that one is also blocked by jobs ahead of it. Once
only jobs behind it block it, its capacity is reserved. So backfill delays a job at most once, and the rule
needs no clock, no estimate of run times and no state that a restart could lose.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from rackline.plan import Plan
from rackline.planner.amounts import Amounts, sum_amounts
from rackline.planner.context import SchedulingContext
from rackline.planner.fair_share import NamespaceShares, compute_cluster_totals
from rackline.planner.outcomes import UnpinnedPlan, Unschedulable, pluralize
from rackline.planner.planning import plan_in_context, plan_largest_size
from rackline.planner.pods import JobPods
from rackline.planner.preemption import find_blocking_jobs, sort_preemption_candidates
from rackline.planner.queue_order import (
    MAX_EXACT_POSITION,
    QueuedJob,
    QueueEntry,
    describe_position,
    order_jobs,
    summarize_entries,
)
from rackline.planner.quotas import compute_quota_usage, find_exceeded_quota
from rackline.planner.reservations import build_reservation
from rackline.planner.snapshot import QueueSortKey, Snapshot

MAX_NOMINATIONS = 8
"""The maximum number of queued jobs with reserved capacity in one admission pass."""
MAX_NOMINATION_SEARCHES = 24
"""The maximum number of searches for such capacity in one pass, excluding jobs that can never fit."""


def admit_jobs(
    queue: Iterable[QueueEntry],
    snapshot: Snapshot,
    limit: int | None = None,
    unsaved_seconds: Mapping[str, float] = frozendict(),
    growing: Iterable[QueueEntry] = (),
    shrinkable: Mapping[str, QueueEntry] = frozendict(),
) -> dict[str, Plan | Unschedulable]:
    """Return a decision for each job by key, in queue order. The caller must reserve each returned Plan.

    Args:
        queue: The waiting jobs. They should have no reservations, which could block other jobs.
        snapshot: The cluster. It is not modified.
        limit: After this many Plans the remaining jobs get no decision, so that the caller can do other work.
        unsaved_seconds: For each running job, the training time that it would lose if preempted.
        growing: Running jobs, with the larger sizes that they request. They get the unreserved capacity,
            and have a decision only if it is a Plan.
        shrinkable: By key, the running jobs that can shrink instead of being preempted, with their sizes.
    """
    queued_jobs = summarize_entries(queue, snapshot)
    admission = _AdmissionPass(snapshot, unsaved_seconds, shrinkable, is_only_job=len(queued_jobs) == 1)
    decisions: dict[str, Plan | Unschedulable] = {}
    admitted_count = 0
    for queued in order_jobs(queued_jobs, admission.shares):
        if admitted_count == limit:
            break
        try:
            decision = queued.summary.failure or admission.decide_admission(queued)
        except Exception as error:  # One job must never stall the queue.
            decision = Unschedulable(f"could not be planned: {error!r}")
        decisions[queued.sort_key.job_key] = decision
        if isinstance(decision, Plan):
            admitted_count += 1
    if len(decisions) == len(queued_jobs):
        for entry in sorted(growing, key=lambda entry: QueueSortKey.from_job(entry.job, entry.priority)):
            if plan := admission.resize_job(entry):
                decisions[entry.job.key] = plan
    return decisions


class _AdmissionPass:
    def __init__(
        self,
        snapshot: Snapshot,
        unsaved_seconds: Mapping[str, float],
        shrinkable: Mapping[str, QueueEntry],
        is_only_job: bool,
    ) -> None:
        self._shrinkable = shrinkable
        self._snapshot = snapshot
        """The cluster, including the admissions and nominations of this pass."""
        self._unsaved_seconds, self._is_only_job = unsaved_seconds, is_only_job
        self.shares = NamespaceShares(_get_cluster_totals(snapshot))
        for key, job in snapshot.jobs.items():
            if job.reservation:
                self.shares.add_demand(_get_namespace(key), job.reservation.demand)
        self._position = self._nomination_count = self._search_count = 0
        self._min_blocked_sizes: dict[Hashable, int] = {}
        """The smallest worker count that higher-ranked jobs are known to block, by worker requirements."""
        self._victims: list[str] = []
        """The keys of the victims selected so far in this pass. Later jobs may use their surplus capacity."""
        self._pending_quota_usage: dict[str, Amounts] = {}
        """The quota usage of the jobs that this pass has admitted or nominated, by namespace."""

    def decide_admission(self, queued: QueuedJob) -> Plan | Unschedulable:
        job = queued.entry.job
        if self._position < MAX_EXACT_POSITION or self._may_fit(queued):
            context = self._create_context(queued, may_use_idle_nodes=self._is_only_job)
            result = plan_largest_size(context, queued.entry.max_worker_count, self._is_within_quota)
            if isinstance(result, Plan):
                self._admit_job(queued.entry, context.pods, result)
            if isinstance(result, Plan) or result.permanent:
                return result
        self._position += 1
        if self._position <= MAX_EXACT_POSITION:
            assert isinstance(result, Unschedulable)
            message = f"{result.message}; {describe_position(self._position)}"
            if self._nomination_count:
                message += "; capacity is reserved for jobs ahead of it"
        else:
            # Free capacity is omitted, because it changes whenever any job starts or ends.
            message = f"needs {pluralize(job.spec.workers, 'worker')}; {describe_position(self._position)}"
        if self._nomination_count < MAX_NOMINATIONS and self._search_count < MAX_NOMINATION_SEARCHES:
            return self._nominate_job(queued, message)
        return Unschedulable(message)

    def resize_job(self, entry: QueueEntry) -> Plan | None:
        """Reserve and return the largest Plan in the size range of a running job, or None if none fits."""
        entry, snapshot = entry.with_min_size(), self._snapshot.without_jobs([entry.job.key])
        pods = JobPods(entry.job, snapshot.objects, entry.hints.pod_spec)
        context = SchedulingContext(pods, snapshot, entry.hints)
        if not (context.workers.can_fit() and self._is_within_quota(context)):
            return None
        plan = plan_largest_size(context, entry.max_worker_count, self._is_within_quota)
        if not isinstance(plan, Plan):
            return None
        self._admit_job(entry, pods, plan)
        return plan

    def _is_within_quota(self, context: SchedulingContext) -> bool:
        """Return whether the ResourceQuotas admit the job's additional workers."""
        status = context.job.status
        added_count = context.worker_count - (
            status.workers if status.can_restart_in_place or status.pod_count else 0
        )
        if added_count <= 0:
            return True
        usage = compute_quota_usage(context.pods, added_count, 0)
        return self._find_exceeded_quota(context, usage, [], ()) is None

    def _may_fit(self, queued: QueuedJob) -> bool:
        """Return False if the job's resource requests exceed the free capacity. This is a fast pre-filter."""
        summary = queued.summary
        assert summary.requirements
        if queued.sort_key.job_key in self._snapshot.jobs:
            return True
        max_slots = self._snapshot.get_capacity(summary.requirements).get_max_slots(summary.scope_level)
        return max_slots >= queued.entry.job.spec.workers

    def _create_context(self, queued: QueuedJob, may_use_idle_nodes: bool) -> SchedulingContext:
        job, hints = queued.entry.job, replace(queued.entry.hints, may_use_idle_nodes=may_use_idle_nodes)
        pods = JobPods(job, self._snapshot.objects, hints.pod_spec)
        return SchedulingContext(pods, self._snapshot.without_jobs([job.key]), hints)

    def _admit_job(self, entry: QueueEntry, pods: JobPods, plan: Plan) -> None:
        reservation = build_reservation(pods, plan, entry.priority)
        self._snapshot = self._snapshot.with_reservation(pods.job.key, reservation)
        self.shares.add_demand(pods.job.namespace, reservation.demand)
        self._add_pending_quota_usage(pods.job.namespace, reservation.quota_usage)

    def _nominate_job(self, queued: QueuedJob, message: str) -> Unschedulable:
        """Reserve the capacity that lower-ranked jobs will release, and preempt them if permitted."""
        job, summary = queued.entry.job, queued.summary
        kind = (
            job.key if summary.has_constraints else (summary.requirements, summary.scope_level, job.namespace)
        )
        if job.spec.workers >= self._min_blocked_sizes.get(kind, job.spec.workers + 1):
            return Unschedulable(message)
        context = self._create_context(queued, may_use_idle_nodes=False)
        terminating = [key for key, state in sorted(context.snapshot.jobs.items()) if state.is_terminating]
        terminating += self._victims
        lower_ranked_jobs = self._list_lower_ranked_jobs(queued, context.snapshot)
        blocking: list[str] = []
        victims: tuple[str, ...] = ()
        if terminating or lower_ranked_jobs:
            self._search_count += 1
            blocking, victims = self._find_blocking_jobs(queued, context, terminating, lower_ranked_jobs)
        if not blocking:
            self._min_blocked_sizes[kind] = job.spec.workers
            return Unschedulable(message)

        plan = plan_in_context(context.with_snapshot(context.snapshot.without_jobs(blocking)))
        if not isinstance(plan, Plan):
            return plan if plan.permanent else Unschedulable(message)
        if victims and (isinstance(plan, UnpinnedPlan) or context.workers.constraints.unmodeled):
            return Unschedulable(
                f"{message}; it preempts no job, since only kube-scheduler can tell if it would then fit"
            )
        quota_usage = compute_quota_usage(context.pods, len(plan.workers), len(plan.servers))
        if quota := self._find_exceeded_quota(context, quota_usage, blocking, victims):
            return Unschedulable(f"{message}; it would exceed {quota}")
        self._snapshot = self._snapshot.with_usage(context.pods.compute_plan_usage(plan))
        self._add_pending_quota_usage(job.namespace, quota_usage)
        self._nomination_count += 1
        self._victims += victims
        if victims:
            return self._preempt_or_shrink_victims(victims, message)
        return Unschedulable(f"{message}; it starts after {pluralize(len(blocking), 'running job')}")

    def _preempt_or_shrink_victims(self, victims: tuple[str, ...], message: str) -> Unschedulable:
        """Shrink each victim that still fits together with the nominated job, and preempt the others."""
        entries = (self._shrinkable[key] for key in victims if key in self._shrinkable)
        plans = {entry.job.key: plan for entry in entries if (plan := self.resize_job(entry))}
        victims = tuple(key for key in victims if key not in plans)
        for action, jobs in (("preempting", victims), ("shrinking", plans)):
            if jobs:
                message += f"; {action} {pluralize(len(jobs), 'job')}"
        return Unschedulable(message, victims=victims, shrunk_plans=frozendict(plans))

    def _list_lower_ranked_jobs(self, queued: QueuedJob, snapshot: Snapshot) -> list[QueueSortKey]:
        """Return the admitted jobs that would follow `queued` in the queue, by priority, share or age."""
        own_key, own_share = queued.sort_key, self.shares.get_share(queued.entry.job.namespace)
        larger_namespaces = {
            name for name in self.shares.usage_by_namespace if self.shares.get_share(name) > own_share
        }
        return [
            sort_key
            for key, job in snapshot.jobs.items()
            if job.reservation and (sort_key := job.reservation.sort_key) and key not in self._victims
            if sort_key > own_key
            or (
                sort_key.negated_priority == own_key.negated_priority
                and _get_namespace(key) in larger_namespaces
            )
        ]

    def _find_blocking_jobs(
        self,
        queued: QueuedJob,
        context: SchedulingContext,
        terminating: list[str],
        lower_ranked_jobs: list[QueueSortKey],
    ) -> tuple[list[str], tuple[str, ...]]:
        """Return the jobs that must end before `queued` fits, and those among them to preempt."""

        def can_fit(snapshot: Snapshot) -> bool:
            candidate_context = context.with_snapshot(snapshot)
            if not candidate_context.workers.can_fit():
                return False
            return not candidate_context.job.spec.sync.requires_servers or isinstance(
                plan_in_context(candidate_context), Plan
            )

        snapshot = context.snapshot
        lower_priority = [
            key for key in lower_ranked_jobs if key.negated_priority > queued.sort_key.negated_priority
        ]
        if queued.entry.may_preempt and lower_priority:
            candidates = sort_preemption_candidates(
                lower_priority, snapshot, self.shares, self._unsaved_seconds
            )
            if blocking := find_blocking_jobs(snapshot, terminating + candidates, can_fit):
                return blocking, tuple(key for key in blocking if key not in terminating)
        # Oldest first, so that jobs that are backfilled later never change which ones the job waits for.
        by_age = [
            key.job_key for key in sorted(lower_ranked_jobs, key=lambda key: (key.creation_time, key.job_key))
        ]
        return find_blocking_jobs(snapshot, terminating + by_age, can_fit), ()

    def _find_exceeded_quota(
        self, context: SchedulingContext, quota_usage: Amounts, blocking: list[str], victims: tuple[str, ...]
    ) -> str | None:
        namespace = context.job.namespace
        reservations = [
            context.snapshot.jobs[key].reservation for key in blocking if _get_namespace(key) == namespace
        ]
        if None in reservations and not victims:
            return None  # The quota still counts terminating pods, whose share of it is not known.
        released = sum_amounts(reservation.quota_usage for reservation in reservations if reservation)
        added = sum_amounts([quota_usage, self._pending_quota_usage.get(namespace, {})])
        return find_exceeded_quota(context.pods, {name: added[name] for name in quota_usage}, released)

    def _add_pending_quota_usage(self, namespace: str, usage: Amounts) -> None:
        self._pending_quota_usage[namespace] = sum_amounts(
            [self._pending_quota_usage.get(namespace, {}), usage]
        )


def _get_cluster_totals(snapshot: Snapshot) -> Amounts:
    empty_cluster, cache = snapshot.empty_cluster or snapshot, snapshot.cache
    if cache.cluster_totals is None or cache.cluster_totals[0] is not empty_cluster:
        cache.cluster_totals = (empty_cluster, compute_cluster_totals(empty_cluster))
    return cache.cluster_totals[1]


def _get_namespace(job_key: str) -> str:
    return job_key.partition("/")[0]
