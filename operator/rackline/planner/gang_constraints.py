"""Constraints between the pods of one gang, and an exact solver for them.

Anti-affinity and topology spread bound the number of pods in each domain of a label. Where the labels nest,
such as hostname in zone, the bounds form a tree, and one bottom-up and one top-down pass solve it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from typing import NamedTuple

from rackline.planner.node_state import NodeState
from rackline.planner.packing import Allocation, Slots
from rackline.planner.selectors import NODE_NAME, NodeFilter
from rackline.planner.topology import Domain

MAX_BOUND_COMBINATIONS = 64
"""The limit on evaluated combinations. Each spread constraint has at most `maxSkew + 1` possible minimums."""

type _Nodes = Mapping[str, NodeState]


class DomainBounds(NamedTuple):
    """Bounds on the number of new pods for each value of the label `key`."""

    key: str
    lower: Mapping[str, int]
    """The nonzero lower bounds, by label value."""
    upper: Mapping[str, int]
    default_upper: int


@dataclass(frozen=True)
class SpreadConstraint:
    """A topology spread constraint whose selector matches the gang's own pods."""

    key: str
    max_skew: int
    pod_counts: Mapping[str, int]
    """The existing matching pods of each eligible domain."""
    has_too_few_domains: bool
    """Whether there are fewer eligible domains than `minDomains`, which makes the global minimum 0."""

    def list_bounds(self, pod_count: int) -> Iterator[DomainBounds]:
        """Yield the bounds for each global minimum that `pod_count` more pods can result in, lowest first."""
        histogram = Counter(self.pod_counts.values())

        def count_pods_to_reach(target: int) -> int:
            return sum(max(target - count, 0) * domain_count for count, domain_count in histogram.items())

        minimum = 0 if self.has_too_few_domains else min(histogram, default=0)
        while histogram and count_pods_to_reach(minimum) <= pod_count:
            if count_pods_to_reach(minimum + self.max_skew) >= pod_count:
                counts = self.pod_counts.items()
                lower = {value: minimum - count for value, count in counts if count < minimum}
                upper = {value: max(minimum + self.max_skew - count, 0) for value, count in counts}
                yield DomainBounds(self.key, lower, upper, default_upper=0)
            if self.has_too_few_domains:
                return
            minimum += 1

    def is_satisfied(self, added_counts: Mapping[str | None, int]) -> bool:
        totals = {value: count + added_counts.get(value, 0) for value, count in self.pod_counts.items()}
        minimum = 0 if self.has_too_few_domains else min(totals.values())
        return all(
            total - minimum <= self.max_skew for value, total in totals.items() if added_counts.get(value)
        )


class _BoundedSubtree(NamedTuple):
    """A subtree of nodes whose pod count is bounded by `lower` and `upper`."""

    lower: int
    upper: int
    children: Sequence[_BoundedSubtree] = ()
    leaf: Domain | None = None


@dataclass
class GangConstraints:
    """The constraints on one role's pods that depend on volumes or on other pods."""

    node_filters: list[NodeFilter] = field(default_factory=list)
    colocation_keys: list[str] = field(default_factory=list)
    """The label keys whose value must be the same for all pods. NODE_NAME means the same node."""
    exclusive_keys: list[str] = field(default_factory=list)
    """The label keys whose value must be different for each pod."""
    spreads: list[SpreadConstraint] = field(default_factory=list)
    descriptions: list[str] = field(default_factory=list)
    """Descriptions of `colocation_keys`, `exclusive_keys` and `spreads`, for status messages."""
    unmodeled: list[str] = field(default_factory=list)
    """Descriptions of the constraints that only kube-scheduler can evaluate."""
    can_pin: bool = True
    """False if pinning could bypass an unmodeled constraint, or could deadlock a valid placement."""
    pinned_node_limits: list[tuple[int, Mapping[str, int]]] = field(default_factory=list)
    """Each entry is a limit on the matching pods of a node once pinned, and their present count by node."""
    error: str | None = None
    """Why no pod can be scheduled on any node."""

    @property
    def is_coupled(self) -> bool:
        """Whether the node of one pod restricts the nodes of the others."""
        return bool(self.colocation_keys or self.exclusive_keys or self.spreads)

    def is_satisfied(self, allocation: Allocation, nodes: _Nodes) -> bool:
        def count_by_value(key: str) -> Counter[str | None]:
            counts: Counter[str | None] = Counter()
            for leaf, count in allocation.items():
                counts[_get_label_value(nodes, leaf, key)] += count
            return counts

        return (
            all(len(count_by_value(key)) == 1 for key in self.colocation_keys)
            and all(
                count == 1 or value is None
                for key in self.exclusive_keys
                for value, count in count_by_value(key).items()
            )
            and all(spread.is_satisfied(count_by_value(spread.key)) for spread in self.spreads)
        )

    def is_pinnable(self, allocation: Allocation) -> bool:
        """Return whether kube-scheduler would bind the pods of `allocation` if each is pinned to its node."""
        return self.can_pin and all(
            count + present.get(leaf.name, 0) <= limit
            for limit, present in self.pinned_node_limits
            for leaf, count in allocation.items()
        )

    def drop_overlapping_keys(self, leaves: Sequence[Domain], nodes: _Nodes) -> None:
        """Mark as unmodeled the constraints whose domains do not nest with the others' on `leaves`."""
        nested_keys: list[str] = []
        for key in self._sort_keys(leaves, nodes):
            if not nested_keys or _is_nested(leaves, nodes, key, nested_keys[-1]):
                nested_keys.append(key)
                continue
            self.exclusive_keys = [other for other in self.exclusive_keys if other != key]
            self.spreads = [spread for spread in self.spreads if spread.key != key]
            self.unmodeled.append(
                f"the constraints on {key}, whose domains overlap those of {nested_keys[-1]}"
            )
            self.can_pin = False

    def solve(
        self, scopes: Iterable[Sequence[Domain]], slots: Slots, pod_count: int, nodes: _Nodes
    ) -> Allocation | None:
        """Return a valid allocation on the first of `scopes` that has one, or None.

        Each scope is a list of nodes in order of preference. `drop_overlapping_keys` must have been called.
        """
        exclusive = [DomainBounds(key, {}, {}, default_upper=1) for key in self.exclusive_keys]
        alternatives = [
            islice(spread.list_bounds(pod_count), MAX_BOUND_COMBINATIONS) for spread in self.spreads
        ]
        combinations = list(islice(product(*alternatives), MAX_BOUND_COMBINATIONS))
        for scope in scopes:
            for leaves in _partition_nodes(scope, nodes, self.colocation_keys):
                keys = self._sort_keys(leaves, nodes)
                for spread_bounds in combinations:
                    if not all(_covers_lower_bounds(leaves, nodes, bounds) for bounds in spread_bounds):
                        continue
                    root = _build_subtree(leaves, keys, [*exclusive, *spread_bounds], slots, nodes)
                    if root and root.lower <= pod_count <= root.upper:
                        return _distribute_pods(root, pod_count)
        return None

    def _sort_keys(self, leaves: Sequence[Domain], nodes: _Nodes) -> list[str]:
        """Return the topology keys of `exclusive_keys` and `spreads`, in ascending order of domain count."""
        keys = {*self.exclusive_keys, *(spread.key for spread in self.spreads)}
        return sorted(keys, key=lambda key: (len(_group_by_label_value(leaves, nodes, key)), key))


def _get_label_value(nodes: _Nodes, leaf: Domain, key: str) -> str | None:
    return leaf.name if key == NODE_NAME else nodes[leaf.name].node.labels.get(key)


def _group_by_label_value(
    leaves: Sequence[Domain], nodes: _Nodes, key: str
) -> dict[str | Domain, list[Domain]]:
    """Group `leaves` by the value of the label `key`. A node without it is a group keyed by its leaf."""
    groups: dict[str | Domain, list[Domain]] = {}
    for leaf in leaves:
        value = _get_label_value(nodes, leaf, key)
        groups.setdefault(leaf if value is None else value, []).append(leaf)
    return groups


def _is_nested(leaves: Sequence[Domain], nodes: _Nodes, inner_key: str, outer_key: str) -> bool:
    groups = _group_by_label_value(leaves, nodes, inner_key).values()
    return all(len(_group_by_label_value(group, nodes, outer_key)) == 1 for group in groups)


def _partition_nodes(leaves: Sequence[Domain], nodes: _Nodes, keys: Sequence[str]) -> list[Sequence[Domain]]:
    parts = [leaves]
    for key in keys:
        parts = [*_group_by_label_value(part, nodes, key).values() for part in parts]
    return parts


def _covers_lower_bounds(leaves: Sequence[Domain], nodes: _Nodes, bounds: DomainBounds) -> bool:
    return len(bounds.lower) <= len(leaves) and bounds.lower.keys() <= {
        _get_label_value(nodes, leaf, bounds.key) for leaf in leaves
    }


def _build_subtree(
    leaves: Sequence[Domain],
    keys: Sequence[str],
    all_bounds: Sequence[DomainBounds],
    slots: Slots,
    nodes: _Nodes,
) -> _BoundedSubtree | None:
    """Return the tree of `leaves` under `keys`, or None if some domain's bounds contradict each other."""
    children = [] if keys else [_BoundedSubtree(0, slots[leaf], leaf=leaf) for leaf in leaves]
    for value, members in _group_by_label_value(leaves, nodes, keys[0]).items() if keys else ():
        if (child := _build_subtree(members, keys[1:], all_bounds, slots, nodes)) is None:
            return None
        lower, upper = child.lower, child.upper
        for bounds in all_bounds:
            if bounds.key == keys[0] and isinstance(value, str):
                lower = max(lower, bounds.lower.get(value, 0))
                upper = min(upper, bounds.upper.get(value, bounds.default_upper))
        if lower > upper:
            return None
        children.append(child._replace(lower=lower, upper=upper))
    return _BoundedSubtree(
        sum(child.lower for child in children), sum(child.upper for child in children), children
    )


def _distribute_pods(group: _BoundedSubtree, pod_count: int) -> Allocation:
    """Assign each child its lower bound, then distribute the remaining pods among the children in order."""
    if group.leaf:
        return {group.leaf: pod_count}
    allocation: Allocation = {}
    remainder = pod_count - sum(child.lower for child in group.children)
    for child in group.children:
        extra = min(remainder, child.upper - child.lower)
        remainder -= extra
        if child.lower + extra:
            allocation |= _distribute_pods(child, child.lower + extra)
    return allocation
