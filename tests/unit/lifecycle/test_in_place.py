"""Tests of restart scopes, directives, resizing and goodput accounting."""

from dataclasses import replace

import pytest

from rackline.lifecycle import ProgressReport, compute_decision, elastic
from rackline.lifecycle.failure import MAX_CONSECUTIVE_IN_PLACE_RESTARTS
from rackline.lifecycle.in_place import build_directive
from rackline.lifecycle.phases import to_datetime
from rackline.plan import Progress
from tests.unit.lifecycle.builders import NOW, build_running_snapshot, exit_pod, store_decision, update_pod


def build_snapshot(status=None, **spec):
    """Return the snapshot of a running job whose launchers have responded to a poll."""
    snapshot = build_running_snapshot(status={"workers": 2, "requested_workers": 2} | (status or {}), **spec)
    snapshot = replace(snapshot, pods=[replace(pod, generation=0) for pod in snapshot.pods])
    return store_decision(add_progress_reports(snapshot))


def add_progress_report(snapshot, index, **fields):
    progress = Progress(**{"generation": snapshot.job.status.generation} | fields)
    return replace(
        snapshot,
        progress_reports={**snapshot.progress_reports, snapshot.pods[index].name: ProgressReport(progress)},
    )


def add_progress_reports(snapshot, **fields):
    return add_progress_report(add_progress_report(snapshot, 0, **fields), 1, **fields)


def report_steps(snapshot, resumed_step, step, first_step_at):
    """Return `snapshot` with progress reports from `resumed_step` to `step`, at one second per step."""
    times = {"first_step_at": first_step_at, "last_step_at": first_step_at + step - resumed_step - 1}
    return add_progress_reports(snapshot, resumed_step=resumed_step, step=step, step_seconds=1.0, **times)


def fail_process(snapshot, index=1, exit_code=137):
    return store_decision(add_progress_report(snapshot, index, exit_code=exit_code, failed_at=snapshot.now))


def rejoin_launchers(snapshot):
    """Return the snapshot after the backoff, with all launchers in the new generation."""
    snapshot = store_decision(replace(snapshot, now=snapshot.now + 20))
    return store_decision(add_progress_reports(snapshot))


def test_process_failure_starts_next_generation_once():
    snapshot = fail_process(build_snapshot())
    status, directive = snapshot.job.status, build_directive(snapshot)
    assert (status.phase, status.attempt, status.generation, status.restarts) == ("Restarting", 0, 1, 1)
    assert (directive.generation, directive.should_start, directive.is_graceful) == (1, True, False)
    decision = compute_decision(snapshot)
    assert (decision.status, decision.pods_to_delete, decision.pods_to_stop) == (status, (), ())
    assert rejoin_launchers(snapshot).job.status.phase == "Running"


def test_failure_policy_applies_to_reported_exit_code():
    rule = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}
    snapshot = fail_process(build_snapshot(failurePolicy={"rules": [rule]}), exit_code=42)
    assert (snapshot.job.status.reason, build_directive(snapshot)) == ("FailurePolicy", None)
    assert [pod.index for pod in compute_decision(snapshot).pods_to_stop] == [1]


@pytest.mark.parametrize(("exit_code", "final_attempt"), [(1, 1), (137, 0)])
def test_consecutive_failures_back_off_and_replace_all_pods_except_after_sigkill(exit_code, final_attempt):
    snapshot = build_snapshot(maxRestarts=10)
    for count in range(MAX_CONSECUTIVE_IN_PLACE_RESTARTS):
        snapshot = fail_process(snapshot)
        assert (snapshot.job.status.attempt, build_directive(snapshot).should_start) == (0, count == 0)
        snapshot = rejoin_launchers(snapshot)
    assert fail_process(snapshot, exit_code=exit_code).job.status.attempt == final_attempt


def test_progress_resets_backoff():
    snapshot = build_snapshot(maxRestarts=10)
    for count in range(2 * MAX_CONSECUTIVE_IN_PLACE_RESTARTS):
        snapshot = fail_process(report_steps(snapshot, 10 * count, 10 * count + 10, snapshot.now))
        assert (snapshot.job.status.attempt, snapshot.job.status.retry_time) == (0, None)
        snapshot = rejoin_launchers(snapshot)


def test_second_error_on_one_node_replaces_its_pod():
    snapshot = fail_process(build_snapshot(), exit_code=1)
    assert snapshot.job.status.pod_count == 2
    snapshot = fail_process(rejoin_launchers(snapshot), exit_code=1)
    assert (snapshot.job.status.attempt, compute_decision(snapshot).should_request_plan) == (0, True)


@pytest.mark.parametrize(
    "disable",
    [
        lambda snapshot: update_pod(snapshot, 0, generation=None),
        lambda snapshot: replace(snapshot, plan=replace(snapshot.plan, can_restart_in_place=False)),
        lambda snapshot: add_progress_reports(snapshot, generation=None),
        lambda snapshot: exit_pod(snapshot, 0, 0),
    ],
    ids=["released pod", "helpers", "released launchers", "finished worker"],
)
def test_all_pods_are_replaced_if_restart_in_place_is_impossible(disable):
    snapshot = build_running_snapshot()
    snapshot = add_progress_reports(
        replace(snapshot, pods=[replace(pod, generation=0) for pod in snapshot.pods])
    )
    assert compute_decision(exit_pod(snapshot, 1, 1)).status.attempt == 0
    assert compute_decision(exit_pod(disable(snapshot), 1, 1)).status.attempt == 1


def test_unreachable_launcher_recreates_pods_without_counting_restart():
    snapshot = fail_process(build_snapshot())
    reports = {pod.name: ProgressReport(unreachable_since=NOW) for pod in snapshot.pods}
    snapshot = replace(snapshot, progress_reports=reports)
    status = compute_decision(replace(snapshot, now=compute_decision(snapshot).requeue_at)).status
    assert (status.attempt, status.restarts, status.reason) == (1, 1, "RestartFailed")


def test_scale_up_waits_for_cooldown_unless_spec_workers_changed():
    def build_small_job(requested_workers):
        status = {"requested_workers": requested_workers, "attempt_start_time": to_datetime(NOW)}
        snapshot = build_snapshot(status)
        return replace(snapshot, job=snapshot.job.with_worker_range(2, 4))

    decision = compute_decision(snapshot := build_small_job(requested_workers=4))
    assert (decision.should_request_plan, decision.requeue_at) == (
        False,
        NOW + elastic.GROWTH_COOLDOWN_SECONDS,
    )
    assert compute_decision(replace(snapshot, now=decision.requeue_at)).should_request_plan
    assert compute_decision(build_small_job(requested_workers=2)).should_request_plan


def test_goodput_excludes_recovery_and_repeated_steps():
    snapshot = store_decision(report_steps(build_snapshot(), 0, 51, NOW))
    snapshot = rejoin_launchers(fail_process(snapshot))
    # Step 51 ended at 50 s. Step 42, the first after the checkpoint, ends at 61 s, and step 81 at 100 s.
    recovery = compute_decision(report_steps(snapshot, 41, 81, NOW + 61)).status.recovery
    assert (recovery.count, recovery.lost_steps, recovery.seconds, recovery.goodput) == (1, 10, 10, 0.8)
    assert (recovery.last.cause, recovery.last.step) == ("Error", 41)


def fail_with_snapshot(snapshot, pod_indexes=(0, 1), exit_code=1, **fields):
    """Fail the process of pod 1, while the launchers of `pod_indexes` hold training state."""
    snapshot = add_progress_report(snapshot, 0, has_snapshot=0 in pod_indexes)
    failure = {"exit_code": exit_code, "failed_at": snapshot.now, "has_snapshot": 1 in pod_indexes}
    return store_decision(add_progress_report(snapshot, 1, **failure, **fields))


def build_trained_snapshot():
    return store_decision(report_steps(build_snapshot(maxRestarts=10), 0, 10, NOW))


def build_delegated_snapshot():
    return build_snapshot(maxRestarts=10, placement={"delegate": "volcano"})


def test_error_after_consecutive_failures_retains_pods_with_snapshot():
    snapshot = build_trained_snapshot()
    for _ in range(MAX_CONSECUTIVE_IN_PLACE_RESTARTS):
        snapshot = rejoin_launchers(fail_with_snapshot(snapshot, exit_code=137))
    snapshot = fail_with_snapshot(snapshot, resumed_step=10)
    assert (snapshot.job.status.attempt, snapshot.job.status.restarts) == (0, 4)
    assert compute_decision(snapshot).should_request_plan


def test_repeated_setup_error_replaces_pods_in_two_batches_with_transfer_between():
    snapshot = fail_with_snapshot(build_trained_snapshot(), exit_code=137)
    snapshot = fail_with_snapshot(rejoin_launchers(snapshot))
    assert snapshot.job.status.pod_count == 2
    snapshot = fail_with_snapshot(rejoin_launchers(snapshot))
    status, old_names = snapshot.job.status, [worker.pod for worker in snapshot.plan.workers]
    assert (status.attempt, status.restarts, status.reason) == (0, 1, "RollingRestart")

    result = replace(
        snapshot.plan, workers=tuple(replace(worker, pod="") for worker in snapshot.plan.workers)
    )
    plan = compute_decision(replace(snapshot, scheduling_result=result)).plan
    assert [worker.pod in old_names for worker in plan.workers] == [True, False]
    assert plan.departing_indexes == (0,)


def test_repeated_setup_error_in_replacement_pod_starts_rolling_restart_without_counting():
    snapshot = fail_with_snapshot(build_trained_snapshot(), exit_code=137)
    snapshot = fail_with_snapshot(rejoin_launchers(snapshot))
    snapshot = update_pod(rejoin_launchers(snapshot), 1, generation=1)
    status = fail_with_snapshot(snapshot, pod_indexes=[0]).job.status
    assert (status.attempt, status.restarts, status.reason) == (0, 1, "RollingRestart")


@pytest.mark.parametrize(("has_snapshot", "final_attempt"), [(True, 0), (False, 1)])
def test_delegated_job_keeps_surviving_pods_only_if_they_hold_state(has_snapshot, final_attempt):
    snapshot = add_progress_reports(build_delegated_snapshot(), has_snapshot=has_snapshot)
    assert compute_decision(exit_pod(snapshot, 1, 137)).status.attempt == final_attempt


@pytest.mark.parametrize("is_delegated", [False, True])
def test_persistent_failure_restarts_in_place_if_replacement_would_lose_state(is_delegated):
    snapshot = build_delegated_snapshot() if is_delegated else build_snapshot(maxRestarts=10)
    snapshot = store_decision(report_steps(snapshot, 0, 10, NOW))
    for _ in range(2 * MAX_CONSECUTIVE_IN_PLACE_RESTARTS):
        snapshot = fail_with_snapshot(snapshot, [1], resumed_step=10)
        assert (snapshot.job.status.attempt, snapshot.job.status.pod_count) == (0, 2)
        snapshot = rejoin_launchers(replace(snapshot, now=snapshot.now + 20))
