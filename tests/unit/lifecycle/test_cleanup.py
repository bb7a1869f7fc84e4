from dataclasses import replace

import pytest

from rackline.lifecycle import compute_decision
from tests.unit.lifecycle.builders import NOW, build_running_snapshot, exit_pod, store_decision, update_pod


@pytest.mark.parametrize("pod", [{}, {"terminationGracePeriodSeconds": None}])
def test_running_sidecar_is_stopped_then_deleted_after_timeout(pod):
    snapshot = store_decision(exit_pod(build_running_snapshot(1, pod=pod), 0, 0, is_terminated=False))
    decision = compute_decision(snapshot)
    assert (list(decision.pods_to_stop), decision.pods_to_delete) == (snapshot.pods, ())
    stopping = replace(update_pod(snapshot, 0, is_stop_requested=True), now=decision.requeue_at)
    assert list(compute_decision(stopping).pods_to_delete) == stopping.pods


@pytest.mark.parametrize(("policy", "deleted"), [("Running", [0]), ("All", [0, 1])])
def test_clean_pod_policy_selects_pods_to_delete(policy, deleted):
    snapshot = store_decision(exit_pod(build_running_snapshot(maxRestarts=0, cleanPodPolicy=policy), 1, 1))
    assert [pod.index for pod in compute_decision(snapshot).pods_to_delete] == deleted


def test_job_is_deleted_after_ttl():
    snapshot = store_decision(exit_pod(build_running_snapshot(1, ttlSecondsAfterFinished=50), 0, 0))
    assert (compute_decision(snapshot).should_delete_job, compute_decision(snapshot).requeue_at) == (
        False,
        NOW + 50,
    )
    assert compute_decision(replace(snapshot, now=NOW + 50)).should_delete_job


def test_root_cause_pod_is_retained_until_next_failure():
    restarted = store_decision(exit_pod(build_running_snapshot(), 1, 1))
    retained_pod = restarted.pods[1]
    decision = compute_decision(replace(restarted, pods=[retained_pod]))
    assert (decision.pods_to_delete, decision.should_request_plan) == ((), True)

    next_attempt = build_running_snapshot(
        status={"attempt": 1, "last_failure": restarted.job.status.last_failure}
    )
    next_attempt = replace(next_attempt, pods=[*next_attempt.pods, retained_pod])
    assert compute_decision(next_attempt).pods_to_delete == ()
    failed_again = store_decision(exit_pod(next_attempt, 0, 1))
    assert list(compute_decision(failed_again).pods_to_delete) == failed_again.pods[1:]


def test_running_root_cause_pod_is_stopped_before_next_attempt():
    snapshot = store_decision(exit_pod(build_running_snapshot(1), 0, 1, is_terminated=False))
    decision = compute_decision(snapshot)
    assert (list(decision.pods_to_stop), decision.should_request_plan) == (snapshot.pods, False)


def test_root_cause_pod_on_lost_node_is_deleted():
    snapshot = store_decision(replace(build_running_snapshot(1), node_loss_times={"n0": NOW}))
    assert list(compute_decision(snapshot).pods_to_delete) == snapshot.pods


def test_pod_on_lost_node_is_deleted_before_it_is_replaced():
    snapshot = store_decision(replace(build_running_snapshot(1), node_loss_times={"n0": NOW}))
    assert not compute_decision(snapshot).should_request_plan
    assert compute_decision(update_pod(snapshot, 0, deletion_deadline=NOW + 30)).should_request_plan


def test_deleted_job_releases_reservation():
    job = build_running_snapshot().job
    job = job.model_copy(update={"metadata": job.metadata.model_copy(update={"deletion_timestamp": NOW})})
    assert not compute_decision(replace(build_running_snapshot(), job=job)).should_keep_reservation
