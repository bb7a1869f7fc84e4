"""Backups that are restored without UIDs, owner references or status."""

import pytest

from rackline.lifecycle.history import read_history
from rackline.plan import Progress, Sample
from tests.integration.operator.harness import JobHandle, get_name

CHILD_KINDS = ("ConfigMap", "Service", "NetworkPolicy", "Pod")


def strip_server_fields(body, kind):
    metadata = {
        key: body["metadata"][key] for key in ("name", "labels", "annotations") if key in body["metadata"]
    }
    return {key: value for key, value in body.items() if key != "status"} | {
        "kind": kind,
        "metadata": metadata,
    }


def restore_job(job, is_job_restored_first):
    """Back up and delete `job` and its children, create them again, and return the new job."""
    cluster, namespace = job.cluster, job.namespace
    manifest = strip_server_fields(job.get(), "TrainingJob")
    children = [strip_server_fields(child, kind) for kind in CHILD_KINDS for child in job.list_children(kind)]
    cluster.delete("TrainingJob", job.name, namespace)
    wait_for_no_children(job)
    if is_job_restored_first:
        restored_job = JobHandle(cluster, namespace, manifest)
        restored_job.wait_for_running_pods()
    for child in children:
        cluster.create(child, namespace)
    return restored_job if is_job_restored_first else JobHandle(cluster, namespace, manifest)


def wait_for_no_children(job):
    job.wait_until(
        lambda: not any(job.list_children(kind) for kind in CHILD_KINDS), "the children's deletion"
    )


@pytest.mark.parametrize("is_job_restored_first", [False, True])
def test_restored_job_replaces_orphaned_children(submit_job, kubelets, is_job_restored_first):
    kubelets.add_racks(2)
    old_job = submit_job()
    old_job.wait_for_running_pods()
    job = restore_job(old_job, is_job_restored_first)
    wait_for_no_children(old_job)
    job.wait_for_phase("Running", attempt=0, restarts=0)


@pytest.mark.parametrize(
    ("exit_code", "phase", "is_job_restored_first"),
    [(0, "Succeeded", False), (3, "Failed", False), (0, "Succeeded", True)],
)
def test_restored_finished_job_keeps_status_and_history(
    submit_job, kubelets, exit_code, phase, is_job_restored_first
):
    kubelets.add_racks(1)
    old_job = submit_job(workers=1, maxRestarts=0)
    [pod] = old_job.wait_for_running_pods()
    kubelets.terminate_pod(pod, exit_code, message=Progress(step=9, history=(Sample(9, 100.0),)).to_json())
    old_status = old_job.wait_for_phase(phase)
    old_job.wait_until(lambda: len(old_job.list_children("ConfigMap")) == 3, "the Plan, history and result")
    job = restore_job(old_job, is_job_restored_first)
    old_status.get("lastFailure", {}).pop("pod", None)
    assert job.wait_for_phase(phase) == old_status
    wait_for_no_children(old_job)
    job.wait_until(lambda: not job.list_pods())
    [history] = job.list_children("ConfigMap", "rackline.dev/content=history")
    assert [sample.step for sample in read_history(history).samples] == [9]
    job.wait_until(lambda: job.list_children("ConfigMap", "rackline.dev/content=result"))


def test_result_of_another_spec_is_not_restored(control_plane, namespace, submit_job, kubelets):
    kubelets.add_racks(2)
    old_job = submit_job(workers=1)
    kubelets.terminate_pod(old_job.wait_for_running_pods()[0], 0)
    old_job.wait_until(lambda: old_job.list_children("ConfigMap", "rackline.dev/content=result"))
    control_plane.kubectl("delete", "tj/job", "-n", namespace, "--cascade=orphan")
    submit_job(workers=2).wait_for_running_pods()
    wait_for_no_children(old_job)


def test_job_edited_after_finishing_is_restored_as_finished(submit_job, kubelets):
    kubelets.add_racks(2)
    old_job = submit_job(workers=1)
    kubelets.terminate_pod(old_job.wait_for_running_pods()[0], 0)

    def list_results():
        return old_job.list_children("ConfigMap", "rackline.dev/content=result")

    old_results = old_job.wait_until(list_results)
    old_job.patch_spec(workers=2)
    old_job.wait_until(lambda: list_results() != old_results)
    restore_job(old_job, is_job_restored_first=False).wait_for_phase("Succeeded", workers=1)


def test_orphans_without_same_named_job_are_kept(control_plane, namespace, submit_job, kubelets):
    kubelets.add_racks(4)
    kept_job, replaced_job = submit_job("kept"), submit_job("replaced")
    pod_names = [get_name(pod) for pod in kept_job.wait_for_running_pods()]
    replaced_job.wait_for_running_pods()
    control_plane.kubectl("delete", "tj/kept", "tj/replaced", "-n", namespace, "--cascade=orphan")
    submit_job("replaced").wait_for_running_pods()
    wait_for_no_children(replaced_job)
    assert [get_name(pod) for pod in kept_job.list_pods()] == pod_names
    assert all(kept_job.list_children(kind) for kind in CHILD_KINDS)
