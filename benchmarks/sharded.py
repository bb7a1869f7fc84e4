"""Step times of unchanged FSDP2, HSDP and DeepSpeed scripts. The arguments select some of the sections."""

import multiprocessing
import sys
from statistics import mean, median

from benchmarks.network import Network, create_rack_network
from benchmarks.results import Target, format_spread, publish_results
from benchmarks.sharded_script import RunMeasurements, time_script
from benchmarks.training import build_network_plan, run_ranks
from rackline.plan import Plan, RouteRequest

STOCK_STEP_COUNTS, EXACT_STEP_COUNTS, TUNED_STEP_COUNTS = (1, 3), (3, 4), (29, 30)
"""The numbers of warm-up and of timed steps. The tuner needs up to 29 steps to try its routes."""
FLOOR_STEP_COUNTS = (5, 30)
OVERHEAD_ROUND_COUNT = 3

SETUP_DESCRIPTION = """\
A character transformer with 1.9M parameters in three blocks; float32, AdamW, four ranks with 64 characters
each, so that communication outweighs CPU compute, as it outweighs GPU compute on Ethernet.
A step is rank 0's median with the 10th and 90th percentiles, or the extremes of a few steps."""
REFERENCE_METHOD = f"""\
{SETUP_DESCRIPTION} The network is two racks of two hosts, with 2 Gbit/s NICs and 100 Mbit/s
uplinks. Ratios are of means. A step cannot be shorter than four ranks' CPU time divided by the cores.
Uplink bytes are the kernel's, for both racks. Default settings are timed after {TUNED_STEP_COUNTS[0]} steps,
in which the ranks measure their memory and links."""


def time_run(
    network: Network, script: str, plan: Plan | None = None, step_counts: tuple[int, int] = STOCK_STEP_COUNTS
) -> RunMeasurements:
    if plan:
        step_counts = EXACT_STEP_COUNTS if plan.fidelity == "exact" else TUNED_STEP_COUNTS
    run = run_ranks(network, time_script, network, script, plan, *step_counts)[0]
    print(f"{script}: {format_spread(run.seconds, 1000)} ms. {run.reason}", flush=True)
    return run


def build_rows(runs: dict[str, RunMeasurements]) -> list[dict[str, object]]:
    return [
        {
            "Method": name,
            "Step (ms)": format_spread(run.seconds, 1000),
            "CPU a rank (ms)": f"{1000 * run.cpu_seconds_per_step:.0f}",
            "Uplinks (MB a step)": f"{run.uplink_bytes_per_step / 1e6:.1f}",
        }
        for name, run in runs.items()
    ]


def build_speedup_target(
    runs: dict[str, RunMeasurements], name: str, baseline: str, min_ratio: float
) -> Target:
    ratio = mean(runs[baseline].seconds) / mean(runs[name].seconds)
    return Target(f"{name} against {baseline}", f"at least {min_ratio}x", f"{ratio:.1f}x", ratio >= min_ratio)


def measure_fsdp(network: Network) -> None:
    plan = build_network_plan(network)
    runs = {
        "FSDP2 with Rackline": time_run(network, "FSDP2", plan),
        "FSDP2 with fidelity exact": time_run(
            network, "FSDP2", build_network_plan(network, RouteRequest(fidelity="exact"))
        ),
        "stock FSDP2": time_run(network, "FSDP2"),
        "stock FSDP2 with a ring reduce-scatter": time_run(network, "FSDP2 with a ring"),
        "FSDP2 with no communication (the floor)": time_run(
            network, "FSDP2 with no network", step_counts=FLOOR_STEP_COUNTS
        ),
        "HSDP with Rackline": time_run(network, "HSDP", plan),
        "stock HSDP": time_run(network, "HSDP"),
    }
    publish_results(
        "sharded",
        title="FSDP2 and HSDP on the reference network",
        method=f"{REFERENCE_METHOD} HSDP shards within each rack. The ring moves the bytes that NCCL would; "
        f"gloo's own reduce-scatter moves twice as many. {runs['FSDP2 with Rackline'].reason}",
        rows=build_rows(runs),
        targets=[
            build_speedup_target(runs, "FSDP2 with Rackline", "stock FSDP2", 10),
            build_speedup_target(runs, "FSDP2 with Rackline", "stock FSDP2 with a ring reduce-scatter", 8),
            build_speedup_target(runs, "FSDP2 with fidelity exact", "stock FSDP2", 2),
            build_speedup_target(runs, "HSDP with Rackline", "stock HSDP", 4),
        ],
    )


def measure_deepspeed(network: Network) -> None:
    runs, scripts = {}, ("ZeRO-2", "ZeRO-3")
    for script in scripts:
        runs[f"{script} with Rackline"] = time_run(network, script, build_network_plan(network))
        runs[f"stock {script}"] = time_run(network, script)
    publish_results(
        "sharded-deepspeed",
        title="DeepSpeed on the reference network",
        method=f"{REFERENCE_METHOD} DeepSpeed has its default settings, apart from the stage.",
        rows=build_rows(runs),
        targets=[
            build_speedup_target(runs, f"{script} with Rackline", f"stock {script}", 4) for script in scripts
        ],
    )


def measure_overhead(network: Network) -> None:
    seconds = {"stock FSDP2": [], "FSDP2 with Rackline": []}
    for _ in range(OVERHEAD_ROUND_COUNT):
        for name, plan in zip(seconds, (None, build_network_plan(network)), strict=True):
            run = run_ranks(network, time_script, network, "FSDP2", plan, *TUNED_STEP_COUNTS)[0]
            seconds[name] += run.seconds
    overhead = median(seconds["FSDP2 with Rackline"]) / median(seconds["stock FSDP2"]) - 1
    publish_results(
        "sharded-overhead",
        title="FSDP2 on a fast network",
        method=f"{SETUP_DESCRIPTION} The links are unshaped and unlabeled. The methods alternate "
        f"{OVERHEAD_ROUND_COUNT} "
        f"times, and the ratio is of medians. In the last run: {run.reason}",
        rows=[{"Method": name, "Step (ms)": format_spread(values, 1000)} for name, values in seconds.items()],
        targets=[
            Target(
                "FSDP2 step on a fast network, against stock",
                "under +3%",
                f"{overhead:+.1%}",
                overhead < 0.03,
            )
        ],
    )


def main() -> None:
    sections = sys.argv[1:] or ["fsdp", "deepspeed", "overhead"]
    preloaded = ["torch._dynamo", "benchmarks.sharded_script", *({"deepspeed"} & set(sections))]
    multiprocessing.get_context("forkserver").set_forkserver_preload(preloaded)
    with (
        create_rack_network((2, 2), nic=2e9, uplink=100e6) as reference,
        create_rack_network((2, 2), nic=None) as fast,
    ):
        measurements = {
            "fsdp": (measure_fsdp, reference),
            "deepspeed": (measure_deepspeed, reference),
            "overhead": (measure_overhead, fast),
        }
        for measure, network in (measurements[section] for section in sections):
            measure(network)


if __name__ == "__main__":
    main()
