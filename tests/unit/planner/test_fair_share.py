"""Tests of queue order between namespaces, queue positions, and victim selection."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rackline.plan import Plan
from rackline.planner import QueueEntry, admit_jobs
from tests.unit.planner.clusters import (
    GPU_RESOURCE,
    admit_and_reserve,
    build_inventory,
    build_job,
    build_rack,
)
from tests.unit.planner.objects import build_object, build_volume_mount


def build_entry(key, workers=1, created=0, priority=0, **options):
    namespace, name = key.split("/")
    return QueueEntry(build_job(workers, name, namespace=namespace, created=created, **options), priority)


def list_admitted_jobs(decisions):
    return [key for key, decision in decisions.items() if isinstance(decision, Plan)]


def count_by_namespace(keys):
    return Counter(key.partition("/")[0] for key in keys)


@settings(max_examples=10)
@given(st.integers(0, 2**32))
def test_namespaces_converge_to_equal_shares_as_jobs_finish(seed):
    rng, inventory = random.Random(seed), build_inventory(build_rack("r", [2] * 10))
    entries = [
        build_entry(f"{namespace}/j{index}", 2, 100 * order + index)
        for order, namespace in enumerate("abc")
        for index in range(25)
    ]
    queue = {entry.job.key: entry for entry in entries}
    running = list_admitted_jobs(admit_and_reserve(entries[:25], inventory))
    assert count_by_namespace(running) == {"a": 10}
    for key in running:
        del queue[key]
    for key in rng.sample(running, len(running)):
        running.remove(key)
        inventory.release(key)
        running += list_admitted_jobs(admit_and_reserve(queue.values(), inventory))
        del queue[running[-1]]
    assert sorted(count_by_namespace(running).values()) == [3, 3, 4]


def test_share_is_measured_by_dominant_resource():
    inventory = build_inventory(build_rack("r", [9], cpu="9", memory="18Gi"))
    requests = {"memory": {"cpu": 1, "memory": "4Gi"}, "cpu": {"cpu": 3, "memory": "1Gi"}}
    entries = [
        build_entry(f"{namespace}/j{index}", created=index, resources={"requests": amounts})
        for namespace, amounts in requests.items()
        for index in range(9)
    ]
    assert count_by_namespace(list_admitted_jobs(admit_and_reserve(entries, inventory))) == {
        "memory": 3,
        "cpu": 2,
    }


def test_priority_takes_precedence_over_share():
    inventory = build_inventory(build_rack("r", [1] * 3))
    entries = [
        build_entry("b/old"),
        *(build_entry(f"a/j{index}", created=5, priority=1) for index in range(3)),
    ]
    assert count_by_namespace(list_admitted_jobs(admit_and_reserve(entries, inventory))) == {"a": 3}


def test_older_backlog_of_larger_namespace_does_not_starve_large_job():
    inventory = build_inventory(build_rack("r", [1] * 4))
    backlog = [build_entry(f"a/j{index}", created=index) for index in range(9)]
    admit_and_reserve(backlog[:4], inventory)
    queue = [*backlog[4:], build_entry("b/large", 2, created=99)]
    inventory.release("a/j0")
    assert list_admitted_jobs(admit_and_reserve(queue, inventory)) == []
    inventory.release("a/j1")
    assert list_admitted_jobs(admit_and_reserve(queue, inventory)) == ["b/large"]


def test_message_reports_queue_position_or_infeasibility():
    inventory = build_inventory(build_rack("r", [1, 1]))
    admit_and_reserve([build_entry("a/running", 2)], inventory)
    entries = [
        build_entry("a/huge", 3, 1),
        *(build_entry(f"a/j{index}", 2, 2 + index) for index in range(60)),
    ]
    decisions = admit_and_reserve([*entries, build_entry("b/new", 2, 99)], inventory)
    assert (
        decisions["a/huge"].message
        == "needs 3 workers; the cluster fits 2; it would not fit even in an empty cluster"
    )
    assert "position 1 in the queue" in decisions["b/new"].message
    assert "position 2 in the queue" in decisions["a/j0"].message
    assert decisions["a/j59"].message == "needs 2 workers; position 51 to 100 in the queue"


@pytest.mark.parametrize("new_job_workers", [1, 2], ids=["admitted", "queued-first"])
def test_new_job_changes_bounded_number_of_messages(new_job_workers):
    inventory = build_inventory(build_rack("r", [1] * 3))
    admit_and_reserve([build_entry("a/running", 2)], inventory)
    queue = [build_entry(f"a/j{index}", 2, 1 + index) for index in range(1200)]
    before = admit_and_reserve(queue, inventory)
    after = admit_and_reserve([*queue, build_entry("b/new", new_job_workers, 9999)], inventory)
    assert 0 < len([key for key in before if before[key] != after[key]]) <= 16


def select_victims(inventory, entry, **options):
    return admit_jobs([entry], inventory.take_snapshot(), **options)[entry.job.key].victims


def build_full_inventory(*objects):
    """Return an inventory whose three GPUs are reserved by three jobs."""
    inventory = build_inventory(build_rack("r", [1] * 3), *objects)
    admit_and_reserve([build_entry(f"a/j{index}", created=index) for index in range(3)], inventory)
    return inventory


def test_victim_with_least_unsaved_work_is_preferred():
    inventory, urgent = build_full_inventory(), build_entry("b/urgent", priority=1)
    assert select_victims(inventory, urgent, unsaved_seconds={"a/j0": 500, "a/j1": 20, "a/j2": 90}) == (
        "a/j1",
    )


@pytest.mark.parametrize(("allowed_disruptions", "expected"), [(0, "a/j1"), (1, "a/j2")])
def test_victim_protected_by_disruption_budget_is_chosen_last(allowed_disruptions, expected):
    spec = {"selector": {"matchLabels": {"rackline.dev/job": "j2"}}}
    budget = build_object(
        "policy/v1",
        "PodDisruptionBudget",
        "j2",
        "a",
        spec=spec,
        status={"disruptionsAllowed": allowed_disruptions},
    )
    inventory = build_full_inventory(budget)
    assert select_victims(inventory, build_entry("b/urgent", priority=1)) == (expected,)
    assert len(select_victims(inventory, build_entry("b/urgent", 3, priority=1))) == 3


def build_quota(namespace, hard, used=0, **spec):
    resource = f"requests.{GPU_RESOURCE}"
    return build_object(
        "v1",
        "ResourceQuota",
        "gpus",
        namespace,
        spec={"hard": {resource: hard}, **spec},
        status={"used": {resource: used}},
    )


def test_job_that_would_exceed_its_quota_preempts_nothing():
    inventory, urgent = build_full_inventory(build_quota("b", 2)), build_entry("b/urgent", 3, priority=1)
    [decision] = admit_and_reserve([urgent], inventory).values()
    assert decision.victims == ()
    assert decision.message.endswith(f"it would exceed requests.{GPU_RESOURCE} in ResourceQuota gpus")
    entries = [build_entry(f"b/j{index}", created=index, priority=1) for index in range(3)]
    assert [len(decision.victims) for decision in admit_and_reserve(entries, inventory).values()] == [1, 1, 0]


def test_quota_released_by_victims_counts_toward_preemptor():
    inventory = build_full_inventory(build_quota("a", 4, used=3))
    assert len(select_victims(inventory, build_entry("a/urgent", 2, priority=1))) == 2


@pytest.mark.parametrize(("priority_class", "victim_count"), [("high", 0), ("other", 1)])
def test_scoped_quota_applies_only_to_matching_pods(priority_class, victim_count):
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}
    inventory = build_full_inventory(build_quota("b", 0, scopeSelector={"matchExpressions": [scope]}))
    urgent = build_entry("b/urgent", priority=1, pod_spec={"priorityClassName": priority_class})
    assert len(select_victims(inventory, urgent)) == victim_count


def test_job_with_unmodeled_constraint_preempts_nothing():
    urgent = build_entry("b/urgent", priority=1, pod_spec=build_volume_mount("invisible"))
    [decision] = admit_and_reserve([urgent], build_full_inventory()).values()
    assert decision.victims == ()
    assert "it preempts no job" in decision.message
