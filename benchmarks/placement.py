"""Placement: its predicted sync time against best fit and the optimum, and the time that planning takes."""

import gc
import random
import statistics
import time

from benchmarks.results import Plot, Target, format_spread, publish_results
from rackline.plan import Plan
from rackline.plan.cost import estimate_sync_seconds
from rackline.planner import QueueEntry
from tests.unit.planner.clusters import (
    GPU_RESOURCE,
    admit_and_reserve,
    build_inventory,
    build_job,
    build_random_nodes,
    expect_plan,
    get_node_names,
)
from tests.unit.planner.reference import ReferencePlanner

CLUSTER_COUNT, SMALL_CLUSTER_COUNT = 1000, 200
EQUALITY_TOLERANCE = 1 + 1e-8
NODES_PER_RACK = (5, 10, 25, 50)
JOB_AND_CLUSTER_SIZES = ((256, 1250), (512, 2500), (1024, 5000), (2048, 10_000), (4096, 20_000))


def draw_job(rng, nodes, max_workers):
    free = sum(int(node["status"]["allocatable"][GPU_RESOURCE]) for node in nodes)
    sync = {
        "fidelity": rng.choice(["exact", "high"]),
        "gradient_size": rng.choice(["16Mi", "400Mi", "4Gi"]),
    }
    return build_job(rng.randint(2, min(free, max_workers)), **sync) if free > 1 else None


def generate_cases(count, draw_shape, max_gpus, max_workers):
    """Yield the reference planner for a random job and cluster, and the planner's plan."""
    rng = random.Random(count)
    while count:
        nodes = build_random_nodes(rng, *draw_shape(rng), max_gpus=rng.randint(1, max_gpus))
        if job := draw_job(rng, nodes, max_workers):
            count -= 1
            yield (
                ReferencePlanner(nodes, job),
                expect_plan(job, build_inventory(nodes), may_use_idle_nodes=False),
            )


def benchmark_quality():
    def draw_shape(rng):
        return rng.randint(1, 3), rng.randint(2, 10), rng.randint(2, 8)

    gains, racks = [], []
    for reference, plan in generate_cases(CLUSTER_COUNT, draw_shape, max_gpus=8, max_workers=64):
        baseline = reference.place_best_fit()
        planned_seconds = estimate_sync_seconds(plan)
        gains.append(reference.predict_seconds(baseline) / planned_seconds if planned_seconds else 1.0)
        racks.append((reference.count_racks(get_node_names(plan.workers)), reference.count_racks(baseline)))

    gaps = []
    small_cases = generate_cases(
        SMALL_CLUSTER_COUNT, lambda rng: rng.choice([(1, 3, 2), (2, 2, 2), (1, 2, 4)]), 2, 6
    )
    for reference, plan in small_cases:
        optimum = min(map(reference.predict_seconds, reference.enumerate_placements()))
        gaps.append(estimate_sync_seconds(plan) / optimum if optimum else 1.0)

    slower_count, optimal_count = (
        sum(gain * EQUALITY_TOLERANCE < 1 for gain in gains),
        sum(gap <= EQUALITY_TOLERANCE for gap in gaps),
    )
    mean, planned_racks, baseline_racks = (
        statistics.mean(gains),
        *map(statistics.mean, zip(*racks, strict=True)),
    )
    faster_count = sum(gain > EQUALITY_TOLERANCE for gain in gains)
    figures = {
        "Clusters on which it is faster than best fit": f"{faster_count} of {CLUSTER_COUNT}",
        "Clusters on which it is slower": slower_count,
        "Gain: mean": f"{mean:.2f}x",
        "Gain: geometric mean": f"{statistics.geometric_mean(gains):.2f}x",
        "Gain: median (10th-90th percentile)": format_spread(gains, digits=2),
        "Racks a job (best fit)": f"{planned_racks:.2f} ({baseline_racks:.2f})",
        "Small clusters, over the optimum: mean, worst": f"{statistics.mean(gaps):.3f}x, {max(gaps):.2f}x",
    }
    publish_results(
        "placement-quality",
        title="Placement against best fit",
        method=(
            "Random clusters of up to 3 zones, 30 racks and 240 nodes, with random free GPUs and links of 1"
            " to 100 Gbit/s, and jobs of 2 to 64 workers. The baseline is Kueue's best-fit rule, written "
            "again from its description. It does not look at bandwidths, so the gain depends on how much "
            "the links differ. Both placements get their best route. Times are the cost model's "
            "predictions, not measurements. The limit is the optimum, found by brute force on clusters of "
            "up to 8 nodes."
        ),
        rows=[{"Figure": name, "Value": value} for name, value in figures.items()],
        targets=[
            Target(
                "Clusters with a slower placement than best fit",
                "0",
                f"{slower_count} of {CLUSTER_COUNT}",
                not slower_count,
            ),
            Target(
                "Small clusters at the brute-force optimum",
                "all",
                f"{optimal_count} of {SMALL_CLUSTER_COUNT}",
                optimal_count == SMALL_CLUSTER_COUNT,
            ),
        ],
    )


def time_call(function, *arguments):
    gc.collect()
    start_time = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start_time


def build_large_cluster(nodes, nodes_per_rack, seed):
    rng = random.Random(seed)
    return build_random_nodes(
        rng, 5, nodes // 5 // nodes_per_rack, nodes_per_rack, max_gpus=rng.choice([1, 2, 4, 8])
    )


def measure_queue():
    inventory, rng = build_inventory(build_large_cluster(5000, 25, seed=0)), random.Random(0)
    queue = [
        QueueEntry(build_job(rng.choice([2, 8, 32, 128]), f"j{number}", created=number))
        for number in range(1000)
    ]
    decisions, first_pass_seconds = time_call(admit_and_reserve, queue, inventory)
    waiting = [entry for entry in queue if not isinstance(decisions[entry.job.key], Plan)]
    _, second_pass_seconds = time_call(admit_and_reserve, waiting, inventory)
    admitted = len(queue) - len(waiting)
    return (
        f"On 5,000 nodes, a queue of 1,000 jobs of 2 to 128 workers took {first_pass_seconds:.1f} s "
        f"to admit {admitted} of them, and {second_pass_seconds * 1000:.0f} ms for another pass "
        f"over the {len(waiting)} that wait."
    )


def benchmark_speed():
    rows, medians, worst = [], {}, {}
    for workers, nodes in JOB_AND_CLUSTER_SIZES:
        loads, plans = [], []
        for seed, nodes_per_rack in enumerate(NODES_PER_RACK * (2 if nodes <= 5000 else 1)):
            inventory, load = time_call(build_inventory, build_large_cluster(nodes, nodes_per_rack, seed))
            loads.append(load)
            plans.append(time_call(expect_plan, build_job(workers), inventory)[1])
        medians[nodes], worst[nodes] = statistics.median(plans), max(plans)
        rows.append(
            {
                "Workers": workers,
                "Nodes": nodes,
                "Planning, ms": format_spread(plans, 1000),
                "Loading, ms": format_spread(loads, 1000),
            }
        )
    growth = medians[20_000] / medians[5000]
    publish_results(
        "placement-speed",
        title="Planning time",
        method=(
            "The first plan on a freshly loaded inventory, with nothing about the job cached, on random "
            "clusters of 5 zones with 5 to 50 nodes a rack and mixed links. It includes the choice of "
            f"route. Median and extremes. {measure_queue()}"
        ),
        rows=rows,
        targets=[
            Target(
                "1,024 workers on 5,000 nodes",
                "under 100 ms",
                f"{worst[5000] * 1000:.0f} ms at worst",
                worst[5000] < 0.1,
            ),
            Target("Four times the workers and nodes", "about 4x the time", f"{growth:.1f}x", growth < 6),
        ],
        plot=Plot("nodes", "planning time (ms)", {"median": [(n, s * 1000) for n, s in medians.items()]}),
    )


if __name__ == "__main__":
    benchmark_quality()
    benchmark_speed()
