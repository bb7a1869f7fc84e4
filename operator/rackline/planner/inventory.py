"""The planner's cache of the cluster. Its owner updates it one object at a time, and takes snapshots."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from rackline.plan import Plan
from rackline.planner.amounts import Amounts
from rackline.planner.capacity import CapacityCache
from rackline.planner.devices import NO_DEVICES
from rackline.planner.ledger import Ledger, PodUsage
from rackline.planner.node_state import NodeState
from rackline.planner.nodes import Node, parse_node
from rackline.planner.object_store import ObjectStore
from rackline.planner.objects import (
    DEVICE_CLAIM_KIND,
    DEVICE_KINDS,
    DISRUPTION_BUDGET_KIND,
    OBJECT_KINDS,
    QUOTA_KIND,
    RESOURCE_SLICE_KIND,
    VOLUME_KINDS,
    ObjectKind,
)
from rackline.planner.pods import JobPods
from rackline.planner.reservations import build_reservation
from rackline.planner.settings import TopologySettings
from rackline.planner.snapshot import TERMINATING_PODS, JobState, PlanningCache, Snapshot
from rackline.planner.topology import Domain, Topology
from rackline.spec import Object, TrainingJob

_KINDS_BY_NAME = {kind.name: kind for kind in OBJECT_KINDS}


@dataclass(frozen=True)
class NodeView:
    """The REST API's representation of one node."""

    name: str
    domains: dict[str, str]
    """The node's domain names by level, narrowest first."""
    bandwidths: dict[str, float]
    """Bit/s by level, where known."""
    allocatable: Amounts
    free: Amounts
    usable: bool
    jobs: tuple[str, ...]
    warnings: tuple[str, ...]


class Inventory:
    """A mutable cache of the cluster's nodes, pods and reservations.

    Not thread-safe. The `set_` and `remove_` methods return whether a change can affect a queued job.
    """

    def __init__(self, settings: TopologySettings | None = None, *, is_simulated: bool = False) -> None:
        self.settings = settings or TopologySettings()
        self.nodes: dict[str, Node] = {}
        self._is_simulated = is_simulated
        self._ledger = Ledger()
        self._store = ObjectStore()
        self._topology: Topology | None = None
        self._changed_nodes: set[str] = set()
        """The names of the nodes whose Node object or devices changed since the last snapshot."""
        self._is_empty_cluster_stale = True
        self._snapshot: Snapshot | None = None
        self._job_states: dict[str, JobState] = {}
        self._link_job_counts: Counter[Domain] = Counter()

    @classmethod
    def from_objects(cls, manifests: Iterable[Object], settings: TopologySettings | None = None) -> Self:
        """Build an inventory from Nodes, Pods and objects of OBJECT_KINDS. Other kinds are skipped."""
        inventory = cls(settings)
        for manifest in manifests:
            inventory.add_manifest(manifest)
        # A dump does not list empty kinds, so one kind's presence marks its whole group as synced.
        for kinds in (VOLUME_KINDS, DEVICE_KINDS):
            if not inventory._store.synced_kinds.isdisjoint(kinds):
                for kind in kinds:
                    inventory.mark_synced(kind)
        inventory.take_snapshot()
        return inventory

    @classmethod
    def create_local(cls, pod_count: int = 256) -> Self:
        """Model one machine as `pod_count` simulated nodes of one pod each, so that every route can run."""
        inventory = cls(is_simulated=True)
        for index in range(pod_count):
            inventory.set_node(
                {"metadata": {"name": f"local-{index}"}, "status": {"allocatable": {"pods": 1}}}
            )
        return inventory

    def copy_nodes_and_pods(self) -> Inventory:
        """Return an independent inventory with the same nodes and pods, and no other objects."""
        inventory = Inventory(self.settings, is_simulated=self._is_simulated)
        inventory.nodes, inventory._topology = dict(self.nodes), self.topology
        for key, pod in self._ledger.pods.items():
            inventory._ledger.set_pod(key, pod)
        return inventory

    def add_manifest(self, manifest: Object) -> None:
        """Store an object according to its `kind`. Kinds that do not affect scheduling are skipped."""
        match manifest.get("kind"):
            case "Node":
                self.set_node(manifest)
            case "Pod":
                self.set_pod(manifest)
            case name if name in _KINDS_BY_NAME:
                self.mark_synced(_KINDS_BY_NAME[name])
                self.set_object(_KINDS_BY_NAME[name], manifest)

    def set_node(self, manifest: Object) -> bool:
        node = parse_node(manifest)
        return self._replace_node(node.name, node)

    def remove_node(self, name: str) -> bool:
        return self._replace_node(name, None)

    def set_pod(self, manifest: Object) -> bool:
        """Store a pod's usage. A malformed pod is treated as having no usage."""
        metadata = manifest["metadata"]
        namespace = metadata.get("namespace") or "default"
        try:
            pod = PodUsage.from_manifest(manifest, namespace)
        except AttributeError, KeyError, TypeError, ValueError:
            pod = None
        return self._ledger.set_pod(f"{namespace}/{metadata['name']}", pod)

    def remove_pod(self, namespace: str, name: str) -> bool:
        return self._ledger.set_pod(f"{namespace}/{name}", None)

    def mark_synced(self, kind: ObjectKind) -> bool:
        """Record that `kind` was listed. Until then, constraints that depend on it are unmodeled."""
        is_new = self._store.mark_synced(kind)
        self._is_empty_cluster_stale |= is_new
        return is_new

    def set_object(self, kind: ObjectKind, manifest: Object) -> bool:
        """Store an object of one of OBJECT_KINDS."""
        metadata = manifest["metadata"]
        prefix = f"{metadata.get('namespace') or 'default'}/" if kind.is_namespaced else ""
        return self._replace_object(kind, prefix + metadata["name"], kind.parse(manifest))

    def remove_object(self, kind: ObjectKind, key: str) -> bool:
        """Remove the object with `key`: `namespace/name`, or the name of a cluster-scoped object."""
        return self._replace_object(kind, key, None)

    def reserve(
        self, job: TrainingJob, plan: Plan, priority: int = 0, pod_spec: Object | None = None
    ) -> None:
        """Reserve the capacity of `plan` until `release`. `pod_spec` is as in `Hints`."""
        pods = JobPods(job, self._store.get_view(), pod_spec)
        self._ledger.set_reservation(job.key, build_reservation(pods, plan, priority))

    def release(self, job_key: str) -> bool:
        """Remove the job's reservation. Return whether it had one."""
        had_reservation = job_key in self._ledger.reservations
        self._ledger.set_reservation(job_key, None)
        return had_reservation

    def get_jobs_on_node(self, name: str) -> set[str]:
        """Return the keys of the jobs that have a pod or a reservation on the node."""
        return self._ledger.get_jobs_on_node(name)

    def get_level_label(self, name: str) -> str | None:
        """Return the node label key of the `placement.within` level `name`, or None if unknown."""
        configured = (level.label for level in self.settings.levels if name in (level.name, level.label))
        return next(configured, None) or self.topology.find_level_label(name)

    @property
    def topology(self) -> Topology:
        if self._topology is None:
            self._topology = Topology(self.nodes.values(), self.settings)
        return self._topology

    def take_snapshot(self) -> Snapshot:
        """Return the current state. It shares everything that has not changed with the previous snapshot."""
        ledger, objects, previous = self._ledger, self._store.get_view(), self._snapshot
        if previous is None or previous.topology is not self.topology:
            previous = self._reset_snapshot()
        is_changed = self._is_empty_cluster_stale or ledger.dirty_nodes or ledger.dirty_jobs
        if not is_changed and previous.objects is objects:
            return previous

        empty_cluster = previous.empty_cluster
        assert empty_cluster
        if self._is_empty_cluster_stale:
            empty_states = {
                name: NodeState.create(
                    self.nodes[name], objects.devices.get(name, NO_DEVICES), {}, self._is_simulated
                )
                for name in self._changed_nodes
                if name in self.nodes
            }
            empty_cluster = Snapshot(
                self.topology,
                empty_cluster.nodes | empty_states,
                objects,
                self._is_simulated,
                empty_cluster.cache,
            )
        states = {}
        for name in (ledger.dirty_nodes | self._changed_nodes) & self.nodes.keys():
            empty_state, usage_by_job = empty_cluster.nodes[name], ledger.compute_node_usage(name)
            states[name] = empty_state.with_usages(usage_by_job) if usage_by_job else empty_state
        self._update_job_states(states)
        self._snapshot = Snapshot(
            self.topology,
            previous.nodes | states,
            objects,
            self._is_simulated,
            previous.cache,
            frozendict(self._job_states),
            frozendict(self._link_job_counts),
            empty_cluster,
        )
        self._is_empty_cluster_stale = False
        self._changed_nodes.clear()
        ledger.dirty_nodes.clear()
        return self._snapshot

    def describe_nodes(self) -> list[NodeView]:
        """Return a view of each node, in topology order."""
        snapshot, views = self.take_snapshot(), []
        for leaf in self.topology.root.get_descendants(0):
            node = self.nodes[leaf.name]
            path = list(zip(self.topology.levels, (leaf, *leaf.ancestors), strict=False))
            view = NodeView(
                name=node.name,
                domains={level: domain.name for level, domain in path},
                bandwidths={level: domain.bandwidth for level, domain in path if domain.bandwidth},
                allocatable=node.allocatable,
                free={name: max(amount, 0) for name, amount in snapshot.nodes[node.name].free.items()},
                usable=node.is_schedulable,
                jobs=tuple(sorted(self.get_jobs_on_node(node.name))),
                warnings=node.warnings,
            )
            views.append(view)
        return views

    def _reset_snapshot(self) -> Snapshot:
        """Return a snapshot of a new topology with no nodes, and mark every node and job as changed."""
        topology, objects = self.topology, self._store.get_view()
        self._changed_nodes.update(self.nodes)
        self._is_empty_cluster_stale = True
        self._ledger.dirty_jobs.update(self._ledger.get_job_keys())
        self._job_states, self._link_job_counts = {}, Counter()
        empty_cluster = Snapshot(
            topology, frozendict(), objects, self._is_simulated, PlanningCache(CapacityCache(topology))
        )
        cache = PlanningCache(CapacityCache(topology))
        return Snapshot(
            topology, frozendict(), objects, self._is_simulated, cache, empty_cluster=empty_cluster
        )

    def _update_job_states(self, changed_states: dict[str, NodeState]) -> None:
        ledger = self._ledger
        for key in ledger.dirty_jobs - {TERMINATING_PODS}:
            previous, node_names = self._job_states.pop(key, None), ledger.get_job_nodes(key)
            if previous and previous.node_names == node_names:
                links = previous.links
            else:
                links = self.topology.find_links(node_names)
                self._link_job_counts.subtract(previous.links if previous else ())
                self._link_job_counts.update(links)
            if node_names:
                reservation = ledger.reservations.get(key)
                self._job_states[key] = JobState(node_names, links, reservation, ledger.is_terminating(key))
        ledger.dirty_jobs.clear()

        # This pseudo-job also owns the devices of deleted pods, so its nodes come from the node states.
        previous = self._job_states.pop(TERMINATING_PODS, None)
        unchanged = {name for name in (previous.node_names if previous else ()) if name not in changed_states}
        changed = {name for name, state in changed_states.items() if TERMINATING_PODS in state.usage_by_job}
        if node_names := frozenset(unchanged | changed):
            self._job_states[TERMINATING_PODS] = JobState(node_names, frozenset(), None, is_terminating=True)

    def _replace_node(self, name: str, node: Node | None) -> bool:
        previous = self.nodes.get(name)
        if previous == node:
            return False
        if node:
            self.nodes[name] = node
        else:
            del self.nodes[name]
        if not (previous and node and previous.labels == node.labels):
            self._topology = None
        self._changed_nodes.add(name)
        self._is_empty_cluster_stale = True
        return True

    def _replace_object(self, kind: ObjectKind, key: str, value: Any) -> bool:
        previous = self._store.replace(kind, key, value)
        if previous == value:
            return False
        if kind is DEVICE_CLAIM_KIND:
            self._ledger.replace_claim(key, previous, value)
        elif kind is RESOURCE_SLICE_KIND:
            self._changed_nodes.update(version.node for version in (previous, value) if version)
        # These change with every pod, and no job's fit in an empty cluster depends on them.
        is_volatile = kind in (QUOTA_KIND, DISRUPTION_BUDGET_KIND) or (
            kind is DEVICE_CLAIM_KIND and (value or previous).is_generated
        )
        self._is_empty_cluster_stale |= not is_volatile
        return True
