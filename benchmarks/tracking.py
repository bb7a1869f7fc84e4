"""The cost of progress tracking: step timing, loss observation, heartbeats and the launcher's sampling."""

import asyncio
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.results import Target, format_spread, publish_results

ROUND_COUNT, WARM_UP_ROUND_COUNT = 300, 10
STEP_COUNTS_BY_MODEL = {"demo transformer": 1, "one-layer MLP": 20}
"""The steps of one round. A short step needs several, or the switch between processes would dominate."""


def build_step_functions():
    """Return a function for each model that runs one DDP training step."""
    import torch
    import torch.distributed as dist

    from examples.char_lm import VOCABULARY_SIZE, CharTransformer

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def build_step_function(module, inputs):
        model = torch.nn.parallel.DistributedDataParallel(module)
        optimizer = torch.optim.AdamW(model.parameters())

        def run_step():
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

        return run_step

    torch.manual_seed(0)
    return {
        "demo transformer": build_step_function(
            CharTransformer(192, 3, 64), torch.randint(VOCABULARY_SIZE, (4, 64))
        ),
        "one-layer MLP": build_step_function(torch.nn.Linear(16, 16), torch.randn(4, 16)),
    }


def time_round(step_functions, name):
    """Return the mean seconds of a step in one round of the model `name`."""
    start_time = time.perf_counter()
    for _ in range(STEP_COUNTS_BY_MODEL[name]):
        step_functions[name]()
    return (time.perf_counter() - start_time) / STEP_COUNTS_BY_MODEL[name]


def run_plain_process():
    """Time one round for each model name on standard input."""
    step_functions = build_step_functions()
    assert "rackline.adapters" not in sys.modules
    for line in sys.stdin:
        print(time_round(step_functions, line.strip()), flush=True)


def get_background_cpu_seconds():
    """Return the CPU time of the heartbeat thread and of the launcher, without its children."""
    (heartbeat,) = (thread for thread in threading.enumerate() if thread.name == "rackline-heartbeat")
    fields = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()
    launcher_seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return launcher_seconds + time.clock_gettime(time.pthread_getcpuclockid(heartbeat.ident))


def run_tracked_process(result_path):
    """Alternate rounds with a process that has no runtime, and write the pairs of step times."""
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("RACKLINE", "PYTHONPATH"))
    }
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Both processes then use the same core.
    command, pipes = (
        [sys.executable, "-m", __spec__.name, "plain"],
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    with subprocess.Popen(command, env=env, text=True, bufsize=1, **pipes) as plain:
        step_functions = build_step_functions()
        assert "rackline.adapters" in sys.modules

        def time_pairs(name, round_count):
            pairs = []
            for _ in range(round_count):
                print(name, file=plain.stdin)
                pairs.append((float(plain.stdout.readline()), time_round(step_functions, name)))
            return pairs

        for name in step_functions:
            time_pairs(name, WARM_UP_ROUND_COUNT)
        start_time, start_cpu_seconds = time.monotonic(), get_background_cpu_seconds()
        pairs = {name: time_pairs(name, ROUND_COUNT) for name in step_functions}
        background = (get_background_cpu_seconds() - start_cpu_seconds) / (time.monotonic() - start_time)
    Path(result_path).write_text(json.dumps([pairs, background]))


def format_median_interval(values):
    """Format the median of `values` and its 95% confidence interval, from order statistics, in ms."""
    sorted_values = sorted(value * 1e3 for value in values)
    trim_count = int(len(values) / 2 - 0.98 * math.sqrt(len(values)))
    lower, upper = sorted_values[trim_count], sorted_values[-1 - trim_count]
    return f"{statistics.median(sorted_values):.3f} ({lower:.3f} to {upper:.3f})"


def main():
    from rackline.client.manifests import JobOptions, build_manifest
    from rackline.local import LocalRun
    from rackline.planner import Inventory
    from rackline.spec.loading import load_job

    with tempfile.NamedTemporaryFile() as result_file:
        command = [sys.executable, "-m", __spec__.name, "tracked", result_file.name]
        options = JobOptions(
            command, workers=1, name="tracking", env={"OMP_NUM_THREADS": "1"}, overrides={"maxRestarts": 0}
        )
        job = load_job(build_manifest(options), "the benchmark")
        asyncio.run(LocalRun(job, Inventory.create_local(), print, restart_in_place=False).run())
        pairs_by_model, background_fraction = json.load(result_file)
    rows, fractions = [], {}
    for name, pairs in pairs_by_model.items():
        plain_seconds = [plain for plain, _ in pairs]
        added_seconds = [tracked - plain for plain, tracked in pairs]
        fractions[name] = statistics.median(added_seconds) / statistics.median(plain_seconds)
        rows.append(
            {
                "Model": name,
                "Plain step, ms": format_spread(plain_seconds, 1e3, 2),
                "Added by tracking, ms": format_median_interval(added_seconds),
                "Of a step": f"{fractions[name]:.1%}",
            }
        )
    fraction = fractions["demo transformer"]
    publish_results(
        "tracking",
        title="The cost of progress tracking",
        method=(
            f"One DDP rank with the runtime and one without it take {ROUND_COUNT} turns on one core. The "
            "added time is the median difference of a turn's step times, with its 95% confidence interval. "
            "The MLP does almost no work, so it shows the fixed cost of a step. "
            "In the background, the heartbeat thread and the launcher, "
            f"polled once a second, used {background_fraction:.1%} of a core."
        ),
        rows=rows,
        targets=[
            Target("Progress tracking, demo model", "under 1% of a step", f"{fraction:.1%}", fraction < 0.01)
        ],
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["plain"]:
            run_plain_process()
        case ["tracked", result_path]:
            run_tracked_process(result_path)
        case _:
            main()
