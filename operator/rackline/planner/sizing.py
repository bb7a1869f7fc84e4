"""Selects the size of a job that has `minWorkers`."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from rackline.planner.context import SchedulingContext
from rackline.planner.pods import JobPods

type SizePredicate = Callable[[SchedulingContext], bool]


def with_worker_count(context: SchedulingContext, worker_count: int) -> SchedulingContext:
    """Return the context of the same job with exactly `worker_count` workers."""
    if worker_count == context.worker_count:
        return context
    job = context.job.with_worker_range(worker_count, worker_count)
    return replace(context, pods=JobPods(job, context.snapshot.objects, context.hints.pod_spec))


def find_largest_size(context: SchedulingContext, max_count: int, is_allowed: SizePredicate) -> int:
    """Return the largest allowed worker count that fits, from that of `context` up to `max_count`."""

    def is_too_large(worker_count: int) -> bool:
        resized = with_worker_count(context, worker_count)
        return not (resized.workers.can_fit() and is_allowed(resized))

    larger_counts = range(context.worker_count + 1, max_count + 1)
    return context.worker_count + bisect.bisect_left(larger_counts, True, key=is_too_large)
