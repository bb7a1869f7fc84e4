"""The node and pod state that the topology and plan routes read."""

import heapq

from rackline.kube.reflector import get_object_key
from rackline.planner import Inventory
from rackline.planner.amounts import compute_pod_requests
from rackline.spec import labels
from rackline.spec.base import Object

MAX_LISTED_PODS = 5

type _RequestSize = tuple[int, int, int]
"""A pod's device count, CPU request and memory request, scarcest resource first."""


class ClusterState:
    """The planner's inventory, and for each node the pods that belong to no TrainingJob."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self._other_pods_by_node: dict[str, dict[str, _RequestSize]] = {}
        self._node_by_pod: dict[str, str] = {}

    def set_node(self, node: Object) -> None:
        self.inventory.set_node(node)

    def remove_node(self, name: str) -> None:
        self.inventory.remove_node(name)

    def set_pod(self, pod: Object) -> None:
        """Add or update an unfinished pod."""
        self.inventory.set_pod(pod)
        key, node = get_object_key(pod), pod["spec"].get("nodeName")
        self._remove_other_pod(key)
        if node and labels.JOB not in pod["metadata"].get("labels", {}):
            requests = compute_pod_requests(pod["spec"], pod.get("status", {}))
            device_count = sum(amount for resource, amount in requests.items() if "/" in resource)
            size = device_count, requests.get("cpu", 0), requests.get("memory", 0)
            self._other_pods_by_node.setdefault(node, {})[key] = size
            self._node_by_pod[key] = node

    def remove_pod(self, key: str) -> None:
        """Remove the pod whose key is `namespace/name`."""
        self.inventory.remove_pod(*key.split("/"))
        self._remove_other_pod(key)

    def count_other_pods(self, node: str) -> int:
        return len(self._other_pods_by_node.get(node, ()))

    def list_largest_other_pods(self, node: str) -> tuple[str, ...]:
        """Return the keys of up to `MAX_LISTED_PODS` pods on `node`, largest request first."""
        sizes = self._other_pods_by_node.get(node, {})
        return tuple(heapq.nlargest(MAX_LISTED_PODS, sizes, key=sizes.__getitem__))

    def _remove_other_pod(self, key: str) -> None:
        if node := self._node_by_pod.pop(key, None):
            del self._other_pods_by_node[node][key]
            if not self._other_pods_by_node[node]:
                del self._other_pods_by_node[node]
