"""Indexes pods, reservations and allocated devices by node and by job."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from rackline.planner.amounts import compute_pod_requests
from rackline.planner.constraints import get_pinned_node
from rackline.planner.objects import DeviceClaim
from rackline.planner.pod_identity import PodIdentity
from rackline.planner.snapshot import OTHER_PODS, TERMINATING_PODS, Reservation
from rackline.planner.usage import Usage, get_host_ports, merge_usages, sum_usages
from rackline.spec import Object, labels


@dataclass(frozen=True, slots=True)
class PodUsage:
    node: str
    job_key: str
    """The key of its TrainingJob, TERMINATING_PODS or OTHER_PODS."""
    usage: Usage
    is_deletion_expected: bool
    """Whether the pod is terminating, or is deleted by the operator unless its job has a reservation."""

    @classmethod
    def from_manifest(cls, pod: Object, namespace: str) -> PodUsage | None:
        """Return the usage of `pod`, or None if it has finished or has no bound, pinned or nominated node."""
        metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
        if status.get("phase") in ("Succeeded", "Failed"):
            return None
        job_name = (metadata.get("labels") or {}).get(labels.JOB)
        pinned_node = get_pinned_node(spec) if job_name else None
        if not (node := spec.get("nodeName") or pinned_node or status.get("nominatedNodeName")):
            return None
        identity = PodIdentity.from_pod(namespace, metadata, spec)
        if not (spec.get("nodeName") or pinned_node):
            identity = identity._replace(is_nominated=True)
        if job_name:
            job_key = sys.intern(f"{namespace}/{job_name}")
        else:
            job_key = TERMINATING_PODS if identity.is_terminating else OTHER_PODS
        usage = Usage(compute_pod_requests(spec, status), get_host_ports(spec), (identity,))
        # No controller deletes the pods of a job that was deleted with --cascade=orphan.
        is_managed = bool(pinned_node and metadata.get("ownerReferences"))
        return cls(sys.intern(node), job_key, usage, identity.is_terminating or is_managed)


class Ledger:
    """Tracks usage by node and job. A job's pods are part of its reservation, so the two are never summed."""

    def __init__(self) -> None:
        self.pods: dict[str, PodUsage] = {}
        self.reservations: dict[str, Reservation] = {}
        self.dirty_nodes: set[str] = set()
        """The nodes that have changed since the caller last cleared this set."""
        self.dirty_jobs: set[str] = set()
        self._pod_keys_by_job: dict[str, set[str]] = {}
        self._pod_keys_by_node: dict[str, set[str]] = {}
        self._reserving_jobs_by_node: dict[str, set[str]] = {}
        self._claims_by_node: dict[str, dict[str, DeviceClaim]] = {}

    def set_pod(self, key: str, pod: PodUsage | None) -> bool:
        """Store `pod`, or remove it if None. Return whether the change can affect a queued job."""
        previous = self.pods.get(key)
        if previous == pod:
            return False
        if previous:
            del self.pods[key]
            _remove_from_index(self._pod_keys_by_node, previous.node, key)
            _remove_from_index(self._pod_keys_by_job, previous.job_key, key)
            self._mark_dirty(previous.job_key, [previous.node])
        if pod is None:
            return True
        self.pods[key] = pod
        self._pod_keys_by_node.setdefault(pod.node, set()).add(key)
        if pod.job_key != OTHER_PODS:
            self._pod_keys_by_job.setdefault(pod.job_key, set()).add(key)
        self._mark_dirty(pod.job_key, [pod.node])
        # A new pod can satisfy another's affinity, unless a reservation already included it.
        return previous is not None or pod.job_key not in self.reservations

    def set_reservation(self, job_key: str, reservation: Reservation | None) -> None:
        """Replace the job's reservation, or remove it if `reservation` is None."""
        if self.reservations.get(job_key) == reservation:
            return
        if previous := self.reservations.pop(job_key, None):
            for node in previous.usage_by_node:
                _remove_from_index(self._reserving_jobs_by_node, node, job_key)
            self._mark_dirty(job_key, previous.usage_by_node)
        if reservation:
            self.reservations[job_key] = reservation
            for node in reservation.usage_by_node:
                self._reserving_jobs_by_node.setdefault(node, set()).add(job_key)
            self._mark_dirty(job_key, reservation.usage_by_node)

    def replace_claim(self, key: str, previous: DeviceClaim | None, claim: DeviceClaim | None) -> None:
        """Replace the `previous` version of a ResourceClaim. Either may be None."""
        if previous and (node := previous.node):
            del self._claims_by_node[node][key]
            if not self._claims_by_node[node]:
                del self._claims_by_node[node]
            self.dirty_nodes.add(node)
        if claim and (node := claim.node):
            self._claims_by_node.setdefault(node, {})[key] = claim
            self.dirty_nodes.add(node)

    def get_job_keys(self) -> set[str]:
        return self.reservations.keys() | self._pod_keys_by_job.keys()

    def get_job_nodes(self, job_key: str) -> frozenset[str]:
        """Return the nodes on which the job has pods or a reservation."""
        nodes = {self.pods[key].node for key in self._pod_keys_by_job.get(job_key, ())}
        if reservation := self.reservations.get(job_key):
            nodes.update(reservation.usage_by_node)
        return frozenset(nodes)

    def get_jobs_on_node(self, node: str) -> set[str]:
        job_keys = {self.pods[key].job_key for key in self._pod_keys_by_node.get(node, ())}
        return (job_keys - {OTHER_PODS, TERMINATING_PODS}) | self._reserving_jobs_by_node.get(node, set())

    def is_terminating(self, job_key: str) -> bool:
        """Return whether the job's capacity will become free without preemption."""
        return job_key not in self.reservations and all(
            self.pods[key].is_deletion_expected for key in self._pod_keys_by_job.get(job_key, ())
        )

    def compute_node_usage(self, node: str) -> dict[str, Usage]:
        """Return the usage of `node` by job key."""
        usages: dict[str, list[Usage]] = {}
        for key in self._pod_keys_by_node.get(node, ()):
            usages.setdefault(self.pods[key].job_key, []).append(self.pods[key].usage)
        for key, claim in self._claims_by_node.get(node, {}).items():
            usage = Usage({}, device_ids=claim.allocated_devices or ())
            usages.setdefault(self._get_claim_owner(key, claim), []).append(usage)
        usage_by_job = {job_key: sum_usages(job_usages) for job_key, job_usages in usages.items()}
        for job_key in self._reserving_jobs_by_node.get(node, ()):
            reserved = self.reservations[job_key].usage_by_node[node]
            usage_by_job[job_key] = merge_usages(reserved, usage_by_job.get(job_key))
        return usage_by_job

    def _get_claim_owner(self, key: str, claim: DeviceClaim) -> str:
        if not claim.consumer_pod:
            return OTHER_PODS
        namespace, _, _ = key.partition("/")
        pod = self.pods.get(f"{namespace}/{claim.consumer_pod}")
        # Kubernetes deallocates a claim shortly after its pod has finished or been deleted.
        return pod.job_key if pod else TERMINATING_PODS

    def _mark_dirty(self, job_key: str, nodes: Iterable[str]) -> None:
        self.dirty_nodes.update(nodes)
        if job_key != OTHER_PODS:
            self.dirty_jobs.add(job_key)


def _remove_from_index(index: dict[str, set[str]], key: str, member: str) -> None:
    if members := index.get(key):
        members.discard(member)
        if not members:
            del index[key]
