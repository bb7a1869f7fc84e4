"""Resolves a pod's DRA claims, and its extended resources that a DeviceClass backs, to device requests."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from rackline.planner.amounts import Amounts, compute_pod_requests, get_container_requests
from rackline.planner.devices import DeviceRequest
from rackline.planner.objects import (
    DEVICE_CLAIM_KIND,
    DEVICE_CLAIM_TEMPLATE_KIND,
    DEVICE_CLASS_KIND,
    DEVICE_KINDS,
    ClaimRequest,
    ClusterObjects,
    DeviceClaim,
    DeviceClass,
)
from rackline.planner.resources import count_requested_gpus
from rackline.planner.selectors import NodeFilter
from rackline.spec import Object

MAX_MODELED_SELECTORS = 6
"""The limit on a pod's distinct selectors. The fit check takes time exponential in their count."""

_IMPLICIT_RESOURCE_PREFIX = "deviceclass.resource.kubernetes.io/"
_DRIVER_SELECTOR_PATTERN = re.compile(r"""device\.driver\s*==\s*["']([^"']+)["']""")
_GPU_NAME_PATTERN = re.compile(r"(^|[.-])(gpus?|mig|gaudi)($|[.-])")
_RDMA_NAME_PATTERN = re.compile(r"rdma|roce|infiniband|mlx|efa\b|dranet|dra\.net|compute-domain")


@dataclass
class ResolvedDevices:
    """The DRA device requests of one pod, and the node filters that they imply."""

    pod_requests: list[DeviceRequest] = field(default_factory=list)
    """The requests that are allocated separately for each pod."""
    shared_requests: list[DeviceRequest] = field(default_factory=list)
    """The requests that are allocated once. The pods that share them must run on one node."""
    node_filters: list[NodeFilter] = field(default_factory=list)
    unmodeled_constraints: list[str] = field(default_factory=list)
    error: str | None = None
    """Why the pod cannot be scheduled until an object is created."""


def resolve_devices(spec: Object, namespace: str, objects: ClusterObjects) -> ResolvedDevices:
    """Return the device requests of a pod with `spec` in `namespace`."""
    resolved = ResolvedDevices()
    if objects.get_all(DEVICE_CLASS_KIND):
        resolved.pod_requests += _resolve_extended_resources(compute_pod_requests(spec), objects)
    for reference in spec.get("resourceClaims") or ():
        if objects.is_synced(*DEVICE_KINDS):
            _resolve_claim(reference, namespace, objects, resolved)
        else:
            resolved.unmodeled_constraints.append(f"resource claim {reference['name']}, which is not visible")

    requests = resolved.pod_requests + resolved.shared_requests
    distinct_selectors = {request.selectors for request in requests}
    unmodeled = {
        selectors
        for selectors in distinct_selectors
        if len(distinct_selectors) > MAX_MODELED_SELECTORS
        or not objects.summarize_devices(selectors).is_modeled
    }
    # kube-scheduler allocates the first match, so one request can take the devices that another pod needs.
    has_overlap = len(distinct_selectors) > len({request.class_name for request in requests})
    resolved.unmodeled_constraints += dict.fromkeys(
        f"the devices of class {request.class_name}"
        for request in requests
        if has_overlap or request.selectors in unmodeled
    )
    # An extended resource keeps its request, with a count of zero, so that the node need not advertise it.
    resolved.pod_requests = [
        request._replace(count=0) if request.selectors in unmodeled else request
        for request in resolved.pod_requests
    ]
    resolved.shared_requests = [
        request for request in resolved.shared_requests if request.selectors not in unmodeled
    ]
    return resolved


def count_container_gpus(container: Object, spec: Object, namespace: str, objects: ClusterObjects) -> int:
    """Return the GPUs of one container of the pod `spec`, from its extended resources and its claims."""
    requests = get_container_requests(container)
    gpu_count = 0
    for request in _list_container_devices(container, spec, namespace, objects):
        if _is_gpu_request(request):
            requests.pop(request.extended_resource, None)
            gpu_count += request.count or objects.summarize_devices(request.selectors).min_count_per_node or 1
    return gpu_count + count_requested_gpus(requests)


def has_device_claims(container: Object) -> bool:
    """Return whether the container's manifest alone shows that it uses DRA devices."""
    return bool((container.get("resources") or {}).get("claims")) or any(
        name.startswith(_IMPLICIT_RESOURCE_PREFIX) for name in get_container_requests(container)
    )


def has_rdma_claim(container: Object, spec: Object, namespace: str, objects: ClusterObjects) -> bool:
    """Return whether the container claims an RDMA NIC or a multi-node NVLink channel."""
    return any(
        _RDMA_NAME_PATTERN.search(text)
        for request in _list_container_devices(container, spec, namespace, objects)
        for text in (request.class_name, *request.selectors)
    )


def _resolve_claim(
    reference: Object, namespace: str, objects: ClusterObjects, resolved: ResolvedDevices
) -> None:
    description, claim = _find_claim(reference, namespace, objects)
    if claim is None:
        resolved.error = f"{description} does not exist"
        return
    if claim.allocated_devices is not None:
        if claim.node_terms:
            resolved.node_filters.append(
                NodeFilter(f"without the devices of {description}", claim.node_terms)
            )
        return
    if claim.has_constraints or not all(request.is_modeled for request in claim.requests):
        resolved.unmodeled_constraints.append(description)
    requests = resolved.shared_requests if reference.get("resourceClaimName") else resolved.pod_requests
    for request in claim.requests:
        if objects.get(DEVICE_CLASS_KIND, request.class_name) is None:
            resolved.error = f"DeviceClass {request.class_name} does not exist"
        elif request.is_modeled:
            requests.append(_build_request(request, objects))


def _find_claim(reference: Object, namespace: str, objects: ClusterObjects) -> tuple[str, DeviceClaim | None]:
    """Return a description of the object that an entry of `spec.resourceClaims` names, and the object."""
    if name := reference.get("resourceClaimName"):
        kind = DEVICE_CLAIM_KIND
    else:
        kind, name = DEVICE_CLAIM_TEMPLATE_KIND, reference["resourceClaimTemplateName"]
    return f"{kind.name} {name}", objects.get(kind, name, namespace)


def _build_request(request: ClaimRequest, objects: ClusterObjects) -> DeviceRequest:
    device_class: DeviceClass | None = objects.get(DEVICE_CLASS_KIND, request.class_name)
    class_selectors = device_class.selectors if device_class else ()
    return DeviceRequest(request.class_name, class_selectors + request.selectors, request.count)


def _resolve_extended_resources(requests: Amounts, objects: ClusterObjects) -> list[DeviceRequest]:
    by_resource = {
        resource: DeviceRequest(name, device_class.selectors, requests[resource], resource)
        for name, device_class in objects.get_all(DEVICE_CLASS_KIND).items()
        for resource in (device_class.extended_resource, _IMPLICIT_RESOURCE_PREFIX + name)
        if requests.get(resource)
    }
    return list(by_resource.values())


def _list_container_devices(
    container: Object, spec: Object, namespace: str, objects: ClusterObjects
) -> Iterator[DeviceRequest]:
    if objects.get_all(DEVICE_CLASS_KIND):
        yield from _resolve_extended_resources(get_container_requests(container), objects)
    references = {reference["name"]: reference for reference in spec.get("resourceClaims") or ()}
    for entry in (container.get("resources") or {}).get("claims") or ():
        _, claim = _find_claim(references[entry["name"]], namespace, objects)
        for request in claim.requests if claim else ():
            if entry.get("request") in (None, "", request.name):
                yield _build_request(request, objects)


def _is_gpu_request(request: DeviceRequest) -> bool:
    """Return whether `request` is for GPUs.

    DRA has no standard device type, so this matches the driver name, or else the class name.
    """
    drivers = [*_DRIVER_SELECTOR_PATTERN.findall(expression) for expression in request.selectors]
    return any(map(_GPU_NAME_PATTERN.search, drivers or [request.class_name]))
