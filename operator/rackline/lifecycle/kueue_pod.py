"""The state of a pod in Kueue's plain pod integration, in which a group of pods shares one Workload."""

from dataclasses import dataclass
from typing import Self

from rackline.spec.base import Object

GROUP_NAME_LABEL = "kueue.x-k8s.io/pod-group-name"
"""The label that names the pod group, and also its Workload."""
GROUP_SIZE_ANNOTATION = "kueue.x-k8s.io/pod-group-total-count"
RETRIABLE_ANNOTATION = "kueue.x-k8s.io/retriable-in-group"
"""The annotation that, unless "false", makes Kueue keep the Workload and its quota for replacement pods."""
_KUEUE_FINALIZER = "kueue.x-k8s.io/managed"
_ADMISSION_GATE = "kueue.x-k8s.io/admission"


def has_admission_gate(pod_spec: Object) -> bool:
    """Return whether `pod_spec`, as the API server returned it, waits for admission by Kueue."""
    return any(gate["name"] == _ADMISSION_GATE for gate in pod_spec.get("schedulingGates", ()))


@dataclass(frozen=True, slots=True)
class KueuePodState:
    """The pod fields that Kueue reads and writes."""

    workload: str | None
    group_size: str
    is_gated: bool
    is_retriable: bool
    has_finalizer: bool
    is_replaceable: bool
    """Whether Kueue accepts a replacement. It deletes one for a pod that may run or has succeeded."""
    stop_reason: str
    """Why Kueue deletes the pod, such as WorkloadEvictedDueToPreempted. Empty if it does not."""
    stop_message: str

    @classmethod
    def from_manifest(cls, manifest: Object) -> Self | None:
        """Parse a pod, or return None if it is neither in a pod group nor gated by Kueue."""
        metadata, spec, status = manifest["metadata"], manifest["spec"], manifest.get("status", {})
        workload, is_gated = metadata["labels"].get(GROUP_NAME_LABEL), has_admission_gate(spec)
        if not (workload or is_gated):
            return None
        annotations = metadata.get("annotations", {})
        true_conditions = {
            condition["type"]: condition
            for condition in status.get("conditions", ())
            if condition["status"] == "True"
        }
        termination_target = true_conditions.get("TerminationTarget", {})
        is_deleted_unbound = "deletionTimestamp" in metadata and not spec.get("nodeName")
        return cls(
            workload=workload,
            group_size=annotations.get(GROUP_SIZE_ANNOTATION, ""),
            is_gated=is_gated,
            is_retriable=annotations.get(RETRIABLE_ANNOTATION) != "false",
            has_finalizer=_KUEUE_FINALIZER in metadata.get("finalizers", ()),
            is_replaceable=status.get("phase") == "Failed" or is_deleted_unbound,
            stop_reason=termination_target.get("reason", ""),
            stop_message=termination_target.get("message", ""),
        )
