"""Resource amounts, and a pod's effective request by the rules of k8s.io/component-helpers/resource."""

import math
from collections.abc import Callable, Iterable, Mapping

from rackline.spec import Object
from rackline.spec.quantity import parse_quantity

type Amounts = dict[str, int]
"""Quantities by resource name. CPU is in millicores; every other resource is in whole units."""


def parse_amounts(quantities: Object | None) -> Amounts:
    """Parse a `v1.ResourceList`, rounding up. Raise ValueError for an invalid quantity."""
    return {
        name: math.ceil(parse_quantity(text) * 1000 if name == "cpu" else parse_quantity(text))
        for name, text in (quantities or {}).items()
    }


def sum_amounts(parts: Iterable[Mapping[str, int]]) -> Amounts:
    result: Amounts = {}
    for part in parts:
        for name, amount in part.items():
            result[name] = result.get(name, 0) + amount
    return result


def max_amounts(parts: Iterable[Mapping[str, int]]) -> Amounts:
    result: Amounts = {}
    for part in parts:
        for name, amount in part.items():
            result[name] = max(result.get(name, 0), amount)
    return result


def scale_amounts(amounts: Mapping[str, int], factor: int) -> Amounts:
    return {name: amount * factor for name, amount in amounts.items()}


def get_container_requests(container: Object) -> Amounts:
    """Return the container's requests. A missing request defaults to the limit, as on the API server."""
    resources = container.get("resources") or {}
    return parse_amounts((resources.get("limits") or {}) | (resources.get("requests") or {}))


def get_container_limits(container: Object) -> Amounts:
    return parse_amounts((container.get("resources") or {}).get("limits"))


def compute_pod_requests(spec: Object, status: Object | None = None) -> Amounts:
    """Return the pod's nonzero effective requests, including its overhead and one pod slot."""
    requests = _aggregate_containers(spec, get_container_requests)
    if status:
        requests = _apply_resize_status(spec, status, requests)
    if pod_resources := spec.get("resources"):
        # Pod-level requests replace the containers'. A pod-level limit applies where there is no request.
        limits = parse_amounts(pod_resources.get("limits"))
        huge_pages = {name: amount for name, amount in limits.items() if name.startswith("hugepages-")}
        requests = limits | requests | huge_pages | parse_amounts(pod_resources.get("requests"))
    requests = sum_amounts([requests, parse_amounts(spec.get("overhead")), {"pods": 1}])
    return {name: amount for name, amount in requests.items() if amount}


def compute_pod_limits(spec: Object) -> Amounts:
    """Return the pod's effective limits. Overhead is added to the resources that have a limit."""
    limits = _aggregate_containers(spec, get_container_limits) | get_container_limits(spec)
    overhead = parse_amounts(spec.get("overhead"))
    return {name: amount + overhead.get(name, 0) for name, amount in limits.items()}


def is_sidecar(init_container: Object) -> bool:
    return init_container.get("restartPolicy") == "Always"


def _aggregate_containers(spec: Object, get_amounts: Callable[[Object], Amounts]) -> Amounts:
    """Return the pod's peak of the amounts that `get_amounts` gives for each container.

    Containers and sidecars run concurrently. An init container runs with the sidecars listed before it.
    """
    sidecars: list[Amounts] = []
    init_peaks = []
    for container in spec.get("initContainers") or ():
        if is_sidecar(container):
            sidecars.append(get_amounts(container))
        else:
            init_peaks.append(sum_amounts([*sidecars, get_amounts(container)]))
    running = sum_amounts([*sidecars, *map(get_amounts, spec["containers"])])
    return max_amounts([running, *init_peaks]) if init_peaks else running


def _apply_resize_status(spec: Object, status: Object, desired: Amounts) -> Amounts:
    """Return the pod's requests during an in-place resize.

    They are the maximum of the actual and the `desired` requests, or the actual ones if the resize is
    infeasible.
    """
    statuses = (status.get("containerStatuses") or []) + (status.get("initContainerStatuses") or [])
    allocated = {
        container["name"]: max_amounts(map(parse_amounts, (container.get("allocatedResources"), requests)))
        for container in statuses
        if (requests := (container.get("resources") or {}).get("requests"))
    }
    if not allocated:
        return desired
    actual = _aggregate_containers(
        spec, lambda container: allocated.get(container["name"]) or get_container_requests(container)
    )
    conditions = {(entry.get("type"), entry.get("reason")) for entry in status.get("conditions") or ()}
    return actual if ("PodResizePending", "Infeasible") in conditions else max_amounts([actual, desired])
