"""An operator process and a client for one job, shared by the tests and the benchmarks."""

import signal
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from rackline.lifecycle import children
from rackline.spec.crd import build_crd
from tests.cluster import ControlPlane, Daemon, find_free_port, get_pod_address, wait_until


class OperatorProcess(Daemon):
    def __init__(self, cluster, *flags, identity="operator", kubeconfig=None):
        self.port = find_free_port()
        command = [sys.executable, "-m", "rackline.cli", "operator", "--image=rackline:test"]
        command += [f"--port={self.port}", f"--identity={identity}", *flags]
        env = cluster.env | {"KUBECONFIG": str(kubeconfig or cluster.kubeconfig)}
        super().__init__(command, cluster.directory / "logs" / f"{identity}-{self.port}.log", env)
        self._http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False, timeout=60)

    def get_text(self, path):
        with suppress(httpx.TransportError):
            return self._http.get(path).text.strip()

    def wait_for_role(self, role):
        self.wait_until(lambda: self.get_text("/readyz") == role)
        return self

    def get_metric(self, name, **labels):
        samples = (
            sample
            for family in text_string_to_metric_families(self.get_text("/metrics"))
            for sample in family.samples
        )
        return sum(
            sample.value
            for sample in samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def stop(self):
        """Send SIGTERM, so that the Lease is released, and return the exit code."""
        self.process.terminate()
        return self.process.wait(timeout=60)


def build_manifest(name="job", workers=2, cpu="8", container=None, pod=None, **spec):
    """Return a TrainingJob manifest. By default each worker requests a whole simulated node."""
    trainer = {"name": "train", "image": "train:1", "command": ["python", "train.py"]}
    trainer |= {"resources": {"requests": {"cpu": cpu}}, **(container or {})}
    pod = dict(pod or {})
    pod["containers"] = [trainer, *pod.get("containers", ())]
    return {
        "apiVersion": "rackline.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": name},
        "spec": {"workers": workers, "template": {"spec": pod}, **spec},
    }


class JobHandle:
    def __init__(self, cluster, namespace, body):
        self.cluster, self.namespace, self.name = cluster, namespace, body["metadata"]["name"]
        self.uid = cluster.create(body, namespace)["metadata"]["uid"]

    def get(self):
        return self.cluster.get("TrainingJob", self.name, self.namespace)

    @property
    def status(self):
        return self.get().get("status", {})

    def patch_spec(self, **spec):
        self.cluster.patch("TrainingJob", self.name, {"spec": spec}, self.namespace)

    def wait_for_phase(self, phase, **fields):
        def get_matching_status():
            status = self.status
            return status if {"phase": phase, **fields}.items() <= status.items() else None

        return self.wait_until(get_matching_status, f"{phase} {fields}")

    def wait_until(self, predicate, description="a condition"):
        return wait_until(
            predicate, lambda: f"{description}; the job is {self.get() and self.status}", interval=0.05
        )

    def list_children(self, kind, labels=""):
        selector = ",".join(filter(None, [f"rackline.dev/job-uid={self.uid}", labels]))
        return self.cluster.list(kind, self.namespace, selector)

    def list_pods(self, role=""):
        """Return the job's pods, sorted by role and index."""
        pods = self.list_children("Pod", role and f"rackline.dev/role={role}")
        return sorted(pods, key=lambda pod: (get_label(pod, "role"), int(get_label(pod, "index"))))

    def wait_for_bound_pods(self, attempt=0):
        """Return the pods of `attempt` once the scheduler has bound all of them."""

        def get_bound_pods():
            status = self.status
            pods = [pod for pod in self.list_pods() if get_label(pod, "attempt") == str(attempt)]
            is_complete = status.get("attempt") == attempt and len(pods) == status["pods"]
            return pods if is_complete and all("nodeName" in pod["spec"] for pod in pods) else None

        return self.wait_until(get_bound_pods, f"attempt {attempt} to be bound")

    def wait_for_running_pods(self, attempt=0):
        self.wait_for_phase("Running", attempt=attempt)
        return self.wait_for_bound_pods(attempt)

    def get_plan(self):
        selector = f"rackline.dev/content=plan,rackline.dev/attempt={self.status['attempt']}"
        return children.read_plan(
            self.wait_until(lambda: self.list_children("ConfigMap", selector), "a Plan")[0]
        )

    def list_events(self):
        return self.cluster.list("Event", self.namespace, fields=f"involvedObject.uid={self.uid}")


def get_label(pod, name):
    return pod["metadata"]["labels"][f"rackline.dev/{name}"]


def get_name(body):
    return body["metadata"]["name"]


def get_node_names(pods):
    return [pod["spec"]["nodeName"] for pod in pods]


def get_env(container):
    return {entry["name"]: entry.get("value") for entry in container["env"]}


@contextmanager
def serve_progress(pod, get_body, port=29502):
    """Serve `get_body()` as the pod's progress, on the pod's own loopback address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(get_body().encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((get_pod_address(pod), port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def start_dedicated_cluster(**options):
    """Yield a new control plane, for tests that disrupt or overload it."""
    with tempfile.TemporaryDirectory() as directory, ControlPlane(Path(directory), **options) as cluster:
        cluster.install_crd(build_crd())
        yield cluster


def enforce_quota(cluster, namespace, name, hard):
    """Create a ResourceQuota and wait for its status, without which it is not enforced."""
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}, "spec": {"hard": hard}}
    cluster.create(quota, namespace)
    wait_until(
        lambda: cluster.get("ResourceQuota", name, namespace)["status"].get("used"), "a quota's status"
    )


@contextmanager
def pause_process(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


@contextmanager
def block_deletion(cluster, pod):
    """Add a finalizer to `pod` until the context exits."""
    name, namespace = get_name(pod), pod["metadata"]["namespace"]
    cluster.patch("Pod", name, {"metadata": {"finalizers": ["example.com/held"]}}, namespace)
    try:
        yield
    finally:
        cluster.patch("Pod", name, {"metadata": {"finalizers": None}}, namespace)


def count_writes(cluster, resources, verbs=("POST", "PUT", "PATCH", "DELETE")):
    """Return the API server's count of requests with one of `verbs` for any of `resources`."""
    metric_lines = cluster.http.get("/metrics").text.splitlines()
    text = "\n".join(line for line in metric_lines if line.startswith("apiserver_request_total"))
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels["verb"] in verbs and sample.labels["resource"] in resources
    )
