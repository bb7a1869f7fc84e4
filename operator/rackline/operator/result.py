"""A finished job's status in a ConfigMap, so that a job restored without its status stays finished.

An annotation would need permission to patch TrainingJobs, which includes their specs.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Self

from rackline.lifecycle import children, names
from rackline.lifecycle.pod import parse_timestamp
from rackline.spec import labels
from rackline.spec.base import Object
from rackline.spec.job import IMMUTABLE_FIELDS, Spec, TrainingJob
from rackline.spec.status import Status

RESULT_CONTENT = "result"
"""The value of the ConfigMap's content label."""
_RESULT_KEY = "result.json"
_MAX_RESTORE_LAG_SECONDS = 60
"""The maximum delay from a job's creation to its result's. Beyond it, the job counts as a new run."""
_OUTCOME_NEUTRAL_FIELDS = ("suspend", "ttlSecondsAfterFinished", "cleanPodPolicy")
"""The spec fields that the digest excludes. A difference in any other field makes a job a new run."""


def compute_spec_digest(spec: Spec) -> str:
    """Return a digest of every field of `spec` that can change the job's outcome."""
    # Without defaults, a field that a later release adds leaves stored digests valid.
    fields = spec.model_dump(mode="json", exclude_defaults=True)
    # The gang digest covers the immutable fields, and ignores the null-valued keys of the template.
    for name in IMMUTABLE_FIELDS + _OUTCOME_NEUTRAL_FIELDS:
        fields.pop(name, None)
    text = json.dumps([spec.compute_gang_digest(), fields], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def build_result_config_map(job: TrainingJob) -> Object:
    """Return the result ConfigMap of the finished `job`."""
    status = job.status.to_object()
    # Release 0.1.0 stored log text, which the readers of ConfigMaps may have no permission to see.
    status.get("lastFailure", {}).pop("log", None)
    result = {"version": 1, "specDigest": compute_spec_digest(job.spec), "status": status}
    name = f"{names.get_service_name(job)}-result"
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": children.build_metadata(job, name, {labels.CONTENT: RESULT_CONTENT}),
        "data": {_RESULT_KEY: json.dumps(result)},
    }


@dataclass(frozen=True)
class JobResult:
    """The content of a result ConfigMap."""

    spec_digest: str
    status: Status
    creation_time: float

    @classmethod
    def from_config_map(cls, config_map: Object) -> Self | None:
        """Parse `config_map`, or return None if it holds no finished status."""
        try:
            result = json.loads(config_map["data"][_RESULT_KEY])
            spec_digest = result["specDigest"]
            status = Status.model_validate(result["status"], extra="ignore")
        except KeyError, TypeError, ValueError:
            return None
        creation_time = parse_timestamp(config_map["metadata"].get("creationTimestamp")) or 0.0
        return cls(spec_digest, status, creation_time) if status.finished else None

    def get_restored_status(self, job: TrainingJob) -> Status | None:
        """Return the status to store on `job`, or None if `job` is not a restored copy that lacks it."""
        job_creation_time = (
            job.metadata.creation_timestamp.timestamp() if job.metadata.creation_timestamp else 0
        )
        if job.status.finished or self.creation_time > job_creation_time + _MAX_RESTORE_LAG_SECONDS:
            return None
        if compute_spec_digest(job.spec) != self.spec_digest:
            return None
        failure = self.status.last_failure
        return self.status.replace(
            # The job may have started before its result was restored.
            attempt=max(self.status.attempt, job.status.attempt),
            # A restored pod has no log, so it must not be retained as the root cause.
            last_failure=failure and failure.model_copy(update={"pod": None}),
            observed_generation=job.metadata.generation,
        )
