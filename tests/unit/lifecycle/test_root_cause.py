from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackline.lifecycle import ContainerExit, Pod, compute_decision
from rackline.lifecycle.pod import Disruption
from rackline.plan import Progress
from tests.unit.lifecycle.builders import NOW, PEER_LOSS_ERROR, build_running_snapshot, exit_pod, update_pod


def get_root_cause(snapshot):
    failure = compute_decision(snapshot).status.last_failure
    return failure and (failure.cause, failure.node)


@given(st.permutations(range(4)))
def test_root_cause_is_earliest_failure(order):
    snapshot = build_running_snapshot(4)
    for seconds_ago, index in enumerate(order):
        snapshot = exit_pod(snapshot, index, 1, seconds_ago=seconds_ago / 10)
    assert get_root_cause(snapshot) == ("Error", f"n{order[-1]}")


def test_root_cause_precedes_peer_loss_with_earlier_timestamp():
    assert get_root_cause(
        exit_pod(exit_pod(build_running_snapshot(), 0, 1, seconds_ago=5, log=PEER_LOSS_ERROR), 1, 2)
    ) == ("Error", "n1")


def test_peer_loss_waits_for_node_loss_detection():
    snapshot = exit_pod(build_running_snapshot(), 0, 1, log=PEER_LOSS_ERROR)
    assert get_root_cause(snapshot) is None
    assert get_root_cause(replace(snapshot, now=NOW + 80, node_loss_times={"n1": NOW + 80})) == (
        "NodeLost",
        "n1",
    )
    assert get_root_cause(replace(snapshot, now=compute_decision(snapshot).requeue_at)) == ("Error", "n0")


def test_peer_loss_is_root_cause_when_all_pods_exited():
    assert get_root_cause(
        exit_pod(
            exit_pod(build_running_snapshot(), 0, 1, log=PEER_LOSS_ERROR),
            1,
            1,
            seconds_ago=1,
            log=PEER_LOSS_ERROR,
        )
    ) == (
        "Error",
        "n1",
    )


def test_node_is_not_lost_before_timeout():
    decision = compute_decision(replace(build_running_snapshot(), node_loss_times={"n1": NOW + 20}))
    assert (decision.status.phase, decision.requeue_at) == ("Running", NOW + 20)


def test_missing_pod_precedes_peer_crash():
    snapshot = exit_pod(build_running_snapshot(), 0, 1)
    assert get_root_cause(replace(snapshot, pods=snapshot.pods[:1])) == ("Deleted", "n1")


def test_crash_before_eviction_is_reported_as_error():
    snapshot = update_pod(
        exit_pod(build_running_snapshot(), 0, 1, seconds_ago=9),
        1,
        disruption=Disruption("Evicted", time=NOW - 1),
    )
    assert get_root_cause(snapshot) == ("Error", "n0")


def test_exit_zero_after_eviction_is_not_success():
    snapshot = exit_pod(
        update_pod(build_running_snapshot(1), 0, disruption=Disruption("Evicted", time=NOW - 3)), 0, 0
    )
    assert get_root_cause(snapshot) == ("Evicted", "n0")


def test_server_failure_is_ignored_after_a_worker_succeeds():
    snapshot = build_running_snapshot(status={"pod_count": 3})
    server = Pod(
        "server",
        "server",
        0,
        0,
        "n9",
        has_started=True,
        is_terminated=True,
        container_exit=ContainerExit(1, NOW, NOW),
    )
    snapshot = replace(snapshot, pods=[*snapshot.pods, server])
    assert get_root_cause(snapshot) == ("Error", "n9")
    assert get_root_cause(exit_pod(snapshot, 1, 0)) is None


def test_stopped_engine_error_is_classified_as_peer_loss():
    assert (
        get_root_cause(exit_pod(build_running_snapshot(), 0, 1, log="SyncError: the NIC engine has stopped"))
        is None
    )


@pytest.mark.parametrize("exit_code", [0, 1])
def test_world_mismatch_fails_job_without_restart(exit_code):
    policy = {"rules": [{"action": "Ignore", "onExitCodes": {"operator": "In", "values": [1]}}]}
    snapshot = exit_pod(
        build_running_snapshot(failurePolicy=policy), 0, exit_code, seconds_ago=5, log=PEER_LOSS_ERROR
    )
    progress = Progress(world_error="The world size is 1, expected 2. Use torchrun.")
    snapshot = update_pod(snapshot, 1, container_exit=ContainerExit(exit_code, NOW, NOW, progress=progress))
    status = compute_decision(snapshot).status
    assert (status.phase, status.reason, status.restarts) == ("Failed", "WorldMismatch", 0)
    assert (status.message, status.last_failure.node) == (progress.world_error, "n1")
