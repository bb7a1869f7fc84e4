"""Node objects with no kubelet. The scheduler and controllers are real, and the test writes pod status."""

import json
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import httpx

from tests.cluster.client import ApiError, Cluster, Object


def get_pod_address(pod: Object) -> str:
    """Return a loopback address derived from the pod's UID, on which a test can mock its endpoints."""
    first, second, third = uuid.UUID(pod["metadata"]["uid"]).bytes[:3]
    return f"127.{1 + first % 254}.{second}.{1 + third % 254}"


class SimulatedNodes:
    """A simulated kubelet for several nodes. Pod methods take an API object and return the updated one."""

    def __init__(self, cluster: Cluster):
        self.cluster = cluster
        self.names: list[str] = []
        self._unreachable_nodes: set[str] = set()

    def add_node(
        self,
        name: str,
        rack: str | None = None,
        *,
        resources: dict[str, str] | None = None,
        labels: dict[str, str] | None = None,
        taints: Iterable[Object] = (),
    ) -> Object:
        """Create a Ready node. `resources` extends or overrides 8 CPUs, 32Gi of memory and 110 pods."""
        capacity = {"cpu": "8", "memory": "32Gi", "pods": "110", **(resources or {})}
        default_labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
        if rack:
            default_labels["rackline.dev/rack"] = rack
        self.names.append(name)
        return self.cluster.create(
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name, "labels": default_labels | (labels or {})},
                "spec": {"taints": list(taints)},
                "status": {
                    "capacity": capacity,
                    "allocatable": capacity,
                    "conditions": [_build_ready_condition("True")],
                },
            }
        )

    def add_racks(self, *sizes: int, **options) -> list[str]:
        """Create racks of `sizes` nodes and return the names: (2, 1) gives r0-n0, r0-n1 and r1-n0."""
        return [
            self.add_node(f"r{rack}-n{position}", f"r{rack}", **options)["metadata"]["name"]
            for rack, size in enumerate(sizes)
            for position in range(size)
        ]

    def mark_unreachable(self, name: str) -> None:
        """Mark the node unreachable. Its deleted pods stay Terminating until it is restored."""
        self._unreachable_nodes.add(name)
        self._patch_ready_condition(name, "Unknown")

    def restore_node(self, name: str) -> None:
        self._unreachable_nodes.discard(name)
        self._patch_ready_condition(name, "True")
        for pod in self.cluster.list("Pod", fields=f"spec.nodeName={name}"):
            if "deletionTimestamp" in pod["metadata"]:
                self.finish_deletion(pod)

    def remove_all(self) -> None:
        while self.names:
            self.cluster.delete("Node", self.names.pop())

    def start_pod(self, pod: Object) -> Object:
        return self._patch_pod_status(pod, _build_running_status(pod))

    def set_pod_waiting(self, pod: Object, reason: str, message: str = "") -> Object:
        """Report the pod's containers as waiting, with a `reason` such as ImagePullBackOff."""
        waiting = {"waiting": {"reason": reason, "message": message}}
        containers = [_build_container_status(container, waiting) for container in pod["spec"]["containers"]]
        return self._patch_pod_status(pod, {"phase": "Pending", "containerStatuses": containers})

    def terminate_pod(
        self,
        pod: Object,
        code: int = 0,
        *,
        reason: str | None = None,
        message: str = "",
        container: str | None = None,
        at: datetime | None = None,
    ) -> Object:
        """Report every container, or only `container`, as terminated with exit `code` at time `at`."""
        terminated = {
            "exitCode": code,
            "reason": reason or ("Error" if code else "Completed"),
            "message": message,
            "startedAt": _format_timestamp(),
            "finishedAt": _format_timestamp(at),
        }
        status = _build_running_status(pod)
        for index, spec in enumerate(pod["spec"]["containers"]):
            if container in (None, spec["name"]):
                status["containerStatuses"][index] = _build_container_status(spec, {"terminated": terminated})
        if all("terminated" in entry["state"] for entry in status["containerStatuses"]):
            status["phase"] = "Failed" if code else "Succeeded"
        status["conditions"] = [_build_condition("Ready", "False")]
        return self._patch_pod_status(pod, status)

    def evict_pod(self, pod: Object) -> None:
        """Evict the pod through the Eviction API, as `kubectl drain` does."""
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.cluster.request(
            "POST", self.cluster.get_resource_path("Pod", name, namespace) + "/eviction", json=eviction
        )

    def finish_deletion(self, pod: Object) -> None:
        """Report the containers as terminated by SIGTERM, then delete the pod, as a kubelet does."""
        metadata = pod["metadata"]
        path = self.cluster.get_resource_path("Pod", metadata["name"], metadata["namespace"])
        with _ignore_stale_pod_errors():
            if pod["status"]["phase"] == "Running":
                self.terminate_pod(pod, 143)
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
            self.cluster.request("DELETE", path, json=options)

    @contextmanager
    def run_kubelet_loop(self, start: bool = True) -> Iterator[SimulatedNodes]:
        """Within the context, finish deletions on reachable nodes and, if `start`, run bound pods."""
        stop_event = threading.Event()
        thread = threading.Thread(target=self._watch_pods, args=(start, stop_event), daemon=True)
        thread.start()
        try:
            yield self
        finally:
            stop_event.set()

    def _watch_pods(self, start: bool, stop_event: threading.Event) -> None:
        path, query = self.cluster.get_resource_path("Pod"), {"watch": "true", "timeoutSeconds": "20"}
        while not stop_event.is_set():
            try:
                with self.cluster.http.stream("GET", path, params=query) as events:
                    for event in map(json.loads, events.raise_for_status().iter_lines()):
                        if stop_event.is_set():
                            return
                        if event["type"] in ("ADDED", "MODIFIED"):
                            self._sync_pod(event["object"], start)
            except httpx.HTTPError, ApiError:
                time.sleep(0.2)  # The API server is restarting. A new watch begins with every pod.

    def _sync_pod(self, pod: Object, start: bool) -> None:
        node = pod["spec"].get("nodeName")
        if node not in self.names or node in self._unreachable_nodes:
            return
        if "deletionTimestamp" in pod["metadata"]:
            self.finish_deletion(pod)
        elif pod["spec"].get("activeDeadlineSeconds") == 1 and pod["status"]["phase"] == "Running":
            with _ignore_stale_pod_errors():
                self.terminate_pod(pod, 143)
        elif start and pod["status"]["phase"] == "Pending" and "containerStatuses" not in pod["status"]:
            with _ignore_stale_pod_errors():
                self._patch_pod_status(pod, _build_running_status(pod), precondition_field="resourceVersion")

    def _patch_pod_status(self, pod: Object, status: Object, precondition_field: str = "uid") -> Object:
        metadata = pod["metadata"]
        changes = {"metadata": {precondition_field: metadata[precondition_field]}, "status": status}
        name, namespace = metadata["name"], metadata["namespace"]
        return self.cluster.patch("Pod", name, changes, namespace, "status", "strategic-merge")

    def _patch_ready_condition(self, name: str, ready: str) -> None:
        changes = {"status": {"conditions": [_build_ready_condition(ready)]}}
        self.cluster.patch("Node", name, changes, subresource="status")


@contextmanager
def _ignore_stale_pod_errors() -> Iterator[None]:
    """Ignore the errors for a pod that was modified, deleted or re-created after it was read."""
    try:
        yield
    except ApiError as error:
        if error.status not in (404, 409, 422):
            raise


def _format_timestamp(timestamp: datetime | None = None) -> str:
    return (timestamp or datetime.now(UTC)).strftime("%Y-%m-%dT%H:%M:%SZ")


def _build_condition(condition_type: str, status: str) -> Object:
    return {"type": condition_type, "status": status, "lastTransitionTime": _format_timestamp()}


def _build_ready_condition(status: str) -> Object:
    reason = "KubeletReady" if status == "True" else "NodeStatusUnknown"
    return _build_condition("Ready", status) | {"reason": reason, "lastHeartbeatTime": _format_timestamp()}


def _build_container_status(container: Object, state: Object) -> Object:
    is_running = "running" in state
    return {
        "name": container["name"],
        "image": container["image"],
        "imageID": "",
        "restartCount": 0,
        "ready": is_running,
        "started": is_running,
        "state": state,
    }


def _build_running_status(pod: Object) -> Object:
    running = {"running": {"startedAt": _format_timestamp()}}
    completed = {"terminated": {"exitCode": 0, "reason": "Completed"}}
    return {
        "phase": "Running",
        "podIP": get_pod_address(pod),
        "podIPs": [{"ip": get_pod_address(pod)}],
        "startTime": pod["status"].get("startTime", _format_timestamp()),
        "conditions": [
            _build_condition(kind, "True") for kind in ("Initialized", "ContainersReady", "Ready")
        ],
        "initContainerStatuses": [
            _build_container_status(container, running if container.get("restartPolicy") else completed)
            for container in pod["spec"].get("initContainers", [])
        ],
        "containerStatuses": [_build_container_status(entry, running) for entry in pod["spec"]["containers"]],
    }
