"""Placement previews for `rackline plan` and the API, from the same inputs as the operator's Plans."""

from typing import NamedTuple, Protocol

from rackline.plan import Plan
from rackline.planner import Hints, Inventory, ObjectKind, Unschedulable, plan_job
from rackline.planner.device_claims import resolve_devices
from rackline.planner.objects import (
    DEVICE_CLAIM_KIND,
    DEVICE_CLASS_KIND,
    DEVICE_KINDS,
    NAMESPACE_KIND,
    VOLUME_KINDS,
)
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob

_NO_DRY_RUN_WARNING = (
    "The pod could not be dry-run, so changes by admission, such as LimitRange defaults, are not counted."
)


class PreviewSource(Protocol):
    """Reads the cluster with the credentials of the user who requests the preview."""

    async def get_admitted_pod_spec(self, job: TrainingJob) -> Object | None:
        """Return the template's pod spec after admission, or None if unknown. Raise if it is invalid."""

    async def list_objects(self, kind: ObjectKind, namespace: str | None = None) -> list[Object] | None:
        """Return the objects of `kind` in `namespace` or the whole cluster, or None if forbidden."""


class Preview(NamedTuple):
    result: Plan | Unschedulable
    warnings: tuple[str, ...]
    """Why the operator's Plan may differ."""


async def preview_placement(job: TrainingJob, inventory: Inventory, source: PreviewSource) -> Preview:
    """Plan `job`, which must have a namespace, on the nodes and pods of `inventory`. It is not modified.

    Raises `KubernetesError` with status 422 if the pod template is invalid.
    """
    admitted_spec = await source.get_admitted_pod_spec(job)
    warnings = [] if admitted_spec else [_NO_DRY_RUN_WARNING]
    spec = admitted_spec or job.spec.template["spec"]
    if kinds := await _select_kinds(job, spec, inventory, source):
        inventory = inventory.copy_nodes_and_pods()
        for kind in kinds:
            # The claims of other namespaces matter too, because they hold devices.
            is_local = kind.is_namespaced and kind is not DEVICE_CLAIM_KIND
            manifests = await source.list_objects(kind, job.namespace if is_local else None)
            if manifests is None:
                warnings.append(
                    f"You cannot list {kind.plural}, so the constraints that depend on them are not checked."
                )
                continue
            inventory.mark_synced(kind)
            for manifest in manifests:
                inventory.set_object(kind, manifest)
    return Preview(plan_job(job, inventory.take_snapshot(), Hints(pod_spec=admitted_spec)), tuple(warnings))


async def _select_kinds(
    job: TrainingJob, spec: Object, inventory: Inventory, source: PreviewSource
) -> list[ObjectKind]:
    """Return the object kinds that can affect the placement of `job`, so that no others are listed."""
    kinds: list[ObjectKind] = []
    if any(
        volume.get("persistentVolumeClaim") or volume.get("ephemeral") for volume in spec.get("volumes") or ()
    ):
        kinds += VOLUME_KINDS
    existing_terms = inventory.take_snapshot().anti_affinity_domains
    if "namespaceSelector" in repr(spec.get("affinity")) or any(
        term.namespace_selector and term.namespace_selector.requirements for term in existing_terms
    ):
        kinds.append(NAMESPACE_KIND)
    if spec.get("resourceClaims") or await _requests_device_class(job, spec, source):
        kinds += DEVICE_KINDS
    return kinds


async def _requests_device_class(job: TrainingJob, spec: Object, source: PreviewSource) -> bool:
    """Return whether a DeviceClass backs one of the pod's extended resources."""
    device_classes = await source.list_objects(DEVICE_CLASS_KIND) or []
    objects = Inventory.from_objects(device_classes).take_snapshot().objects
    return bool(resolve_devices(spec, job.namespace, objects).pod_requests)
