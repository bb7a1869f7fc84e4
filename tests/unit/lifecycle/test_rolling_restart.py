"""The sequences of Plans and pods through which one-worker and delegated jobs keep their training state."""

from dataclasses import replace

import pytest

from rackline.lifecycle import Pod, PodSlot, ProgressReport, Rejection, compute_decision
from rackline.lifecycle.containers import RuntimeImage
from rackline.lifecycle.pod_builder import build_pod
from rackline.plan import Progress
from tests.plans import build_placed_plan
from tests.unit.lifecycle.builders import NOW, build_running_snapshot, store_decision

TRAINED_FIELDS = {"step": 10, "step_seconds": 1.0, "first_step_at": NOW - 10, "last_step_at": NOW}
GPU_RESOURCES = {"limits": {"cpu": "8", "memory": "64Gi", "nvidia.com/gpu": "1"}}


def report_from_all_pods(snapshot, **fields):
    progress = Progress(generation=snapshot.job.status.generation, has_snapshot=True, **fields)
    return replace(snapshot, progress_reports={pod.name: ProgressReport(progress) for pod in snapshot.pods})


def start_rolling_restart(worker_count, delegate, **spec):
    """Return the snapshot of a job after a killed process and two setup errors."""
    status = {"workers": worker_count, "requested_workers": worker_count}
    snapshot = build_running_snapshot(worker_count, status, placement={"delegate": delegate}, **spec)
    snapshot = replace(snapshot, pods=[replace(pod, generation=0) for pod in snapshot.pods])
    snapshot = store_decision(report_from_all_pods(snapshot, **TRAINED_FIELDS))
    for exit_code in (137, 1, 1):
        snapshot = store_decision(replace(snapshot, now=snapshot.now + 20))
        snapshot = store_decision(report_from_all_pods(snapshot, exit_code=exit_code, failed_at=snapshot.now))
    assert snapshot.job.status.reason == "RollingRestart"
    return replace(snapshot, now=snapshot.now + 20)


def apply_next_plan(snapshot, bound_node="n9"):
    """Store the next Plan, remove the obsolete pods and create the new ones. Also return their slots."""
    snapshot = replace(snapshot, plan=compute_decision(snapshot).plan, scheduling_result=None)
    snapshot = replace(snapshot, pods=snapshot.current_pods)
    slots, generation = compute_decision(snapshot).pods_to_create, snapshot.job.status.generation
    snapshot = store_decision(snapshot)
    nodes = [slot.node or bound_node for slot in slots]
    new_pods = [
        Pod(slot.name, slot.role, slot.index, 0, node, has_started=bool(node), generation=generation)
        for slot, node in zip(slots, nodes, strict=True)
    ]
    return replace(snapshot, pods=[*snapshot.pods, *new_pods]), [(slot.index, slot.node) for slot in slots]


def complete_transfer(snapshot):
    assert snapshot.plan.is_provisional
    if snapshot.plan.departing_indexes:
        assert compute_decision(report_from_all_pods(snapshot)).status == snapshot.job.status
    return store_decision(report_from_all_pods(snapshot, has_transferred_state=True))


def plan_on_bound_nodes(snapshot):
    snapshot = complete_transfer(snapshot)
    assert compute_decision(snapshot).should_request_plan
    result = build_placed_plan((len(snapshot.pods),))
    snapshot, slots = apply_next_plan(replace(snapshot, scheduling_result=result))
    assert slots == []
    return snapshot


def assert_running_in_new_pods(snapshot, worker_count):
    status = compute_decision(report_from_all_pods(snapshot)).status
    assert (status.phase, status.attempt, status.restarts, status.workers) == ("Running", 0, 1, worker_count)
    assert (snapshot.plan.is_provisional, len(snapshot.pods)) == (False, worker_count)
    assert {worker.pod for worker in snapshot.plan.workers} == {pod.name for pod in snapshot.pods}
    assert all(pod.generation for pod in snapshot.pods)


@pytest.mark.parametrize("delegate", ["none", "kueue"])
def test_one_worker_job_transfers_state_through_holder_on_its_node(delegate):
    snapshot, slots = apply_next_plan(start_rolling_restart(1, delegate))
    node = snapshot.plan.workers[0].node
    assert (slots, snapshot.plan.departing_indexes, snapshot.job.status.workers) == ([(1, node)], (0,), 1)
    snapshot, slots = apply_next_plan(complete_transfer(snapshot))
    assert (slots, snapshot.plan.departing_indexes) == ([(0, node if delegate == "none" else None)], (1,))
    snapshot, slots = apply_next_plan(complete_transfer(snapshot))
    assert slots == []
    assert_running_in_new_pods(snapshot if delegate == "none" else plan_on_bound_nodes(snapshot), 1)


@pytest.mark.parametrize("delegate", ["kueue", "volcano"])
def test_state_holder_requests_no_resources_and_joins_no_pod_group(delegate):
    snapshot, _ = apply_next_plan(start_rolling_restart(1, delegate, container={"resources": GPU_RESOURCES}))
    pod = build_pod(snapshot.job, PodSlot("worker", 1, "n0"), snapshot.plan, RuntimeImage("runtime"))
    expected = {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "8", "memory": "64Gi"}}
    containers = [*pod["spec"]["initContainers"], *pod["spec"]["containers"]]
    assert [container["resources"] for container in containers] == [expected, expected]
    assert not [key for key in pod["metadata"]["labels"] | pod["metadata"]["annotations"] if "group" in key]


def test_rejected_state_holder_requeues_job_and_reports_state_loss():
    snapshot = start_rolling_restart(1, "none")
    rejection = Rejection("denied by a policy", permanent=True)
    snapshot = replace(snapshot, plan=compute_decision(snapshot).plan, rejection=rejection)
    status = compute_decision(snapshot).status
    assert (status.phase, status.attempt) == ("Queued", 1)
    assert "the training state in their memory is lost" in status.message


def test_delegated_job_replaces_unpinned_pods_in_two_batches_and_is_then_planned():
    snapshot, slots = apply_next_plan(start_rolling_restart(2, "volcano"))
    assert (slots, snapshot.plan.departing_indexes) == ([(0, None)], (1,))
    snapshot, slots = apply_next_plan(complete_transfer(snapshot))
    assert (slots, snapshot.plan.departing_indexes) == ([(1, None)], ())
    assert_running_in_new_pods(plan_on_bound_nodes(snapshot), 2)


@pytest.mark.parametrize(("deadline_seconds", "timeout_seconds"), [(0, 300), (1800, 300), (60, 60)])
def test_delegated_job_is_requeued_if_replacement_pod_is_not_bound(deadline_seconds, timeout_seconds):
    snapshot = start_rolling_restart(2, "volcano", startupDeadlineSeconds=deadline_seconds)
    snapshot, _ = apply_next_plan(snapshot, bound_node=None)
    decision = compute_decision(snapshot)
    assert (decision.status.attempt, decision.requeue_at) == (0, snapshot.now + timeout_seconds)
    status = compute_decision(replace(snapshot, now=decision.requeue_at)).status
    assert (status.phase, status.attempt, status.reason) == ("Queued", 1, "Unschedulable")
    assert "the training state in their memory is lost" in status.message
