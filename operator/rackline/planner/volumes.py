"""The node affinity and access modes of a pod's persistent volumes."""

from rackline.planner.gang_constraints import GangConstraints
from rackline.planner.objects import (
    PERSISTENT_VOLUME_KIND,
    STORAGE_CLASS_KIND,
    VOLUME_CLAIM_KIND,
    VOLUME_KINDS,
    ClusterObjects,
    StorageClass,
    Volume,
    VolumeClaim,
)
from rackline.planner.pods import PodTemplate
from rackline.planner.selectors import NODE_NAME, NodeFilter, NodeSelectorTerm, Requirement
from rackline.planner.snapshot import Snapshot

_MULTI_NODE_MODES = frozenset(["ReadWriteMany", "ReadOnlyMany"])
_WITHOUT_ZONE_LABELS = NodeSelectorTerm(
    tuple(Requirement(f"topology.kubernetes.io/{level}", "DoesNotExist") for level in ("zone", "region"))
)
"""Matches nodes without zone labels, for which kube-scheduler ignores a volume's zone labels."""


def add_volume_constraints(
    constraints: GangConstraints, template: PodTemplate, pod_count: int, snapshot: Snapshot
) -> None:
    """Add the volume constraints of `pod_count` pods of `template` to `constraints`."""
    objects = snapshot.objects
    for volume in template.spec.get("volumes") or ():
        if ephemeral := volume.get("ephemeral"):
            claim = VolumeClaim.from_manifest(ephemeral["volumeClaimTemplate"])
            description = f"ephemeral volume {volume['name']}"
            constraints.node_filters += _build_provisioning_filters(claim, description, objects)
            constraints.unmodeled.append(description)
    for name in template.identity.volume_claims:
        if objects.is_synced(*VOLUME_KINDS):
            _add_claim(constraints, template.identity.namespace, name, pod_count, snapshot)
        else:
            constraints.unmodeled.append(f"PersistentVolumeClaim {name}, which is not visible")


def _add_claim(
    constraints: GangConstraints, namespace: str, name: str, pod_count: int, snapshot: Snapshot
) -> None:
    objects, description = snapshot.objects, f"PersistentVolumeClaim {name}"
    claim: VolumeClaim | None = objects.get(VOLUME_CLAIM_KIND, name, namespace)
    if claim is None:
        constraints.error = f"{description} does not exist"
        return
    volume: Volume | None = objects.get(PERSISTENT_VOLUME_KIND, claim.volume_name)
    storage_class: StorageClass | None = objects.get(STORAGE_CLASS_KIND, claim.storage_class or "")
    if volume:
        constraints.node_filters += _build_volume_filters(volume, description)
    elif claim.volume_name or not (storage_class and storage_class.waits_for_first_consumer):
        constraints.error = f"{description} is not bound"
        return
    else:
        constraints.node_filters += _build_provisioning_filters(claim, description, objects)

    user_nodes = snapshot.volume_claim_nodes.get((namespace, name), set())
    if "ReadWriteOncePod" in claim.access_modes and pod_count > 1:
        constraints.error = f"{description} is ReadWriteOncePod, and the job has {pod_count} pods"
    elif "ReadWriteOncePod" in claim.access_modes and user_nodes:
        constraints.error = f"{description} is ReadWriteOncePod, and another pod uses it"
    elif _MULTI_NODE_MODES.isdisjoint((volume or claim).access_modes):
        # kube-scheduler does not check this. A pod on a second node would bind, and then fail to attach.
        constraints.colocation_keys.append(NODE_NAME)
        constraints.descriptions.append(f"ReadWriteOnce {description}, which one node can mount")
        is_provisioning = volume is None and claim.selected_node
        if nodes := {claim.selected_node} if is_provisioning else user_nodes:
            constraints.node_filters.append(
                NodeFilter.create(f"not attached to {description}", NODE_NAME, "In", nodes)
            )
    elif volume is None:
        # The node affinity of the volume is not known until the first pod has been scheduled.
        constraints.unmodeled.append(f"unbound {description}")


def _build_volume_filters(volume: Volume, description: str) -> list[NodeFilter]:
    reason, node_filters = f"outside the node affinity of {description}", []
    if volume.node_terms is not None:
        node_filters.append(NodeFilter(reason, volume.node_terms))
    if volume.zone_requirements:
        node_filters.append(
            NodeFilter(reason, (NodeSelectorTerm(volume.zone_requirements), _WITHOUT_ZONE_LABELS))
        )
    return node_filters


def _build_provisioning_filters(
    claim: VolumeClaim, description: str, objects: ClusterObjects
) -> list[NodeFilter]:
    """Return filters for the nodes on which an unbound claim can get a volume."""
    storage_class: StorageClass | None = objects.get(STORAGE_CLASS_KIND, claim.storage_class or "")
    reason = f"without a volume for {description}"
    if storage_class is None:
        return []
    if storage_class.has_provisioner:
        return (
            [NodeFilter(reason, storage_class.allowed_topologies)] if storage_class.allowed_topologies else []
        )
    volumes: list[Volume] = [
        volume
        for volume in objects.get_all(PERSISTENT_VOLUME_KIND).values()
        if volume.available_in_class == claim.storage_class and claim.is_satisfied_by(volume)
    ]
    if any(volume.node_terms is None for volume in volumes):
        return []
    return [NodeFilter(reason, tuple([*(volume.node_terms or ()) for volume in volumes]))]
