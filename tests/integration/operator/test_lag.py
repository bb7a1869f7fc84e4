"""Kubernetes controllers whose state lags the operator's."""

import time

from tests.integration.operator.harness import (
    block_deletion,
    enforce_quota,
    get_name,
    get_node_names,
    pause_process,
)


def test_restart_keeps_nodes_while_quota_usage_is_stale(control_plane, namespace, submit_job, kubelets):
    kubelets.add_racks(6)
    enforce_quota(control_plane, namespace, "not-two-gangs", {"requests.cpu": str(8 * 11)})
    job = submit_job(workers=6)
    pods = job.wait_for_running_pods()
    with pause_process(control_plane.controllers):
        kubelets.terminate_pod(pods[1], 1)
        job.wait_until(lambda: job.list_children("ConfigMap", "rackline.dev/attempt=1"), "the next Plan")
        time.sleep(1)
    assert get_node_names(job.wait_for_running_pods(attempt=1)) == get_node_names(pods)
    assert job.status["lastFailure"]["cause"] == "Error"


def test_job_waits_for_volume_provisioning(submit_job, kubelets):
    kubelets.add_racks(2)
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    job = submit_job(
        pod={"volumes": [{"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}}]}
    )
    job.wait_for_phase("Starting", reason="WaitingForVolume", attempt=0)


def test_exit_0_after_deletion_during_operator_downtime_is_not_success(
    control_plane, namespace, operator, submit_job, nodes
):
    nodes.add_racks(1)
    job = submit_job(workers=1)
    pod = nodes.start_pod(job.wait_for_bound_pods()[0])
    job.wait_for_phase("Running")
    with block_deletion(control_plane, pod):
        operator.kill()
        control_plane.delete("Pod", get_name(pod), namespace)
        nodes.terminate_pod(pod, 0)
        time.sleep(1.1)  # Kubernetes timestamps have a resolution of one second.
        control_plane.delete("Pod", get_name(pod), namespace, grace_seconds=0)
        operator.start()
        job.wait_for_phase("Starting", attempt=1, restarts=0)
