"""Installs Rackline and runs jobs on real kubelets, through helm and kubectl as a user does."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from rackline.spec.quantity import parse_integer_quantity
from tests.cluster import images
from tests.cluster.client import Cluster, Object
from tests.cluster.waiting import wait_until

CHART_DIRECTORY = images.REPOSITORY / "charts" / "rackline"
EXAMPLES_DIRECTORY = images.REPOSITORY / "workloads" / "examples"
RELEASE_NAMESPACE = "rackline"
SYSTEM_NODE = "r1-n1"
"""The chart's pods are pinned to this node, so that another node's failure affects only jobs."""
SHARED_MOUNT = "/shared"


def install_chart(cluster: Cluster, *settings: str) -> None:
    """Install or upgrade the chart with `--set` values, in a namespace that admits only restricted pods."""
    if cluster.get("Namespace", RELEASE_NAMESPACE) is None:
        metadata = {"name": RELEASE_NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    repository, tag = images.RACKLINE_IMAGE.split(":")
    node_selectors = [
        rf"{component}.nodeSelector.kubernetes\.io/hostname={SYSTEM_NODE}"
        for component in ("operator", "api")
    ]
    flags = [
        f"--set={setting}"
        for setting in (f"image.repository={repository}", f"image.tag={tag}", *node_selectors, *settings)
    ]
    options = ["--install", f"--namespace={RELEASE_NAMESPACE}", "--wait", "--timeout=240s"]
    result = cluster.helm("upgrade", "rackline", CHART_DIRECTORY, *options, *flags, check=False)
    if result.returncode:
        raise RuntimeError(f"{result.stderr}\n{describe_namespace(cluster, RELEASE_NAMESPACE)}")
    wait_until(
        lambda: (
            not any("deletionTimestamp" in pod["metadata"] for pod in cluster.list("Pod", RELEASE_NAMESPACE))
        ),
        lambda: (
            f"the previous release's pods to terminate:\n{describe_namespace(cluster, RELEASE_NAMESPACE)}"
        ),
    )


def describe_namespace(cluster: Cluster, namespace: str) -> str:
    """Return the namespace's pods, warning events and log tails, for a failure message."""
    lines = [
        cluster.kubectl("get", "pods", "-n", namespace, "-o", "wide").stdout,
        cluster.kubectl("events", "-n", namespace, "--types=Warning").stdout,
    ]
    for pod in cluster.list("Pod", namespace):
        name = pod["metadata"]["name"]
        options = ["--all-containers", "--tail=25", "--request-timeout=5s"]
        log = cluster.kubectl("logs", name, "-n", namespace, *options, check=False)
        lines.append(f"--- {name}\n{log.stdout}{log.stderr}")
    return "\n".join(lines)


def build_pod_template(
    cluster: Cluster, command: Sequence[str], shared_directory: Path | None = None
) -> Object:
    """Return a pod template that runs `command` and requests 60% of a node's memory, so one fits per node.

    `shared_directory` is mounted at SHARED_MOUNT.
    """
    memory = (
        parse_integer_quantity(cluster.get("Node", SYSTEM_NODE)["status"]["allocatable"]["memory"]) * 6 // 10
    )
    resources = {"requests": {"cpu": "300m", "memory": str(memory)}}
    container = {
        "name": "train",
        "image": images.TRAINING_IMAGE,
        "command": list(command),
        "resources": resources,
    }
    spec = {"containers": [container]}
    if shared_directory:
        shared_directory.chmod(0o777)
        container["volumeMounts"] = [{"name": "shared", "mountPath": SHARED_MOUNT}]
        spec["volumes"] = [{"name": "shared", "hostPath": {"path": str(shared_directory)}}]
    return {"spec": spec}


def build_training_job(template: Object, workers: int = 4, name: str = "job", **spec: object) -> Object:
    return {
        "apiVersion": "rackline.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": name},
        "spec": {"workers": workers, "maxRestarts": 0, "template": template, **spec},
    }


def run_pod(cluster: Cluster, command: Sequence[str]) -> str:
    """Run `command` in a standalone pod of the training image, and return its log."""
    spec = build_pod_template(cluster, command)["spec"] | {"restartPolicy": "Never"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "bare-"}, "spec": spec}
    name = cluster.create(pod, "default")["metadata"]["name"]

    def has_terminated() -> bool:
        return cluster.get("Pod", name, "default")["status"]["phase"] in ("Succeeded", "Failed")

    wait_until(has_terminated, lambda: describe_namespace(cluster, "default"), timeout=240, interval=0.25)
    return cluster.kubectl("logs", name).stdout


def read_pod_log(cluster: Cluster, pod: Object, timestamps: bool = False) -> str:
    """Return the log of the pod's first container, or an empty string if it has not started."""
    path = cluster.get_resource_path("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"])
    query = {"container": pod["spec"]["containers"][0]["name"], "timestamps": timestamps}
    response = cluster.http.get(f"{path}/log", params=query)
    return response.text if response.is_success else ""


def signal_script(cluster: Cluster, pod: Object, signal: str) -> float:
    """Send `signal` to the pod's ranks, or else to the children of PID 1. Return the Unix time of sending."""
    script = (
        "ranks=$(grep -sho '\"pid\": [0-9]*' /rackline/runtime/run-*/rank-*.json | cut -d' ' -f2); "
        "children=$(grep -ls '^PPid:.1$' /proc/[0-9]*/status | cut -d/ -f3); "
        f"date +%s.%N; kill -{signal} ${{ranks:-$children}}"
    )
    # The container may terminate, killing the shell before it exits.
    arguments = [pod["metadata"]["name"], "-n", pod["metadata"]["namespace"], "--", "sh", "-c", script]
    return float(cluster.kubectl("exec", *arguments, check=False).stdout)


def parse_final_loss(log: str) -> float:
    match = re.search(r"final validation loss (\S+)", log)
    assert match, log
    return float(match[1])


class AppliedJob:
    def __init__(self, cluster: Cluster, namespace: str, manifest: Object):
        self.cluster, self.namespace, self.name = cluster, namespace, manifest["metadata"]["name"]
        cluster.kubectl("apply", "--namespace", namespace, "--filename", "-", input=json.dumps(manifest))

    @property
    def status(self) -> Object:
        return self.cluster.get("TrainingJob", self.name, self.namespace).get("status", {})

    def list_pods(self, role: str = "worker") -> list[Object]:
        """Return the current attempt's latest pod of each index with `role`, sorted by index."""
        attempt = self.status.get("attempt", 0)
        labels = f"rackline.dev/job={self.name},rackline.dev/role={role},rackline.dev/attempt={attempt}"
        pods = self.cluster.list("Pod", self.namespace, labels)
        pods.sort(key=lambda pod: int(pod["metadata"]["labels"].get("rackline.dev/generation", 0)))
        pods_by_index = {int(pod["metadata"]["labels"]["rackline.dev/index"]): pod for pod in pods}
        return [pods_by_index[index] for index in sorted(pods_by_index)]

    def read_log(self, timestamps: bool = False) -> str:
        """Return the log of the first worker."""
        return "".join(read_pod_log(self.cluster, pod, timestamps) for pod in self.list_pods()[:1])

    def signal_script(self, index: int, signal: str) -> float:
        """Send `signal` to the script of worker `index`, and return the Unix time of sending."""
        return signal_script(self.cluster, self.list_pods()[index], signal)

    def wait_until(self, predicate: Callable[[], object], description: str, timeout: float = 240) -> None:
        """Wait until `predicate` is true. Raises AssertionError immediately if the job fails."""

        def poll_predicate() -> object:
            if self.status.get("phase") == "Failed":
                raise AssertionError(f"the job failed while waiting for {self._describe_state(description)}")
            return predicate()

        wait_until(poll_predicate, lambda: self._describe_state(description), timeout, interval=0.5)

    def wait_for_log(self, pattern: str) -> None:
        self.wait_until(lambda: re.search(pattern, self.read_log()), f"{pattern!r} in the log")

    def wait_for_success(self) -> Object:
        self.wait_until(lambda: self.status.get("phase") == "Succeeded", "phase Succeeded")
        return self.status

    def _describe_state(self, description: str) -> str:
        reports = [
            describe_namespace(self.cluster, namespace) for namespace in (self.namespace, RELEASE_NAMESPACE)
        ]
        return "\n".join([description, json.dumps(self.status, indent=1), *reports])
