"""An immutable view of the cluster, from which the planner derives modified copies for simulation."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from rackline.planner.amounts import Amounts
from rackline.planner.capacity import CapacityCache, DomainCapacity
from rackline.planner.node_state import NodeState
from rackline.planner.objects import ClusterObjects
from rackline.planner.pod_identity import AffinityTerm, PodIdentity
from rackline.planner.pods import PodRequirements
from rackline.planner.selectors import LabelSelector
from rackline.planner.topology import Domain, Topology
from rackline.planner.usage import Usage, merge_usages, sum_usages
from rackline.spec import TrainingJob

# Keys for usage that belongs to no TrainingJob. A job's key is `namespace/name`.
OTHER_PODS = ":other"
TERMINATING_PODS = ":terminating"
ASSUMED_USAGE = ":assumed"

type PlacedPod = tuple[NodeState, PodIdentity]


class QueueSortKey(NamedTuple):
    """Orders jobs by descending priority, and then by age."""

    negated_priority: int
    creation_time: float
    job_key: str

    @classmethod
    def from_job(cls, job: TrainingJob, priority: int) -> QueueSortKey:
        timestamp = job.metadata.creation_timestamp
        return cls(-priority, timestamp.timestamp() if timestamp else float("inf"), job.key)


@dataclass(frozen=True)
class Reservation:
    """The capacity of an admitted job, whether or not its pods exist."""

    usage_by_node: Mapping[str, Usage]
    sort_key: QueueSortKey | None
    """The job's sort key, or None for a delegated job, which the queue neither waits for nor preempts."""
    demand: Amounts
    """The job's total resource requests, for fair sharing."""
    quota_usage: Amounts
    """The job's total quota usage, by ResourceQuota resource name."""


@dataclass(frozen=True)
class JobState:
    node_names: frozenset[str]
    """The nodes on which the job has pods or a reservation."""
    links: frozenset[Domain]
    """The domains whose uplinks carry the job's gradients."""
    reservation: Reservation | None
    is_terminating: bool
    """Whether the job has no reservation and its pods are being deleted."""


@dataclass
class PlanningCache:
    """Memoized results, shared by the snapshots of one topology. No entry can change a decision."""

    capacities: CapacityCache
    sync_seconds: dict[Hashable, float] = field(default_factory=dict)
    """The predicted synchronization times by placement signature. Few distinct signatures occur."""
    queued_jobs: dict[str, Any] = field(default_factory=dict)
    """The `QueuedJob` values of the last admission pass, by job key."""
    cluster_totals: tuple[Snapshot, Amounts] | None = None
    """An empty cluster, and its total of each resource."""


@dataclass(frozen=True)
class Snapshot:
    """An immutable view from `Inventory.take_snapshot`. Later changes to the inventory do not affect it."""

    topology: Topology
    nodes: frozendict[str, NodeState]
    objects: ClusterObjects
    is_simulated: bool
    cache: PlanningCache = field(compare=False, repr=False)
    jobs: frozendict[str, JobState] = frozendict()
    link_job_counts: frozendict[Domain, int] = frozendict()
    """The number of jobs that send gradients over the uplink of each domain."""
    empty_cluster: Snapshot | None = None
    """The same nodes with no pods or reservations. None if this snapshot is that one."""

    def get_capacity(self, requirements: PodRequirements) -> DomainCapacity:
        return self.cache.capacities.get_capacity(self.nodes, requirements)

    def without_jobs(self, job_keys: Iterable[str]) -> Snapshot:
        """Return a snapshot without the pods and reservations of `job_keys`."""
        removed = {key: self.jobs[key] for key in job_keys if key in self.jobs}
        if not removed:
            return self
        states = {}
        for name in {*job.node_names for job in removed.values()}:
            if state := self.nodes.get(name):
                usages = {key: usage for key, usage in state.usage_by_job.items() if key not in removed}
                states[name] = state.with_usages(usages)
        jobs = dict(self.jobs)
        for key in removed:
            del jobs[key]
        link_counts = Counter([*job.links for job in removed.values()])
        remaining = {link: self.link_job_counts[link] - count for link, count in link_counts.items()}
        return replace(
            self,
            nodes=self.nodes | states,
            jobs=frozendict(jobs),
            link_job_counts=self.link_job_counts | remaining,
        )

    def with_usage(self, usage_by_node: Mapping[str, Usage]) -> Snapshot:
        """Return a snapshot in which `usage_by_node` is held for nominated pods, which may never exist."""
        return self.with_pods(
            {
                name: replace(usage, pods=tuple(pod._replace(is_nominated=True) for pod in usage.pods))
                for name, usage in usage_by_node.items()
            }
        )

    def with_pods(self, usage_by_node: Mapping[str, Usage]) -> Snapshot:
        """Return a snapshot in which the pods of `usage_by_node` are placed too."""
        states = {}
        for name, usage in usage_by_node.items():
            usages = self.nodes[name].usage_by_job
            total = sum_usages([usages[ASSUMED_USAGE], usage]) if ASSUMED_USAGE in usages else usage
            states[name] = self.nodes[name].with_usages({**usages, ASSUMED_USAGE: total})
        return replace(self, nodes=self.nodes | states)

    def with_reservation(self, job_key: str, reservation: Reservation) -> Snapshot:
        """Return a snapshot in which the job has `reservation`, as after `Inventory.reserve`."""
        states = {}
        for name, usage in reservation.usage_by_node.items():
            usages = self.nodes[name].usage_by_job
            states[name] = self.nodes[name].with_usages(
                {**usages, job_key: merge_usages(usage, usages.get(job_key))}
            )
        previous = self.jobs.get(job_key) or JobState(frozenset(), frozenset(), None, is_terminating=False)
        node_names = previous.node_names.union(states)
        job = JobState(node_names, self.topology.find_links(node_names), reservation, is_terminating=False)
        link_counts = {link: self.link_job_counts.get(link, 0) + 1 for link in job.links - previous.links}
        return replace(
            self,
            nodes=self.nodes | states,
            jobs=self.jobs | {job_key: job},
            link_job_counts=self.link_job_counts | link_counts,
        )

    def find_pods(self, selector: LabelSelector) -> list[PlacedPod]:
        """Return the existing and reserved pods, of all namespaces, whose labels match `selector`."""
        candidates = self.pods
        for key, operator, values in selector.requirements:
            if operator == "In":
                index = self._get_label_index(key)
                candidates = [*index.get(value, ()) for value in values]
                break
        return [(state, pod) for state, pod in candidates if selector.matches(pod.labels)]

    @cached_property
    def pods(self) -> list[PlacedPod]:
        return [(state, pod) for state in self.nodes.values() for pod in state.total_usage.pods]

    @cached_property
    def anti_affinity_domains(self) -> Mapping[AffinityTerm, set[str]]:
        """For each anti-affinity term of a placed pod, the values of its topology key where such pods are."""
        domains: dict[AffinityTerm, set[str]] = {}
        for state in self.nodes.values():
            for pod in state.total_usage.pods:
                for term in pod.anti_affinity:
                    if (value := state.node.labels.get(term.topology_key)) is not None:
                        domains.setdefault(term, set()).add(value)
        return domains

    @cached_property
    def volume_claim_nodes(self) -> Mapping[tuple[str, str], set[str]]:
        """The nodes that use each PersistentVolumeClaim, by its namespace and name."""
        nodes: dict[tuple[str, str], set[str]] = {}
        for state, pod in self.pods:
            for name in pod.volume_claims:
                nodes.setdefault((pod.namespace, name), set()).add(state.node.name)
        return nodes

    @cached_property
    def _label_indexes(self) -> dict[str, dict[str | None, list[PlacedPod]]]:
        return {}

    def _get_label_index(self, key: str) -> Mapping[str | None, list[PlacedPod]]:
        if key not in self._label_indexes:
            index: dict[str | None, list[PlacedPod]] = {}
            for state, pod in self.pods:
                index.setdefault(pod.labels.get(key), []).append((state, pod))
            self._label_indexes[key] = index
        return self._label_indexes[key]
