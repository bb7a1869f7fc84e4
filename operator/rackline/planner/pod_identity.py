"""The attributes of a pod that constrain where other pods can be scheduled."""

import sys
from collections.abc import Mapping
from typing import NamedTuple

from rackline.planner.constraints import get_required_affinity
from rackline.planner.nodes import format_label_value
from rackline.planner.selectors import LabelSelector, parse_label_selector, parse_pod_selector
from rackline.spec import Object

type NamespaceLabels = Mapping[str, Mapping[str, str]]
"""The labels of each namespace, by name."""


class AffinityTerm(NamedTuple):
    """One required term of a pod's affinity or anti-affinity."""

    topology_key: str
    selector: LabelSelector | None
    namespaces: frozenset[str]
    namespace_selector: LabelSelector | None

    def matches(self, pod: PodIdentity, namespace_labels: NamespaceLabels) -> bool:
        if pod.namespace not in self.namespaces:
            labels = namespace_labels.get(pod.namespace) or {"kubernetes.io/metadata.name": pod.namespace}
            if self.namespace_selector is None or not self.namespace_selector.matches(labels):
                return False
        return self.selector is not None and self.selector.matches(pod.labels)


class PodIdentity(NamedTuple):
    namespace: str
    labels: Mapping[str, str]
    anti_affinity: tuple[AffinityTerm, ...] = ()
    volume_claims: tuple[str, ...] = ()
    """The names of the PersistentVolumeClaims that it mounts."""
    is_terminating: bool = False
    is_nominated: bool = False
    """Whether the pod is only nominated. It then counts for anti-affinity, but satisfies no constraint."""

    @classmethod
    def from_pod(cls, namespace: str, metadata: Object, spec: Object) -> PodIdentity:
        labels = {
            sys.intern(key): sys.intern(format_label_value(value))
            for key, value in (metadata.get("labels") or {}).items()
        }
        volume_claims = tuple(
            source["claimName"]
            for volume in spec.get("volumes") or ()
            if (source := volume.get("persistentVolumeClaim"))
        )
        anti_affinity = parse_affinity_terms(spec, "podAntiAffinity", namespace, labels)
        is_terminating = bool(metadata.get("deletionTimestamp"))
        return cls(sys.intern(namespace), labels, anti_affinity, volume_claims, is_terminating)


def parse_affinity_terms(
    spec: Object, kind: str, namespace: str, pod_labels: Mapping[str, str]
) -> tuple[AffinityTerm, ...]:
    """Return the required terms of `spec.affinity[kind]`, for a pod in `namespace` with `pod_labels`."""
    terms = []
    for term in get_required_affinity(spec, kind) or ():
        namespaces = frozenset(term.get("namespaces") or ())
        namespace_selector = parse_label_selector(term.get("namespaceSelector"))
        if not namespaces and namespace_selector is None:
            namespaces = frozenset([namespace])
        selector = parse_pod_selector(term, pod_labels)
        terms.append(AffinityTerm(term["topologyKey"], selector, namespaces, namespace_selector))
    return tuple(terms)
