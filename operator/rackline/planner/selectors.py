"""Label selectors and node selector terms, with Kubernetes' matching rules."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rackline.spec import Object

HOSTNAME_LABEL = "kubernetes.io/hostname"
NODE_NAME = "metadata.name"
"""The only field that a node selector term can match."""

_INTEGER_PATTERN = re.compile(r"[+-]?[0-9]{1,18}")


class Requirement(NamedTuple):
    """One expression of a selector."""

    key: str
    operator: str
    values: frozenset[str] = frozenset()

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        return compare_integers(value or "", self.operator, min(self.values, default=""))


class LabelSelector(NamedTuple):
    """Matches the labels that satisfy all of `requirements`. A null selector is represented by None."""

    requirements: tuple[Requirement, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(requirement.matches(labels) for requirement in self.requirements)


class NodeSelectorTerm(NamedTuple):
    """One alternative of a node selector. An empty term matches no node."""

    labels: tuple[Requirement, ...] = ()
    fields: tuple[Requirement, ...] = ()

    def matches(self, node_name: str, node_labels: Mapping[str, str]) -> bool:
        return (
            bool(self.labels or self.fields)
            and all(requirement.matches(node_labels) for requirement in self.labels)
            and all(requirement.matches({NODE_NAME: node_name}) for requirement in self.fields)
        )


class NodeFilter(NamedTuple):
    """Rejects the nodes that match none of `terms`."""

    failure_reason: str
    """A phrase that completes "4 nodes ..."."""
    terms: tuple[NodeSelectorTerm, ...]

    @classmethod
    def create(cls, failure_reason: str, key: str, operator: str, values: Iterable[str] = ()) -> NodeFilter:
        """Return a filter with one requirement on the label `key`, or on the name if `key` is NODE_NAME."""
        requirements = (Requirement(key, operator, frozenset(values)),)
        term = NodeSelectorTerm(fields=requirements) if key == NODE_NAME else NodeSelectorTerm(requirements)
        return cls(failure_reason, (term,))

    def matches(self, node_name: str, node_labels: Mapping[str, str]) -> bool:
        return any(term.matches(node_name, node_labels) for term in self.terms)


def parse_label_selector(selector: Object | None) -> LabelSelector | None:
    """Parse a `metav1.LabelSelector`. None, which matches nothing, stays None."""
    if selector is None:
        return None
    equalities = tuple(
        Requirement(key, "In", frozenset([str(value)]))
        for key, value in (selector.get("matchLabels") or {}).items()
    )
    return LabelSelector(equalities + _parse_requirements(selector.get("matchExpressions")))


def parse_pod_selector(rule: Object, pod_labels: Mapping[str, str]) -> LabelSelector | None:
    """Parse the `labelSelector` of an affinity term or spread constraint of a pod with `pod_labels`.

    `matchLabelKeys` and `mismatchLabelKeys` are merged in, as the API server does when it creates the pod.
    """
    selector = parse_label_selector(rule.get("labelSelector"))
    if selector is None:
        return None
    merged = tuple(
        Requirement(key, operator, frozenset([pod_labels[key]]))
        for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn"))
        for key in rule.get(field) or ()
        if key in pod_labels
    )
    return LabelSelector(selector.requirements + merged)


def parse_node_selector(selector: Object) -> tuple[NodeSelectorTerm, ...]:
    """Return the terms of a `v1.NodeSelector`."""
    return tuple(
        NodeSelectorTerm(
            _parse_requirements(term.get("matchExpressions")), _parse_requirements(term.get("matchFields"))
        )
        for term in selector.get("nodeSelectorTerms") or ()
    )


def find_selected_node(terms: Iterable[NodeSelectorTerm]) -> str | None:
    """Return the node name that all `terms` require, or None if they allow several nodes."""
    name_sets = {
        next((field.values for field in reversed(term.fields) if field.operator == "In"), frozenset())
        for term in terms
    }
    return min(name_sets.pop(), default=None) if len(name_sets) == 1 else None


def compare_integers(value: str, operator: str, bound: str) -> bool:
    """Evaluate `value Gt bound` or `value Lt bound`. Non-integers and other operators give False."""
    if not (_INTEGER_PATTERN.fullmatch(value) and _INTEGER_PATTERN.fullmatch(bound)):
        return False
    return {"Gt": int(value) > int(bound), "Lt": int(value) < int(bound)}.get(operator, False)


def _parse_requirements(expressions: list[Object] | None) -> tuple[Requirement, ...]:
    return tuple(
        Requirement(
            str(expression["key"]),
            expression["operator"],
            frozenset(map(str, expression.get("values") or ())),
        )
        for expression in expressions or ()
    )
