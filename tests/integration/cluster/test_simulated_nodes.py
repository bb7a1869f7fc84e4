"""Simulated nodes reproduce the kubelet behavior that other tests depend on."""

from tests.cluster import wait_until


def create_running_pod(cluster, namespace):
    spec = {"containers": [{"name": "main", "image": "none"}], "restartPolicy": "Never"}
    cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one"}, "spec": spec}, namespace)
    return wait_until(lambda: cluster.list("Pod", namespace, fields="status.phase=Running"))[0]


def test_scheduled_pod_runs_and_reports_failure(control_plane, namespace, nodes):
    nodes.add_racks(1)
    with nodes.run_kubelet_loop():
        pod = create_running_pod(control_plane, namespace)
    assert pod["spec"]["nodeName"] == "r0-n0"
    assert nodes.terminate_pod(pod, 137, reason="OOMKilled")["status"]["phase"] == "Failed"
    assert "OOMKilled" in control_plane.kubectl("get", "pods", "-n", namespace).stdout


def test_evicted_pod_stays_terminating_until_node_is_restored(control_plane, namespace, nodes):
    (node,) = nodes.add_racks(1)
    with nodes.run_kubelet_loop():
        pod = create_running_pod(control_plane, namespace)
        nodes.mark_unreachable(node)
        nodes.evict_pod(pod)
        taints = wait_until(lambda: control_plane.get("Node", node)["spec"].get("taints"))
        assert taints[0]["key"] == "node.kubernetes.io/unreachable"
        assert control_plane.get("Pod", "one", namespace)["metadata"]["deletionTimestamp"]
        nodes.restore_node(node)
        assert control_plane.get("Pod", "one", namespace) is None
