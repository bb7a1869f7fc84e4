"""Parallel loops: two workers against one, on 10 million ratings."""

from statistics import median
from typing import Any

from benchmarks.loops_harness import FACTOR_COUNT, generate_ratings, measure_seconds, run_workers
from benchmarks.results import Target, format_spread, publish_results
from benchmarks.training import get_slowest_times
from rackline import loops
from workloads.examples import factorise
from workloads.examples.factorise import update_factors

LARGE_DATASET = (70_000, 10_000), 10_000_000


def measure_large_passes(ratings: Any, is_sharded: bool) -> list[float]:
    model = factorise.create_model(ratings.shape, FACTOR_COUNT)
    if is_sharded:
        model = {
            name: loops.DistArray.from_rows(array.shape, lambda a, b, array=array: array[a:b], array.dtype)
            for name, array in model.items()
        }
    train_pass = loops.parallel_for(over=ratings, fastmath=True)(update_factors)
    return [measure_seconds(lambda: train_pass(**model)) for _ in range(5)]


def main() -> None:
    ratings = generate_ratings(*LARGE_DATASET)
    cases = {
        "1 worker": (1, False, None),
        "2 workers": (2, False, None),
        "2 workers, `DistArray`": (2, True, None),
        "2 workers, `DistArray`, 1 Gbit/s link": (2, True, 1e9),
    }
    first_pass_seconds, times = {}, {name: [] for name in cases}
    for _ in range(2):
        for name, (count, is_sharded, link_bandwidth) in cases.items():
            first_pass_seconds[name], *later_seconds = get_slowest_times(
                run_workers(count, measure_large_passes, ratings, is_sharded, link_bandwidth=link_bandwidth)
            )
            times[name] += later_seconds
    speedups = {name: median(times["1 worker"]) / median(samples) for name, samples in times.items()}
    publish_results(
        "loops-scaling",
        title="Parallel loops: two workers on 10 million ratings",
        method=f"Synthetic ratings of 10,000 items by 70,000 users with log-normal popularity, "
        f"{FACTOR_COUNT} factors. Median (range) of 8 passes in two sets of processes. "
        "With NumPy arrays a pass "
        "ends with the whole model on both workers. The first pass also divides the data and loads "
        "the cached code. Two cores allow 2x of the arithmetic; a tile also uses less of the model "
        "than a whole pass does, which can help the caches.",
        rows=[
            {
                "Workers": name,
                "ms a pass": format_spread(samples, 1000),
                "Speed": f"{speedups[name]:.2f}x",
                "First pass, s": f"{first_pass_seconds[name]:.1f}",
            }
            for name, samples in times.items()
        ],
        targets=[
            Target(
                "Two workers against one",
                "at least 1.7x",
                f"{speedups['2 workers']:.2f}x",
                speedups["2 workers"] >= 1.7,
            )
        ],
    )


if __name__ == "__main__":
    main()
