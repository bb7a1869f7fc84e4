"""Computes how many pods with given requirements fit in each domain."""

import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import compress

from rackline.planner.node_state import NodeState
from rackline.planner.pods import PodRequirements
from rackline.planner.topology import Domain, Topology

MAX_CACHED_NODE_FITS = 500_000
"""The limit across all cached capacities: about 50 MiB, or 100 distinct pod requirements on 5,000 nodes."""
MAX_CACHED_CAPACITIES = 256


@dataclass(frozen=True)
class DomainCapacity:
    topology: Topology
    slots: Mapping[Domain, int]
    """The number of additional pods that fit in each domain."""
    failure_reasons: Mapping[str, str | None]
    """The filter failure reason by node name. None where at least one pod fits."""
    _max_slots: dict[int, int] = field(default_factory=dict, compare=False, repr=False)

    def get_max_slots(self, level: int) -> int:
        """Return the maximum slot count among the domains of `level`."""
        if level not in self._max_slots:
            domains = self.topology.root.get_descendants(level)
            self._max_slots[level] = max(map(self.slots.__getitem__, domains), default=0)
        return self._max_slots[level]

    def describe_failures(self) -> str:
        """Return a summary such as "20 nodes short of nvidia.com/gpu, 4 tainted"."""
        counts = Counter(filter(None, self.failure_reasons.values()))
        parts: list[str] = []
        for reason, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
            noun = "node " if count == 1 else "nodes "
            parts.append(f"{count} {'' if parts else noun}{reason}")
        return ", ".join(parts)


class CapacityCache:
    """Memoizes capacities for one topology. A result depends only on the arguments of `get_capacity`.

    Node states are immutable and shared between snapshots, so only those whose identity differs from the
    previous call with the same requirements are evaluated again.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._max_size = min(MAX_CACHED_CAPACITIES, 1 + MAX_CACHED_NODE_FITS // (1 + len(topology.leaves)))
        self._entries: dict[PodRequirements, tuple[Mapping[str, NodeState], DomainCapacity]] = {}
        """The cache entries, least recently used first."""

    def get_capacity(self, nodes: Mapping[str, NodeState], requirements: PodRequirements) -> DomainCapacity:
        """Return the capacity of `nodes`, whose keys must have the same order in every call."""
        if entry := self._entries.pop(requirements, None):
            previous_nodes, capacity = entry
            if nodes is not previous_nodes:
                is_changed = map(operator.is_not, nodes.values(), previous_nodes.values(), strict=True)
                capacity = self._update_capacity(
                    capacity, list(compress(nodes.values(), is_changed)), requirements
                )
        else:
            capacity = self._compute_capacity(nodes, requirements)
        self._entries[requirements] = (nodes, capacity)
        if len(self._entries) > self._max_size:
            del self._entries[next(iter(self._entries))]
        return capacity

    def _compute_capacity(
        self, nodes: Mapping[str, NodeState], requirements: PodRequirements
    ) -> DomainCapacity:
        slots: dict[Domain, int] = {}
        failure_reasons: dict[str, str | None] = {}
        for name, leaf in self._topology.leaves.items():
            slots[leaf], failure_reasons[name] = nodes[name].compute_fit(requirements)
        root = self._topology.root
        for level in range(1, root.level + 1):
            for domain in root.get_descendants(level):
                slots[domain] = sum(map(slots.__getitem__, domain.children))
        return DomainCapacity(self._topology, slots, failure_reasons)

    def _update_capacity(
        self, capacity: DomainCapacity, changed_nodes: list[NodeState], requirements: PodRequirements
    ) -> DomainCapacity:
        if not changed_nodes:
            return capacity
        slots, failure_reasons = dict(capacity.slots), dict(capacity.failure_reasons)
        for state in changed_nodes:
            leaf = self._topology.leaves[state.node.name]
            slot_count, failure_reasons[leaf.name] = state.compute_fit(requirements)
            if difference := slot_count - slots[leaf]:
                for domain in (leaf, *leaf.ancestors):
                    slots[domain] += difference
        return DomainCapacity(self._topology, slots, failure_reasons)
