"""Parallel loops: each worker's memory with DistArray, on 1 to 8 workers."""

import re
from pathlib import Path

import numpy as np

from benchmarks.loops_harness import FACTOR_COUNT, generate_ratings, run_workers
from benchmarks.results import Target, publish_results
from rackline import loops
from workloads.examples.factorise import update_factors


def read_memory_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure_memory_growth(shape: tuple[int, int]) -> tuple[int, int]:
    def run_pass(rows: tuple[int, int]) -> list[loops.DistArray]:
        shapes = [(length, FACTOR_COUNT) for length in rows] + [(length,) for length in rows]
        model = [loops.DistArray.normal(array_shape, 0.1, dtype=np.float32) for array_shape in shapes]
        loops.parallel_for(over=data[rows], fastmath=True)(update_factors)(*model)
        return model

    data = {rows: generate_ratings(rows, 100_000) for rows in ((100, 50), shape)}
    run_pass((100, 50))
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak RSS.
    initial_rss = read_memory_bytes("VmRSS")
    model = run_pass(shape)
    return sum(array.local.nbytes for array in model), read_memory_bytes("VmHWM") - initial_rss


def main() -> None:
    results = {
        count: np.max(run_workers(count, measure_memory_growth, (800_000, 200_000)), axis=0) / 2**20
        for count in (1, 2, 4, 8)
    }
    reduction_factor = results[1][0] / results[8][0]
    publish_results(
        "loops-memory",
        title="Parallel loops: memory with DistArray",
        method=f"The largest worker's share of a model of a million rows and {FACTOR_COUNT} factors, and the "
        "most that its resident memory grew while the model was made and one pass run. The peak "
        "includes moving rows to where the schedule wants them, and blocks in rotation.",
        rows=[
            {"Workers": count, "Held, MiB": f"{shard_size:.0f}", "Peak, MiB": f"{peak:.0f}"}
            for count, (shard_size, peak) in results.items()
        ],
        targets=[
            Target(
                "Arrays on each of 8 workers against 1",
                "about 8x less",
                f"{reduction_factor:.1f}x less; peak {results[1][1] / results[8][1]:.1f}x less",
                reduction_factor >= 7,
            )
        ],
    )


if __name__ == "__main__":
    main()
