"""Tests that a failure of an optional server or offload does not fail the job."""

from dataclasses import replace

import pytest

from rackline.lifecycle import ContainerExit, JobSnapshot, Pod, Rejection, compute_decision
from rackline.lifecycle.failure import Fault, apply_failure_policy
from rackline.lifecycle.launch import get_planner_hints
from tests.plans import build_member, build_placed_plan
from tests.unit.lifecycle.builders import NOW, build_job, build_running_snapshot, store_decision, update_pod


@pytest.mark.parametrize(
    ("strategy", "restarts", "is_helper_disabled"), [("auto", 0, True), ("parameter-server", 1, False)]
)
def test_server_failure_counts_only_if_spec_requires_servers(strategy, restarts, is_helper_disabled):
    snapshot = build_running_snapshot(sync={"strategy": strategy})
    status = apply_failure_policy(snapshot, Fault("Error", "No torch", Pod("server", "server", 0, 0, "n9")))
    assert status.restarts == restarts
    assert (
        get_planner_hints(snapshot.job.model_copy(update={"status": status}), None).helper_failed
        is is_helper_disabled
    )


def is_retried_without_helpers(snapshot):
    after = store_decision(snapshot).job
    return get_planner_hints(after, None).helper_failed and not (
        after.status.finished or after.status.restarts
    )


def test_engine_failure_disables_offload():
    snapshot = update_pod(
        build_running_snapshot(), 1, engine_exit=ContainerExit(1, NOW, NOW, "rackline-engine")
    )
    assert is_retried_without_helpers(snapshot)
    assert compute_decision(snapshot).status.last_failure.container == "rackline-engine"


def test_startup_timeout_of_worker_is_not_attributed_to_helper():
    snapshot = update_pod(
        build_running_snapshot(status={"phase": "Starting"}, startupDeadlineSeconds=30), 1, has_started=False
    )
    snapshot = replace(snapshot, pods=[*snapshot.pods, Pod("a", "aggregator", 0, 0, "n9")])
    assert compute_decision(snapshot).status.phase == "Failed"


def test_aggregator_startup_timeout_disables_offload():
    snapshot = build_running_snapshot(status={"phase": "Starting"}, startupDeadlineSeconds=30)
    assert is_retried_without_helpers(
        replace(snapshot, pods=[*snapshot.pods, Pod("a", "aggregator", 0, 0, "n9")])
    )


@pytest.mark.parametrize(
    ("rejection", "is_helper_disabled"),
    [
        (Rejection("is forbidden: exceeded quota: pods"), True),
        (Rejection("is forbidden: maximum cpu usage per Container is 500m"), True),
        (Rejection("must be less than or equal to cpu limit", permanent=True), True),
        (Rejection("failed calling webhook"), False),
    ],
)
def test_resource_rejection_disables_optional_servers(rejection, is_helper_disabled):
    plan = build_placed_plan((2,), servers=(build_member(0, "s0"),))
    assert (
        is_retried_without_helpers(
            JobSnapshot(build_job(), NOW, [], scheduling_result=plan, rejection=rejection)
        )
        is is_helper_disabled
    )


def test_servers_without_command_is_invalid_spec():
    job = build_job(container={"command": []}, sync={"strategy": "parameter-server"})
    assert compute_decision(JobSnapshot(job, NOW, [])).status.reason == "InvalidSpec"
