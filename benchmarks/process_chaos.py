"""Seeded faults against real training processes that keep their state in memory."""

import argparse
import asyncio
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.results import Target, publish_results
from tests.integration.recovery.chaos import FAULT_KINDS, ProcessChaosRun

FAULT_WEIGHTS = {"killed process": 6, "kill during commit": 6, "kill during recovery": 2}
"""Relative frequencies. Each other kind has a weight of 1, because it starts pods, which import torch."""
PROGRESS_INTERVAL_SECONDS = 60


async def run_with_progress(chaos: ProcessChaosRun) -> dict[str, list[object]]:
    """Run `chaos`, printing the number of completed faults, and return its violations.

    If the run is interrupted or raises an error, the counts up to that point are printed first.
    """
    task = asyncio.create_task(chaos.run())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    while not task.done():
        await asyncio.wait([task], timeout=PROGRESS_INTERVAL_SECONDS)
        print(f"{len(chaos.outcomes)} of {len(chaos.faults)} faults completed", flush=True)
    if task.cancelled() or task.exception():
        print("Faults, by kind and steps repeated:")
        print(Counter((fault, repeated_steps) for fault, _, repeated_steps in chaos.outcomes))
        print("Violations:", chaos.list_violations(), flush=True)
    return task.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    # Each kind comes first once, so that a short run has all of them.
    cycle = [*FAULT_KINDS, *(kind for kind, weight in FAULT_WEIGHTS.items() for _ in range(weight - 1))]
    faults = [cycle[index % len(cycle)] for index in range(options.faults)]
    random.Random(options.seed).shuffle(faults)
    started_at = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        chaos = ProcessChaosRun(Path(directory), faults, options.seed)
        violations = asyncio.run(run_with_progress(chaos))
    fault_counts = Counter(fault for fault, _, _ in chaos.outcomes)
    completed_count = fault_counts.total()
    print(f"{completed_count} faults in {time.monotonic() - started_at:.0f} s")
    publish_results(
        "process_chaos",
        title="Chaos with training state",
        method=(
            f"{options.faults} faults (seed {options.seed}) against one DDP job under `rackline run`, which "
            "commits a TrainingState after every step and is resized between 4 and 2 workers. Every value "
            "equals the step number, so a restored state that mixes two steps is detected. Each rank holds a "
            "file lock, so a second process of the same rank is detected. The job must succeed at the end."
        ),
        rows=[
            {
                "Fault": fault,
                "Times": fault_counts[fault],
                "Most steps repeated": max(count for kind, _, count in chaos.outcomes if kind == fault),
            }
            for fault in FAULT_KINDS
            if fault in fault_counts
        ],
        targets=[
            Target("Chaos with state: faults", "500", str(completed_count), completed_count >= 500),
            *(
                Target(f"Chaos with state: {kind}", "0", str(len(entries)), not entries)
                for kind, entries in violations.items()
            ),
        ],
    )
    if any(violations.values()):
        sys.exit(str(violations))


if __name__ == "__main__":
    main()
