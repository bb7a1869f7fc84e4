"""The objects besides Nodes and Pods that affect scheduling, reduced to the fields that the planner uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rackline.planner.amounts import Amounts, parse_amounts
from rackline.planner.devices import DeviceId, DeviceSet, ResourceSlice, Selectors
from rackline.planner.selectors import (
    LabelSelector,
    NodeSelectorTerm,
    Requirement,
    find_selected_node,
    parse_label_selector,
    parse_node_selector,
)
from rackline.spec import Object

_ZONE_LABELS = {
    f"{prefix}.kubernetes.io/{level}": f"topology.kubernetes.io/{level}"
    for prefix in ("topology", "failure-domain.beta")
    for level in ("zone", "region")
}
"""The node label that each topology label of a PersistentVolume refers to."""


class VolumeClaim(NamedTuple):
    access_modes: frozenset[str]
    storage_class: str | None
    volume_name: str
    """The bound volume's name, or empty if the claim is unbound."""
    selected_node: str
    """The node for which a volume is being provisioned, or empty."""
    requested_bytes: int
    volume_mode: str
    selector: LabelSelector

    @classmethod
    def from_manifest(cls, manifest: Object) -> VolumeClaim:
        spec, annotations = manifest["spec"], (manifest.get("metadata") or {}).get("annotations") or {}
        return cls(
            frozenset(spec.get("accessModes") or ()),
            spec.get("storageClassName"),
            spec.get("volumeName") or "",
            annotations.get("volume.kubernetes.io/selected-node", ""),
            parse_amounts((spec.get("resources") or {}).get("requests")).get("storage", 0),
            spec.get("volumeMode") or "Filesystem",
            parse_label_selector(spec.get("selector")) or LabelSelector(),
        )

    def is_satisfied_by(self, volume: Volume) -> bool:
        return (
            self.access_modes <= volume.access_modes
            and self.requested_bytes <= volume.capacity_bytes
            and self.volume_mode == volume.volume_mode
            and self.selector.matches(volume.labels)
        )


class Volume(NamedTuple):
    access_modes: frozenset[str]
    node_terms: tuple[NodeSelectorTerm, ...] | None
    zone_requirements: tuple[Requirement, ...]
    available_in_class: str | None
    """Its storage class, if no claim is bound to it."""
    capacity_bytes: int
    volume_mode: str
    labels: Mapping[str, str]

    @classmethod
    def from_manifest(cls, manifest: Object) -> Volume:
        spec = manifest["spec"]
        node_selector = (spec.get("nodeAffinity") or {}).get("required")
        zone_requirements = tuple(
            Requirement(_ZONE_LABELS[key], "In", frozenset(value.split("__")))
            for key, value in (manifest["metadata"].get("labels") or {}).items()
            if key in _ZONE_LABELS
        )
        return cls(
            frozenset(spec.get("accessModes") or ()),
            parse_node_selector(node_selector) if node_selector else None,
            zone_requirements,
            None if spec.get("claimRef") else spec.get("storageClassName"),
            parse_amounts(spec.get("capacity")).get("storage", 0),
            spec.get("volumeMode") or "Filesystem",
            _parse_labels(manifest),
        )


class StorageClass(NamedTuple):
    waits_for_first_consumer: bool
    has_provisioner: bool
    allowed_topologies: tuple[NodeSelectorTerm, ...]

    @classmethod
    def from_manifest(cls, manifest: Object) -> StorageClass:
        allowed_topologies = tuple(
            NodeSelectorTerm(
                tuple(
                    Requirement(expression["key"], "In", frozenset(expression["values"]))
                    for expression in term.get("matchLabelExpressions") or ()
                )
            )
            for term in manifest.get("allowedTopologies") or ()
        )
        return cls(
            manifest.get("volumeBindingMode") == "WaitForFirstConsumer",
            manifest["provisioner"] != "kubernetes.io/no-provisioner",
            allowed_topologies,
        )


class DeviceClass(NamedTuple):
    selectors: Selectors
    extended_resource: str

    @classmethod
    def from_manifest(cls, manifest: Object) -> DeviceClass:
        spec = manifest.get("spec") or {}
        return cls(_parse_device_selectors(spec), spec.get("extendedResourceName") or "")


class ClaimRequest(NamedTuple):
    """One request of a claim. For `firstAvailable`, it is the first alternative."""

    name: str
    class_name: str
    selectors: Selectors
    count: int | None  # type: ignore[assignment]  # Shadows tuple.count, but is the API's field name.
    """The device count, or None for `allocationMode: All`."""
    is_modeled: bool


class DeviceClaim(NamedTuple):
    """A ResourceClaim or a ResourceClaimTemplate."""

    requests: tuple[ClaimRequest, ...]
    has_constraints: bool
    allocated_devices: tuple[DeviceId, ...] | None = None
    """The allocated devices, or None if the claim is unallocated."""
    node_terms: tuple[NodeSelectorTerm, ...] = ()
    """Where the allocated devices are available. Empty means on every node."""
    consumer_pod: str = ""
    is_generated: bool = False
    """Whether the claim was created from a template for one pod."""

    @classmethod
    def from_template(cls, manifest: Object) -> DeviceClaim:
        return cls._from_spec(manifest["spec"]["spec"])

    @classmethod
    def from_manifest(cls, manifest: Object) -> DeviceClaim:
        status = manifest.get("status") or {}
        owners = [
            owner for owner in manifest["metadata"].get("ownerReferences") or () if owner["kind"] == "Pod"
        ]
        claim = cls._from_spec(manifest["spec"])._replace(is_generated=bool(owners))
        if (allocation := status.get("allocation")) is None:
            return claim
        pods = [consumer for consumer in status.get("reservedFor") or () if consumer["resource"] == "pods"]
        pods += owners
        return claim._replace(
            allocated_devices=tuple(
                (result["driver"], result["pool"], result["device"])
                for result in (allocation.get("devices") or {}).get("results") or ()
                if not result.get("adminAccess")
            ),
            node_terms=parse_node_selector(allocation.get("nodeSelector") or {}),
            consumer_pod=pods[0]["name"] if pods else "",
        )

    @classmethod
    def _from_spec(cls, spec: Object) -> DeviceClaim:
        devices = spec.get("devices") or {}
        requests = []
        for request in devices.get("requests") or ():
            options = request.get("exactly") or request["firstAvailable"][0]
            count = None if options.get("allocationMode") == "All" else options.get("count") or 1
            is_modeled = "exactly" in request and not any(
                map(options.get, ("adminAccess", "tolerations", "capacity"))
            )
            selectors = _parse_device_selectors(options)
            requests.append(
                ClaimRequest(request["name"], options["deviceClassName"], selectors, count, is_modeled)
            )
        return cls(tuple(requests), bool(devices.get("constraints")))

    @property
    def node(self) -> str | None:
        """The node whose local devices are allocated to the claim."""
        return find_selected_node(self.node_terms)


class Quota(NamedTuple):
    hard: Amounts
    used: Amounts
    scopes: tuple[Requirement, ...]

    @classmethod
    def from_manifest(cls, manifest: Object) -> Quota:
        spec, status = manifest.get("spec") or {}, manifest.get("status") or {}
        scopes = [Requirement(scope, "Exists") for scope in spec.get("scopes") or ()]
        scopes += [
            Requirement(scope["scopeName"], scope["operator"], frozenset(scope.get("values") or ()))
            for scope in (spec.get("scopeSelector") or {}).get("matchExpressions") or ()
        ]
        return cls(
            _parse_quota_amounts(spec.get("hard")), _parse_quota_amounts(status.get("used")), tuple(scopes)
        )


class DisruptionBudget(NamedTuple):
    selector: LabelSelector | None
    allowed_disruptions: int

    @classmethod
    def from_manifest(cls, manifest: Object) -> DisruptionBudget:
        selector = parse_label_selector((manifest.get("spec") or {}).get("selector"))
        return cls(selector, (manifest.get("status") or {}).get("disruptionsAllowed", 0))


class ObjectKind(NamedTuple):
    """One kind that `Inventory.set_object` accepts."""

    name: str
    api_version: str
    plural: str
    is_namespaced: bool
    parse: Callable[[Object], Any]


def _parse_labels(manifest: Object) -> dict[str, str]:
    return dict(manifest["metadata"].get("labels") or {})


_DRA_API_VERSION = "resource.k8s.io/v1"
NAMESPACE_KIND = ObjectKind("Namespace", "v1", "namespaces", False, _parse_labels)
PERSISTENT_VOLUME_KIND = ObjectKind(
    "PersistentVolume", "v1", "persistentvolumes", False, Volume.from_manifest
)
VOLUME_CLAIM_KIND = ObjectKind(
    "PersistentVolumeClaim", "v1", "persistentvolumeclaims", True, VolumeClaim.from_manifest
)
STORAGE_CLASS_KIND = ObjectKind(
    "StorageClass", "storage.k8s.io/v1", "storageclasses", False, StorageClass.from_manifest
)
DEVICE_CLASS_KIND = ObjectKind(
    "DeviceClass", _DRA_API_VERSION, "deviceclasses", False, DeviceClass.from_manifest
)
RESOURCE_SLICE_KIND = ObjectKind(
    "ResourceSlice", _DRA_API_VERSION, "resourceslices", False, ResourceSlice.from_manifest
)
DEVICE_CLAIM_KIND = ObjectKind(
    "ResourceClaim", _DRA_API_VERSION, "resourceclaims", True, DeviceClaim.from_manifest
)
DEVICE_CLAIM_TEMPLATE_KIND = ObjectKind(
    "ResourceClaimTemplate", _DRA_API_VERSION, "resourceclaimtemplates", True, DeviceClaim.from_template
)
QUOTA_KIND = ObjectKind("ResourceQuota", "v1", "resourcequotas", True, Quota.from_manifest)
DISRUPTION_BUDGET_KIND = ObjectKind(
    "PodDisruptionBudget", "policy/v1", "poddisruptionbudgets", True, DisruptionBudget.from_manifest
)

VOLUME_KINDS = (VOLUME_CLAIM_KIND, PERSISTENT_VOLUME_KIND, STORAGE_CLASS_KIND)
DEVICE_KINDS = (DEVICE_CLASS_KIND, RESOURCE_SLICE_KIND, DEVICE_CLAIM_KIND, DEVICE_CLAIM_TEMPLATE_KIND)
OBJECT_KINDS = (NAMESPACE_KIND, *VOLUME_KINDS, *DEVICE_KINDS, QUOTA_KIND, DISRUPTION_BUDGET_KIND)


class DeviceSummary(NamedTuple):
    """The devices of the whole cluster that match some selectors."""

    total_count: int
    min_count_per_node: int
    """The minimum count among the nodes that have a matching device."""
    is_modeled: bool


@dataclass(frozen=True)
class ClusterObjects:
    """An immutable view of the parsed objects of OBJECT_KINDS."""

    by_kind: Mapping[ObjectKind, Mapping[str, Any]] = frozendict()
    """The objects by `namespace/name`, or by name if cluster-scoped. Unsynced kinds are absent."""
    devices: Mapping[str, DeviceSet] = frozendict()
    """The devices by node name. Those that are not local to a node have the empty string as their key."""
    _summaries: dict[Selectors, DeviceSummary] = field(default_factory=dict, compare=False, repr=False)

    def with_changes(
        self, by_kind: Mapping[ObjectKind, Mapping[str, Any]], devices: Mapping[str, DeviceSet] | None
    ) -> ClusterObjects:
        """Return a view in which the kinds in `by_kind` are replaced, and the devices unless None."""
        merged = frozendict({**self.by_kind, **by_kind})
        if devices is None:
            return ClusterObjects(merged, self.devices, self._summaries)
        return ClusterObjects(merged, devices)

    def get_all(self, kind: ObjectKind) -> Mapping[str, Any]:
        return self.by_kind.get(kind, frozendict())

    def get(self, kind: ObjectKind, name: str, namespace: str | None = None) -> Any:
        """Return one parsed object, or None if it does not exist."""
        return self.get_all(kind).get(f"{namespace}/{name}" if kind.is_namespaced else name)

    def list_in_namespace(self, kind: ObjectKind, namespace: str) -> dict[str, Any]:
        """Return the parsed objects of one namespace, by name."""
        prefix = f"{namespace}/"
        return {
            key.removeprefix(prefix): value
            for key, value in self.get_all(kind).items()
            if key.startswith(prefix)
        }

    def is_synced(self, *kinds: ObjectKind) -> bool:
        """Return whether all `kinds` were listed, so that a missing object is known not to exist."""
        return all(kind in self.by_kind for kind in kinds)

    def summarize_devices(self, selectors: Selectors) -> DeviceSummary:
        if selectors not in self._summaries:
            selections = [devices.select(selectors) for devices in self.devices.values()]
            counts = [len(selection.device_ids) for selection in selections if selection.device_ids]
            is_modeled = all(selection.is_modeled for selection in selections)
            self._summaries[selectors] = DeviceSummary(sum(counts), min(counts, default=0), is_modeled)
        return self._summaries[selectors]


def _parse_device_selectors(parent: Object) -> Selectors:
    return tuple(selector["cel"]["expression"] for selector in parent.get("selectors") or ())


def _parse_quota_amounts(quantities: Object | None) -> Amounts:
    """Parse a quota's `quantities`. `cpu`, `requests.cpu` and `limits.cpu` are in millicores."""
    amounts = {}
    for name, text in (quantities or {}).items():
        resource = name.removeprefix("requests.").removeprefix("limits.")
        amounts[name] = parse_amounts({resource: text})[resource]
    return amounts
