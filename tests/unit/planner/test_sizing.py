"""Tests of elastic job sizing at admission, on scale-up, and for a higher-priority job."""

from rackline.planner import Hints, QueueEntry, admit_jobs
from tests.unit.planner.clusters import build_inventory, build_job, build_rack, expect_plan, get_node_names


def start_elastic_job(inventory, worker_count):
    """Reserve `worker_count` workers, and return the Plan and a builder of entries for a worker range."""
    job = build_job(worker_count, "elastic")
    plan = expect_plan(job, inventory)
    inventory.reserve(job, plan)
    hints = Hints(previous=plan, must_keep_nodes=True)
    return plan, lambda *size_range: QueueEntry(job.with_worker_range(*size_range), hints=hints)


def test_job_is_admitted_with_largest_size_that_fits():
    inventory = build_inventory(build_rack("a", [1] * 5))
    entry = QueueEntry(build_job(8).with_worker_range(2, 8))
    assert len(admit_jobs([entry], inventory.take_snapshot())[entry.job.key].workers) == 5
    entry = QueueEntry(entry.job.with_worker_range(6, 8))
    assert "needs 6 workers" in admit_jobs([entry], inventory.take_snapshot())[entry.job.key].message


def test_job_scales_up_on_its_nodes_into_unreserved_capacity():
    inventory = build_inventory(build_rack("a", [1] * 2), build_rack("b", [1] * 4))
    plan, build_entry = start_elastic_job(inventory, 2)
    queued, growing = QueueEntry(build_job(2, "queued", created=1)), build_entry(3, 8)
    decisions = admit_jobs([queued], inventory.take_snapshot(), growing=[growing])
    grown_nodes = set(get_node_names(decisions[growing.job.key].workers))
    assert (len(grown_nodes), grown_nodes > set(get_node_names(plan.workers))) == (4, True)
    assert grown_nodes.isdisjoint(get_node_names(decisions[queued.job.key].workers))


def test_victim_shrinks_if_its_minimum_still_fits_and_is_preempted_otherwise():
    inventory = build_inventory(build_rack("a", [1] * 4))
    _, build_entry = start_elastic_job(inventory, 4)
    key = build_entry(2, 4).job.key

    def admit_high_priority_job(worker_count):
        entry = QueueEntry(build_job(worker_count, "important"), priority=10)
        decisions = admit_jobs([entry], inventory.take_snapshot(), shrinkable={key: build_entry(2, 4)})
        return decisions[entry.job.key]

    result = admit_high_priority_job(1)
    assert (result.victims, len(result.shrunk_plans[key].workers)) == ((), 3)
    result = admit_high_priority_job(3)
    assert (result.victims, result.shrunk_plans) == ((key,), {})
