"""A node's resource usage, and the number of additional pods that fit on it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rackline.planner.amounts import Amounts
from rackline.planner.devices import (
    DeviceId,
    DeviceRequest,
    DeviceSet,
    compute_free_devices,
    count_device_slots,
)
from rackline.planner.nodes import OFFLOAD_RESOURCES, Node
from rackline.planner.pods import PodRequirements
from rackline.planner.usage import Usage, sum_usages

UNLIMITED_SLOTS = 10**6

type Fit = tuple[int, str | None]
"""How many pods fit on a node and, if none does, the reason as a phrase that completes "4 nodes ..."."""

_NO_USAGE = Usage({})
_NO_DEVICE_IDS: frozenset[DeviceId] = frozenset()


@dataclass(frozen=True, slots=True)
class NodeState:
    node: Node
    devices: DeviceSet
    usage_by_job: Mapping[str, Usage]
    """The usage by job key, or by one of the pseudo-keys in `snapshot`."""
    total_usage: Usage
    free: Amounts
    """The unused amounts, which are negative where the node is overcommitted."""
    free_devices: frozenset[DeviceId]
    is_simulated: bool
    """Whether the node represents the local machine, and accepts one pod of any size."""

    @classmethod
    def create(
        cls, node: Node, devices: DeviceSet, usage_by_job: Mapping[str, Usage], is_simulated: bool
    ) -> NodeState:
        usage, free = _NO_USAGE, node.allocatable
        if usage_by_job:
            usage = sum_usages(list(usage_by_job.values()))
            free = {name: amount - usage.amounts.get(name, 0) for name, amount in free.items()}
        free_devices = _NO_DEVICE_IDS
        if devices.devices:
            reserved = _filter_applicable_requests(usage.device_requests, node)
            free_devices = compute_free_devices(devices, usage.device_ids, reserved)
        return cls(node, devices, usage_by_job, usage, free, free_devices, is_simulated)

    def with_usages(self, usage_by_job: Mapping[str, Usage]) -> NodeState:
        """Return this node with `usage_by_job` in place of its usages."""
        return self.create(self.node, self.devices, usage_by_job, self.is_simulated)

    def compute_fit(self, requirements: PodRequirements) -> Fit:
        """Return how many more pods with `requirements` fit on the node."""
        node, free = self.node, self.free
        if self.is_simulated and requirements.amounts[0][0] not in OFFLOAD_RESOURCES:
            return max(free["pods"], 0), None
        if reason := requirements.node_constraints.get_filter_failure_reason(node):
            return 0, reason
        for node_filter in requirements.node_filters:
            if not node_filter.matches(node.name, node.labels):
                return 0, node_filter.failure_reason
        slots = 1 if requirements.is_one_per_node else UNLIMITED_SLOTS
        amounts: Iterable[tuple[str, int]] = requirements.amounts
        if requirements.device_requests or requirements.shared_device_requests:
            requests = _filter_applicable_requests(requirements.device_requests, node)
            shared_requests = requirements.shared_device_requests
            slots = count_device_slots(self.devices, self.free_devices, requests, shared_requests, slots)
            if not slots:
                class_names = sorted({request.class_name for request in (*requests, *shared_requests)})
                return 0, f"short of {' or '.join(class_names)} devices"
            backed_by_devices = {request.extended_resource for request in requests}
            amounts = [(name, amount) for name, amount in amounts if name not in backed_by_devices]
        for name, amount in amounts:
            available = free.get(name, 0)
            if available < amount:
                return 0, "out of pod slots" if name == "pods" else f"short of {name}"
            if available < amount * slots:
                slots = available // amount
        if requirements.ports and any(
            port.conflicts_with(used) for port in requirements.ports for used in self.total_usage.ports
        ):
            return 0, "with a host port in use"
        return slots, None


def _filter_applicable_requests(requests: Iterable[DeviceRequest], node: Node) -> list[DeviceRequest]:
    """Drop the requests for extended resources that a device plugin provides on `node`."""
    return [request for request in requests if not node.allocatable.get(request.extended_resource)]
