"""The usage of pods on one node: resources, host ports and devices."""

from dataclasses import dataclass
from typing import NamedTuple

from rackline.planner.amounts import Amounts, is_sidecar, max_amounts, sum_amounts
from rackline.planner.devices import DeviceId, DeviceRequest
from rackline.planner.pod_identity import PodIdentity
from rackline.spec import Object

ANY_ADDRESS = "0.0.0.0"


class HostPort(NamedTuple):
    number: int
    protocol: str = "TCP"
    address: str = ANY_ADDRESS

    def conflicts_with(self, other: HostPort) -> bool:
        if (self.number, self.protocol) != (other.number, other.protocol):
            return False
        return self.address == other.address or ANY_ADDRESS in (self.address, other.address)


@dataclass(frozen=True, slots=True)
class Usage:
    amounts: Amounts
    ports: tuple[HostPort, ...] = ()
    pods: tuple[PodIdentity, ...] = ()
    device_requests: tuple[DeviceRequest, ...] = ()
    """Devices that are reserved but not yet allocated."""
    device_ids: tuple[DeviceId, ...] = ()
    """Devices that are allocated."""


def sum_usages(usages: list[Usage]) -> Usage:
    """Add the usages of different pods."""
    if len(usages) == 1:
        return usages[0]
    return Usage(
        sum_amounts(usage.amounts for usage in usages),
        tuple([*usage.ports for usage in usages]),
        tuple([*usage.pods for usage in usages]),
        tuple([*usage.device_requests for usage in usages]),
        tuple([*usage.device_ids for usage in usages]),
    )


def merge_usages(reserved: Usage, actual: Usage | None) -> Usage:
    """Combine a job's reservation with the usage of the pods that fill it, counting nothing twice."""
    if actual is None:
        return reserved
    reserved_device_count = sum(request.count or 1 for request in reserved.device_requests)
    devices = actual if len(actual.device_ids) >= reserved_device_count else reserved
    return Usage(
        max_amounts([reserved.amounts, actual.amounts]),
        reserved.ports + actual.ports,
        actual.pods + reserved.pods[len(actual.pods) :],
        devices.device_requests,
        devices.device_ids,
    )


def get_host_ports(spec: Object) -> tuple[HostPort, ...]:
    """Return the host ports of the pod's containers and sidecars."""
    containers = [*spec["containers"], *filter(is_sidecar, spec.get("initContainers") or ())]
    return tuple(
        HostPort(number, port.get("protocol") or "TCP", port.get("hostIP") or ANY_ADDRESS)
        for container in containers
        for port in container.get("ports") or ()
        if (number := port.get("hostPort") or (spec.get("hostNetwork") and port.get("containerPort")))
    )
