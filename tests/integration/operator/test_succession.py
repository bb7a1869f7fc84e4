"""Preemption, and the replacement of deleted jobs."""

from tests.integration.operator.harness import (
    JobHandle,
    block_deletion,
    build_manifest,
    enforce_quota,
    get_name,
)


def test_job_does_not_preempt_while_dry_run_is_rejected(control_plane, namespace, submit_job, kubelets):
    kubelets.add_racks(2)
    victim = submit_job("victim")
    victim.wait_for_running_pods()
    pod = {"priorityClassName": "system-cluster-critical", "serviceAccountName": "missing"}
    urgent = submit_job("urgent", pod=pod)
    urgent.wait_until(lambda: 'serviceaccount "missing" not found' in urgent.status.get("message", ""))
    submit_job("later").wait_for_phase("Queued", reason="WaitingForRoom")
    assert (victim.status["phase"], victim.status["attempt"]) == ("Running", 0)
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "missing"}}
    control_plane.create(account, namespace)
    urgent.wait_for_running_pods()


def test_repeatedly_unschedulable_job_does_not_preempt(control_plane, namespace, submit_job, kubelets):
    kubelets.add_racks(2)
    victim = submit_job("victim")
    victim.wait_for_running_pods()
    unschedulable = submit_job(
        "unschedulable", workers=3, pod={"priorityClassName": "system-cluster-critical"}
    )
    unschedulable.wait_for_phase("Queued", reason="WaitingForRoom")
    status_patch = ["--subresource=status", "--type=merge", "-p", '{"status": {"unschedulable": 4}}']
    control_plane.kubectl("patch", "tj/unschedulable", "-n", namespace, *status_patch)
    # Otherwise the operator could observe the new node before the status.
    unschedulable.patch_spec(ttlSecondsAfterFinished=600)
    unschedulable.wait_for_phase("Queued", observedGeneration=2, unschedulable=4)
    kubelets.add_node("third")
    unschedulable.wait_until(lambda: "fits 1" in unschedulable.status["message"])
    submit_job("later").wait_for_phase("Queued", reason="WaitingForRoom")
    assert (victim.status["phase"], victim.status["attempt"]) == ("Running", 0)


def test_recreated_job_waits_for_pods_of_deleted_job(control_plane, namespace, submit_job, nodes):
    nodes.add_racks(4)
    old = submit_job()
    pods = [nodes.start_pod(pod) for pod in old.wait_for_bound_pods()]
    control_plane.delete("TrainingJob", "job", namespace)
    new = submit_job()
    new.wait_for_phase("Queued", reason="WaitingForPods")
    submit_job("other", workers=1).wait_for_bound_pods()
    assert new.list_pods() == []
    with nodes.run_kubelet_loop():
        assert not {*map(get_name, new.wait_for_running_pods())} & {*map(get_name, pods)}


def test_repeatedly_rejected_job_stops_preempting(control_plane, submit_job, kubelets, request):
    kubelets.add_racks(2)
    victim = submit_job("victim")
    victim.wait_for_running_pods()
    other_namespace = control_plane.create_namespace()
    request.addfinalizer(lambda: control_plane.delete_namespace(other_namespace))
    enforce_quota(control_plane, other_namespace, "no-services", {"services": "0"})
    urgent = JobHandle(
        control_plane, other_namespace, build_manifest(pod={"priorityClassName": "system-node-critical"})
    )
    urgent.wait_until(lambda: "repeatedly rejected" in urgent.status.get("message", ""))
    assert victim.status["attempt"] <= 2


def test_foreground_deletion_releases_reservation(control_plane, namespace, submit_job, kubelets):
    kubelets.add_racks(2)
    old = submit_job("old")
    with block_deletion(control_plane, old.wait_for_running_pods()[0]):
        control_plane.kubectl("delete", "tj/old", "-n", namespace, "--cascade=foreground", "--wait=false")
        submit_job("next").wait_for_running_pods()
        assert old.get()


def test_preemption_does_not_wait_for_orphaned_pods(control_plane, namespace, submit_job, kubelets):
    kubelets.add_racks(2)
    orphaned = submit_job("orphaned", workers=1)
    orphaned.wait_for_running_pods()
    submit_job("low", workers=1).wait_for_running_pods()
    control_plane.kubectl("delete", "tj/orphaned", "-n", namespace, "--cascade=orphan")
    submit_job(
        "urgent", workers=1, pod={"priorityClassName": "system-cluster-critical"}
    ).wait_for_running_pods()
