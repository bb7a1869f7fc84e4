from dataclasses import replace

import pytest

from rackline.lifecycle import ContainerExit, compute_decision
from rackline.lifecycle.launch import get_planner_hints
from rackline.lifecycle.phases import to_datetime
from rackline.lifecycle.pod import Disruption
from rackline.plan import Progress
from tests.unit.lifecycle.builders import NOW, build_running_snapshot, exit_pod, store_decision, update_pod


def build_exit_code_policy(action, operator, *values):
    return {"rules": [{"action": action, "onExitCodes": {"operator": operator, "values": values}}]}


@pytest.mark.parametrize(
    ("policy", "phase", "restarts"),
    [
        ({}, "Restarting", 1),
        (build_exit_code_policy("FailJob", "In", 42), "Failed", 0),
        (build_exit_code_policy("FailJob", "NotIn", 42), "Restarting", 1),
        (build_exit_code_policy("Ignore", "In", 41, 42), "Restarting", 0),
    ],
)
def test_exit_code_rules_select_action(policy, phase, restarts):
    status = compute_decision(exit_pod(build_running_snapshot(failurePolicy=policy), 1, 42)).status
    assert (status.phase, status.restarts, status.last_failure.exit_code) == (phase, restarts, 42)


def test_eviction_counts_only_with_matching_condition_rule():
    def get_status_after_eviction(policy):
        snapshot = exit_pod(build_running_snapshot(failurePolicy=policy), 1, 143)
        return compute_decision(
            update_pod(
                snapshot, 1, disruption=Disruption("Evicted"), conditions=(("DisruptionTarget", "True"),)
            )
        ).status

    assert get_status_after_eviction(build_exit_code_policy("FailJob", "NotIn", 1)).phase == "Restarting"
    assert (
        get_status_after_eviction(
            {"rules": [{"action": "Count", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
        ).restarts
        == 1
    )


@pytest.mark.parametrize(("backoff_count", "delay_seconds"), [(1, 1), (4, 8), (5000, 300)])
def test_backoff_doubles_up_to_maximum(backoff_count, delay_seconds):
    assert compute_decision(
        exit_pod(build_running_snapshot(status={"backoff_count": backoff_count}), 0, 1)
    ).status.retry_time == to_datetime(NOW + delay_seconds)


def test_long_attempt_resets_backoff():
    snapshot = replace(build_running_snapshot(status={"backoff_count": 7}), now=NOW + 3600)
    assert compute_decision(exit_pod(snapshot, 0, 1)).status.retry_time is None


def test_node_is_avoided_after_second_failure():
    job_after_first_failure = store_decision(exit_pod(build_running_snapshot(), 1, 1)).job
    job_after_second_failure = store_decision(
        exit_pod(
            build_running_snapshot(
                status={"node_failure_scores": job_after_first_failure.status.node_failure_scores}
            ),
            1,
            1,
        )
    ).job
    assert (
        get_planner_hints(job_after_first_failure, None).avoid,
        get_planner_hints(job_after_second_failure, None).avoid,
    ) == (set(), {"n1"})


def test_pods_are_deleted_only_after_failure_is_stored():
    snapshot = exit_pod(build_running_snapshot(), 1, 1)
    assert compute_decision(snapshot).pods_to_delete == ()
    assert list(compute_decision(store_decision(snapshot)).pods_to_delete) == snapshot.pods[:1]
    assert compute_decision(store_decision(snapshot)).status.restarts == 1


def test_ignored_exit_does_not_increase_node_score():
    rules = [{"action": "Ignore", "onExitCodes": {"operator": "In", "values": [75]}}]
    snapshot = build_running_snapshot(failurePolicy={"rules": rules})
    assert [compute_decision(exit_pod(snapshot, 0, code)).status.node_failure_scores for code in (75, 1)] == [
        {},
        {"n0": 1},
    ]


@pytest.mark.parametrize("message", ["secret", Progress(log_tail="secret").to_json()])
def test_status_names_failed_container_and_omits_its_log(message):
    container_exit = ContainerExit.from_terminated_state("train", {"exitCode": 1, "message": message}, NOW)
    snapshot = update_pod(build_running_snapshot(), 1, container_exit=container_exit)
    status = compute_decision(snapshot).status
    assert (status.last_failure.pod, status.last_failure.container) == (snapshot.pods[1].name, "train")
    assert "secret" not in status.model_dump_json()
