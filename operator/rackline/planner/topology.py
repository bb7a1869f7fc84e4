"""The cluster as a tree of domains: nodes in racks, racks in zones, to any depth."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rackline.planner import providers
from rackline.planner.nodes import OFFLOAD_RESOURCES, Node
from rackline.planner.selectors import HOSTNAME_LABEL
from rackline.planner.settings import NODE_LEVEL_NAME, RACK_LEVEL_NAME, TopologySettings
from rackline.spec import labels
from rackline.spec.quantity import parse_quantity

type _DomainPath = tuple[str, ...]
"""A domain's own name, followed by the label values of the wider levels."""


@dataclass(eq=False, slots=True, repr=False)
class Domain:
    """One vertex of the topology tree, such as a node, rack or zone. The root is the whole cluster."""

    name: str
    """A name unique within the level. It is parenthesized for an unlabeled domain, which has one child."""
    level: int
    ancestors: tuple[Domain, ...] = ()
    """The enclosing domains, from the parent up to the root."""
    children: list[Domain] = field(default_factory=list)
    bandwidth: float | None = None
    """Bit/s of the link to its parent."""
    order: int = 0
    """The depth-first index. Sorting by it keeps the members of every wider domain contiguous."""

    def get_ancestor(self, level: int) -> Domain:
        """Return the domain of `level` that contains this one, which may be this one."""
        return self if level == self.level else self.ancestors[level - self.level - 1]

    def get_descendants(self, level: int) -> list[Domain]:
        """Return the domains of `level` that this one contains, in topology order."""
        domains = [self]
        for _ in range(self.level - level):
            domains = [*domain.children for domain in domains]
        return domains


class Topology:
    """The immutable tree of the cluster's domains, built from node labels and `settings`."""

    def __init__(self, nodes: Iterable[Node], settings: TopologySettings) -> None:
        labeled_nodes = [(node, _get_level_labels(node, settings)) for node in nodes]
        level_labels = {*keys_by_level.items() for _, keys_by_level in labeled_nodes}
        used_levels = {level for level, _ in level_labels}
        known_levels = [level.name for level in reversed(settings.levels)] or providers.PROVIDER_LEVEL_NAMES
        self.levels = (NODE_LEVEL_NAME, *(name for name in known_levels if name in used_levels))
        """The level names, narrowest first."""
        self.rack_level = self.levels.index(RACK_LEVEL_NAME) if RACK_LEVEL_NAME in self.levels else 1
        """The level of which a job should span the fewest domains."""
        self.root = Domain("the cluster", len(self.levels))
        self.leaves: dict[str, Domain] = {}
        self.feature_labels = frozenset(
            label
            for label in (*OFFLOAD_RESOURCES, labels.FABRIC)
            if any(label in node.labels for node, _ in labeled_nodes)
        )
        """The offload and fabric labels that at least one node has."""
        self._level_labels = sorted({(NODE_LEVEL_NAME, HOSTNAME_LABEL), *level_labels})

        domains_by_level: list[dict[_DomainPath, Domain]] = [{} for _ in self.levels]
        for node, keys in labeled_nodes:
            values = [node.labels[keys[level]] if level in keys else "" for level in self.levels[1:]]
            self._add_node(node, _build_domain_paths([node.name, *values]), domains_by_level, settings)
        for domains in domains_by_level[1:]:
            _deduplicate_names(domains)
        for order, domain in enumerate(_sort_and_traverse(self.root)):
            domain.order = order
        self.min_bandwidths = [
            min((domain.bandwidth for domain in domains.values() if domain.bandwidth), default=None)
            for domains in domains_by_level
        ]
        """The lowest known bandwidth of each level."""

    def find_level(self, name: str) -> int | None:
        """Return the level with this name, label key, or last word of a label key, such as `subblock`."""
        if name in self.levels:
            return self.levels.index(name)
        for level, key in self._level_labels:
            if key == name or key.endswith((f"/{name}", f"-{name}", f".{name}")):
                return self.levels.index(level)
        return None

    def find_level_label(self, name: str) -> str | None:
        """Return a label key that defines the level `name`, which is interpreted as by `find_level`."""
        if (level := self.find_level(name)) is None:
            return None
        keys = [key for level_name, key in self._level_labels if level_name == self.levels[level]]
        return name if name in keys else keys[0]

    def find_links(self, node_names: Iterable[str]) -> frozenset[Domain]:
        """Return the domains whose uplinks carry traffic between these nodes. Unknown nodes are skipped."""
        leaves = [self.leaves[name] for name in node_names if name in self.leaves]
        domains_by_level = map(set, zip(*[(leaf, *leaf.ancestors) for leaf in leaves], strict=True))
        return frozenset({*domains for domains in domains_by_level if len(domains) > 1})

    def _add_node(
        self,
        node: Node,
        paths: list[_DomainPath],
        domains_by_level: list[dict[_DomainPath, Domain]],
        settings: TopologySettings,
    ) -> None:
        domain = self.root
        for level, path in reversed(list(enumerate(paths))):
            if path not in domains_by_level[level]:
                domains_by_level[level][path] = Domain(path[0], level, (domain, *domain.ancestors))
                domain.children.append(domains_by_level[level][path])
            domain = domains_by_level[level][path]
            if bandwidth := _get_bandwidth(node, self.levels[level], settings):
                domain.bandwidth = min(bandwidth, domain.bandwidth or bandwidth)
        self.leaves[node.name] = domain


def _get_level_labels(node: Node, settings: TopologySettings) -> dict[str, str]:
    if not settings.levels:
        return providers.detect_level_labels(node.labels)
    return {
        level.name: level.label
        for level in settings.levels
        if providers.has_known_value(node.labels, level.label)
    }


def _build_domain_paths(values: list[str]) -> list[_DomainPath]:
    """Return a node's domain path at each level, from its label `values`.

    Paths are fully qualified, since rack names repeat across blocks. An unknown domain is never shared.
    """
    paths: list[_DomainPath] = []
    for level, value in enumerate(values):
        if value:
            paths.append(tuple(values[level:]))
        else:
            child_name, *wider_values = paths[-1]
            paths.append((f"({child_name.strip('()')})", *wider_values))
    return paths


def _deduplicate_names(domains: dict[_DomainPath, Domain]) -> None:
    name_counts = Counter(domain.name for domain in domains.values())
    for path, domain in domains.items():
        if name_counts[domain.name] > 1:
            domain.name = "/".join(part or "?" for part in reversed(path))
    # Only names in parentheses can still collide, when a node has the same name as a rack.
    occurrences: Counter[str] = Counter()
    for _, domain in sorted(domains.items(), key=lambda item: item[0]):
        name = domain.name
        domain.name += "'" * occurrences[name]
        occurrences[name] += 1


def _get_bandwidth(node: Node, level: str, settings: TopologySettings) -> float | None:
    if bandwidth := node.bandwidths.get(labels.get_bandwidth_label(level)):
        return bandwidth
    for rule in settings.bandwidths:
        if rule.level == level and rule.node_selector.items() <= node.labels.items():
            return float(parse_quantity(rule.bandwidth))
    return providers.detect_nic_bandwidth(node.labels) if level == NODE_LEVEL_NAME else None


def _sort_and_traverse(domain: Domain) -> Iterator[Domain]:
    """Yield the subtree depth-first, sorting children in natural order: node-2 before node-10."""
    yield domain
    domain.children.sort(
        key=lambda child: (re.sub(r"\d+", lambda digits: digits[0].zfill(12), child.name), child.name)
    )
    for child in domain.children:
        yield from _sort_and_traverse(child)
