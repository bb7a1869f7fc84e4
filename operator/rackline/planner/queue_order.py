"""The entries of the queue, and their order: by priority, then by fair share, then by age."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from rackline.planner.amounts import Amounts
from rackline.planner.fair_share import NamespaceShares, compute_demand
from rackline.planner.outcomes import Hints, Unschedulable
from rackline.planner.planning import NO_HINTS, create_context
from rackline.planner.pods import PodRequirements
from rackline.planner.snapshot import QueueSortKey, Snapshot
from rackline.spec import TrainingJob

MAX_EXACT_POSITION = 10
_POSITION_RANGE_ENDS = (MAX_EXACT_POSITION, 20, 50, 100, 200, 500, 1000)


@dataclass(frozen=True)
class QueueEntry:
    job: TrainingJob
    priority: int = 0
    may_preempt: bool = True
    hints: Hints = NO_HINTS
    max_worker_count: int = 0
    """The upper bound of the job's worker count at admission. Set by `with_min_size`."""

    def with_min_size(self) -> QueueEntry:
        """Return a copy with the job's minimum worker count, which queueing and preemption use."""
        min_count, max_count = self.job.min_worker_count, self.job.spec.workers
        if min_count == max_count:
            return self
        return replace(self, job=self.job.with_worker_range(min_count, min_count), max_worker_count=max_count)


@dataclass(frozen=True)
class JobSummary:
    """A job's demand and feasibility in the empty cluster. It is cached between admission passes."""

    failure: Unschedulable | None
    """The failure if the job is invalid or does not fit in the empty cluster, otherwise None."""
    demand: Amounts
    requirements: PodRequirements | None = None
    """A worker's requirements without filters, or None if `failure` is set."""
    scope_level: int = 0
    has_constraints: bool = False
    """Whether feasibility depends on more than `requirements`, `scope_level` and the worker count."""


@dataclass(frozen=True, slots=True)
class QueuedJob:
    entry: QueueEntry
    sort_key: QueueSortKey
    summary: JobSummary
    empty_cluster: Snapshot


def summarize_entries(entries: Iterable[QueueEntry], snapshot: Snapshot) -> list[QueuedJob]:
    """Return `entries` with their summaries, reusing those of the previous pass that are still valid."""
    empty_cluster, cached_jobs = snapshot.empty_cluster or snapshot, snapshot.cache.queued_jobs
    queued_jobs = []
    for entry in map(QueueEntry.with_min_size, entries):
        sort_key = QueueSortKey.from_job(entry.job, entry.priority)
        cached: QueuedJob | None = cached_jobs.get(sort_key.job_key)
        if cached and cached.empty_cluster is empty_cluster and _has_same_spec(cached.entry, entry):
            summary = cached.summary
        else:
            summary = _summarize_job(entry, empty_cluster)
        queued_jobs.append(QueuedJob(entry, sort_key, summary, empty_cluster))
    snapshot.cache.queued_jobs = {queued.sort_key.job_key: queued for queued in queued_jobs}
    return queued_jobs


def order_jobs(queued_jobs: Iterable[QueuedJob], shares: NamespaceShares) -> Iterator[QueuedJob]:
    """Yield the jobs in queue order.

    Within a priority, the namespace with the lowest share is selected, and yields its oldest job. That job's
    demand then counts toward the share, so that namespaces alternate.
    """
    shares = shares.copy()
    by_age = sorted(queued_jobs, key=lambda queued: queued.sort_key)
    for _, same_priority in groupby(by_age, key=lambda queued: queued.sort_key.negated_priority):
        queues: dict[str, deque[QueuedJob]] = {}
        for queued in same_priority:
            queues.setdefault(queued.entry.job.namespace, deque()).append(queued)
        heap = sorted((shares.get_share(name), queue[0].sort_key, name) for name, queue in queues.items())
        while heap:
            _, _, namespace = heapq.heappop(heap)
            queue = queues[namespace]
            queued = queue.popleft()
            yield queued
            shares.add_demand(namespace, queued.summary.demand)
            if queue:
                heapq.heappush(heap, (shares.get_share(namespace), queue[0].sort_key, namespace))


def describe_position(position: int) -> str:
    """Return a phrase for a 1-based queue position.

    Beyond MAX_EXACT_POSITION it gives a range, so that one job entering or leaving the queue changes the
    status of a bounded number of jobs.
    """
    if position <= MAX_EXACT_POSITION:
        return f"position {position} in the queue"
    start = max(end for end in _POSITION_RANGE_ENDS if end < position) + 1
    end = min((end for end in _POSITION_RANGE_ENDS if end >= position), default=None)
    return f"position {start} to {end} in the queue" if end else f"position {start} or later in the queue"


def _has_same_spec(first: QueueEntry, second: QueueEntry) -> bool:
    is_same_job = first.job is second.job or (
        first.job.spec == second.job.spec and first.job.status.attempt == second.job.status.attempt
    )
    return is_same_job and (
        first.hints.pod_spec is second.hints.pod_spec or first.hints.pod_spec == second.hints.pod_spec
    )


def _summarize_job(entry: QueueEntry, empty_cluster: Snapshot) -> JobSummary:
    job = entry.job
    try:
        context = create_context(job, empty_cluster, entry.hints)
        if isinstance(context, Unschedulable):
            return JobSummary(context, {})
        workers = context.workers
        if not workers.can_fit():
            failure = Unschedulable(context.describe_shortage())
            if empty_cluster.nodes and not workers.constraints.error:
                failure = replace(
                    failure, message=f"{failure.message}; it would not fit even in an empty cluster"
                )
            return JobSummary(failure, {})
        demand = compute_demand(context.pods, job.spec.workers, job.spec.sync.servers or 0)
    except Exception as error:  # One job must never stall the queue.
        return JobSummary(Unschedulable(f"could not be planned: {error!r}"), {})
    has_constraints = job.spec.sync.requires_servers or bool(
        workers.template.identity.volume_claims
        or any(map(context.pods.spec.get, ("affinity", "topologySpreadConstraints")))
    )
    return JobSummary(None, demand, workers.template.requirements, context.scope_level, has_constraints)
