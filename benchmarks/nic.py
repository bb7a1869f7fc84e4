"""The NIC engine, a software model, against the same route in the training process."""

import os
import statistics
from dataclasses import replace

from benchmarks.network import create_rack_network
from benchmarks.profiled_training import (
    Workload,
    format_profile_columns,
    get_cpu_utilization,
    get_exchange_cpu_seconds,
    get_step_seconds,
    profile_alternating_routes,
)
from benchmarks.results import Target, format_spread, publish_results
from benchmarks.training import build_network_plan, run_ranks, with_fixed_route
from rackline.plan import RouteRequest

STEP_COUNT, RUN_COUNT = 3, 11
RACK_SIZES, NIC_BANDWIDTH, UPLINK_BANDWIDTH = [2, 2], 2e9, 100e6


def merge_profiles(profiles):
    """Return one rank's profile over several runs."""
    return replace(
        profiles[0],
        step_seconds=[seconds for profile in profiles for seconds in profile.step_seconds],
        exchange_cpu_seconds=statistics.mean(profile.exchange_cpu_seconds for profile in profiles),
        cpu_utilization=get_cpu_utilization(profiles),
    )


def list_speedups(inline_runs, engine_runs):
    """Return the speedup in each pair of adjacent runs. The arguments hold each rank's profiles."""
    pairs = zip(zip(*inline_runs, strict=True), zip(*engine_runs, strict=True), strict=True)
    return [get_step_seconds(inline) / get_step_seconds(engines) for inline, engines in pairs]


def main():
    cores = sorted(os.sched_getaffinity(0))
    trainer_cores, engine_cores = frozenset(cores[: len(cores) // 2]), set(cores[len(cores) // 2 :])
    rows, speedups, cpu_fractions = [], [], []
    with create_rack_network(RACK_SIZES, NIC_BANDWIDTH, UPLINK_BANDWIDTH) as network:
        inline_plan = with_fixed_route(build_network_plan(network, RouteRequest(offload="none")))
        engine_plan = replace(inline_plan, offload="nic", engine_cores=1)
        for name, confined_cores, role_cores in (
            ("Engines on cores of their own", trainer_cores, engine_cores),
            ("Equal cores", None, None),
        ):
            workload = Workload(STEP_COUNT * RUN_COUNT, cores=confined_cores)
            arguments = (network, workload, (inline_plan.route, engine_plan.route), RUN_COUNT)
            results = run_ranks(
                network, profile_alternating_routes, *arguments, plan=engine_plan, role_cores=role_cores
            )
            inline_runs, engine_runs = zip(*results, strict=True)
            inline, engines = (list(map(merge_profiles, runs)) for runs in (inline_runs, engine_runs))
            for run, profiles in (("Inline", inline), ("Engine", engines)):
                rows.append({"Cores": name, "Run": run, **format_profile_columns(profiles)})
            speedups.append(list_speedups(inline_runs, engine_runs))
            cpu_fractions.append(get_exchange_cpu_seconds(engines) / get_exchange_cpu_seconds(inline))
    reserved, equal, cpu_fraction = *speedups, max(cpu_fractions)
    publish_results(
        "nic",
        title="NIC engine",
        method=(
            "The engine is a software model on a CPU. Two racks of two workers, on 2 Gbit/s NICs and 100 "
            f"Mbit/s uplinks, train the character transformer in {RUN_COUNT} pairs of adjacent runs of "
            f"{STEP_COUNT} steps. Both runs use the best host route (codecs "
            f"{', '.join(inline_plan.route.codecs)} by level). In the first case, the trainers have half of "
            "the machine's cores and the engines the other half, as the SqueezeNIC paper adds an FPGA. In "
            "the second, all processes share all cores. Worker CPU is the time a step in the hook and in "
            "all threads but the script's own. Steps, and the speedups of the pairs, are the median and the "
            "10th to 90th percentile."
        ),
        rows=rows,
        targets=[
            Target(
                "Step against inline, engines on their own cores",
                "at least 1.21x",
                f"{format_spread(reserved, digits=2)}x",
                statistics.median(reserved) >= 1.21,
            ),
            Target(
                "Step against inline, on equal cores",
                "at least 1x",
                f"{format_spread(equal, digits=2)}x",
                statistics.median(equal) >= 1,
            ),
            Target(
                "Worker CPU with the engine, of inline",
                "under 25%",
                f"{cpu_fraction:.0%}",
                cpu_fraction < 0.25,
            ),
        ],
    )


if __name__ == "__main__":
    main()
