"""A job recovers from a fault during training and reaches the same final loss."""

import re

import pytest

from tests.cluster import images
from tests.cluster.training import (
    RELEASE_NAMESPACE,
    SHARED_MOUNT,
    SYSTEM_NODE,
    AppliedJob,
    build_pod_template,
    build_training_job,
    install_chart,
    parse_final_loss,
)
from tests.e2e.workloads import (
    CHAR_LM_SCRIPT,
    CHART_SETTINGS,
    LONG_RUN_ARGS,
    THROTTLED_COMMAND,
    disable_throttling,
)

pytestmark = pytest.mark.slow

# Three workers leave one node spare.
EXACT_SPEC = {"workers": 3, "sync": {"strategy": "hierarchical", "fidelity": "exact"}}


@pytest.fixture
def start_checkpointed_job(submit_job):
    """A function that starts a job and returns it after its first checkpoint."""

    def start_checkpointed_job(*arguments, **spec):
        job = submit_job(
            [*THROTTLED_COMMAND, f"--checkpoint-dir={SHARED_MOUNT}", *arguments],
            grace_seconds=2,
            **({"maxRestarts": 1} | EXACT_SPEC | spec),
        )
        job.wait_for_log("step 3 loss")
        return job

    return start_checkpointed_job


@pytest.fixture(scope="module")
def baseline_loss(cluster):
    namespace = cluster.create_namespace()
    template = build_pod_template(cluster, ["python", CHAR_LM_SCRIPT, *LONG_RUN_ARGS])
    job = AppliedJob(cluster, namespace, build_training_job(template, **EXACT_SPEC))
    assert job.wait_for_success()["attempt"] == 0
    loss = parse_final_loss(job.read_log())
    cluster.delete_namespace(namespace)
    return loss


def get_uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def wait_for_recovery(job, count):
    """Wait until the job trains again after its `count`th interruption, and return its status."""
    job.wait_until(lambda: job.status.get("recovery", {}).get("count") == count, f"recovery {count}")
    return job.status


def assert_job_resumes(job, shared_directory, failure_count=1):
    """Assert that the job succeeds, and has resumed from a checkpoint in place after each failure."""
    wait_for_recovery(job, failure_count)
    disable_throttling(shared_directory)
    status = job.wait_for_success()
    assert status["attempt"] == 0
    assert status["inPlaceRestarts"] == status["recovery"]["count"] == failure_count
    assert int(re.search(r"resumed from step (\d+)", job.read_log())[1]) >= 2
    return status


def test_job_resumes_from_checkpoint_after_worker_is_killed_and_after_it_stalls(
    baseline_loss, start_checkpointed_job, tmp_path
):
    job = start_checkpointed_job(maxRestarts=2, stallTimeoutSeconds=10)
    original_pods = job.list_pods()
    job.signal_script(1, "KILL")
    status = wait_for_recovery(job, 1)
    failure = status["lastFailure"]
    assert (failure["pod"], failure["exitCode"]) == (original_pods[1]["metadata"]["name"], 137)
    assert status["restarts"] == 1

    job.signal_script(2, "STOP")
    failure = assert_job_resumes(job, tmp_path, failure_count=2)["lastFailure"]
    assert failure["cause"] == "Stalled"
    assert "rank 2" in failure["message"]
    assert get_uids(job.list_pods()) == get_uids(original_pods)
    assert parse_final_loss(job.read_log()) == baseline_loss


def test_scale_and_drain_keep_first_pod_and_lose_no_step(cluster, namespace, start_checkpointed_job):
    job = start_checkpointed_job("--steps=10000")  # It must still run after the last recovery.
    first_pod = job.list_pods()[0]
    for count, worker_count in ((1, 1), (2, 2)):
        cluster.kubectl("scale", f"tj/{job.name}", f"--replicas={worker_count}", "-n", namespace)
        assert wait_for_recovery(job, count)["workers"] == worker_count
    drained_node = job.list_pods()[1]["spec"]["nodeName"]
    try:
        cluster.kubectl("drain", drained_node, "--delete-emptydir-data", "--pod-selector=rackline.dev/job")
        assert wait_for_recovery(job, 3)["workers"] == 2
    finally:
        cluster.kubectl("uncordon", drained_node)
    assert (job.status["attempt"], job.status["restarts"], job.status["lastFailure"]["cause"]) == (
        0,
        0,
        "Evicted",
    )
    assert get_uids(job.list_pods()[:1]) == get_uids([first_pod])
    assert job.list_pods()[1]["spec"]["nodeName"] != drained_node
    steps = [int(step) for step in re.findall(r"step (\d+) loss", job.read_log())]
    assert steps == list(range(1, len(steps) + 1))


def test_parallel_loop_resumes_after_worker_is_killed(submit_job, tmp_path):
    script = f"workloads/examples/factorise.py --checkpoint {SHARED_MOUNT}"
    pause = f"$([ -e {SHARED_MOUNT}/unthrottled ] && echo 0 || echo 10)"
    job = submit_job(["sh", "-c", f"exec python {script} --pause {pause}"], workers=2, maxRestarts=1)
    job.wait_for_log("pass 1:")
    disable_throttling(tmp_path)
    job.signal_script(1, "KILL")
    assert job.wait_for_success()["restarts"] == 1
    assert re.search(r"resumed after pass [1-9]", job.read_log())
    assert float(re.search(r"pass 20: held-out RMSE (\S+)", job.read_log())[1]) < 0.92


def test_job_runs_through_helm_upgrade_and_checkpoints_on_suspend(
    cluster, namespace, baseline_loss, submit_job, tmp_path
):
    # No periodic checkpoint is due, so only the script's SIGTERM handler can write one.
    job = submit_job(
        [*THROTTLED_COMMAND, f"--checkpoint-dir={SHARED_MOUNT}", "--checkpoint-every=1000"], **EXACT_SPEC
    )
    job.wait_for_log("step 3 loss")
    worker_uids, service_uids = get_uids(job.list_pods()), get_uids(cluster.list("Pod", RELEASE_NAMESPACE))
    install_chart(cluster, *CHART_SETTINGS, f"image.tag={images.UPGRADE_TAG}")
    assert not service_uids & get_uids(cluster.list("Pod", RELEASE_NAMESPACE))
    step = job.status["progress"]["step"]
    job.wait_until(lambda: job.status["progress"]["step"] > step + 2, "progress from the new operator")
    assert (job.status["attempt"], job.status["inPlaceRestarts"]) == (0, 0)
    assert get_uids(job.list_pods()) == worker_uids

    cluster.patch("TrainingJob", job.name, {"spec": {"suspend": True}}, namespace)
    job.wait_until(lambda: not cluster.list("Pod", namespace), "pod deletion")
    assert job.status["phase"] == "Suspended"
    disable_throttling(tmp_path)
    cluster.patch("TrainingJob", job.name, {"spec": {"suspend": False}}, namespace)
    assert job.wait_for_success()["restarts"] == 0
    assert int(re.search(r"resumed from step (\d+)", job.read_log())[1]) > step
    assert parse_final_loss(job.read_log()) == baseline_loss


def test_job_resumes_on_free_node_after_node_failure(
    cluster, baseline_loss, start_checkpointed_job, tmp_path
):
    job = start_checkpointed_job()
    failed_node = next(node for pod in job.list_pods() if (node := pod["spec"]["nodeName"]) != SYSTEM_NODE)
    surviving_uids = get_uids(pod for pod in job.list_pods() if pod["spec"]["nodeName"] != failed_node)
    cluster.fail_node(failed_node)
    try:
        failure = assert_job_resumes(job, tmp_path)["lastFailure"]
    finally:
        cluster.restore_node(failed_node)
    assert (failure["cause"], failure["node"], job.status["restarts"]) == ("NodeLost", failed_node, 0)
    assert failed_node not in [pod["spec"]["nodeName"] for pod in job.list_pods()]
    assert surviving_uids < get_uids(job.list_pods())
    # The ranks are now distributed over the racks differently, so their sums round differently.
    assert parse_final_loss(job.read_log()) == pytest.approx(baseline_loss, abs=1e-4)
