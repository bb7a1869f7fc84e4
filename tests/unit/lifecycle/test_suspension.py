from dataclasses import replace

from rackline.lifecycle import compute_decision
from tests.unit.lifecycle.builders import build_running_snapshot, exit_pod, store_decision


def test_suspension_releases_reservation_and_resets_deadline():
    snapshot = store_decision(
        build_running_snapshot(suspend=True, activeDeadlineSeconds=100), elapsed_seconds=1000
    )
    decision = compute_decision(snapshot)
    assert (decision.status.phase, decision.status.attempt, decision.status.start_time) == (
        "Suspended",
        1,
        None,
    )
    assert (list(decision.pods_to_delete), decision.should_keep_reservation) == (snapshot.pods, False)


def test_success_takes_precedence_over_suspension():
    assert (
        compute_decision(exit_pod(build_running_snapshot(1, suspend=True), 0, 0)).status.phase == "Succeeded"
    )


def test_preemption_is_not_counted_and_releases_reservation():
    decision = compute_decision(replace(build_running_snapshot(maxRestarts=0), preempted_by="team/urgent"))
    assert (decision.status.phase, decision.status.restarts, decision.should_keep_reservation) == (
        "Queued",
        0,
        False,
    )


def test_adding_null_key_to_template_does_not_restart_job():
    job = build_running_snapshot(pod={"nodeSelector": None}).job
    job = job.model_copy(update={"metadata": job.metadata.model_copy(update={"generation": 2})})
    assert compute_decision(replace(build_running_snapshot(), job=job)).status.phase == "Running"


def test_job_with_released_digest_of_null_key_succeeds():
    spec = build_running_snapshot(1, pod={"nodeSelector": None}).job.spec
    status = {"gang_digest": spec.compute_gang_digest(is_legacy=True)}
    snapshot = build_running_snapshot(1, status, pod={"nodeSelector": None})
    assert compute_decision(exit_pod(snapshot, 0, 0)).status.phase == "Succeeded"
