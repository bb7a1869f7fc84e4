"""The kube-scheduler filters that depend only on a pod's spec and one Node object."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rackline.planner.nodes import Node, Taint
from rackline.planner.selectors import (
    NodeSelectorTerm,
    compare_integers,
    find_selected_node,
    parse_node_selector,
)
from rackline.spec import Object

REQUIRED_DURING_SCHEDULING = "requiredDuringSchedulingIgnoredDuringExecution"
_CORDON_TAINT = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")


class Toleration(NamedTuple):
    key: str
    operator: str
    value: str
    effect: str

    def tolerates(self, taint: Taint) -> bool:
        if self.key not in ("", taint.key) or self.effect not in ("", taint.effect):
            return False
        if self.operator in ("", "Equal"):
            return self.value == taint.value
        return self.operator == "Exists" or compare_integers(taint.value, self.operator, self.value)


@dataclass(frozen=True)
class NodeConstraints:
    """A pod's `nodeSelector`, required node affinity, tolerations and `nodeName`."""

    node_selector: frozenset[tuple[str, str]]
    affinity_terms: tuple[NodeSelectorTerm, ...] | None
    tolerations: tuple[Toleration, ...]
    node_name: str

    @classmethod
    def from_pod_spec(cls, spec: Object) -> NodeConstraints:
        tolerations = tuple(
            Toleration(*(toleration.get(field) or "" for field in Toleration._fields))
            for toleration in spec.get("tolerations") or ()
        )
        node_selector = frozenset((spec.get("nodeSelector") or {}).items())
        return cls(node_selector, _parse_node_affinity(spec), tolerations, spec.get("nodeName") or "")

    def get_filter_failure_reason(self, node: Node) -> str | None:
        """Return why the pod cannot use `node`, as a phrase that completes "4 nodes ...", or None."""
        if reason := self.get_affinity_failure_reason(node):
            return reason
        if self.node_name not in ("", node.name):
            return "other than its nodeName"
        if not node.is_ready:
            return "not ready"
        if node.is_cordoned and not self._tolerates(_CORDON_TAINT):
            return "cordoned"
        return "tainted" if node.taints and not self.tolerates_taints(node) else None

    def get_affinity_failure_reason(self, node: Node) -> str | None:
        """Return why `node` fails the `nodeSelector` or the required node affinity, or None."""
        if self.node_selector and not self.node_selector <= node.labels.items():
            return "outside the nodeSelector"
        terms = self.affinity_terms
        if terms is not None and not any(term.matches(node.name, node.labels) for term in terms):
            return "outside the node affinity"
        return None

    def tolerates_taints(self, node: Node) -> bool:
        return all(map(self._tolerates, node.taints))

    def _tolerates(self, taint: Taint) -> bool:
        return any(toleration.tolerates(taint) for toleration in self.tolerations)


def get_pinned_node(spec: Object) -> str | None:
    """Return the only node that the pod's required node affinity allows, if it names one."""
    return find_selected_node(_parse_node_affinity(spec) or ())


def get_required_affinity(spec: Object, kind: str) -> Any:
    """Return the required rules under `spec.affinity[kind]`, or None."""
    return ((spec.get("affinity") or {}).get(kind) or {}).get(REQUIRED_DURING_SCHEDULING)


def _parse_node_affinity(spec: Object) -> tuple[NodeSelectorTerm, ...] | None:
    selector = get_required_affinity(spec, "nodeAffinity")
    return None if selector is None else parse_node_selector(selector)
