"""Pod affinity, anti-affinity and topology spread, as kube-scheduler's plugins of those names apply them."""

from collections import Counter
from collections.abc import Iterator

from rackline.planner.gang_constraints import GangConstraints, SpreadConstraint
from rackline.planner.nodes import Node
from rackline.planner.objects import NAMESPACE_KIND
from rackline.planner.pod_identity import AffinityTerm, parse_affinity_terms
from rackline.planner.pods import PodTemplate
from rackline.planner.selectors import HOSTNAME_LABEL, LabelSelector, NodeFilter, parse_pod_selector
from rackline.planner.snapshot import PlacedPod, Snapshot
from rackline.spec import Object, labels


def add_inter_pod_constraints(
    constraints: GangConstraints, template: PodTemplate, snapshot: Snapshot
) -> None:
    """Add the affinity and spread constraints on the pods of `template` to `constraints`.

    They come from the pods in `snapshot` and from the template itself.
    """
    identity = template.identity
    affinity = parse_affinity_terms(template.spec, "podAffinity", identity.namespace, identity.labels)
    spread_rules = [
        rule
        for rule in template.spec.get("topologySpreadConstraints") or ()
        if rule["whenUnsatisfiable"] == "DoNotSchedule"
    ]
    _add_existing_anti_affinity(constraints, template, snapshot)
    if not (affinity or identity.anti_affinity or spread_rules):
        return
    if reason := _find_unmodeled_selector(
        template, (*affinity, *identity.anti_affinity), spread_rules, snapshot
    ):
        constraints.unmodeled.append(reason)
        constraints.can_pin = not spread_rules
        return
    _add_own_anti_affinity(constraints, template, snapshot)
    if affinity:
        _add_affinity(constraints, affinity, template, snapshot)
    if spread_rules:
        _add_spreads(constraints, spread_rules, template, snapshot)


def _find_unmodeled_selector(
    template: PodTemplate, terms: tuple[AffinityTerm, ...], spread_rules: list[Object], snapshot: Snapshot
) -> str | None:
    if not snapshot.objects.is_synced(NAMESPACE_KIND) and any(
        term.namespace_selector and term.namespace_selector.requirements for term in terms
    ):
        return "a namespaceSelector, since namespaces are not visible"
    # The index is the only label in which the pods of one role differ. Either key may name it in a rule.
    rules = (template.spec.get("affinity"), spread_rules)
    return f"a selector on {labels.INDEX}" if repr(labels.INDEX) in repr(rules) else None


def _add_existing_anti_affinity(
    constraints: GangConstraints, template: PodTemplate, snapshot: Snapshot
) -> None:
    namespace_labels = snapshot.objects.get_all(NAMESPACE_KIND)
    forbidden: dict[str, set[str]] = {}
    for term, values in snapshot.anti_affinity_domains.items():
        if term.matches(template.identity, namespace_labels):
            forbidden.setdefault(term.topology_key, set()).update(values)
    constraints.node_filters += [
        NodeFilter.create("excluded by another pod's anti-affinity", key, "NotIn", values)
        for key, values in sorted(forbidden.items())
    ]


def _add_own_anti_affinity(constraints: GangConstraints, template: PodTemplate, snapshot: Snapshot) -> None:
    namespace_labels = snapshot.objects.get_all(NAMESPACE_KIND)
    for term in template.identity.anti_affinity:
        key = term.topology_key
        values = {state.node.labels.get(key) for state, _ in _find_matching_pods(term, snapshot)} - {None}
        if values:
            node_filter = NodeFilter.create(
                "excluded by the pod anti-affinity", key, "NotIn", map(str, values)
            )
            constraints.node_filters.append(node_filter)
        # PodRequirements.is_one_per_node covers the hostname.
        if key != HOSTNAME_LABEL and term.matches(template.identity, namespace_labels):
            constraints.exclusive_keys.append(key)
            constraints.descriptions.append(f"the pod anti-affinity on {key}")


def _add_affinity(
    constraints: GangConstraints, terms: tuple[AffinityTerm, ...], template: PodTemplate, snapshot: Snapshot
) -> None:
    """Add the constraints of the required affinity `terms`.

    Only pods that match all terms count. If none exists, pods that match their own terms may colocate.
    """
    namespace_labels = snapshot.objects.get_all(NAMESPACE_KIND)
    keys = list(dict.fromkeys(term.topology_key for term in terms))
    nodes = [
        state.node
        for state, pod in _find_matching_pods(terms[0], snapshot)
        if not pod.is_nominated and all(term.matches(pod, namespace_labels) for term in terms)
    ]
    values = {key: {node.labels[key] for node in nodes if key in node.labels} for key in keys}
    reason = "outside the pod affinity"
    if not any(values.values()) and all(term.matches(template.identity, namespace_labels) for term in terms):
        constraints.node_filters += [NodeFilter.create(reason, key, "Exists") for key in keys]
        constraints.colocation_keys += keys
        constraints.descriptions += [f"the pod affinity on {key}" for key in keys]
    elif snapshot.empty_cluster:  # In the empty cluster itself, assume that the required pods will exist.
        constraints.node_filters += [NodeFilter.create(reason, key, "In", values[key]) for key in keys]


def _add_spreads(
    constraints: GangConstraints, rules: list[Object], template: PodTemplate, snapshot: Snapshot
) -> None:
    keys = [rule["topologyKey"] for rule in rules]
    constraints.node_filters += [NodeFilter.create(f"without the label {key}", key, "Exists") for key in keys]
    labeled_nodes = [
        state.node for state in snapshot.nodes.values() if all(key in state.node.labels for key in keys)
    ]
    order_dependent_count = 0
    for rule in rules:
        key, max_skew, min_domains = rule["topologyKey"], rule["maxSkew"], rule.get("minDomains") or 1
        selector = parse_pod_selector(rule, template.identity.labels)
        # kube-scheduler counts no pods for an empty selector.
        if selector is None or not selector.requirements:
            continue
        node_counts = _count_spread_pods(selector, template.identity.namespace, snapshot)
        pod_counts: dict[str, int] = {}
        for node in _filter_eligible_nodes(rule, template, labeled_nodes):
            pod_counts[node.labels[key]] = pod_counts.get(node.labels[key], 0) + node_counts[node.name]
        has_too_few_domains = len(pod_counts) < min_domains
        if not selector.matches(template.identity.labels):
            minimum = 0 if has_too_few_domains else min(pod_counts.values())
            skewed = [value for value, count in pod_counts.items() if count - minimum > max_skew]
            constraints.node_filters.append(NodeFilter.create("over the maximum skew", key, "NotIn", skewed))
            continue
        constraints.spreads.append(SpreadConstraint(key, max_skew, pod_counts, has_too_few_domains))
        constraints.descriptions.append(f"the topology spread on {key}")
        if rule.get("nodeAffinityPolicy") == "Ignore":
            order_dependent_count += 1
        elif min_domains > 1:
            # A pinned pod has one eligible node, so kube-scheduler takes the global minimum to be 0.
            constraints.pinned_node_limits.append((max_skew, node_counts))
    # kube-scheduler checks these rules for pinned pods too. With two, a binding order can reach a deadlock.
    if order_dependent_count > 1:
        constraints.can_pin = False
        constraints.unmodeled.append("several spread constraints with nodeAffinityPolicy Ignore")


def _filter_eligible_nodes(rule: Object, template: PodTemplate, nodes: list[Node]) -> Iterator[Node]:
    node_constraints = template.requirements.node_constraints
    honors_affinity = rule.get("nodeAffinityPolicy") != "Ignore"
    honors_taints = rule.get("nodeTaintsPolicy") == "Honor"
    for node in nodes:
        if honors_affinity and node_constraints.get_affinity_failure_reason(node):
            continue
        if not honors_taints or node_constraints.tolerates_taints(node):
            yield node


def _count_spread_pods(selector: LabelSelector, namespace: str, snapshot: Snapshot) -> Counter[str]:
    return Counter(
        state.node.name
        for state, pod in snapshot.find_pods(selector)
        if pod.namespace == namespace and not (pod.is_terminating or pod.is_nominated)
    )


def _find_matching_pods(term: AffinityTerm, snapshot: Snapshot) -> list[PlacedPod]:
    if term.selector is None:
        return []
    namespace_labels = snapshot.objects.get_all(NAMESPACE_KIND)
    return [
        (state, pod)
        for state, pod in snapshot.find_pods(term.selector)
        if term.matches(pod, namespace_labels)
    ]
