"""The operator's in-memory view of the cluster. All of it can be rebuilt from the API server."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pydantic import ValidationError

from rackline.kube.reflector import get_object_key
from rackline.lifecycle import Pod, ProgressReport, children, names
from rackline.lifecycle.pod import parse_timestamp
from rackline.operator.dry_run import DryRunResult
from rackline.operator.result import JobResult
from rackline.operator.settings import OperatorSettings
from rackline.operator.work_queue import WorkQueue
from rackline.plan import DocumentError, Plan
from rackline.planner import Inventory, ObjectKind, Unschedulable
from rackline.planner.objects import QUOTA_KIND
from rackline.spec import labels
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob
from rackline.spec.status import Phase, Status

logger = logging.getLogger(__name__)

_USED_ANNOTATION_DOMAINS = ("kueue.x-k8s.io", "volcano.sh")
"""The domains of cached annotations. Others are dropped, since kubectl's contains the whole manifest."""
_JOB_POD_LABELS = frozenset({labels.JOB, labels.JOB_UID, labels.ROLE, labels.INDEX, labels.ATTEMPT})
_DELETED_NODE_TTL_SECONDS = 3600
_DEBOUNCE_SECONDS_PER_POD = 25e-6
"""The batching delay for a large gang's pod events, since reconcile time is linear in the pod count."""
_MIN_DEBOUNCED_POD_COUNT = 100


@dataclass(eq=False, slots=True)
class JobState:
    """One job, and the operator's state for it that is not in its status."""

    job: TrainingJob
    plan: Plan | None = None
    """The Plan that was last stored."""
    stale_plan_revisions: frozenset[int] = frozenset()
    """The revisions of earlier Plans whose ConfigMaps have not been deleted yet."""
    scheduling_result: Plan | Unschedulable | None = None
    dry_run: DryRunResult = field(default_factory=DryRunResult)
    preempted_by: str | None = None
    progress_reports: dict[str, ProgressReport] = field(default_factory=dict)
    shared_children_digest: str = ""
    """The gang digest and size for which the Service, NetworkPolicy and PodGroup are known to exist."""
    status_write_time: float = 0.0
    result_digest: str = ""
    """The spec digest in the job's result ConfigMap. Empty if there is none."""

    @property
    def uid(self) -> str:
        return self.job.metadata.uid or ""


class _PodOwner(NamedTuple):
    job_key: str
    uid: str
    is_orphan: bool = False
    """Whether the pod has no controller, so that only its labels identify the job."""


class ClusterCache:
    """The cluster state, updated by the reflectors' callbacks.

    The callbacks add affected jobs to `queue` and call `on_capacity_change`.
    """

    def __init__(
        self, settings: OperatorSettings, queue: WorkQueue, on_capacity_change: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._queue = queue
        self._on_capacity_change = on_capacity_change
        self.inventory = Inventory(settings.topology)
        self.jobs: dict[str, JobState] = {}
        self.invalid_jobs: dict[str, tuple[Object, str]] = {}
        """The metadata and validation error of new jobs that the CRD accepts and the models reject."""
        self.node_loss_times: dict[str, float] = {}
        self.quota_statuses: defaultdict[str, dict[str, Object]] = defaultdict(dict)
        """ResourceQuota statuses by namespace, then by name."""
        self._pods: dict[str, dict[str, Pod]] = {}
        """The jobs' pods by job key, then by pod key."""
        self._pod_owners: dict[str, _PodOwner] = {}
        self._orphaned_results: dict[str, dict[str, JobResult]] = {}
        """Results with no owner reference, by job key, then by ConfigMap key."""
        self.may_have_orphans = asyncio.Event()
        """Set by any event that indicates a restore from a backup."""
        self._priority_classes: dict[str, Object] = {}

    def set_job(self, body: Object) -> None:
        """Add or update a TrainingJob, and reset the state that its changes invalidate."""
        key = get_object_key(body)
        metadata = _strip_metadata(body["metadata"])
        self._queue.add(key)
        state = self.jobs.get(key)
        if state and state.uid != metadata["uid"]:
            self.remove_job(key)
            state = None
        try:
            job = TrainingJob.from_object({**body, "metadata": metadata})
        except ValidationError as error:
            first_error = error.errors()[0]
            message = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
            logger.warning("TrainingJob %s is invalid: %s", key, message)
            if not body.get("status", {}).get("phase"):
                self.invalid_jobs[key] = (metadata, message)
            return
        if state is None:
            self.jobs[key] = JobState(job)
            if key in self._orphaned_results or self.has_orphaned_pods(key):
                self.may_have_orphans.set()
            return
        is_edited = job.metadata.generation != state.job.metadata.generation
        if is_edited or job.status.last_failure != state.job.status.last_failure:
            self._cancel_resize(state)
        if is_edited:
            state.scheduling_result, state.dry_run = None, DryRunResult()
        if job.status.attempt != state.job.status.attempt:
            state.scheduling_result = state.preempted_by = None
            state.progress_reports = {}
        state.job = job

    def _cancel_resize(self, state: JobState) -> None:
        """Discard a running job's Plan of another size, which may be unrequested or use a failed node."""
        if state.plan and state.scheduling_result and state.job.status.phase == Phase.RUNNING:
            state.scheduling_result = None
            priority, _ = self.get_priority(state.job)
            self.inventory.reserve(state.job, state.plan, priority, state.dry_run.pod_spec)
            self._on_capacity_change()

    def remove_job(self, key: str) -> None:
        """Remove a TrainingJob and release its reservation."""
        self.jobs.pop(key, None)
        self.invalid_jobs.pop(key, None)
        self.inventory.release(key)
        self._on_capacity_change()
        self._queue.add(key)

    def add_plan(self, config_map: Object) -> None:
        """Load a Plan ConfigMap. The latest Plan is kept, and the others are marked as stale."""
        key, uid = children.get_owner(config_map) or ("", "")
        if not (state := self.jobs.get(key)) or state.uid != uid:
            return
        try:
            plans = [children.read_plan(config_map), *filter(None, [state.plan])]
        except DocumentError as error:
            logger.warning("Skipping the Plan in %s: %s", get_object_key(config_map), error)
            return
        state.plan = max(reversed(plans), key=names.get_plan_revision)
        revisions = set(map(names.get_plan_revision, plans))
        state.stale_plan_revisions |= revisions - {max(revisions)}

    def set_result(self, config_map: Object) -> None:
        """Add a result ConfigMap. One with no owner may belong to a restored job of the same name."""
        metadata = config_map["metadata"]
        job_key = f"{metadata['namespace']}/{metadata['labels'].get(labels.JOB)}"
        if not (result := JobResult.from_config_map(config_map)):
            return
        state = self.jobs.get(job_key)
        if state and state.uid == metadata["labels"].get(labels.JOB_UID):
            state.result_digest = result.spec_digest
        if not metadata.get("ownerReferences"):
            self._orphaned_results.setdefault(job_key, {})[get_object_key(config_map)] = result
            self._queue.add(job_key)
            self.may_have_orphans.set()

    def remove_result(self, key: str) -> None:
        """Remove a result ConfigMap."""
        for job_key, results in self._orphaned_results.items():
            if results.pop(key, None):
                if not results:
                    del self._orphaned_results[job_key]
                return

    def get_restored_status(self, job: TrainingJob) -> Status | None:
        """Return the final status of `job` if it was restored without it, or else None."""
        results = self._orphaned_results.get(job.key, {}).values()
        return next(filter(None, (result.get_restored_status(job) for result in results)), None)

    def get_pods(self, state: JobState) -> list[Pod]:
        """Return the job's pods of all attempts.

        Pods of an earlier job of the same name, deleted or restored from a backup, may still be writing a
        checkpoint, so they get attempt -1. Pods that were orphaned from this job are excluded.
        """
        uid, pods = state.uid, []
        for key, pod in self._pods.get(state.job.key, {}).items():
            owner = self._pod_owners[key]
            if owner.uid != uid:
                pods.append(replace(pod, attempt=-1))
            elif not owner.is_orphan:
                pods.append(pod)
        return pods

    def get_pods_by_job_key(self, job_key: str) -> Collection[Pod]:
        """Return the pods of every job that has had the key `job_key`, including deleted jobs."""
        return self._pods.get(job_key, {}).values()

    def has_orphaned_pods(self, job_key: str) -> bool:
        """Return whether a pod with no controller is labeled with the name of the job `job_key`."""
        return any(self._pod_owners[key].is_orphan for key in self._pods.get(job_key, ()))

    def set_pod(self, body: Object) -> None:
        """Add or update any pod: its resource usage and, if a job owns it, its state."""
        if self.inventory.set_pod(body):
            self._on_capacity_change()
        key = get_object_key(body)
        owner = _find_pod_owner(body)
        if owner != self._pod_owners.get(key):
            self._remove_job_pod(key)
            if owner and owner.is_orphan:
                self.may_have_orphans.set()
        if not owner:
            return
        pod = Pod.from_manifest(body, time.time())
        self._pod_owners[key] = owner
        job_key = owner.job_key
        job_pods = self._pods.setdefault(job_key, {})
        old_pod = job_pods.get(key)
        if old_pod and old_pod.container_exit:
            pod = replace(pod, container_exit=old_pod.container_exit)
        if pod != old_pod:
            job_pods[key] = pod
            self._enqueue_pod_owner(job_key)

    def remove_pod(self, key: str) -> None:
        """Remove a pod."""
        if self.inventory.remove_pod(*key.split("/")):
            self._on_capacity_change()
        self._remove_job_pod(key)

    def _remove_job_pod(self, key: str) -> None:
        if owner := self._pod_owners.pop(key, None):
            job_key = owner.job_key
            if owner.is_orphan:
                self.may_have_orphans.set()
            del self._pods[job_key][key]
            if not self._pods[job_key]:
                del self._pods[job_key]
            self._enqueue_pod_owner(job_key)

    def _enqueue_pod_owner(self, job_key: str) -> None:
        pod_count = len(self._pods.get(job_key, ()))
        if pod_count < _MIN_DEBOUNCED_POD_COUNT:
            self._queue.add(job_key)
        else:
            self._queue.add_debounced(job_key, pod_count * _DEBOUNCE_SECONDS_PER_POD)

    def set_node(self, body: Object) -> None:
        """Add or update a node. If it is not Ready, record the time from which it counts as lost."""
        name, conditions = body["metadata"]["name"], body["status"].get("conditions", ())
        ready = next((condition for condition in conditions if condition["type"] == "Ready"), None)
        if ready is None or ready["status"] == "True":
            self.node_loss_times.pop(name, None)
        elif name not in self.node_loss_times:
            transition_time = parse_timestamp(ready.get("lastTransitionTime")) or time.time()
            self._mark_node_lost(name, transition_time + self._settings.node_loss_seconds)
        if self.inventory.set_node(body):
            self._on_capacity_change()

    def remove_node(self, name: str) -> None:
        """Remove a node, which counts as lost immediately."""
        self.inventory.remove_node(name)
        now = time.time()
        for node_name, loss_time in list(self.node_loss_times.items()):
            if node_name not in self.inventory.nodes and loss_time < now - _DELETED_NODE_TTL_SECONDS:
                del self.node_loss_times[node_name]
        self._mark_node_lost(name, now)
        self._on_capacity_change()

    def _mark_node_lost(self, name: str, loss_time: float) -> None:
        self.node_loss_times[name] = loss_time
        for key in self.inventory.get_jobs_on_node(name):
            self._queue.add(key)

    def set_quota(self, body: Object) -> None:
        """Add or update a ResourceQuota."""
        metadata = body["metadata"]
        self.quota_statuses[metadata["namespace"]][metadata["name"]] = body.get("status", {})
        self._enqueue_jobs_over_quota(metadata["namespace"])
        self.set_object(QUOTA_KIND, body)

    def remove_quota(self, key: str) -> None:
        """Remove a ResourceQuota."""
        namespace, name = key.split("/")
        del self.quota_statuses[namespace][name]
        self._enqueue_jobs_over_quota(namespace)
        self.remove_object(QUOTA_KIND, key)

    def _enqueue_jobs_over_quota(self, namespace: str) -> None:
        for key, state in self.jobs.items():
            if state.job.status.quota_rejection and state.job.namespace == namespace:
                self._queue.add(key)

    def set_object(self, kind: ObjectKind, body: Object) -> None:
        """Add or update an object that affects scheduling, such as a volume or a device."""
        if self.inventory.set_object(kind, body):
            self._on_capacity_change()

    def remove_object(self, kind: ObjectKind, key: str) -> None:
        """Remove an object that affects scheduling."""
        if self.inventory.remove_object(kind, key):
            self._on_capacity_change()

    def mark_synced(self, kind: ObjectKind) -> None:
        """Record that all objects of `kind` have been listed."""
        if self.inventory.mark_synced(kind):
            self._on_capacity_change()

    def set_priority_class(self, body: Object) -> None:
        """Add or update a PriorityClass."""
        self._priority_classes[body["metadata"]["name"]] = body
        self._on_capacity_change()

    def remove_priority_class(self, name: str) -> None:
        """Remove a PriorityClass."""
        del self._priority_classes[name]

    def get_priority(self, job: TrainingJob) -> tuple[int, bool]:
        """Return the priority value of `job`, and whether its PriorityClass allows preemption."""
        if name := job.spec.template["spec"].get("priorityClassName"):
            priority_class = self._priority_classes.get(str(name), {})
        else:
            defaults = (body for body in self._priority_classes.values() if body.get("globalDefault"))
            priority_class = next(defaults, {})
        return priority_class.get("value", 0), priority_class.get("preemptionPolicy") != "Never"


def _strip_metadata(metadata: Object) -> Object:
    annotations = {
        key: value
        for key, value in metadata.get("annotations", {}).items()
        if key.partition("/")[0].endswith(_USED_ANNOTATION_DOMAINS)
    }
    return {name: value for name, value in metadata.items() if name != "managedFields"} | {
        "annotations": annotations
    }


def _find_pod_owner(pod: Object) -> _PodOwner | None:
    if owner := children.get_owner(pod):
        return _PodOwner(*owner)
    metadata = pod["metadata"]
    pod_labels = metadata.get("labels", {})
    if metadata.get("ownerReferences") or not pod_labels.keys() >= _JOB_POD_LABELS:
        return None
    job_key = f"{metadata['namespace']}/{pod_labels[labels.JOB]}"
    return _PodOwner(job_key, pod_labels[labels.JOB_UID], is_orphan=True)
