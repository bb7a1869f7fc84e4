"""Restarts in place, pod replacement and elastic size, through a real operator, API server and scheduler."""

import pytest

from rackline.lifecycle.history import read_history
from tests.cluster import ApiError
from tests.integration.operator.harness import enforce_quota, get_label, get_name
from tests.integration.operator.launchers import simulate_launchers


@pytest.fixture
def launchers(control_plane, namespace):
    with simulate_launchers(control_plane, namespace) as launchers:
        yield launchers


def wait_for_generation(job, generation, **fields):
    """Return the node of each running pod, by name, once `generation` has taken a step in attempt 0."""
    job.wait_until(
        lambda: job.status.get("recovery", {}).get("latestStep", {}).get("generation") == generation,
        f"generation {generation}",
    )
    job.wait_for_phase("Running", attempt=0, canRestartInPlace=True, **fields)
    return {
        get_name(pod): pod["spec"]["nodeName"]
        for pod in job.list_pods()
        if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
    }


def scale_job(job, worker_count):
    changes = {"spec": {"replicas": worker_count}}
    job.cluster.patch("TrainingJob", job.name, changes, job.namespace, "scale")


def test_process_failure_restarts_in_same_pods_until_max_restarts(submit_job, kubelets, launchers):
    kubelets.add_racks(2)
    job = submit_job(maxRestarts=1)
    first, second = pods = wait_for_generation(job, 0)
    launchers.by_pod[first].fail(1, peer_lost=True)
    launchers.by_pod[second].fail(137, oom_killed=True)
    assert wait_for_generation(job, 1, restarts=1) == pods
    assert (job.status["lastFailure"]["pod"], job.status["lastFailure"]["cause"]) == (second, "OOMKilled")
    assert launchers.by_pod[first].directives[-1].restart_count == 1

    def list_marked_causes():
        config_maps = job.list_children("ConfigMap", "rackline.dev/content=history")
        return [mark.cause for config_map in config_maps for mark in read_history(config_map).recoveries]

    assert job.wait_until(list_marked_causes) == ["OOMKilled"]
    launchers.by_pod[first].fail(3)
    assert job.wait_for_phase("Failed", reason="RestartLimitExceeded")["lastFailure"]["exitCode"] == 3
    job.wait_until(
        lambda: [(get_name(pod), pod["status"]["phase"]) for pod in job.list_pods()] == [(first, "Failed")]
    )


def test_lost_node_replaces_only_its_pod(submit_job, kubelets, launchers, operator):
    kubelets.add_racks(2, 2)
    job = submit_job(workers=3)
    pods = wait_for_generation(job, 0)
    lost_pod, *survivors = pods
    operator.kill()
    kubelets.mark_unreachable(pods[lost_pod])
    operator.start()
    new_pods = wait_for_generation(job, 1, restarts=0)
    (replacement,) = new_pods.keys() - pods.keys()
    assert new_pods.keys() - {replacement} == set(survivors)
    assert new_pods[replacement] not in pods.values()
    for name in new_pods:
        plan = launchers.by_pod[name].plan
        assert {worker.pod: worker.node for worker in plan.workers} == new_pods
        assert (plan.generation, plan.workers[0].pod) == (1, replacement)
    kubelets.restore_node(pods[lost_pod])


def test_drain_starts_next_generation_only_after_evicted_pod_has_terminated(submit_job, kubelets, launchers):
    kubelets.add_racks(3)
    job = submit_job()
    survivor, _ = pods = wait_for_generation(job, 0)
    evicted = job.list_pods()[1]
    assert evicted["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
    drained_node = pods[get_name(evicted)]
    job.cluster.patch("Node", drained_node, {"spec": {"unschedulable": True}})
    kubelets.names.remove(drained_node)  # Its kubelet leaves the pod running for now.
    kubelets.evict_pod(evicted)
    job.wait_until(lambda: len(job.list_children("ConfigMap", "rackline.dev/content=plan")) == 2)
    (stop,) = job.wait_until(lambda: launchers.by_pod[survivor].directives)
    assert (stop.is_graceful, stop.should_start, len(job.list_pods())) == (True, False, 2)
    kubelets.names.append(drained_node)
    kubelets.finish_deletion(evicted)
    new_pods = wait_for_generation(job, 1, restarts=0)
    assert survivor in new_pods
    assert drained_node not in new_pods.values()


def test_scale_subresource_shrinks_and_grows_running_job(submit_job, kubelets, launchers):
    kubelets.add_racks(2, 2)
    job = submit_job(workers=4)
    pods = wait_for_generation(job, 0, workers=4)
    scale_job(job, 2)
    kept_pods = wait_for_generation(job, 1, workers=2)
    assert list(kept_pods) == list(pods)[:2]
    scale_job(job, 4)
    assert kept_pods.items() < wait_for_generation(job, 2, workers=4, restarts=0).items()
    plan = launchers.by_pod[next(iter(pods))].plan
    assert ([worker.index for worker in plan.workers], plan.base_worker_count) == ([0, 1, 2, 3], 4)
    for pod in job.list_pods():
        kubelets.terminate_pod(pod, 0)
    job.wait_for_phase("Succeeded")


def test_elastic_job_starts_at_feasible_size_and_shrinks_on_node_loss_and_preemption(
    control_plane, submit_job, kubelets, launchers
):
    kubelets.add_racks(4)
    job = submit_job("elastic", workers=6, minWorkers=2)
    pods = wait_for_generation(job, 0, workers=4)
    with pytest.raises(ApiError, match="minWorkers cannot exceed workers"):
        scale_job(job, 1)
    lost_node = list(pods.values())[-1]
    kubelets.mark_unreachable(lost_node)
    assert wait_for_generation(job, 1, workers=3).items() < pods.items()

    body = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "higher"}}
    control_plane.create(body | {"value": 1000})
    important = submit_job("important", workers=1, pod={"priorityClassName": "higher"})
    important.wait_for_running_pods()
    assert wait_for_generation(job, 2, workers=2, restarts=0).items() < pods.items()
    control_plane.delete("PriorityClass", "higher")
    kubelets.restore_node(lost_node)


def test_job_scale_up_is_limited_by_quota(control_plane, namespace, submit_job, kubelets, launchers):
    kubelets.add_racks(4)
    enforce_quota(control_plane, namespace, "cpu", {"requests.cpu": "24"})
    job = submit_job(workers=2, minWorkers=1)
    wait_for_generation(job, 0, workers=2)
    scale_job(job, 4)
    wait_for_generation(job, 1, workers=3)


def test_job_with_unreachable_launchers_is_resized_with_new_pods(submit_job, kubelets):
    kubelets.add_racks(3)
    job = submit_job()
    job.wait_for_running_pods()
    scale_job(job, 3)
    assert [get_label(pod, "index") for pod in job.wait_for_running_pods(attempt=1)] == ["0", "1", "2"]
    assert job.status["restarts"] == 0
