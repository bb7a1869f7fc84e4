from dataclasses import replace

import pytest

from rackline.lifecycle import JobSnapshot, PodSlot, Rejection, compute_decision
from rackline.lifecycle.launch import is_repeatedly_rejected
from rackline.planner import Unschedulable
from tests.plans import build_placed_plan
from tests.unit.lifecycle.builders import (
    NOW,
    build_job,
    build_running_snapshot,
    exit_pod,
    store_decision,
    update_pod,
    with_status,
)


def build_queued_snapshot(job=None, **fields):
    return JobSnapshot(job or build_job(3), NOW, **fields)


def test_status_is_unchanged_until_planner_responds():
    decision = compute_decision(build_queued_snapshot())
    assert (decision.should_request_plan, decision.status) == (True, build_job().status)


@pytest.mark.parametrize(("permanent", "phase"), [(False, "Queued"), (True, "Failed")])
def test_unschedulable_message_is_copied_to_status(permanent, phase):
    status = compute_decision(
        build_queued_snapshot(scheduling_result=Unschedulable("no capacity", permanent))
    ).status
    assert (status.phase, status.message) == (phase, "no capacity")


def test_first_worker_is_created_last():
    assert [
        slot.index
        for slot in compute_decision(
            build_queued_snapshot(scheduling_result=build_placed_plan((3,)))
        ).pods_to_create
    ] == [
        1,
        2,
        0,
    ]


def test_interrupted_launch_resumes_from_stored_plan():
    launched = build_running_snapshot(3)
    decision = compute_decision(build_queued_snapshot(plan=launched.plan, pods=launched.pods[1:2]))
    assert (decision.plan, decision.pods_to_create) == (
        None,
        (PodSlot("worker", 2, "n2"), PodSlot("worker", 0, "n0")),
    )


def test_missing_pod_is_not_recreated_after_complete_launch():
    launched = build_running_snapshot(3)
    snapshot = build_queued_snapshot(plan=launched.plan, pods=launched.pods[:2])
    assert compute_decision(snapshot).pods_to_create == ()
    assert compute_decision(store_decision(snapshot)).status.reason == "Deleted"


def test_restart_waits_for_old_pods_until_timeout():
    snapshot = update_pod(
        store_decision(exit_pod(build_running_snapshot(), 0, 1)), 1, deletion_deadline=NOW + 30
    )
    waiting = compute_decision(snapshot)
    assert (waiting.should_request_plan, waiting.should_keep_reservation) == (False, True)
    assert compute_decision(replace(snapshot, now=waiting.requeue_at)).should_request_plan


def test_new_job_waits_for_pods_of_deleted_job_until_timeout():
    snapshot = build_queued_snapshot(
        pods=[replace(build_running_snapshot().pods[0], attempt=-1, deletion_deadline=NOW + 30)]
    )
    waiting = compute_decision(snapshot)
    assert (waiting.status.reason, waiting.should_request_plan) == ("WaitingForPods", False)
    assert compute_decision(replace(store_decision(snapshot), now=waiting.requeue_at)).should_request_plan


@pytest.mark.parametrize(("placement", "node"), [({}, None), ({"within": "rack"}, "n0")])
def test_pods_are_unpinned_after_three_unschedulable_plans_unless_within_is_set(placement, node):
    job = with_status(build_job(1, placement=placement), phase="Queued", unschedulable_count=3)
    assert compute_decision(
        build_queued_snapshot(job, scheduling_result=build_placed_plan((1,)))
    ).pods_to_create == (PodSlot("worker", 0, node),)


@pytest.mark.parametrize(("used", "retries"), [("2500m", False), ("2", True)])
def test_quota_retry_requires_capacity_for_all_workers(used, retries):
    message = (
        'pods "job-abc-worker-1-0" is forbidden: exceeded quota: team, requested: requests.cpu=2, '
        "used: requests.cpu=7, limited: requests.cpu=8"
    )
    snapshot = store_decision(build_queued_snapshot(rejection=Rejection(message)))
    quotas = {"team": {"hard": {"requests.cpu": "8"}, "used": {"requests.cpu": used}}}
    assert (
        compute_decision(replace(snapshot, rejection=None, quota_statuses=quotas)).should_request_plan
        == retries
    )


def test_is_repeatedly_rejected_counts_only_rejections():
    crashed = store_decision(exit_pod(build_running_snapshot(), 0, 1))
    after_first_rejection = store_decision(
        replace(crashed, pods=[], rejection=Rejection("failed calling webhook"))
    )
    assert [
        is_repeatedly_rejected(item.job)
        for item in (after_first_rejection, store_decision(after_first_rejection))
    ] == [False, True]


@pytest.mark.parametrize(("resource", "deleted_count"), [("pods", 0), ("count/pods", 1)])
def test_restart_keeps_reservation_during_quota_accounting_lag(resource, deleted_count):
    message = f'pods "j-worker-0-1" is forbidden: exceeded quota: team, requested: {resource}=1, used: '
    restarting = store_decision(exit_pod(build_running_snapshot(1), 0, 1))
    waiting = store_decision(replace(restarting, rejection=Rejection(message)), elapsed_seconds=6)
    decision = compute_decision(waiting)
    assert (decision.status.phase, decision.should_keep_reservation) == ("Restarting", True)
    assert (decision.requeue_at, len(decision.pods_to_delete)) == (NOW + 7, deleted_count)
    assert compute_decision(replace(waiting, now=NOW + 10)).status.reason == "QuotaExceeded"
