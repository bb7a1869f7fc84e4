"""The TrainingJob."""

import hashlib
import json
from datetime import datetime
from typing import Annotated, Any, Final, Literal, Self

from pydantic import ConfigDict, Field, StrictBool, StrictInt

from rackline.plan.model import DEFAULT_PORT
from rackline.spec.base import Model, Object
from rackline.spec.labels import KUEUE_QUEUE
from rackline.spec.policies import Delegate, FailurePolicy, NetworkPolicy, Placement
from rackline.spec.rules import Rule, ValidatedModel, build_immutability_rule, is_at_most, is_outside_range
from rackline.spec.status import Status
from rackline.spec.sync import Sync
from rackline.spec.template import PodTemplate

MAX_WORKERS: Final = 10_000
MAX_NAME_LENGTH: Final = 63
"""The length limit of a label value, since the job's name is a label on its pods."""

_GANG_FIELDS = ("processesPerWorker", "template", "sync", "placement", "port", "networkPolicy")
"""The spec fields from which pods are built. The digest depends on this order, so never change it."""
_ADDED_GANG_FIELDS = ("independentWorkers",)
"""Gang fields added later. Each is in the digest only when set, so that stored digests stay valid."""
IMMUTABLE_FIELDS = _GANG_FIELDS + _ADDED_GANG_FIELDS
Count = Annotated[StrictInt, Field(ge=0, le=2**31 - 1)]
SERVER_MANAGED_FIELDS = {
    *("uid", "resourceVersion", "generation", "selfLink", "managedFields"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
}
"""The ObjectMeta fields that only the API server sets."""


class Metadata(Model):
    """The ObjectMeta fields that Rackline reads. Other fields are preserved."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(default="", max_length=MAX_NAME_LENGTH, pattern=r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$")
    namespace: str | None = Field(default=None, max_length=63, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")
    generate_name: str | None = None
    uid: str | None = None
    resource_version: str | None = None
    generation: int | None = None
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class Spec(ValidatedModel):
    """The desired state of the job. Only workers and template are required."""

    workers: StrictInt = Field(ge=1, le=MAX_WORKERS)
    """The number of worker pods. They start together. Changing it resizes a running job."""
    min_workers: StrictInt | None = Field(default=None, ge=1, le=MAX_WORKERS)
    """The job may start or continue with as few workers as this. It then grows when capacity is free, and
    shrinks instead of stopping for a lost node or a job of higher priority."""
    processes_per_worker: StrictInt | None = Field(default=None, ge=1, le=256)
    """Training processes in each pod. Default: the pod's GPUs, or 1 if it has none."""
    independent_workers: StrictBool = False
    """Set this if the worker pods are meant to train separately, as in a hyperparameter sweep. Otherwise a
    job whose processes do not form one process group fails with the reason WorldMismatch."""
    template: PodTemplate
    """An ordinary pod template. The first container trains. Its priorityClassName orders the queue."""
    sync: Sync = Sync()
    placement: Placement = Placement()
    port: StrictInt = Field(default=DEFAULT_PORT, ge=1024, le=65533)
    """The rendezvous port. The job also uses the next two."""
    network_policy: NetworkPolicy = NetworkPolicy()
    suspend: StrictBool = False
    """Stop the pods and release their nodes. Setting it back to false queues the job again."""
    max_restarts: Count = 3
    """The maximum number of counted restarts before the job fails."""
    failure_policy: FailurePolicy = FailurePolicy()
    stall_timeout_seconds: Count = 600
    """Restart the job when a rank has done no work for this long. Compiling, evaluating and saving are
    work. 0 turns the check off."""
    startup_deadline_seconds: Count = 1800
    """The time within which all pods of an attempt must start. 0 disables the deadline."""
    active_deadline_seconds: StrictInt | None = Field(default=None, ge=1, le=2**31 - 1)
    """Fail the job this long after it started. Suspending it resets the clock."""
    ttl_seconds_after_finished: Count | None = None
    """Delete the job this long after it succeeded or failed. Default: keep it."""
    clean_pod_policy: Literal["Running", "All"] = "Running"
    """Which pods are deleted when the job ends. Running retains terminated pods and their logs."""

    rules = (
        Rule(
            "networkPolicy.openPorts cannot include port or the two after it, which have no authentication",
            is_outside_range(("network_policy", "open_ports"), "port", length=3),
        ),
        Rule("minWorkers cannot exceed workers", is_at_most("min_workers", "workers")),
        *map(build_immutability_rule, IMMUTABLE_FIELDS),
    )

    def compute_gang_digest(self, *, is_legacy: bool = False) -> str:
        """Return a digest of the fields that pods are built from, to detect an edit between reconciles.

        `is_legacy` gives the digest that release 0.1.0 stored. It also covers `workers`, and null-valued
        keys, which depend on how the manifest was applied.
        """
        # Without defaults, a field that a later release adds leaves running jobs' digests as they were.
        fields = self.model_dump(mode="json", exclude_defaults=True)
        if not is_legacy:
            fields = _remove_null_keys(fields)
        values: list[Any] = [self.workers] if is_legacy else []
        values += [fields.get(name) for name in _GANG_FIELDS]
        values += [{name: fields[name]} for name in _ADDED_GANG_FIELDS if name in fields]
        text = json.dumps(values, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def has_gang_digest(self, digest: str) -> bool:
        """Return whether the stored `digest` was computed from the current values of the gang fields."""
        return digest == self.compute_gang_digest() or digest == self.compute_gang_digest(is_legacy=True)


def _remove_null_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_null_keys(item) for key, item in value.items() if item is not None}
    return [_remove_null_keys(item) for item in value] if isinstance(value, list) else value


class TrainingJob(Model):
    """A distributed PyTorch job, placed and synchronized to suit the cluster's network."""

    api_version: Literal["rackline.dev/v1alpha1"] = "rackline.dev/v1alpha1"
    kind: Literal["TrainingJob"] = "TrainingJob"
    metadata: Metadata
    spec: Spec
    status: Status = Status()

    @classmethod
    def from_object(cls, stored: Object) -> Self:
        """Load a stored job, ignoring the fields of later releases. Raises ValidationError."""
        known = cls.model_validate(stored, extra="ignore")
        return known.model_copy(update={"metadata": Metadata.model_validate(stored["metadata"])})

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace or "default"

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def has_launcher(self) -> bool:
        """Whether the first container has a command. An image's entrypoint cannot be wrapped."""
        return bool(self.spec.template["spec"]["containers"][0].get("command"))

    @property
    def validation_error(self) -> str | None:
        """A spec error that depends on the template, which CEL rules cannot read."""
        if self.spec.sync.requires_servers and not self.has_launcher:
            return "Parameter servers need the runtime; give the first container a command for it to wrap."
        return None

    @property
    def delegate(self) -> Delegate:
        """The external system that places the pods, or none."""
        if self.status.kueue:  # Also set if Kueue gates the pods of a job that did not ask for it.
            return "kueue"
        if self.spec.placement.delegate != "auto":
            return self.spec.placement.delegate
        pod = self.spec.template["spec"]
        pod_labels = (self.spec.template.get("metadata") or {}).get("labels")
        if KUEUE_QUEUE in self.metadata.labels or (
            isinstance(pod_labels, dict) and KUEUE_QUEUE in pod_labels
        ):
            return "kueue"
        scheduler = pod.get("schedulerName") or "default-scheduler"
        if scheduler == "volcano":
            return "volcano"
        return "scheduler" if scheduler != "default-scheduler" or pod.get("schedulingGates") else "none"

    @property
    def is_delegated(self) -> bool:
        return self.delegate != "none"

    @property
    def is_resizable(self) -> bool:
        """Whether the size can differ from spec.workers: Rackline must place the job and assign its ranks."""
        return self.has_launcher and not self.is_delegated

    @property
    def worker_count(self) -> int:
        """The job's current size or, until it has one, spec.workers."""
        return self.status.workers or self.spec.workers

    @property
    def min_worker_count(self) -> int:
        """The fewest workers with which the job can start."""
        min_workers = self.spec.min_workers
        return min_workers if min_workers and self.is_resizable else self.spec.workers

    def with_worker_range(self, min_count: int, max_count: int) -> Self:
        """Return a copy that the planner places with `min_count` to `max_count` workers."""
        if (min_count, max_count) == (self.min_worker_count, self.spec.workers):
            return self
        spec = self.spec.model_copy(update={"min_workers": min_count, "workers": max_count})
        return self.model_copy(update={"spec": spec})

    def to_manifest(self) -> Object:
        """Return the job ready for creation: without defaults, status or server-managed metadata."""
        manifest = self.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude={"status"})
        manifest["metadata"] = {
            k: v for k, v in manifest["metadata"].items() if k not in SERVER_MANAGED_FIELDS
        }
        return {"apiVersion": self.api_version, "kind": self.kind, **manifest}
