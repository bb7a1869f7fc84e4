"""The response models of the REST API, shared by the server and the client."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field

from rackline.lifecycle.history import RecoveryMark
from rackline.lifecycle.pod import get_main_container_name
from rackline.plan import Plan
from rackline.plan.progress import Sample
from rackline.spec import labels
from rackline.spec.base import Model, Object
from rackline.spec.job import Metadata
from rackline.spec.status import Status

NAME_PATTERN = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"
_SUMMARY_STATUS_FIELDS = (
    "reason",
    "message",
    "restarts",
    "attempt",
    "plan",
    "progress",
    "startTime",
    "completionTime",
)


class Problem(Model):
    """The body of every error response."""

    code: int
    """The HTTP status code."""
    reason: str
    """The status as one word, such as Forbidden."""
    message: str


class Identity(Model):
    """The authenticated caller, and the kind of server."""

    user: str
    namespace: str | None = None
    """The caller's default namespace, if it has one."""
    local: bool = False
    """Whether the server shows one `rackline run`, and therefore cannot create jobs."""


class SpecSummary(Model):
    workers: int
    suspend: bool = False


class JobSummary(Model):
    """A TrainingJob without its template, annotations, conditions, plan reasons and last failure."""

    metadata: Metadata
    spec: SpecSummary
    status: Status = Status()


def get_phase(job: Object) -> str:
    """Return the job's phase. A job that the operator has not reconciled yet is Queued."""
    return str(job.get("status", {}).get("phase") or "Queued")


def summarize_job(job: Object) -> Object:
    """Return a `JobSummary` as plain JSON. The cache calls this for every change, so it skips validation."""
    status = _select_fields(job.get("status", {}), *_SUMMARY_STATUS_FIELDS)
    if "plan" in status:
        status["plan"] = _omit_fields(status["plan"], "reasons")
    return {
        "metadata": _select_fields(
            job["metadata"], "namespace", "name", "uid", "labels", "creationTimestamp"
        ),
        "spec": _select_fields(job["spec"], "workers", "suspend"),
        "status": status | {"phase": get_phase(job)},
    }


def remove_managed_fields(job: Object) -> Object:
    """Return a shallow copy of `job` without `metadata.managedFields`."""
    return job | {"metadata": _omit_fields(job["metadata"], "managedFields")}


def _select_fields(fields: Object, *names: str) -> Object:
    return {name: fields[name] for name in names if name in fields}


def _omit_fields(fields: Object, *names: str) -> Object:
    return {name: value for name, value in fields.items() if name not in names}


class JobList(Model):
    items: tuple[JobSummary, ...]
    """The jobs, newest first."""
    continue_: str | None = Field(default=None, alias="continue")
    """The token for the next page, or null on the last page."""
    counts: dict[str, int]
    """Job counts by phase in the namespace, or in all namespaces, regardless of the filters."""
    match_counts: dict[str, int] = Field(default_factory=dict)
    """Counts by phase of the jobs that match `search` and `labelSelector`."""


class NamespaceList(Model):
    job_counts: dict[str, int]
    """The number of jobs in each namespace that has any."""


class JobChange(Model):
    type: Literal["CONNECTED", "CHANGED", "DELETED"]
    """CONNECTED is the first event and has no job. A list request sent after it misses no change."""
    job: JobSummary | None = None


class PodSummary(Model):
    name: str
    role: str
    index: int
    attempt: int
    generation: int = 0
    """The rendezvous generation for which the pod was created. A replacement has a higher one."""
    node: str | None = None
    phase: str
    """The Kubernetes phase, or Terminating."""
    reason: str = ""
    """Why it is waiting or has failed, such as ImagePullBackOff or OOMKilled."""
    message: str = ""
    container: str
    """The main container. In a worker, that is the trainer."""

    @classmethod
    def from_pod(cls, pod: Object) -> Self:
        """Summarize a Kubernetes Pod."""
        metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
        pod_labels, problem = metadata.get("labels", {}), _find_failure_state(status)
        index, attempt, generation = (
            pod_labels.get(label, "") for label in (labels.INDEX, labels.ATTEMPT, labels.GENERATION)
        )
        return cls(
            name=metadata["name"],
            role=pod_labels.get(labels.ROLE, "worker"),
            index=int(index) if index.isdecimal() else 0,
            attempt=int(attempt) if attempt.isdecimal() else 0,
            generation=int(generation) if generation.isdecimal() else 0,
            node=spec.get("nodeName"),
            phase="Terminating" if "deletionTimestamp" in metadata else status.get("phase", "Pending"),
            reason=problem.get("reason", ""),
            message=problem.get("message", "")[:500],
            container=get_main_container_name(pod),
        )

    @property
    def sort_key(self) -> tuple[int, bool, str, int, int]:
        """Orders the latest attempt first, its workers before its other roles, and replacements first."""
        return -self.attempt, self.role != "worker", self.role, self.index, -self.generation


def _find_failure_state(status: Object) -> Object:
    """Return the reason and message of the pod's waiting or failed state, or `{}`."""
    if status.get("reason"):
        return status
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        state: dict[str, Object] = container.get("state", {})
        if "waiting" in state:
            return state["waiting"]
        # The termination message is omitted: it can hold log lines, which require pods/log.
        if exit_code := state.get("terminated", {}).get("exitCode"):
            return {"reason": state["terminated"].get("reason", "Error"), "message": f"exit code {exit_code}"}
    conditions: list[Object] = status.get("conditions", [])
    for condition in conditions:
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            return condition
    return {}


class PodList(Model):
    items: tuple[PodSummary, ...]


class EventSummary(Model):
    time: datetime
    type: str
    """Normal or Warning."""
    reason: str
    message: str
    count: int = 1

    @classmethod
    def from_event(cls, event: Object) -> Self:
        """Summarize a Kubernetes Event."""
        return cls(
            time=event.get("lastTimestamp")
            or event.get("eventTime")
            or event["metadata"]["creationTimestamp"],
            type=event.get("type") or "Normal",
            reason=event.get("reason", ""),
            message=event.get("message", ""),
            count=event.get("count") or 1,
        )


class EventList(Model):
    items: tuple[EventSummary, ...]
    """The events, oldest first."""


class ProgressHistory(Model):
    samples: tuple[Sample, ...]
    """The samples of all attempts, oldest first, downsampled to a bounded count."""
    recoveries: tuple[RecoveryMark, ...] = ()
    """The most recent restarts and resizes, oldest first."""


class JobPlan(Model):
    plan: Plan | None
    """The job's Plan, or null while it is not placed."""


class PlanPreview(JobPlan):
    message: str = ""
    """Why the job does not fit now, if it does not."""
    warnings: tuple[str, ...] = ()


class NodeSummary(Model):
    name: str
    domains: dict[str, str]
    """The node's domain at each level, such as rack or zone."""
    bandwidths: dict[str, float]
    """The bandwidth in bit/s out of its domain at each level, where known."""
    allocatable: dict[str, float]
    """The allocatable amounts by resource, in cores, bytes or devices."""
    free: dict[str, float] | None
    """The free amounts by resource, or null if the caller may not list pods in all namespaces."""
    usable: bool
    jobs: tuple[str, ...]
    """The TrainingJobs that have pods on the node, as namespace/name."""
    other_pods: tuple[str, ...] = ()
    """Up to five pods on the node that belong to no TrainingJob, as namespace/name, largest request first."""
    other_pod_count: int = 0
    """The total number of such pods."""
    warnings: tuple[str, ...]


class Topology(Model):
    nodes: tuple[NodeSummary, ...]
    warnings: tuple[str, ...] = ()
