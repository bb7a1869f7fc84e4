"""Dominant Resource Fairness: a namespace's share is its largest fraction of any resource of the cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rackline.planner.amounts import Amounts, scale_amounts, sum_amounts
from rackline.planner.objects import DEVICE_CLASS_KIND
from rackline.planner.pods import JobPods
from rackline.planner.snapshot import Snapshot

_DEVICE_PREFIX = "device:"
"""The prefix of a DeviceClass name that forms its resource name in a demand."""


def compute_demand(pods: JobPods, worker_count: int, server_count: int) -> Amounts:
    """Return the resources of the job's pods that count toward its namespace's share."""
    requirements = pods.worker.requirements
    parts = [scale_amounts(dict(requirements.amounts), worker_count)]
    parts += [
        {_DEVICE_PREFIX + request.class_name: (request.count or 1) * worker_count}
        for request in requirements.device_requests
        if not request.extended_resource
    ]
    if server_count:
        parts.append(scale_amounts(dict(pods.server.requirements.amounts), server_count))
    return sum_amounts(parts)


def compute_cluster_totals(snapshot: Snapshot) -> Amounts:
    """Return the amount of each resource on all schedulable nodes, with the names that demands use."""
    nodes = [state.node for state in snapshot.nodes.values()]
    parts = [node.allocatable for node in nodes if node.is_schedulable]
    for name, device_class in snapshot.objects.get_all(DEVICE_CLASS_KIND).items():
        device_count = snapshot.objects.summarize_devices(device_class.selectors).total_count
        resources = (
            _DEVICE_PREFIX + name,
            f"deviceclass.resource.kubernetes.io/{name}",
            device_class.extended_resource,
        )
        parts.append(dict.fromkeys(filter(None, resources), device_count))
    return sum_amounts(parts)


@dataclass
class NamespaceShares:
    """The usage of each namespace during one admission pass."""

    totals: Mapping[str, int]
    usage_by_namespace: dict[str, Amounts] = field(default_factory=dict)

    def add_demand(self, namespace: str, demand: Mapping[str, int]) -> None:
        self.usage_by_namespace[namespace] = sum_amounts([self.usage_by_namespace.get(namespace, {}), demand])

    def get_share(self, namespace: str) -> float:
        return self.compute_dominant_share(self.usage_by_namespace.get(namespace, {}))

    def compute_dominant_share(self, demand: Mapping[str, int]) -> float:
        totals = self.totals
        return max(
            [amount / totals[name] for name, amount in demand.items() if totals.get(name)], default=0.0
        )

    def copy(self) -> NamespaceShares:
        return NamespaceShares(self.totals, dict(self.usage_by_namespace))
