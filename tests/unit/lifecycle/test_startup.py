from dataclasses import replace

import pytest

from rackline.lifecycle import compute_decision
from rackline.lifecycle.launch import get_planner_hints
from rackline.lifecycle.pod import WaitingState
from rackline.planner import Unschedulable
from tests.unit.lifecycle.builders import NOW, build_running_snapshot, store_decision, update_pod


def build_starting_snapshot(**spec):
    return update_pod(build_running_snapshot(status={"phase": "Starting"}, **spec), 1, has_started=False)


def test_unschedulable_pod_requeues_job_and_avoids_node_after_timeout():
    snapshot = update_pod(
        build_starting_snapshot(), 1, node=None, waiting=WaitingState("Unschedulable", "volume conflict", NOW)
    )
    assert compute_decision(snapshot).status.phase == "Starting"
    after = store_decision(replace(snapshot, now=compute_decision(snapshot).requeue_at)).job
    assert (after.status.phase, after.status.restarts, get_planner_hints(after, None).avoid) == (
        "Queued",
        0,
        {"n1"},
    )


def test_volume_wait_times_out_after_300_seconds():
    snapshot = update_pod(
        build_starting_snapshot(), 1, node=None, waiting=WaitingState("WaitingForVolume", "unbound", NOW)
    )
    assert compute_decision(snapshot).requeue_at == NOW + 300
    assert compute_decision(replace(snapshot, now=NOW + 300)).status.phase == "Queued"


@pytest.mark.parametrize(("limit", "phase"), [(60, "Failed"), (61, "Starting"), (0, "Starting")])
def test_startup_deadline_fails_job_unless_zero(limit, phase):
    assert compute_decision(build_starting_snapshot(startupDeadlineSeconds=limit)).status.phase == phase


def test_delegated_job_has_no_queue_timeout():
    snapshot = build_running_snapshot(
        1, {"phase": "Queued", "attempt_start_time": None}, placement={"delegate": "kueue"}
    )
    snapshot = replace(update_pod(snapshot, 0, node=None, has_started=False), plan=None, now=NOW + 10**7)
    assert compute_decision(snapshot).status.phase == "Queued"


def test_pods_that_violate_placement_within_are_reported_as_misplaced():
    snapshot = replace(build_starting_snapshot(placement={"delegate": "scheduler"}), plan=None)
    assert compute_decision(snapshot).should_request_plan
    assert (
        compute_decision(replace(snapshot, scheduling_result=Unschedulable("spans two racks"))).status.reason
        == "Misplaced"
    )


def test_storing_plan_of_started_pods_requeues_immediately():
    running = build_running_snapshot(status={"phase": "Starting"}, placement={"delegate": "scheduler"})
    decision = compute_decision(replace(running, plan=None, scheduling_result=running.plan))
    assert (decision.plan, decision.requeue_at) == (running.plan, NOW)
