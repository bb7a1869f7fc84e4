"""Builds the reservation of an admitted job."""

from rackline.plan import Plan
from rackline.planner.fair_share import compute_demand
from rackline.planner.pods import JobPods
from rackline.planner.quotas import compute_quota_usage
from rackline.planner.snapshot import QueueSortKey, Reservation


def build_reservation(pods: JobPods, plan: Plan, priority: int) -> Reservation:
    """Return the reservation for `pods` under `plan` at `priority`."""
    job = pods.job
    return Reservation(
        usage_by_node=pods.compute_plan_usage(plan),
        sort_key=None if job.is_delegated else QueueSortKey.from_job(job, priority),
        demand=compute_demand(pods, len(plan.workers), len(plan.servers)),
        quota_usage=compute_quota_usage(pods, len(plan.workers), len(plan.servers)),
    )
