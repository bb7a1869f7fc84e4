import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from rackline.plan import Plan
from rackline.planner import QueueEntry
from tests.unit.planner.clusters import (
    GPU_RESOURCE,
    admit_and_reserve,
    build_inventory,
    build_job,
    build_pod,
    build_rack,
    get_node_names,
)


def build_entry(name, workers, created=0, priority=0, may_preempt=True, **options):
    return QueueEntry(build_job(workers, name, created=created, **options), priority, may_preempt)


def list_admitted_jobs(inventory, *entries, **options):
    decisions = admit_and_reserve(entries, inventory, **options)
    return [key.removeprefix("default/") for key, decision in decisions.items() if isinstance(decision, Plan)]


def list_victims(inventory, waiting):
    return [
        key.removeprefix("default/")
        for key in admit_and_reserve([waiting], inventory)[waiting.job.key].victims
    ]


def test_gangs_are_admitted_atomically_by_priority_then_age():
    inventory = build_inventory(build_rack("a", [1] * 7))
    queue = [
        build_entry("young", 3, created=3),
        build_entry("old", 3, created=1),
        build_entry("urgent", 3, created=9, priority=1),
    ]
    assert list_admitted_jobs(inventory, *queue) == ["urgent", "old"]
    assert sum(view.free[GPU_RESOURCE] for view in inventory.describe_nodes()) == 1


def test_backfill_stops_once_only_backfilled_jobs_block_large_job():
    inventory, large = build_inventory(build_rack("a", [1] * 8)), build_entry("large", 8, created=1)
    assert list_admitted_jobs(
        inventory, build_entry("first", 4), large, build_entry("small", 2, created=2)
    ) == [
        "first",
        "small",
    ]
    inventory.release("default/first")
    decisions = admit_and_reserve([large, build_entry("late", 2, created=3)], inventory)
    assert decisions["default/large"].message.endswith(
        "position 1 in the queue; it starts after 1 running job"
    )
    assert decisions["default/late"].message.endswith("capacity is reserved for jobs ahead of it")
    inventory.release("default/small")
    assert list_admitted_jobs(inventory, large, build_entry("late", 2, created=3)) == ["large"]


def test_capacity_unusable_by_nominated_job_stays_available():
    inventory = build_inventory(build_rack("a", [1] * 4), build_rack("b", [1]))
    assert list_admitted_jobs(inventory, build_entry("small", 2, created=2)) == ["small"]
    queue = [
        build_entry("large", 4, created=1, within="rack"),
        build_entry("x", 1, created=3),
        build_entry("y", 1, created=4),
    ]
    assert list_admitted_jobs(inventory, *queue) == ["x"]


def test_oversized_or_malformed_job_does_not_block_queue():
    inventory = build_inventory(build_rack("a", [1] * 4))
    malformed = build_entry("broken", 1, pod_spec={"affinity": 3})
    assert list_admitted_jobs(
        inventory, build_entry("huge", 99), malformed, build_entry("fine", 4, created=5)
    ) == ["fine"]


def test_unsatisfiable_jobs_do_not_prevent_preemption():
    inventory = build_inventory(build_rack("a", [1]))
    list_admitted_jobs(inventory, build_entry("low", 1))
    unsatisfiable = [
        build_entry(f"lost{n}", 1, priority=9, pod_spec={"nodeSelector": {"pool": f"p{n}"}})
        for n in range(50)
    ]
    assert admit_and_reserve([*unsatisfiable, build_entry("urgent", 1, priority=1)], inventory)[
        "default/urgent"
    ].victims == ("default/low",)


def test_preemption_selects_minimal_victims_by_priority_and_age():
    inventory = build_inventory(build_rack("a", [1] * 8))
    running = [
        build_entry("peer", 2, priority=5),
        build_entry("old", 2, 1),
        build_entry("young", 3, 2),
        build_entry("tiny", 1, 3),
    ]
    assert len(list_admitted_jobs(inventory, *running)) == 4
    assert list_victims(inventory, build_entry("urgent", 1, 9, priority=5)) == ["tiny"]
    assert list_victims(inventory, build_entry("urgent", 3, 9, priority=5)) == ["young"]
    assert sorted(list_victims(inventory, build_entry("urgent", 6, 9, priority=5))) == [
        "old",
        "tiny",
        "young",
    ]
    assert list_victims(inventory, build_entry("urgent", 7, 9, priority=5)) == []
    assert list_victims(inventory, build_entry("polite", 1, 9, priority=5, may_preempt=False)) == []


def test_terminating_capacity_is_not_preempted_again_or_backfilled():
    inventory = build_inventory(build_rack("a", [1] * 5))
    low = [build_entry("one", 2, 1), build_entry("two", 2, 2)]
    plans, urgent = admit_and_reserve(low, inventory), build_entry("urgent", 3, 9, priority=1)
    pin = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": []}]}
    for name in get_node_names(plans["default/two"].workers):
        terms = [{"matchFields": [pin["matchFields"][0] | {"values": [name]}]}]
        affinity = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        }
        worker = build_pod(name, name, labels={"rackline.dev/job": "two"}, affinity=affinity)
        worker["metadata"]["ownerReferences"] = [{"name": "two"}]
        inventory.set_pod(worker)
    assert list_victims(inventory, urgent) == ["two"]

    inventory.release("default/two")
    assert list_victims(inventory, urgent) == []
    assert list_admitted_jobs(inventory, urgent, build_entry("sneak", 1, 10)) == []
    for name in get_node_names(plans["default/two"].workers):
        inventory.remove_pod("default", name)
    assert list_admitted_jobs(inventory, urgent, low[1]) == ["urgent"]


def test_two_preemptors_share_capacity_of_one_victim():
    inventory = build_inventory(build_rack("a", [1] * 7))
    list_admitted_jobs(inventory, build_entry("big", 5, 1), build_entry("small", 2, 2))
    decisions = admit_and_reserve(
        [build_entry("first", 3, 8, priority=1), build_entry("second", 2, 9, priority=1)], inventory
    )
    assert [decision.victims for decision in decisions.values()] == [("default/big",), ()]


def test_terminating_foreign_pod_is_awaited_instead_of_preempting():
    terminating = build_pod("notebook", "a0")
    terminating["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
    inventory = build_inventory(build_rack("a", [1, 1]), terminating)
    list_admitted_jobs(inventory, build_entry("low", 1))
    assert list_victims(inventory, build_entry("urgent", 1, 9, priority=1)) == []
    assert [view.jobs for view in inventory.describe_nodes()] == [(), ("default/low",)]


def test_admission_limit_omits_decisions_for_later_jobs():
    queue = [build_entry(f"j{number}", 1, number) for number in range(4)]
    assert list(admit_and_reserve(queue, build_inventory(build_rack("a", [4])), limit=2)) == [
        "default/j0",
        "default/j1",
    ]


@given(st.integers(0, 2**32))
def test_stream_of_small_jobs_neither_overcommits_nor_starves_large_job(seed):
    rng, max_duration = random.Random(seed), 5
    gpus_by_node = {f"{name}{slot}": rng.randint(1, 3) for name in "abc" for slot in range(2)}
    inventory = build_inventory(
        *(build_rack(name, [gpus_by_node[f"{name}0"], gpus_by_node[f"{name}1"]]) for name in "abc")
    )
    waiting, running = {}, {}
    for tick in range(4 * max_duration):
        arrivals = [build_entry(f"s{tick}-{n}", rng.randint(1, 2), tick) for n in range(3)]
        if tick == 1:
            arrivals = [build_entry("large", rng.randint(4, sum(gpus_by_node.values())), tick)]
        waiting |= {entry.job.key: entry for entry in arrivals}
        for key in [key for key, (end, _) in running.items() if end == tick]:
            del running[key]
            inventory.release(key)
        for key, decision in admit_and_reserve(waiting.values(), inventory).items():
            if isinstance(decision, Plan):
                running[key] = (tick + rng.randint(1, max_duration), decision)
                del waiting[key]
        used_gpus = Counter(name for _, plan in running.values() for name in get_node_names(plan.workers))
        assert used_gpus <= Counter(gpus_by_node)
        if tick == 1 + 2 * max_duration:
            assert "default/large" not in waiting
            break
