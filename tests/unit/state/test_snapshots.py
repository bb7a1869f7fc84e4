import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackline.worker.state.records import RecordHeader, select_backup_worker, select_snapshot
from rackline.worker.state.schedule import COST_BUDGET, RoundValues, SnapshotSchedule
from tests.plans import build_placed_plan


def build_headers(step, ranks, generation=0, parts=(), part_count=0, has_shards=False):
    ordinals = [(rank, False) for rank in ranks] + [(part, True) for part in parts]
    return [
        RecordHeader(generation, step, 3, ordinal, part_count, 0, 0, is_replicated, has_shards)
        for ordinal, is_replicated in ordinals
    ]


def test_select_snapshot_skips_incomplete_one_and_never_mixes_generations():
    headers = build_headers(4, [0, 1, 2]) + build_headers(5, [0, 1]) + build_headers(5, [2], generation=1)
    assert select_snapshot(headers) == (0, 4)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"parts": [0, 1], "part_count": 2}, (0, 5)),
        ({"parts": [0], "part_count": 2}, None),
        ({"parts": [0, 1], "part_count": 2, "has_shards": True}, None),
        ({}, None),
    ],
)
def test_missing_rank_is_replaced_only_by_whole_replica(fields, expected):
    assert select_snapshot(build_headers(5, [0, 2], **fields)) == expected


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_backup_worker_is_in_another_rack_or_else_on_another_node(racks):
    plan = build_placed_plan(racks)
    backups = [select_backup_worker(plan, node_rank) for node_rank in range(sum(racks))]
    if sum(racks) == 1:
        assert backups == [None]
        return
    level = 1 if len(racks) > 1 else 0
    for worker, backup in zip(plan.workers, backups, strict=True):
        assert plan.workers[backup].domains[level] != worker.domains[level]
    if len(set(racks)) == 1:
        assert len(set(backups)) == len(backups)


def simulate_schedule(step_count, cost_seconds, step_seconds, failing_steps=()):
    """Return the steps of the snapshots, and the retained steps after each, for ranks that copy in a step."""
    schedule, values, snapshot_steps, retained = SnapshotSchedule(None), None, [], []
    has_failed, copied_step = False, -1
    for step in range(1, step_count + 1):
        if snapshot_steps and snapshot_steps[-1] not in failing_steps:
            copied_step = snapshot_steps[-1]
        is_round_due = schedule.is_round_due(step)
        if is_round_due and values:
            schedule.apply_round(step, values)
        if schedule.is_snapshot_due(step):
            schedule.record_snapshot(step)
            snapshot_steps.append(step)
            retained.append(list(schedule.retained_steps))
            has_failed |= step in failing_steps
        if is_round_due:
            values = RoundValues(
                -copied_step, 0 if has_failed else -1, cost_seconds, step_seconds, 0, math.inf
            )
            has_failed = False
            schedule.record_round_start(step)
        assert schedule.durable_step not in failing_steps
    return snapshot_steps, retained


@given(st.floats(1e-5, 0.1), st.floats(1e-2, 2))
def test_snapshots_use_cost_budget_and_bounded_slot_count(cost_seconds, step_seconds):
    snapshot_steps, retained = simulate_schedule(1000, cost_seconds, step_seconds)
    interval = math.ceil(cost_seconds / (COST_BUDGET * step_seconds))
    assert snapshot_steps == list(range(1, 1001, interval))
    assert max(map(len, retained)) <= (3 if interval == 1 else 2)


def test_snapshot_failure_retains_last_durable_snapshot_and_retries_after_delay():
    snapshot_steps, retained = simulate_schedule(30, 1e-4, 0.1, failing_steps=[5])
    assert snapshot_steps[:7] == [1, 2, 3, 4, 5, 16, 17]
    assert retained[5] == [3, 16]
