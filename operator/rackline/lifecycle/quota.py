"""Handles ResourceQuota rejections, so that pods are not created and deleted until the quota has capacity."""

import re

from rackline.lifecycle.phases import get_deadline, to_datetime
from rackline.lifecycle.snapshot import Clock, JobSnapshot
from rackline.spec.quantity import parse_quantity
from rackline.spec.status import FailureCause, Phase, QuotaRejection

_WORKER_REJECTION_PATTERN = re.compile(
    r'-worker-\d+-\d+" is forbidden: exceeded quota: (?P<quota>[^,]+), requested: (?P<requests>\S+), used: '
)
_ACCOUNTING_LAG_SECONDS = 10
"""The time for which a restarting job keeps its nodes and retries, as a quota briefly counts deleted pods."""
_RETRY_INTERVAL_SECONDS = 1
_POD_COUNT_RESOURCE = "count/pods"
"""Unlike `pods` and the compute resources, this quota resource also counts terminated pods."""


def is_quota_rejection(message: str) -> bool:
    """Return whether the API server's error `message` comes from a ResourceQuota."""
    return "exceeded quota: " in message


def parse_quota_rejection(message: str, now: float) -> QuotaRejection | None:
    """Parse the API server's error `message`. Return None unless it comes from a ResourceQuota."""
    if not is_quota_rejection(message):
        return None
    if not (match := _WORKER_REJECTION_PATTERN.search(message)):
        return QuotaRejection(time=to_datetime(now))
    requests = dict(request.split("=", 1) for request in match["requests"].split(",") if "=" in request)
    return QuotaRejection(time=to_datetime(now), quota=match["quota"], requests=requests)


def should_wait_for_accounting(rejection: QuotaRejection, clock: Clock) -> bool:
    """Return whether the quota may still be counting the previous attempt. If so, schedule a retry."""
    if clock.has_reached(get_deadline(rejection.time, _ACCOUNTING_LAG_SECONDS)):
        return False
    clock.add_deadline(clock.now + _RETRY_INTERVAL_SECONDS)
    return True


def is_blocked_by_pod_count(snapshot: JobSnapshot, clock: Clock) -> bool:
    """Return whether a `count/pods` quota persistently blocks a restart, so no pod can be retained."""
    status = snapshot.job.status
    rejection = status.quota_rejection
    if status.phase != Phase.RESTARTING or not rejection or _POD_COUNT_RESOURCE not in rejection.requests:
        return False
    # Half of the wait remains for the quota to account for the deletion.
    return clock.has_reached(get_deadline(rejection.time, _ACCOUNTING_LAG_SECONDS / 2))


def is_quota_exceeded(snapshot: JobSnapshot) -> bool:
    """Return whether the quota that requeued the job still lacks capacity for its minimum worker count."""
    status, worker_count = snapshot.job.status, snapshot.job.min_worker_count
    rejection = status.quota_rejection
    if status.reason != FailureCause.QUOTA_EXCEEDED or not rejection or not rejection.quota:
        return False
    quota_status = snapshot.quota_statuses.get(rejection.quota, {})
    limits, usage = quota_status.get("hard", {}), quota_status.get("used", {})
    return any(
        parse_quantity(usage.get(resource, 0)) + worker_count * parse_quantity(request)
        > parse_quantity(limits[resource])
        for resource, request in rejection.requests.items()
        if resource in limits
    )
