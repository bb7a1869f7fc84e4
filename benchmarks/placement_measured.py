"""Checks the placement benchmark's predicted gains against step times measured on shaped links."""

import itertools
import os
import statistics
from dataclasses import replace

from benchmarks.network import create_plan_network
from benchmarks.placement import generate_cases
from benchmarks.results import Target, format_spread, publish_results
from benchmarks.training import get_slowest_times, run_ranks, time_exchanges
from rackline.plan import RouteRequest
from rackline.plan.routes import select_route
from tests.unit.planner.clusters import get_node_names

SAMPLE_COUNT, MAX_WORKER_COUNT, STEP_COUNT = 8, 4, 3
BANDWIDTH_DIVISOR = 50
GRADIENT_BYTES = 2**21
NOISE_FACTOR = 1.1


def generate_placement_pairs():
    """Yield the reference planner, the planner's nodes and best fit's, for exact jobs where they differ."""

    def draw_shape(rng):
        return rng.randint(1, 3), rng.randint(2, 10), rng.randint(2, 8)

    for reference, plan in generate_cases(1000, draw_shape, max_gpus=2, max_workers=MAX_WORKER_COUNT):
        planned, best_fit = sorted(get_node_names(plan.workers)), sorted(reference.place_best_fit())
        if reference.job.spec.sync.fidelity == "exact" and planned != best_fit and len(set(planned)) > 1:
            yield reference, planned, best_fit


def measure_step_seconds(plan):
    """Return the step times of the best exact route for `plan`, on a slowed copy of its links."""
    levels = tuple(
        replace(level, bandwidths={name: rate / BANDWIDTH_DIVISOR for name, rate in level.bandwidths.items()})
        for level in plan.levels
    )
    cpu_share = min(1, os.cpu_count() / len(plan.workers))
    plan = replace(plan, levels=levels, accelerated=False, gradient_bytes=GRADIENT_BYTES, cpu_share=cpu_share)
    with create_plan_network(plan) as (network, addressed_plan):
        routed_plan = select_route(addressed_plan, RouteRequest(fidelity="exact"))
        return get_slowest_times(
            run_ranks(network, time_exchanges, GRADIENT_BYTES, STEP_COUNT, plan=routed_plan)
        )


def main():
    rows, predicted_gains, measured_gains = [], [], []
    for reference, planned, best_fit in itertools.islice(generate_placement_pairs(), SAMPLE_COUNT):
        planned_seconds, best_fit_seconds = (
            measure_step_seconds(reference.build_plan(placement)) for placement in (planned, best_fit)
        )
        predicted_gains.append(reference.predict_seconds(best_fit) / reference.predict_seconds(planned))
        measured_gains.append(statistics.median(best_fit_seconds) / statistics.median(planned_seconds))
        rows.append(
            {
                "Nodes in the cluster": len(reference.labels),
                "Workers": len(planned),
                "Best fit, ms": format_spread(best_fit_seconds, 1000),
                "Rackline, ms": format_spread(planned_seconds, 1000),
                "Predicted gain": f"{predicted_gains[-1]:.2f}x",
                "Measured gain": f"{measured_gains[-1]:.2f}x",
            }
        )
    slower_count = sum(gain * NOISE_FACTOR < 1 for gain in measured_gains)
    predicted_mean, measured_mean = map(statistics.geometric_mean, (predicted_gains, measured_gains))
    publish_results(
        "placement-measured",
        title="Placement against best fit, measured",
        method=(
            f"The first {SAMPLE_COUNT} random clusters on which the two placements of an exact job differ "
            "and span nodes. They are drawn as for the predictions, but with at most 2 GPUs a node and "
            f"{MAX_WORKER_COUNT} workers. Each placement's links are shaped by `tc` to "
            f"1/{BANDWIDTH_DIVISOR} of their bandwidth, and it gets its best exact route. A step exchanges "
            f"{GRADIENT_BYTES >> 20} MiB of gradients and computes nothing. Times are the median and "
            f"extremes of {STEP_COUNT} steps. The geometric mean of the gain is {measured_mean:.2f}x "
            f"measured, and {predicted_mean:.2f}x predicted."
        ),
        rows=rows,
        targets=[
            Target(
                "Sampled clusters that measure over 10% slower than best fit",
                "0",
                f"{slower_count} of {SAMPLE_COUNT}",
                not slower_count,
            )
        ],
    )


if __name__ == "__main__":
    main()
