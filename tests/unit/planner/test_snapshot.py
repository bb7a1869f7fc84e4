"""Tests that planning does not modify its inputs, and inventory updates do not modify a snapshot."""

import random
from dataclasses import astuple

from hypothesis import given, settings
from hypothesis import strategies as st

from rackline.plan import Plan
from rackline.planner import QueueEntry, admit_jobs, plan_job
from tests.unit.planner.clusters import (
    admit_and_reserve,
    build_inventory,
    build_job,
    build_pod,
    build_rack,
    build_random_nodes,
)

SYNC_OPTIONS = [{}, {"servers": 2}, {"within": "rack"}]


def copy_snapshot_contents(snapshot):
    """Return a deep copy of the fields of `snapshot` that planning reads."""
    nodes = {
        name: (astuple(state.node), dict(state.free), repr(state.usage_by_job))
        for name, state in snapshot.nodes.items()
    }
    jobs = {key: (job.node_names, job.links, repr(job.reservation)) for key, job in snapshot.jobs.items()}
    return nodes, jobs, dict(snapshot.link_job_counts)


def generate_entries(rng, prefix, count):
    return [
        QueueEntry(
            build_job(rng.randint(1, 8), f"{prefix}{index}", created=index, **rng.choice(SYNC_OPTIONS)),
            rng.randint(0, 2),
        )
        for index in range(count)
    ]


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_planning_modifies_neither_snapshot_nor_inventory(seed):
    rng = random.Random(seed)
    inventory = build_inventory(build_random_nodes(rng, 2, 3, 3))
    admit_and_reserve(generate_entries(rng, "running", 5), inventory)
    queue, snapshot = generate_entries(rng, "queued", 12), inventory.take_snapshot()
    contents, views = copy_snapshot_contents(snapshot), inventory.describe_nodes()

    decisions = admit_jobs(queue, snapshot)
    plan_job(queue[0].job, snapshot)

    assert copy_snapshot_contents(snapshot) == contents
    assert inventory.describe_nodes() == views
    assert admit_jobs(queue, snapshot) == decisions


def test_snapshot_is_unaffected_by_later_inventory_changes():
    inventory, job = build_inventory(build_rack("a", [1, 1])), build_job(2)
    snapshot = inventory.take_snapshot()
    plan = plan_job(job, snapshot)
    inventory.set_pod(build_pod("other", "a0"))
    assert not isinstance(plan_job(job, inventory.take_snapshot()), Plan)
    assert plan_job(job, snapshot) == plan
    inventory.remove_node("a1")
    assert not isinstance(plan_job(job, inventory.take_snapshot()), Plan)
    assert plan_job(job, snapshot) == plan
