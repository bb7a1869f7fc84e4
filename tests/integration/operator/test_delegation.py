"""Kueue and Volcano. The tests perform their controllers' writes, and run a model of Kueue's pod webhook."""

import base64
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.cluster import wait_until
from tests.integration.operator.harness import JobHandle, build_manifest, get_env, get_label, get_name
from tests.integration.operator.launchers import simulate_launchers

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
GROUP_NAME_LABEL = "kueue.x-k8s.io/pod-group-name"
RETRIABLE_ANNOTATION = "kueue.x-k8s.io/retriable-in-group"
REQUIRED_TOPOLOGY = "kueue.x-k8s.io/podset-required-topology"
VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


class KueueWebhookHandler(BaseHTTPRequestHandler):
    """Gates every pod and adds the finalizer, as Kueue does in a namespace with a default LocalQueue."""

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        pod_labels = review["request"]["object"]["metadata"].get("labels", {})
        pod_labels = {QUEUE_LABEL: "default", **pod_labels, "kueue.x-k8s.io/managed": "true"}
        gates = [{"name": "kueue.x-k8s.io/admission"}, {"name": "kueue.x-k8s.io/topology"}]
        patch = [
            {"op": "add", "path": "/metadata/labels", "value": pod_labels},
            {"op": "add", "path": "/metadata/finalizers", "value": ["kueue.x-k8s.io/managed"]},
            {"op": "add", "path": "/spec/schedulingGates", "value": gates},
        ]
        encoded_patch = base64.b64encode(json.dumps(patch).encode()).decode()
        request = review.pop("request")
        review["response"] = {
            "uid": request["uid"],
            "allowed": True,
            "patchType": "JSONPatch",
            "patch": encoded_patch,
        }
        body = json.dumps(review).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def webhook_client_config(control_plane):
    key_pair = control_plane.authority.issue_certificate("kueue-webhook", hosts=["IP:127.0.0.1"])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(key_pair.certificate, key_pair.key)
    with ThreadingHTTPServer(("127.0.0.1", 0), KueueWebhookHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        ca_bundle = base64.b64encode(control_plane.authority.root.certificate.read_bytes()).decode()
        yield {"url": f"https://127.0.0.1:{server.server_port}/", "caBundle": ca_bundle}
        server.shutdown()


@pytest.fixture
def kueue(control_plane, namespace, operator, kubelets, webhook_client_config):
    """Installs the webhook for `namespace`, and adds a rack of two nodes."""
    webhook = {
        "name": "pods.kueue.example.com",
        "clientConfig": webhook_client_config,
        "rules": [
            {"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        ],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    header = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    control_plane.create(header | {"metadata": {"name": namespace}, "webhooks": [webhook]})
    pod = {"metadata": {"name": "probe"}, "spec": {"containers": [{"name": "probe", "image": "probe"}]}}
    path = control_plane.get_resource_path("Pod", None, namespace) + "?dryRun=All"
    wait_until(
        lambda: "schedulingGates" in control_plane.request("POST", path, json=pod)["spec"], "the webhook"
    )
    kubelets.add_racks(2)
    yield
    control_plane.delete("TrainingJob", None, namespace)
    control_plane.delete("MutatingWebhookConfiguration", namespace)
    for pod in control_plane.list("Pod", namespace):
        patch_pod(control_plane, pod, {"metadata": {"finalizers": None}})


def patch_pod(cluster, pod, patch):
    cluster.patch("Pod", get_name(pod), patch, pod["metadata"]["namespace"])


def submit_kueue_job(submit_job, **spec):
    return submit_job(placement={"delegate": "kueue", "queue": "team"}, **spec)


def list_attempt_pods(job, attempt):
    return [pod for pod in job.list_pods() if get_label(pod, "attempt") == str(attempt)]


def wait_for_gated_pods(job, attempt=0):
    job.wait_for_phase("Queued", attempt=attempt, pods=2)
    return list_attempt_pods(job, attempt)


def admit_attempt(job, attempt=0):
    for pod in wait_for_gated_pods(job, attempt):
        patch_pod(job.cluster, pod, {"spec": {"schedulingGates": None}})
    return job.wait_for_running_pods(attempt)


def stop_pods(job, pods, reason):
    """Set the condition and delete each pod, as Kueue's `Stop` does."""
    condition = {"type": "TerminationTarget", "status": "True", "reason": reason, "message": "from Kueue"}
    for pod in pods:
        patch = {"status": {"conditions": [condition]}}
        job.cluster.patch("Pod", get_name(pod), patch, job.namespace, "status", "strategic-merge")
        job.cluster.delete("Pod", get_name(pod), job.namespace)
        if reason == "WorkloadDeleted":
            patch_pod(job.cluster, pod, {"metadata": {"finalizers": None}})


def get_workloads(pods):
    return {pod["metadata"]["labels"][GROUP_NAME_LABEL] for pod in pods}


def get_retriable_values(pods):
    return {pod["metadata"]["annotations"].get(RETRIABLE_ANNOTATION) for pod in pods}


def test_pods_inherit_priority_class_time_limit_and_topology_request(control_plane, namespace, kueue):
    job_labels = {
        QUEUE_LABEL: "team",
        "kueue.x-k8s.io/priority-class": "high",
        "kueue.x-k8s.io/max-exec-time-seconds": "3600",
    }
    manifest = build_manifest(placement={"within": "rack"})
    manifest["metadata"] |= {
        "labels": job_labels,
        "annotations": {"provreq.kueue.x-k8s.io/maxRunDurationSeconds": "600"},
    }
    job = JobHandle(control_plane, namespace, manifest)
    pods = wait_for_gated_pods(job)
    assert get_workloads(pods) == {job.status["kueue"]["workload"]}
    for pod in pods:
        assert job_labels.items() <= pod["metadata"]["labels"].items()
        assert pod["metadata"]["annotations"][REQUIRED_TOPOLOGY] == "rackline.dev/rack"
        assert pod["metadata"]["annotations"]["provreq.kueue.x-k8s.io/maxRunDurationSeconds"] == "600"
        assert get_env(pod["spec"]["containers"][0])["RACKLINE_FAIL_ON_STOP"] == "1"


def test_restart_and_eviction_reuse_workload_until_job_finishes(submit_job, kubelets, kueue):
    job = submit_kueue_job(submit_job)
    kubelets.terminate_pod(admit_attempt(job)[1], 1)
    stop_pods(job, admit_attempt(job, attempt=1), "WorkloadEvictedDueToPreempted")
    pods = admit_attempt(job, attempt=2)
    assert (job.status["restarts"], job.status["lastFailure"]["cause"]) == (1, "Preempted")
    assert len(get_workloads(job.list_pods())) == 1
    assert get_retriable_values(job.list_pods()) == {None}
    for pod in pods:
        kubelets.terminate_pod(pod, 0)
    job.wait_for_phase("Succeeded")
    job.wait_until(lambda: get_retriable_values(job.list_pods()) == {"false"})


def test_restart_after_succeeded_pod_releases_workload_and_uses_new_one(submit_job, kubelets, kueue):
    """Kueue counts a Succeeded pod as a member, and would delete its replacement as an excess pod."""
    job = submit_kueue_job(submit_job)
    old_pods = admit_attempt(job)
    kubelets.terminate_pod(old_pods[0], 0)
    job.wait_for_phase("Running", finishedWorkers=[0])
    kubelets.terminate_pod(old_pods[1], 1)
    new_pods = wait_for_gated_pods(job, attempt=1)
    assert get_workloads(new_pods).isdisjoint(get_workloads(old_pods))
    job.wait_until(lambda: get_retriable_values(list_attempt_pods(job, 0)) == {"false"})
    assert get_retriable_values(list_attempt_pods(job, 1)) == {None}


def test_pod_on_lost_node_is_marked_failed_and_replaced_in_same_workload(submit_job, kubelets, kueue):
    job = submit_kueue_job(submit_job)
    old_pods = admit_attempt(job)
    kubelets.mark_unreachable(old_pods[1]["spec"]["nodeName"])
    assert get_workloads(wait_for_gated_pods(job, attempt=1)) == get_workloads(old_pods)
    assert [pod["status"]["phase"] for pod in list_attempt_pods(job, 0)] == ["Failed", "Failed"]
    assert job.status["lastFailure"]["cause"] == "NodeLost"


def test_job_with_training_state_replaces_only_lost_pod_in_same_workload(submit_job, kubelets, kueue):
    kubelets.add_node("spare", "r0")
    job = submit_kueue_job(submit_job)
    with simulate_launchers(job.cluster, job.namespace) as launchers:
        survivor, lost_pod = admit_attempt(job)
        job.wait_until(lambda: get_name(survivor) in launchers.by_pod)
        launchers.by_pod[get_name(survivor)].has_snapshot = True
        # The step of a later report shows that the operator has polled since then.
        step = launchers.by_pod[get_name(survivor)].get_progress().step
        job.wait_until(lambda: job.status.get("progress", {}).get("step", 0) > step)
        kubelets.mark_unreachable(lost_pod["spec"]["nodeName"])
        (replacement,) = job.wait_until(
            lambda: [pod for pod in job.list_pods() if pod["spec"].get("schedulingGates")]
        )
        assert job.cluster.get("Pod", get_name(lost_pod), job.namespace)["status"]["phase"] == "Failed"
        assert get_workloads([replacement]) == get_workloads([survivor])
        assert "affinity" not in replacement["spec"]
        patch_pod(job.cluster, replacement, {"spec": {"schedulingGates": None}})
        job.wait_for_phase("Running", attempt=0, inPlaceRestarts=2)
        plan = launchers.by_pod[get_name(survivor)].plan
    pods = [job.cluster.get("Pod", get_name(pod), job.namespace) for pod in (survivor, replacement)]
    assert not plan.is_provisional
    assert {worker.pod: worker.node for worker in plan.workers} == {
        get_name(pod): pod["spec"]["nodeName"] for pod in pods
    }


@pytest.mark.parametrize("action", ["suspend", "delete"])
def test_suspended_or_deleted_job_releases_workload(control_plane, namespace, submit_job, kueue, action):
    job = submit_kueue_job(submit_job)
    admit_attempt(job)
    if action == "suspend":
        job.patch_spec(suspend=True)
    else:
        control_plane.delete("TrainingJob", job.name, namespace)
    job.wait_until(lambda: get_retriable_values(job.list_pods()) == {"false"})


def test_deactivated_job_waits_in_same_workload(submit_job, kueue):
    job = submit_kueue_job(submit_job)
    old_pods = admit_attempt(job)
    stop_pods(job, old_pods, "WorkloadEvictedDueToDeactivated")
    assert get_workloads(wait_for_gated_pods(job, attempt=1)) == get_workloads(old_pods)
    assert "spec.active" in job.wait_for_phase("Queued", reason="Deactivated")["message"]
    admit_attempt(job, attempt=1)
    assert not job.status["kueue"]["deactivated"]


@pytest.mark.parametrize("stopped_pod_count", [1, 2])
def test_job_with_deleted_workload_waits_for_resume(submit_job, kueue, stopped_pod_count):
    """Kueue does not mark a pod that the operator has deleted first."""
    job = submit_kueue_job(submit_job)
    old_pods = admit_attempt(job)
    stop_pods(job, old_pods[:stopped_pod_count], "WorkloadDeleted")
    job.wait_until(lambda: "Suspend and resume" in job.status["message"])
    job.patch_spec(suspend=True)
    job.wait_for_phase("Suspended", attempt=1)
    assert list_attempt_pods(job, 1) == []
    job.patch_spec(suspend=False)
    assert get_workloads(admit_attempt(job, attempt=1)).isdisjoint(get_workloads(old_pods))


def test_exceeding_kueue_time_limit_fails_job(submit_job, kueue):
    job = submit_kueue_job(submit_job)
    stop_pods(job, admit_attempt(job), "WorkloadEvictedDueToDeactivatedDueToMaximumExecutionTimeExceeded")
    assert "from Kueue" in job.wait_for_phase("Failed", reason="DeadlineExceeded", attempt=0)["message"]


@pytest.mark.parametrize(("delegate", "attempt"), [("auto", 0), ("scheduler", 1)])
def test_default_local_queue_delegates_job_as_pod_group(submit_job, kueue, delegate, attempt):
    """A job that Rackline places is delegated after its dry run, and any other once its pods are created."""
    job = submit_job(placement={"delegate": delegate})
    pods = admit_attempt(job, attempt)
    assert get_workloads(pods) == {job.status["kueue"]["workload"]}
    assert [(pod["metadata"]["labels"][QUEUE_LABEL], "affinity" in pod["spec"]) for pod in pods] == [
        ("default", False)
    ] * 2


def test_kueue_job_waits_for_admission_and_is_ranked_by_bound_nodes(
    control_plane, namespace, submit_job, nodes
):
    gate = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}
    job = submit_job(
        workers=4, pod=gate, placement={"delegate": "kueue", "queue": "team"}, startupDeadlineSeconds=60
    )
    assert "startTime" not in job.wait_for_phase("Queued", reason="Delegated", pods=4)
    node_names = nodes.add_racks(2, 2)
    for pod, node in zip(
        job.list_pods(), [node_names[0], node_names[2], node_names[1], node_names[3]], strict=True
    ):
        assert "affinity" not in pod["spec"]
        assert pod["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
        assert pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "4"
        admitted = {"schedulingGates": None, "nodeSelector": {"kubernetes.io/hostname": node}}
        control_plane.patch("Pod", get_name(pod), {"spec": admitted}, namespace)
    assert [(worker.index, worker.node) for worker in job.get_plan().workers] == list(
        zip([0, 2, 1, 3], node_names, strict=True)
    )
    job.wait_for_phase("Starting")


def test_volcano_job_creates_pod_group_with_queue_and_min_resources(control_plane, namespace, submit_job):
    job = submit_job(placement={"delegate": "volcano", "queue": "team"})
    assert "install Volcano" in job.wait_for_phase("Queued", reason="Rejected")["message"]
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "scheduling.volcano.sh",
        "names": {"kind": "PodGroup", "plural": "podgroups"},
        "scope": "Namespaced",
        "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
    }
    crd = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
    control_plane.create(crd | {"metadata": {"name": "podgroups.scheduling.volcano.sh"}})
    job.wait_for_phase("Queued", reason="Delegated")
    [group], pod = job.list_children("PodGroup"), job.list_pods()[0]
    assert group["spec"] == {"minMember": 2, "minResources": {"cpu": "16000m", "pods": "2"}, "queue": "team"}
    assert pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == get_name(group)
    assert pod["spec"]["schedulerName"] == "volcano"

    gpu_container = {"resources": {"limits": {"cpu": "500m", "memory": "1Gi", "nvidia.com/gpu": 4}}}
    server_resources = {"requests": {"cpu": "2"}}
    sync = {"strategy": "parameter-server", "servers": 1, "serverResources": server_resources}
    for name in ("job-annotation", "template-annotation"):
        manifest = build_manifest(name, container=gpu_container, pod={"schedulerName": "volcano"}, sync=sync)
        annotated_object = manifest if name == "job-annotation" else manifest["spec"]["template"]
        annotated_object.setdefault("metadata", {})["annotations"] = {VOLCANO_QUEUE: "research"}
        job = JobHandle(control_plane, namespace, manifest)
        job.wait_for_phase("Queued", pods=3)
        min_resources = {"cpu": "3000m", "memory": str(2 << 30), "nvidia.com/gpu": "8", "pods": "3"}
        [group] = job.list_children("PodGroup")
        assert group["spec"] == {"minMember": 3, "minResources": min_resources, "queue": "research"}
