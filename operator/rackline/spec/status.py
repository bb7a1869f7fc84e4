"""The status of a TrainingJob. With the pods and the Plan, it is the operator's entire state."""

from datetime import datetime
from typing import Annotated, Literal, NewType, Self, TypedDict, Unpack

from pydantic import Field, WithJsonSchema

from rackline.spec.base import Model, Object
from rackline.spec.diagnosis import Diagnosis, LevelBandwidth
from rackline.spec.enums import FailureCause, Phase, Reason
from rackline.spec.recovery import Recovery

__all__ = [
    "PRINTER_COLUMNS",
    "Condition",
    "Display",
    "Failure",
    "FailureCause",
    "KueueStatus",
    "LevelSummary",
    "LevelTraffic",
    "Phase",
    "PlanSummary",
    "ProgressSummary",
    "QuotaRejection",
    "Reason",
    "Status",
    "StatusReason",
    "StatusUpdate",
    "WaitingReason",
]

WaitingReason = NewType("WaitingReason", str)
"""Why a pod has not started. Kubelets and container runtimes define these, so the set is open."""
type StatusReason = Reason | FailureCause | WaitingReason

# A stored value loads as an enum member if this release knows it, and as a plain string otherwise.
_PREFER_ENUM = Field(union_mode="left_to_right")
_STRING_SCHEMA = WithJsonSchema({"type": "string"})
_PHASE_SCHEMA = WithJsonSchema({"type": "string", "enum": [phase.value for phase in Phase]})
_StoredPhase = Annotated[Phase | str, _PREFER_ENUM, _PHASE_SCHEMA]
_StoredReason = Annotated[Reason | FailureCause | str, _PREFER_ENUM, _STRING_SCHEMA]
_StoredCause = Annotated[FailureCause | str, _PREFER_ENUM, _STRING_SCHEMA]

PRINTER_COLUMNS: list[Object] = [
    {"name": "Step", "type": "integer", "jsonPath": ".status.progress.step"},
    {"name": "Step-Time", "type": "string", "jsonPath": ".status.progress.display.stepTime"},
    {"name": "Net-Wait", "type": "string", "jsonPath": ".status.progress.display.networkWait"},
    {"name": "Saved", "type": "string", "jsonPath": ".status.progress.display.saved"},
    {"name": "Loss", "type": "string", "jsonPath": ".status.progress.display.loss"},
    {"name": "Strategy", "type": "string", "jsonPath": ".status.plan.strategy", "priority": 1},
    {"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1},
]


class Condition(Model):
    """A standard Kubernetes condition, for `kubectl wait`."""

    type: str
    """Running, Suspended, Succeeded or Failed."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition is true."""
    reason: _StoredReason = ""
    """The CamelCase reason for the last transition."""
    message: str = ""
    """A human-readable description of the last transition."""
    last_transition_time: datetime | None = None
    """When the condition's status last changed."""


class Failure(Model):
    """The root cause of the most recent failure."""

    cause: _StoredCause
    """A CamelCase cause, such as Error, OOMKilled, Stalled, Evicted or NodeLost."""
    message: str
    """A human-readable description of the failure."""
    attempt: int = 0
    """The attempt that failed."""
    generation: int | None = None
    """The rendezvous generation that failed."""
    counted: bool = False
    """Whether the failure counts toward maxRestarts."""
    time: datetime | None = None
    """When the failure was detected."""
    pod: str | None = None
    """The pod that failed first. If it does not restart in place, it is stopped and retained, with its log,
    until a later failure replaces it or the job is deleted."""
    container: str | None = None
    """The container of that pod whose log shows the failure."""
    node: str | None = None
    """The node of that pod."""
    exit_code: int | None = None
    """The exit code of that container."""
    log: str | None = None
    """The log tail, present only in failures that release 0.1.0 recorded. Use `kubectl logs` on the pod."""


class QuotaRejection(Model):
    """A ResourceQuota's rejection of the job's pods. It is cleared when the pods have been created."""

    time: datetime
    """When the quota first rejected the attempt."""
    quota: str | None = None
    """The name of the ResourceQuota, if it rejected a worker pod."""
    requests: dict[str, str] = Field(default_factory=dict)
    """One worker pod's requests for the exhausted resources."""


class KueueStatus(Model):
    """The job's state in Kueue, which admits and places its pods. Suspending the job clears it."""

    workload: str | None = None
    """The name of the Workload and of the pod group. Attempts share it where Kueue allows."""
    topology_label: str | None = None
    """The node label that placement.within names, which is passed as the required topology."""
    deactivated: bool = False
    """Whether the Workload was deactivated or deleted. The job then does not create another."""


class LevelSummary(Model):
    """One network topology level that the job spans."""

    name: str
    """The level's name, such as node, rack or zone."""
    codec: str
    """The codec used on the links out of this level's domains."""
    domains: int
    """The number of this level's domains that contain workers."""


class PlanSummary(Model):
    """The Plan of the latest attempt, with the route that the ranks selected."""

    strategy: str
    """The gradient synchronization strategy."""
    offload: str
    """none, switch or nic."""
    levels: tuple[LevelSummary, ...] = ()
    """The topology levels, narrowest first."""
    reasons: tuple[str, ...] = ()
    """The planner's explanation of its choices."""


class Display(Model):
    """Progress values formatted for `kubectl get`."""

    step_time: str | None = None
    """The step duration, such as 120ms."""
    network_wait: str | None = None
    """The network wait as a percentage, such as 12%."""
    saved: str | None = None
    """The bytes saved by compression, such as 3.2GB."""
    loss: str | None = None
    """The loss, to four significant digits."""


class LevelTraffic(Model):
    """The bytes that the workers sent over one level's links in this attempt."""

    level: str
    """The level's name, such as node, rack or zone."""
    raw_bytes: int
    """The byte count before compression."""
    sent_bytes: int
    """The byte count after compression."""


class ProgressSummary(Model):
    """The workers' latest progress report. It can be a few seconds old."""

    step: int = 0
    """The step that the script reported, or else the number of gradient exchanges."""
    step_seconds: float | None = None
    """The duration of one step, in seconds."""
    network_wait: float | None = None
    """The fraction of a step, from 0 to 1, that even the slowest rank waits for gradients."""
    loss: float | None = None
    """The last loss that the script reported, or that Rackline observed."""
    raw_bytes: int = 0
    """The bytes that the workers sent out of their nodes in this attempt, before compression."""
    sent_bytes: int = 0
    """The same traffic after compression."""
    traffic: tuple[LevelTraffic, ...] = ()
    """rawBytes and sentBytes for each topology level."""
    attached: bool | None = None
    """Whether Rackline synchronizes the gradients. Absent until the first forward pass."""
    reason: str = ""
    """The route that the ranks selected, or why the runtime is not attached."""
    bandwidths: tuple[LevelBandwidth, ...] = ()
    """The bandwidths that the ranks measured, for each level that the job spans."""
    bits_per_value: float | None = None
    """The size of a gradient value on the most compressed level."""
    relative_error: float | None = None
    """The norm of the compression error in one step, relative to the norm of the gradients."""
    speedup: float | None = None
    """The step time with DDP's own all-reduce, divided by stepSeconds."""
    speedup_measured: bool | None = None
    """Whether DDP's own all-reduce was timed in this job. Otherwise its time is predicted."""
    diagnosis: Diagnosis | None = None
    state_message: str | None = None
    """Why the training state is not kept in memory."""
    display: Display = Display()


class StatusUpdate(TypedDict, total=False):
    """The keyword arguments of `Status.replace`."""

    phase: Phase
    reason: StatusReason
    message: str
    restarts: int
    attempt: int
    in_place_restarts: int
    can_restart_in_place: bool
    plan_generation: int
    pod_count: int
    workers: int
    requested_workers: int
    base_workers: int
    recovery: Recovery | None
    conditions: tuple[Condition, ...]
    plan: PlanSummary | None
    progress: ProgressSummary | None
    last_failure: Failure | None
    queued_time: datetime | None
    start_time: datetime | None
    attempt_start_time: datetime | None
    retry_time: datetime | None
    completion_time: datetime | None
    finished_workers: tuple[int, ...]
    backoff_count: int
    unschedulable_count: int
    node_failure_scores: dict[str, int]
    rejection_count: int
    quota_rejection: QuotaRejection | None
    kueue: KueueStatus | None
    offload_disabled: bool
    gang_digest: str
    observed_generation: int | None


class Status(Model):
    """The observed state of the job."""

    phase: _StoredPhase | None = None
    """The job's lifecycle state."""
    reason: _StoredReason = ""
    """The CamelCase reason for the phase."""
    message: str = ""
    """A human-readable explanation of the phase."""
    restarts: int = 0
    """The number of restarts that count toward maxRestarts."""
    attempt: int = 0
    """The index of the current attempt, from 0. It increases whenever all pods are replaced."""
    in_place_restarts: int = 0
    """The number of restarts and resizes that kept the attempt. The generation is this plus attempt."""
    can_restart_in_place: bool = False
    """Whether the operator has reached the launchers of this attempt, and they accept restarts in place."""
    plan_generation: int = 0
    """The generation of the current Plan."""
    workers: int = 0
    """The number of workers that the job has now, which can be fewer than spec.workers."""
    requested_workers: int = 0
    """The value of spec.workers when the current size was selected."""
    base_workers: int = 0
    """The value of spec.workers before any resize. BalancedSampler keeps the global batch of this size."""
    pod_count: int = Field(default=0, alias="pods")
    """The number of pods in the current attempt, or 0 until all of them have been created."""
    conditions: tuple[Condition, ...] = ()
    """The Running, Suspended, Succeeded and Failed conditions."""
    plan: PlanSummary | None = None
    progress: ProgressSummary | None = None
    last_failure: Failure | None = None
    recovery: Recovery | None = None
    queued_time: datetime | None = None
    """When the job last entered the queue."""
    start_time: datetime | None = None
    """When the job first started after creation or resumption. activeDeadlineSeconds counts from here."""
    attempt_start_time: datetime | None = None
    """When the current generation was assigned nodes. startupDeadlineSeconds counts from here."""
    retry_time: datetime | None = None
    """The earliest start time of the next generation."""
    completion_time: datetime | None = None
    """When the job succeeded or failed. ttlSecondsAfterFinished counts from here."""
    finished_workers: tuple[int, ...] = ()
    """The indexes of the workers that have exited with code 0 while others still run."""
    backoff_count: int = Field(default=0, alias="setbacks")
    """The number of consecutive restarts without progress. Each one doubles the restart backoff."""
    unschedulable_count: int = Field(default=0, alias="unschedulable")
    """The number of consecutive attempts whose pods the scheduler did not bind."""
    node_failure_scores: dict[str, int] = Field(default_factory=dict, alias="suspectNodes")
    """A failure score for each node on which this job failed. Nodes that score 2 or more are used only if
    the job fits nowhere else."""
    rejection_count: int = Field(default=0, alias="refusals")
    """The number of attempts whose pods the API server rejected since the job last ran."""
    quota_rejection: QuotaRejection | None = None
    kueue: KueueStatus | None = None
    offload_disabled: bool = Field(default=False, alias="hostsOnly")
    """Whether later attempts omit offloads and automatically added servers, because one of them failed."""
    gang_digest: str = ""
    """A digest of the spec fields from which the latest pods were built."""
    observed_generation: int | None = None
    """The metadata.generation that this status describes."""

    @property
    def finished(self) -> bool:
        """Whether the phase is Succeeded or Failed."""
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def generation(self) -> int:
        """The number of the current rendezvous, from 0. Each restart or resize increments it."""
        return self.attempt + self.in_place_restarts

    def replace(self, **changes: Unpack[StatusUpdate]) -> Self:
        """Return a copy with `changes` applied. Unlike `model_copy`, this is type-checked."""
        return self.model_copy(update=changes)
