"""Names of a job's children. Each is a DNS label, and is never reused by another job or generation."""

import hashlib

from rackline.plan import Plan
from rackline.spec.job import TrainingJob

ENGINE_CONTAINER = "rackline-engine"

_MAX_PREFIX_LENGTH = 32
"""The prefix limit, so that the hash and `-aggregator-9999-999999` fit in 63 characters."""


def get_service_name(job: TrainingJob) -> str:
    """Return the name of the job's Service and NetworkPolicy, which prefixes all its other names."""
    prefix = job.name.replace(".", "-")
    prefix = prefix if prefix[:1].isalpha() else f"j{prefix}"
    digest = hashlib.sha256(f"{job.key}/{job.metadata.uid}".encode()).hexdigest()
    return f"{prefix[:_MAX_PREFIX_LENGTH].rstrip('-')}-{digest[:7]}"


def get_pod_name(job: TrainingJob, role: str, index: int) -> str:
    """Return the name of a pod that is created for the current generation."""
    return f"{get_service_name(job)}-{role}-{index}-{job.status.generation}"


def get_hostname(job: TrainingJob, role: str, index: int) -> str:
    """Return the DNS name of a pod of the current generation, relative to its namespace."""
    return f"{get_pod_name(job, role, index)}.{get_service_name(job)}"


def get_plan_revision(plan: Plan) -> int:
    """Return the number in the name of the ConfigMap of `plan`. Plans of release 0.1.0 have no generation."""
    return max(plan.attempt, plan.generation)


def get_plan_config_map_name(job: TrainingJob, revision: int | None = None) -> str:
    """Return the name of the ConfigMap of the Plan with `revision`, by default the current one."""
    if revision is None:
        revision = max(job.status.attempt, job.status.plan_generation)
    return f"{get_service_name(job)}-plan-{revision}"


def get_history_config_map_name(job: TrainingJob) -> str:
    """Return the name of the History's ConfigMap."""
    return f"{get_service_name(job)}-history"


def get_attempt_token(job: TrainingJob) -> str:
    """Return the token that identifies the job, its current attempt and its spec."""
    return f"{job.metadata.uid}/{job.status.attempt}/{job.spec.compute_gang_digest()}"


def is_attempt_token(job: TrainingJob, token: str) -> bool:
    """Return whether the stored `token` identifies the job, its current attempt and its spec."""
    prefix, _, digest = token.rpartition("/")
    return get_attempt_token(job).startswith(f"{prefix}/") and job.spec.has_gang_digest(digest)
