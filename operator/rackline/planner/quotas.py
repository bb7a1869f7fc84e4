"""Predicts whether the ResourceQuotas of a namespace admit a job's pods."""

from collections.abc import Mapping

from rackline.planner.amounts import Amounts, compute_pod_limits, scale_amounts, sum_amounts
from rackline.planner.objects import QUOTA_KIND, Quota
from rackline.planner.pods import JobPods, PodTemplate
from rackline.spec import Object


def compute_quota_usage(pods: JobPods, worker_count: int, server_count: int) -> Amounts:
    """Return the quota usage of the job's pods, by ResourceQuota resource name."""
    parts = [scale_amounts(_compute_pod_quota_usage(pods.worker), worker_count)]
    if server_count:
        parts.append(scale_amounts(_compute_pod_quota_usage(pods.server), server_count))
    return sum_amounts(parts)


def find_exceeded_quota(pods: JobPods, added: Mapping[str, int], released: Mapping[str, int]) -> str | None:
    """Describe the first quota that `added` would exceed once `released` is freed, or return None.

    `released` counts only toward quotas without scopes, since the scopes of its pods are not known.
    """
    quotas: dict[str, Quota] = pods.objects.list_in_namespace(QUOTA_KIND, pods.job.namespace)
    scopes = _get_scopes(pods.spec)
    for name, quota in sorted(quotas.items()):
        if not all(requirement.matches(scopes) for requirement in quota.scopes):
            continue
        for resource, limit in quota.hard.items():
            used = quota.used.get(resource, 0) - (0 if quota.scopes else released.get(resource, 0))
            if added.get(resource) and max(used, 0) + added[resource] > limit:
                return f"{resource} in ResourceQuota {name}"
    return None


def _compute_pod_quota_usage(template: PodTemplate) -> Amounts:
    """Return one pod's quota usage, by the rules of pkg/quota/v1/evaluator/core in Kubernetes."""
    usage = {"count/pods": 1}
    for name, amount in template.requirements.amounts:
        usage[name] = usage[f"requests.{name}"] = amount
    usage |= {f"limits.{name}": amount for name, amount in compute_pod_limits(template.spec).items()}
    devices = [
        {f"{request.class_name}.deviceclass.resource.k8s.io/devices": request.count or 1}
        for request in template.requirements.device_requests
    ]
    return sum_amounts([usage, *devices])


def _get_scopes(spec: Object) -> dict[str, str]:
    """Return the quota scopes that match the pod, in the form of labels."""
    containers = [spec, *spec["containers"], *(spec.get("initContainers") or ())]
    has_resources = any(
        {"cpu", "memory"} & ((container.get("resources") or {}).get(kind) or {}).keys()
        for container in containers
        for kind in ("requests", "limits")
    )
    scopes = {
        "NotTerminating" if spec.get("activeDeadlineSeconds") is None else "Terminating": "",
        "NotBestEffort" if has_resources else "BestEffort": "",
    }
    if priority_class := spec.get("priorityClassName"):
        scopes["PriorityClass"] = priority_class
    terms = [
        entry.get("podAffinityTerm", entry)
        for kind in ("podAffinity", "podAntiAffinity")
        for entries in ((spec.get("affinity") or {}).get(kind) or {}).values()
        for entry in entries or ()
    ]
    if any(term.get("namespaces") or term.get("namespaceSelector") is not None for term in terms):
        scopes["CrossNamespacePodAffinity"] = ""
    return scopes
