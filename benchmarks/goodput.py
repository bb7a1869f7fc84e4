"""Goodput under periodic faults, with TrainingState and with checkpoints, and the cost of a commit."""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import signal
import statistics
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.results import Target, format_spread, publish_results
from rackline.local import LocalRun
from rackline.planner import Inventory
from rackline.spec.loading import load_job
from rackline.worker.fork_server import PRELOAD_DELAY_VARIABLE

SCRIPT_PATH = Path(__file__).with_name("goodput_script.py")
WORKER_COUNT = 2
NO_PRELOAD_SECONDS = 86400
"""Keeps the fork server's import, which happens once in a job, out of the timed commits."""
FAULT_TARGETS = (("pid", 1), ("launcher_pid", 0), ("pid", 0), ("launcher_pid", 1))
"""In rotation: which process is killed, and of which rank. Killing a launcher loses its pod."""


@contextlib.asynccontextmanager
async def start_job(*arguments, preload_delay_seconds):
    """Yield the task of a local run of SCRIPT_PATH, and the list to which its measurements are appended."""
    container = {
        "name": "train",
        "image": "none",
        "command": [sys.executable, str(SCRIPT_PATH), *arguments],
        "env": [{"name": PRELOAD_DELAY_VARIABLE, "value": str(preload_delay_seconds)}],
    }
    spec = {
        "workers": WORKER_COUNT,
        "maxRestarts": 1000,
        "sync": {"fidelity": "exact"},
        "template": {"spec": {"containers": [container]}},
    }
    manifest = {"apiVersion": "rackline.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": "goodput"}}
    measurements = []

    def handle_line(_, line):
        if line.startswith("{"):
            measurements.append(json.loads(line))

    job = load_job(manifest | {"spec": spec}, "goodput")
    run = LocalRun(job, Inventory.create_local(), handle_line)
    running = asyncio.create_task(run.run())
    try:
        yield running, measurements
    finally:
        run.delete()
        await running
    if run.job.status.phase == "Failed":
        sys.exit(run.job.status.message)


async def measure_goodput(name, options, *arguments):
    """Return the goodput and its table row. A fault comes in the middle of each period."""
    arguments = (f"--fault-seconds={options.fault_seconds}", *arguments)
    async with start_job(*arguments, preload_delay_seconds=0) as (running, measurements):
        while not any("step" in entry for entry in measurements) and not running.done():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        started_at, fault_count = time.monotonic(), round(options.seconds / options.fault_seconds)
        faults = []
        for index, (key, rank) in zip(range(fault_count), itertools.cycle(FAULT_TARGETS)):
            await asyncio.sleep(started_at + (index + 0.5) * options.fault_seconds - time.monotonic())
            process = [entry for entry in measurements if entry.get("rank") == rank][-1]
            faults.append((key, time.monotonic()))
            for pid in {process[key], process["pid"]}:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        await asyncio.sleep(started_at + options.seconds - time.monotonic())
        elapsed_seconds = time.monotonic() - started_at
        steps = [entry for entry in measurements if "step" in entry][1:]
    # A step that was repeated counts once, and one that is ahead of the last does not count.
    kept_seconds = {entry["step"]: entry["seconds"] for entry in steps if entry["step"] <= steps[-1]["step"]}
    goodput = sum(kept_seconds.values()) / elapsed_seconds
    pairs = list(itertools.pairwise(steps))
    pauses_by_target = {key: [] for key, _ in FAULT_TARGETS}
    for key, fault_time in faults:
        # A step that had exchanged its gradients before the fault can end just after it.
        gaps = (
            later["time"] - later["seconds"] - earlier["time"]
            for earlier, later in pairs
            if fault_time < later["time"] < fault_time + options.fault_seconds
        )
        pauses_by_target[key].append(max(gaps, default=options.fault_seconds))
    return goodput, {
        "Method": name,
        "Goodput": f"{goodput:.1%}",
        "Faults": fault_count,
        "Steps kept": len(kept_seconds),
        "Most steps repeated": max(earlier["step"] + 1 - later["step"] for earlier, later in pairs),
        "Step, ms": f"{statistics.median(kept_seconds.values()) * 1e3:.0f}",
        "Pause after a killed process, s": format_spread(pauses_by_target["pid"], digits=1),
        "Pause after a lost pod, s": format_spread(pauses_by_target["launcher_pid"], digits=1),
    }


def measure_goodput_on_cpus(cpus, name, options, arguments):
    """Return the result of `measure_goodput`, with this process and its descendants pinned to `cpus`."""
    os.sched_setaffinity(0, cpus)
    return asyncio.run(measure_goodput(name, options, *arguments))


def measure_methods(options):
    """Return the result of `measure_goodput` for TrainingState and for the baseline."""
    cpus = sorted(os.sched_getaffinity(0))
    half_count = len(cpus) // 2
    cpu_sets = [cpus[:half_count], cpus[-half_count:]] if options.parallel else [cpus, cpus]
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(max_workers=2 if options.parallel else 1) as executor,
    ):
        methods = {"TrainingState": [], "Periodic checkpoints": [f"--checkpoint={directory}/checkpoint.pt"]}
        futures = [
            executor.submit(measure_goodput_on_cpus, cpu_set, name, options, arguments)
            for cpu_set, (name, arguments) in zip(cpu_sets, methods.items(), strict=True)
        ]
        return [future.result() for future in futures]


async def measure_commit_costs(seconds):
    async with start_job(f"--cost-seconds={seconds}", preload_delay_seconds=NO_PRELOAD_SECONDS) as (
        running,
        measurements,
    ):
        await running
    return measurements


def measure_loss_observer_seconds():
    """Return the time that observing the loss adds to a step."""
    # Imported here, so that the processes that run the jobs do not load torch.
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from rackline.worker.loss import LossObserver

    weight = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)

    def run_step():
        (weight * 2).backward()
        optimizer.step()

    plain_seconds = min(timeit.repeat(run_step, number=200, repeat=5))
    observer = LossObserver()
    observer.patch_backward()
    register_optimizer_step_post_hook(lambda stepped, *_: observer.end_optimizer_step(stepped))
    return (min(timeit.repeat(run_step, number=200, repeat=5)) - plain_seconds) / 200


def publish_commit_costs(options):
    costs, observer_seconds = (
        asyncio.run(measure_commit_costs(options.cost_seconds)),
        measure_loss_observer_seconds(),
    )
    fractions = [(cost["commit"] + cost["launcher"]) / cost["step"] for cost in costs]
    every_step_count = sum(
        cost["case"].startswith("DDP") and max(cost["intervals"]) == 1 and fraction < 0.03
        for cost, fraction in zip(costs, fractions, strict=True)
    )
    ddp_count = sum(cost["case"].startswith("DDP") for cost in costs)
    observer_fraction = observer_seconds / min(cost["step"] for cost in costs)
    publish_results(
        "goodput-commit",
        title="The cost of a commit",
        method=f"The 1.4M-parameter transformer with AdamW (17 MB of state) on {WORKER_COUNT} local workers, "
        f"for {options.cost_seconds:g} s a row after four steps. Times are means over steps and ranks. The "
        "cost is the time inside `commit()` plus all CPU time of the launcher, which makes the copies. "
        "The interval is the range that the ranks selected, and bounds the steps that a failure repeats. The "
        "loss observer is timed on a one-parameter model, and compared with the shortest step here.",
        rows=[
            {
                "Model": cost["case"],
                "Step, ms": f"{cost['step'] * 1e3:.0f}",
                "Interval, steps": "-".join(
                    map(str, sorted({min(cost["intervals"]), max(cost["intervals"])}))
                ),
                "`commit()`, ms a step": f"{cost['commit'] * 1e3:.2f}",
                "Launcher, ms a step": f"{cost['launcher'] * 1e3:.2f}",
                "Cost": f"{fraction:.1%}",
            }
            for cost, fraction in zip(costs, fractions, strict=True)
        ],
        targets=[
            Target(
                "Highest cost of commits",
                "under 3% of a step",
                f"{max(fractions):.1%}",
                max(fractions) < 0.03,
            ),
            Target(
                "DDP rows with a snapshot at every step, at under 3%",
                f"{ddp_count} of {ddp_count}",
                f"{every_step_count} of {ddp_count}",
                every_step_count == ddp_count,
            ),
            Target(
                "Cost of observing the loss",
                "under 1% of a step",
                f"{observer_fraction:.2%} ({observer_seconds * 1e6:.0f} us)",
                observer_fraction < 0.01,
            ),
        ],
    )


def publish_goodput(options):
    (goodput, state_row), (_, baseline_row) = measure_methods(options)
    schedule = "The rows ran one after the other."
    if options.parallel:
        schedule = (
            "The rows ran at the same time, each pinned to half of the cores with its workers, launchers and "
            "lifecycle. Where workers share a core, steps and restarts take longer in both rows."
        )
    publish_results(
        "goodput",
        title="Goodput under faults",
        method=f"The 1.4M-parameter transformer under DDP on {WORKER_COUNT} local workers, for "
        f"{options.seconds:g} s a row, with SIGKILL every {options.fault_seconds:g} s: to a training "
        "process, then to a whole pod, in turn. Goodput is the time of the steps that were kept, without "
        "commits and saves, over the elapsed time. The baseline is the same script with the same restarts "
        "in place. It saves to a local disk that outlives the pods, at the interval that Young's formula "
        "gives for its measured save time. In both rows torch is preloaded from the first step, as it is at "
        "any later time in a long job; a replacement pod must still import it. A pause runs from the last "
        "complete step to the start of the next, or at most to the next fault: the median and extremes. "
        f"{schedule}",
        rows=[state_row, baseline_row],
        targets=[
            Target(
                f"Goodput with a fault every {options.fault_seconds:g} s",
                "at least 90% over 600 s",
                f"{goodput:.1%} over {options.seconds:g} s",
                goodput >= 0.9,
            )
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of each goodput run; 0 skips them")
    parser.add_argument("--fault-seconds", type=float, default=30, help="between faults")
    parser.add_argument("--cost-seconds", type=float, default=30, help="of each cost run; 0 skips them")
    parser.add_argument("--parallel", action="store_true", help="run both methods at once, on separate cores")
    options = parser.parse_args()
    if options.parallel and len(os.sched_getaffinity(0)) < 2:
        parser.error("--parallel needs at least 2 cores")
    if 0 < options.seconds < 2 * options.fault_seconds:
        parser.error("--seconds must be at least twice --fault-seconds, for one fault of each kind")
    if options.cost_seconds:
        publish_commit_costs(options)
    if options.seconds:
        publish_goodput(options)
