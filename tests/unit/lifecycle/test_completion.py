from dataclasses import replace

from rackline.lifecycle import compute_decision
from tests.unit.lifecycle.builders import NOW, build_running_snapshot, exit_pod, store_decision


def test_job_succeeds_after_finished_pod_is_garbage_collected():
    snapshot = store_decision(exit_pod(build_running_snapshot(), 1, 0))
    snapshot = replace(snapshot, pods=snapshot.pods[:1])
    assert compute_decision(snapshot).status.phase == "Running"
    conditions = compute_decision(exit_pod(snapshot, 0, 0)).status.conditions
    assert [item.type for item in conditions if item.status == "True"] == ["Succeeded"]


def test_active_deadline_spans_attempts():
    snapshot = store_decision(exit_pod(build_running_snapshot(activeDeadlineSeconds=100), 0, 1))
    assert compute_decision(snapshot).requeue_at == NOW + 40
    assert compute_decision(replace(snapshot, now=NOW + 40)).status.reason == "DeadlineExceeded"
