"""Compares the cost model with measurements, and `auto` with every forced route."""

import gc
import statistics
from dataclasses import replace

import torch
import torch.distributed as dist

from benchmarks import network as networks
from benchmarks.results import Target, publish_results
from benchmarks.training import assign_addresses, build_member, build_network_plan, run_ranks, time_exchanges
from rackline.plan import Aggregator, RouteRequest
from rackline.plan.cost import estimate_sync_seconds, is_native
from rackline.plan.network import Network
from rackline.plan.reasons import describe_route, format_bandwidth, format_bytes
from rackline.plan.routes import get_permitted_route_costs, select_route_for_size
from tests.ranks import install_plan

MIB = 2**20
STEP_COUNT_BY_SIZE = {2 * MIB: 15, 8 * MIB: 5, 32 * MIB: 3}
FINALIST_COUNT, ROUND_COUNT = 3, 3
NETWORKS = [
    ((2, 2), 2e9, 2e8, None),
    ((2, 2), 1e9, 1e9, None),
    ((3, 1), 1e9, 5e8, None),
    ((1, 1), 2e9, 2e8, None),
    ((1, 1), 3e9, 3e9, None),
    ((2, 2, 2), 1e9, 3e8, None),
    ((1, 1, 1), 5e8, 3e8, None),
    ((3,), 4e8, None, "servers"),
    ((4,), 4e8, None, "aggregator"),
]


def time_steps(plan, size):
    """Return each step's time on its slowest rank."""
    install_plan(plan)
    seconds = torch.tensor(time_exchanges(size, STEP_COUNT_BY_SIZE[size]))
    gc.collect()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.tolist()


def time_all_sizes(plans):
    """Return each plan's median. The minimum of many short timings is biased, so the fastest are repeated."""
    medians = []
    for size in STEP_COUNT_BY_SIZE:
        first_medians = [statistics.median(time_steps(plan, size)) for plan in plans]
        repeats = {
            index: []
            for index in (0, *sorted(range(1, len(plans)), key=first_medians.__getitem__)[:FINALIST_COUNT])
        }
        for _ in range(ROUND_COUNT):
            for index, seconds in repeats.items():
                seconds += time_steps(plans[index], size)
        medians.append(
            [statistics.median(repeats.get(index, [first])) for index, first in enumerate(first_medians)]
        )
    return medians


def measure_network(racks, nic, uplink, helpers):
    """Return, for each size, the plan and measured seconds of `auto`, then of each permitted route."""
    workers = sum(racks)
    extra = {"servers": [(0, nic)] * workers, "aggregator": [(0, 10e9)]}.get(helpers, [])
    with networks.create_rack_network(racks, nic, uplink, extra) as network:
        helper_members = tuple(build_member(network, workers + index, index) for index in range(len(extra)))
        fields = {"servers": helper_members}
        if helpers == "aggregator":
            fields = {
                "aggregators": (
                    Aggregator(**vars(helper_members[0]), memory=16 * MIB, workers=(*range(workers),)),
                )
            }
        auto = replace(assign_addresses(build_network_plan(network, workers=workers, **fields)), tuning=None)
        forced = replace(auto, alternatives=())
        plans = [auto, *map(forced.with_route, get_permitted_route_costs(Network(auto), RouteRequest()))]
        medians = run_ranks(network, time_all_sizes, plans, plan=auto)[0]
    return [
        [
            (select_route_for_size(plan, size), seconds)
            for plan, seconds in zip(plans, first_medians, strict=True)
        ]
        for size, first_medians in zip(STEP_COUNT_BY_SIZE, medians, strict=True)
    ]


def main():
    rows, errors, regrets = [], [], []
    for racks, nic, uplink, helpers in NETWORKS:
        links = " / ".join(format_bandwidth(rate) for rate in (nic, uplink) if rate)
        for size, runs in zip(STEP_COUNT_BY_SIZE, measure_network(racks, nic, uplink, helpers), strict=True):
            (auto, seconds), *others = runs
            relative_errors = [estimate_sync_seconds(plan) / measured - 1 for plan, measured in others]
            best = min(measured for _, measured in others)
            errors += map(abs, relative_errors)
            regrets.append(seconds / best - 1)
            print(
                racks,
                links,
                size,
                *(
                    f"\n  {describe_route(p)}: {estimate_sync_seconds(p) * 1e3:.1f} {m * 1e3:.1f}"
                    for p, m in runs
                ),
            )
            rows.append(
                {
                    "Racks, NIC / uplink": ", ".join(
                        filter(None, ["+".join(map(str, racks)), links, helpers])
                    ),
                    "Gradients": format_bytes(size),
                    "`auto` took": describe_route(auto),
                    "Predicted, ms": f"{estimate_sync_seconds(auto) * 1000:.1f}",
                    "Measured, ms": f"{seconds * 1000:.1f}",
                    "Best forced, ms": f"{best * 1000:.1f}",
                    "DDP, ms": next(
                        f"{measured * 1000:.1f}" for plan, measured in others if is_native(plan.route)
                    ),
                    "Worst miss": f"{max(relative_errors, key=abs):+.0%}",
                }
            )
    publish_results(
        "predictions",
        title="The cost model and `auto`",
        method=(
            "Median time of a backward pass whose only work is averaging, for `auto` with no size hint, and "
            "for every route that `high` permits. The worst miss is over all of those. "
            f"`auto` and the {FINALIST_COUNT} fastest are then timed afresh, in turns, for "
            f"{ROUND_COUNT} rounds. "
            "Up to six processes "
            "share the machine's cores, and the model is told their share, as a CPU limit would tell it. "
            "Its constants were fitted on other networks and sizes. `tc` lets a burst of 96 kB through at "
            "once, which makes small encoded exchanges faster than their link. NIC engines and fabrics are "
            "not covered."
        ),
        rows=rows,
        targets=[
            Target(
                "Predictions against measurements",
                "all within 25%",
                f"{sum(error <= 0.25 for error in errors)} of {len(errors)}; "
                f"median miss {statistics.median(errors):.0%}",
                max(errors) <= 0.25,
            ),
            Target(
                "`auto` against the best forced choice",
                "all within 10%",
                f"{sum(regret <= 0.1 for regret in regrets)} of {len(regrets)}; worst {max(regrets):+.0%}",
                max(regrets) <= 0.1,
            ),
        ],
    )


if __name__ == "__main__":
    main()
