"""Queueing, delegation, progress, security and robustness, through a real operator and API server."""

import time

import pytest

from rackline.lifecycle.history import read_history
from rackline.plan import Progress, Sample, Traffic
from tests.cluster import ApiError
from tests.integration.operator.harness import (
    JobHandle,
    build_manifest,
    enforce_quota,
    get_env,
    get_label,
    get_name,
    get_node_names,
    serve_progress,
)


@pytest.fixture
def high_priority(control_plane):
    body = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}}
    control_plane.create(body | {"value": 1000})
    yield {"priorityClassName": "urgent"}
    control_plane.delete("PriorityClass", "urgent")


def test_job_succeeds_with_children_and_events(control_plane, namespace, submit_job, kubelets):
    kubelets.add_racks(1, 1)
    job = submit_job()
    pods = job.wait_for_running_pods()
    assert [(level["name"], level["domains"]) for level in job.status["plan"]["levels"]] == [
        ("node", 2),
        ("rack", 2),
    ]
    assert job.list_children("Service")[0]["spec"]["clusterIP"] == "None"
    assert job.list_children("ConfigMap")[0]["immutable"]
    for pod in pods:
        kubelets.terminate_pod(pod, 0, message=Progress(step=9, loss=0.25, step_seconds=0.12).to_json())
    control_plane.kubectl("wait", "tj/job", "--for=condition=Succeeded", "-n", namespace)
    assert {"Succeeded", "9", "120ms", "0.25"} <= set(
        control_plane.kubectl("get", "tj", "-n", namespace).stdout.split()
    )
    job.wait_until(
        lambda: [event["reason"] for event in job.list_events()][-3:] == ["Admitted", "Started", "Completed"]
    )
    assert len(job.list_pods()) == 2


def test_gang_admission_is_atomic_across_operator_restart(submit_job, kubelets, operator):
    kubelets.add_racks(3)
    first = submit_job("first")
    first.wait_until(lambda: first.status.get("phase"))  # Otherwise either job's dry run can finish first.
    second = submit_job("second")
    pods = first.wait_for_running_pods()
    second.wait_until(lambda: "fits 1" in second.status.get("message", ""))
    versions = [job.get()["metadata"]["resourceVersion"] for job in (first, second)]
    operator.kill()
    operator.start().wait_for_role("leader")
    first.wait_until(lambda: operator.get_metric("rackline_reconcile_duration_seconds_count") >= 10)
    assert [job.get()["metadata"]["resourceVersion"] for job in (first, second)] == versions
    kubelets.terminate_pod(pods[0], 1)
    pods = first.wait_for_running_pods(attempt=1)
    assert not second.list_pods(), "a restarting job keeps its reservation"
    for pod in pods:
        kubelets.terminate_pod(pod, 0)
    second.wait_for_running_pods()


def test_higher_priority_job_preempts_only_required_victim(submit_job, kubelets, high_priority):
    kubelets.add_racks(4)
    older = submit_job("older", maxRestarts=0)
    older.wait_for_running_pods()
    time.sleep(1)  # Creation timestamps have a resolution of one second.
    newer = submit_job("newer", maxRestarts=0)
    newer.wait_for_running_pods()
    important = submit_job("important", pod=high_priority)
    pods = important.wait_for_running_pods()
    assert "/important" in newer.wait_for_phase("Queued", restarts=0)["lastFailure"]["message"]
    assert (newer.list_pods(), older.status["attempt"]) == ([], 0)
    for pod in pods:
        kubelets.terminate_pod(pod, 0)
    newer.wait_for_running_pods(attempt=1)


def test_spec_edit_during_unobserved_suspension_is_applied(submit_job, kubelets, operator):
    kubelets.add_racks(3)
    job = submit_job()
    job.wait_for_running_pods()
    with pytest.raises(ApiError, match="suspend"):
        job.patch_spec(networkPolicy={"openPorts": [6006]})
    operator.kill()
    job.patch_spec(suspend=True)
    job.patch_spec(workers=3, networkPolicy={"openPorts": [6006]}, suspend=False)
    operator.start()
    assert len(job.wait_for_running_pods(attempt=1)) == 3
    assert job.list_children("NetworkPolicy")[0]["spec"]["ingress"][2] == {
        "ports": [{"port": 6006, "protocol": "TCP"}]
    }
    job.wait_until(lambda: len(job.list_children("ConfigMap")) == 1)


def test_recreated_job_gets_new_pod_names(control_plane, namespace, submit_job, kubelets):
    kubelets.add_racks(2)
    old = submit_job().wait_for_running_pods()
    control_plane.delete("TrainingJob", "job", namespace)
    assert not set(map(get_name, submit_job().wait_for_running_pods())) & set(map(get_name, old))


def test_delegated_job_runs_after_scale_up_from_zero(submit_job, kubelets):
    job = submit_job(placement={"delegate": "scheduler"})
    job.wait_until(lambda: "no nodes available" in job.status.get("message", ""))
    kubelets.add_racks(2)
    job.wait_for_running_pods(attempt=0)


def test_planning_uses_tolerations_added_by_admission(control_plane, submit_job, nodes):
    nodes.add_node("gpu", taints=[{"key": "gpu", "effect": "NoSchedule"}])
    runtime = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": "gpu"},
        "handler": "gpu",
    }
    control_plane.create(runtime | {"scheduling": {"tolerations": [{"key": "gpu", "operator": "Exists"}]}})
    assert get_node_names(submit_job(workers=1, pod={"runtimeClassName": "gpu"}).wait_for_bound_pods()) == [
        "gpu"
    ]


def test_planning_drops_defaults_of_deleted_limit_range(control_plane, namespace, submit_job, nodes):
    limits = [{"type": "Container", "defaultRequest": {"memory": "64Gi"}}]
    limit_range = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "defaults"}}
    control_plane.create(limit_range | {"spec": {"limits": limits}}, namespace)
    nodes.add_node("small", resources={"cpu": "1"})
    job = submit_job(workers=1)
    job.wait_for_phase("Queued", reason="WaitingForRoom")
    nodes.add_node("large")
    job.wait_until(lambda: "short of memory" in job.status["message"])
    control_plane.delete("LimitRange", "defaults", namespace)
    job.wait_for_bound_pods(job.status["attempt"])


def test_aggregator_failure_restarts_job_without_offload(submit_job, kubelets):
    labels = {"rackline.dev/aggregator-memory": "64Mi", "rackline.dev/nic-bandwidth": "1G"}
    kubelets.add_racks(3, labels=labels)
    job = submit_job(sync={"offload": "switch"}, maxRestarts=0)
    job.wait_for_running_pods()
    kubelets.terminate_pod(job.list_pods("aggregator")[0], 137)
    assert [get_label(pod, "role") for pod in job.wait_for_running_pods(attempt=1)] == ["worker", "worker"]
    assert job.status["plan"]["offload"] == "none"


def test_injected_containers_pass_restricted_security_and_a_quota(control_plane, nodes, operator, request):
    namespace = control_plane.create_namespace({"pod-security.kubernetes.io/enforce": "restricted"})
    request.addfinalizer(lambda: control_plane.delete_namespace(namespace))
    hard = {"limits.cpu": "99", "limits.memory": "99Gi", "requests.cpu": "99", "requests.memory": "99Gi"}
    enforce_quota(control_plane, namespace, "limits", hard)
    nodes.add_racks(4, labels={"rackline.dev/nic-offload-cores": "1", "rackline.dev/nic-bandwidth": "1G"})
    container = {
        "resources": {"limits": {"cpu": "5", "memory": "2Gi"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {"securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}}
    specs = {}
    for name, sync in {"nic": {"offload": "nic"}, "servers": {"servers": 1}}.items():
        job = JobHandle(
            control_plane, namespace, build_manifest(name, container=container, pod=pod, sync=sync)
        )
        job.wait_for_phase("Starting")
        specs[name] = job.list_pods()[0]["spec"]
    engine = specs["nic"]["initContainers"][1]
    assert (get_env(engine)["RACKLINE_ROLE"], engine["restartPolicy"]) == ("engine", "Always")
    assert "/dev/shm" in [mount["mountPath"] for mount in engine["volumeMounts"]]
    assert get_env(specs["servers"]["containers"][0])["RACKLINE_ROLE"] == "server"


def test_progress_updates_status_history_and_metrics(submit_job, kubelets, operator):
    kubelets.add_racks(1, 1)
    job = submit_job()
    pods, token = job.wait_for_running_pods(), job.get_plan().token
    traffic = (Traffic("rack", 4_000_000, 1_000_000), Traffic("made-up", 1, 1))
    history = (Sample(1, 100.0, 0.5, 3.0), Sample(7, 103.0, 0.5, 2.0))
    progress = Progress(
        token, True, step=7, step_seconds=0.5, network_wait=0.25, traffic=traffic, history=history
    )
    before = operator.get_metric("rackline_gradient_raw_bytes_total")
    with serve_progress(pods[0], progress.to_json), serve_progress(pods[1], progress.to_json):
        job.wait_until(lambda: job.status.get("progress", {}).get("rawBytes") == 8_000_000)
        version = job.get()["metadata"]["resourceVersion"]
        time.sleep(1)
        assert job.get()["metadata"]["resourceVersion"] == version, "unchanged progress is not written"
    assert job.status["progress"]["display"] == {"stepTime": "500ms", "networkWait": "25%", "saved": "6.0MB"}
    assert operator.get_metric("rackline_gradient_raw_bytes_total") - before == 8_000_000
    assert operator.get_metric("rackline_jobs", phase="Running") == 1
    kubelets.terminate_pod(pods[0], 1, message=Progress(token, history=(Sample(8, 104.0),)).to_json())

    def get_history_steps():
        config_maps = job.list_children("ConfigMap", "rackline.dev/content=history")
        return [sample.step for config_map in config_maps for sample in read_history(config_map).samples]

    job.wait_until(lambda: get_history_steps() == [1, 7, 8])
    assert operator.get_metric("rackline_job_restarts_total", cause="Error") >= 1


def test_invalid_progress_responses_are_ignored(submit_job, kubelets):
    kubelets.add_racks(1)
    job = submit_job(workers=1)
    [pod], token = job.wait_for_running_pods(), job.get_plan().token
    responses = [
        Progress(token, step=1, reason="x" * 200_000).to_json(),
        Progress("another job's", step=2).to_json(),
        Progress(token, step=2**70).to_json(),
        Progress(token, step=3, loss=0.5).to_json().replace("0.5", "NaN"),
        "<html>",
    ]
    with serve_progress(pod, lambda: responses.pop() if responses else ""):
        job.wait_until(lambda: not responses)
    assert "progress" not in job.status
    with serve_progress(pod, Progress(token, step=4).to_json):
        job.wait_until(lambda: job.status.get("progress", {}).get("step") == 4)


def test_invalid_jobs_and_nodes_do_not_block_other_jobs(submit_job, kubelets):
    kubelets.add_node("odd", labels={"rackline.dev/nic-bandwidth": "fast"})
    kubelets.add_node("plain")
    invalid_jobs = [submit_job("junk", pod={"tolerations": "all"}), submit_job("quantity", cpu="lots")]
    waiting = submit_job("account", cpu="1", pod={"serviceAccountName": "absent"})
    submit_job(cpu="6").wait_for_running_pods()
    for job in invalid_jobs:
        job.wait_for_phase("Failed", reason="InvalidSpec")
    assert (
        'serviceaccount "absent" not found' in waiting.wait_for_phase("Queued", reason="Rejected")["message"]
    )
