"""The devices that DRA drivers publish in ResourceSlices, and how many requests they can satisfy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from rackline.planner.device_selectors import DeviceProperty, evaluate_selector, parse_properties
from rackline.spec import Object

type DeviceId = tuple[str, str, str]
"""The driver, the pool and the device's name."""
type Selectors = tuple[str, ...]
"""CEL expressions that must all be true."""


class DeviceRequest(NamedTuple):
    class_name: str
    selectors: Selectors
    """The DeviceClass's selectors, followed by the request's."""
    count: int | None  # type: ignore[assignment]  # Shadows tuple.count, but is the API's field name.
    """The device count, or None for all matching devices of the node."""
    extended_resource: str = ""
    """If set, the request does not apply on nodes where a device plugin provides this resource."""


class Device(NamedTuple):
    id: DeviceId
    properties: tuple[DeviceProperty, ...]
    is_exclusive: bool
    """Whether the device is node-local, has one consumer at a time, and shares no counters."""


class ResourceSlice(NamedTuple):
    node: str
    """The node name, or empty if the devices are not local to one node."""
    pool: tuple[str, str]
    """The driver and the pool's name."""
    generation: int
    devices: tuple[Device, ...]

    @classmethod
    def from_manifest(cls, manifest: Object) -> ResourceSlice:
        """Parse a ResourceSlice, omitting devices with a NoSchedule or NoExecute taint."""
        spec = manifest["spec"]
        node, driver, pool = spec.get("nodeName") or "", spec["driver"], spec["pool"]
        devices = []
        for device in spec.get("devices") or ():
            if all(taint["effect"] == "None" for taint in device.get("taints") or ()):
                is_shared = device.get("consumesCounters") or device.get("allowMultipleAllocations")
                device_id = (driver, pool["name"], device["name"])
                devices.append(
                    Device(device_id, parse_properties(driver, device), bool(node and not is_shared))
                )
        return cls(node, (driver, pool["name"]), pool.get("generation", 0), tuple(devices))


class DeviceSelection(NamedTuple):
    device_ids: tuple[DeviceId, ...]
    is_modeled: bool
    """False if a selector could not be evaluated, or if a matching device is not exclusive."""


@dataclass(frozen=True)
class DeviceSet:
    """The devices of one node."""

    devices: tuple[Device, ...] = ()
    _selections: dict[Selectors, DeviceSelection] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def from_slices(cls, slices: Sequence[ResourceSlice]) -> DeviceSet:
        """Collect the devices of the latest generation of each pool."""
        generations = {entry.pool: entry.generation for entry in sorted(slices, key=lambda s: s.generation)}
        return cls(tuple([*entry.devices for entry in slices if entry.generation == generations[entry.pool]]))

    def select(self, selectors: Selectors) -> DeviceSelection:
        """Return the devices that match `selectors`. The result is memoized."""
        if not self.devices:
            return _EMPTY_SELECTION
        if selectors not in self._selections:
            results = [(device, _match_device(selectors, device)) for device in self.devices]
            self._selections[selectors] = DeviceSelection(
                tuple(device.id for device, result in results if result),
                all(result is False or (result and device.is_exclusive) for device, result in results),
            )
        return self._selections[selectors]


_EMPTY_SELECTION = DeviceSelection((), is_modeled=True)
NO_DEVICES = DeviceSet()


def compute_free_devices(
    devices: DeviceSet, allocated: Iterable[DeviceId], reserved: Iterable[DeviceRequest]
) -> frozenset[DeviceId]:
    """Return the free devices after allocating the first matches of `reserved`, as kube-scheduler would."""
    free = {device.id for device in devices.devices}.difference(allocated)
    for request in reserved:
        matches = [
            device_id for device_id in devices.select(request.selectors).device_ids if device_id in free
        ]
        free.difference_update(matches[: request.count])
    return frozenset(free)


def count_device_slots(
    devices: DeviceSet,
    free: frozenset[DeviceId],
    pod_requests: Sequence[DeviceRequest],
    shared_requests: Sequence[DeviceRequest],
    max_slots: int,
) -> int:
    """Return how many pods, up to `max_slots`, can each get `pod_requests` and share `shared_requests`.

    By Hall's theorem, an assignment exists if every subset of the requests matches enough free devices.
    """
    pod_demands, shared_demands = _sum_demands(devices, pod_requests), _sum_demands(devices, shared_requests)
    matches = {
        selectors: free.intersection(devices.select(selectors).device_ids)
        for selectors in (*pod_demands, *shared_demands)
    }
    slots = max_slots
    for size in range(1, len(matches) + 1):
        for subset in combinations(matches, size):
            available = len({*matches[selectors] for selectors in subset})
            available -= sum(shared_demands.get(selectors, 0) for selectors in subset)
            if available < 0:
                return 0
            if demand := sum(pod_demands.get(selectors, 0) for selectors in subset):
                slots = min(slots, available // demand)
    return slots


def _sum_demands(devices: DeviceSet, requests: Sequence[DeviceRequest]) -> Mapping[Selectors, int]:
    demands: dict[Selectors, int] = {}
    for request in requests:
        # A request for all devices fails on a node that has none.
        count = request.count
        if count is None:
            count = max(len(devices.select(request.selectors).device_ids), 1)
        demands[request.selectors] = demands.get(request.selectors, 0) + count
    return demands


def _match_device(selectors: Selectors, device: Device) -> bool | None:
    driver, _, _ = device.id
    for expression in selectors:
        if not (result := evaluate_selector(expression, driver, device.properties)):
            return result
    return True
