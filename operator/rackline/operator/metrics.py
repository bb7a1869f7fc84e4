"""Prometheus metrics. The endpoint has no authentication, so no label names a job or a namespace."""

from prometheus_client import Counter, Gauge, Histogram

from rackline.spec.job import TrainingJob
from rackline.spec.status import Phase, Status

JOB_COUNT = Gauge("rackline_jobs", "TrainingJobs by phase. A standby reports 0.", ["phase"])
IS_LEADER = Gauge("rackline_operator_leader", "1 while this replica holds the Lease.")
QUEUE_DEPTH = Gauge("rackline_work_queue_depth", "Jobs waiting for a reconcile.")
QUEUE_WAIT_DURATION = Histogram(
    "rackline_job_queue_wait_seconds",
    "Time from entering the queue to admission.",
    buckets=(1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 24 * 3600),
)
RECONCILE_DURATION = Histogram(
    "rackline_reconcile_duration_seconds",
    "Duration of one reconcile, including its requests.",
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60),
)
RECONCILE_ERRORS = Counter("rackline_reconcile_errors", "Reconciles that failed and will be retried.")
RESTART_COUNT = Counter(
    "rackline_job_restarts", "Restarts, whether or not they count toward maxRestarts.", ["cause"]
)
STEP_DURATION = Histogram(
    "rackline_step_duration_seconds",
    "Step time, sampled once per poll from each job that has advanced.",
    buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120),
)
NETWORK_WAIT_RATIO = Histogram(
    "rackline_network_wait_ratio",
    "Fraction of a step that even the slowest rank waits for the network, sampled with the step time.",
    buckets=(0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9),
)
MEASURED_BANDWIDTH = Histogram(
    "rackline_measured_bandwidth_bytes_per_second",
    "Bandwidth of a level's slowest link as a job's ranks measured it, sampled with the step time.",
    ["level"],
    buckets=[bits / 8 for bits in (1e7, 1e8, 1e9, 2.5e9, 1e10, 2.5e10, 1e11, 4e11)],
)
VALUE_SIZE = Histogram(
    "rackline_gradient_value_size_bytes",
    "Size of a gradient value on the most compressed level, sampled with the step time.",
    buckets=[bits / 8 for bits in (1, 2, 3, 4, 6, 9, 16)],
)
COMPRESSION_ERROR_RATIO = Histogram(
    "rackline_compression_error_ratio",
    "Norm of the compression error relative to the gradients', sampled with the step time.",
    buckets=(0.01, 0.03, 0.06, 0.09, 0.15, 0.25, 0.5),
)
RAW_BYTES = Counter("rackline_gradient_raw_bytes", "Gradient bytes before compression.", ["level"])
SENT_BYTES = Counter("rackline_gradient_sent_bytes", "Gradient bytes after compression.", ["level"])


def record_status_change(job: TrainingJob, new_status: Status, now: float) -> None:
    """Record the restart or admission, if any, between the stored status of `job` and `new_status`."""
    old_status, failure = job.status, new_status.last_failure
    if new_status.generation > old_status.generation and failure and failure != old_status.last_failure:
        RESTART_COUNT.labels(failure.cause).inc()
    if new_status.phase == Phase.STARTING and old_status.phase in (None, Phase.QUEUED):
        queued_time = old_status.queued_time or job.metadata.creation_timestamp
        QUEUE_WAIT_DURATION.observe(max(now - queued_time.timestamp(), 0) if queued_time else 0)
