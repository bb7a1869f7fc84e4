"""Large launches and long queues do not block other work. `benchmarks.operator_isolation` has the timings."""

from tests.cluster import wait_until
from tests.integration.operator.harness import JobHandle, build_manifest, count_writes, get_name

LARGE_GANG_SIZE = 10_000


def count_pod_creations(cluster):
    return count_writes(cluster, ["pods"], ["POST"])


def test_large_launch_has_phase_and_stops_on_suspend_and_delete(control_plane, namespace, submit_job, nodes):
    nodes.add_racks(4, resources={"pods": str(LARGE_GANG_SIZE // 4)})
    initial_count = count_pod_creations(control_plane)
    with nodes.run_kubelet_loop(start=False):
        job = submit_job(workers=LARGE_GANG_SIZE, cpu="1m")
        job.wait_for_phase("Starting", pods=0)
        job.patch_spec(suspend=True)
        job.wait_for_phase("Suspended", attempt=1)
        job.wait_until(lambda: not job.list_pods())
        job.patch_spec(suspend=False)
        job.wait_for_phase("Starting", attempt=1, pods=0)
        control_plane.delete("TrainingJob", job.name, namespace)
        job.wait_until(lambda: not job.list_pods())
    assert count_pod_creations(control_plane) - initial_count < LARGE_GANG_SIZE / 10


def test_gang_created_in_slices_has_first_worker_last(submit_job, nodes):
    nodes.add_racks(1)
    job = submit_job(workers=40, cpu="1m", pod={"schedulerName": "absent"})
    job.wait_for_phase("Queued", pods=40)
    versions = [int(pod["metadata"]["resourceVersion"]) for pod in job.list_pods()]
    assert (len(versions), versions[0]) == (40, max(versions))


def test_large_launches_do_not_block_job_in_other_namespace(control_plane, submit_job, kubelets, request):
    kubelets.add_racks(2)
    busy_namespace = control_plane.create_namespace()
    request.addfinalizer(lambda: control_plane.delete_namespace(busy_namespace))
    # There are more launches than the operator has workers.
    manifests = [
        build_manifest(f"large-{index}", LARGE_GANG_SIZE, pod={"schedulerName": "absent"})
        for index in range(20)
    ]
    large_jobs = [JobHandle(control_plane, busy_namespace, manifest) for manifest in manifests]
    for large_job in large_jobs:
        large_job.wait_for_phase("Queued", reason="Delegated")
    job = submit_job()
    kubelets.terminate_pod(job.wait_for_running_pods()[1], 1)
    job.wait_for_phase("Running", attempt=1)
    assert [large_job.status["pods"] for large_job in large_jobs] == [0] * len(large_jobs)


def test_new_job_rewrites_bounded_number_of_queued_statuses(control_plane, namespace, submit_job, kubelets):
    def get_versions():
        jobs = control_plane.list("TrainingJob", namespace)
        return {(get_name(job), job["metadata"]["resourceVersion"]) for job in jobs}

    def wait_for_stable_versions():
        history = []
        wait_until(lambda: history.append(get_versions()) or history[-3:] == history[-1:] * 3, interval=0.3)
        return history[-1]

    kubelets.add_racks(4)
    submit_job("running").wait_for_running_pods()
    queued_jobs = [submit_job(f"queued-{index}", workers=3) for index in range(80)]
    for job in queued_jobs:
        job.wait_for_phase("Queued", reason="WaitingForRoom")
    old_versions = wait_for_stable_versions()
    # It changes both the free capacity and the head of the queue.
    submit_job("new", workers=1, pod={"priorityClassName": "system-cluster-critical"}).wait_for_running_pods()
    assert len(old_versions - wait_for_stable_versions()) <= 20
