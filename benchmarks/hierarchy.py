"""Exact hierarchical averaging against the link's limit, on racks, a BCube and a torus."""

from statistics import median

from benchmarks import network
from benchmarks.results import Target, format_spread, publish_results
from benchmarks.training import (
    build_network_plan,
    get_slowest_times,
    run_ranks,
    time_exchanges,
    with_fixed_route,
)
from rackline.plan import Fabric, Plan, Route, RouteRequest

GRADIENT_BYTES = 16 * 2**20
GRADIENT_BITS = 8 * GRADIENT_BYTES
STEP_COUNT, WARM_UP_STEP_COUNT = 5, 2
PORT_BANDWIDTH = 100e6


def build_hierarchical_plan(hosts: network.Network, **fields: object) -> Plan:
    return build_network_plan(hosts, RouteRequest(strategy="hierarchical", fidelity="exact"), **fields)


def with_stage(plan: Plan, stage: str) -> Plan:
    route = Route("hierarchical", plan.route.codecs, (stage,) * len(plan.levels))
    return with_fixed_route(plan, route)


def time_all_reduce(hosts: network.Network, plan: Plan | None) -> list[float]:
    return get_slowest_times(
        run_ranks(hosts, time_exchanges, GRADIENT_BYTES, STEP_COUNT, WARM_UP_STEP_COUNT, plan=plan)
    )


def build_row(
    description: str, method: str, seconds: list[float], limit: float, ring: list[float]
) -> dict[str, object]:
    return {
        "Network": description,
        "Method": method,
        "Time (ms)": format_spread(seconds, 1000),
        "Against the ring": f"{median(ring) / median(seconds):.2f}x",
        "Of the limit": f"{limit / median(seconds):.0%}",
    }


def benchmark_racks() -> None:
    uplink, rows, efficiencies = 200e6, [], {}
    for sizes in ((4, 4), (4, 3, 2)):
        description = f"racks of {', '.join(map(str, sizes))}"
        limit = 2 * (len(sizes) - 1) / len(sizes) * GRADIENT_BITS / uplink
        with network.create_rack_network(sizes, nic=2e9, uplink=uplink) as racks:
            times = {}
            for method, plan in {"DDP's ring": None, "hierarchical": build_hierarchical_plan(racks)}.items():
                initial_bytes = racks.read_uplink_bytes()
                times[method] = time_all_reduce(racks, plan)
                moved = (
                    (racks.read_uplink_bytes() - initial_bytes) / (STEP_COUNT + WARM_UP_STEP_COUNT) / 2**20
                )
                rows.append(build_row(description, method, times[method], limit, times["DDP's ring"]))
                rows[-1]["Uplinks (MiB a step)"] = f"{moved:.1f}"
        efficiencies[sizes] = limit / median(times["hierarchical"])
    publish_results(
        "hierarchy",
        title="Exact hierarchical averaging on racks",
        method=(
            "A DDP backward pass whose only work is to average 16 MiB, with 2 Gbit/s NICs, 200 Mbit/s "
            "uplinks and ranks in rack order. With R racks, each uplink must carry 2(R - 1)/R of the "
            "gradients each way; the limit is that at the full line rate, of which TCP's headers take about "
            f"5%. Times are the median and the extremes of {STEP_COUNT} steps. Uplink bytes are the "
            "kernel's, summed over the racks."
        ),
        rows=rows,
        targets=[
            Target(
                "Exact sync on 2 racks of 4, of the uplink's limit",
                "at least 85%",
                f"{efficiencies[4, 4]:.0%}",
                efficiencies[4, 4] >= 0.85,
            )
        ],
    )


def time_fabric(kind: str) -> dict[str, list[float]]:
    with network.create_fabric_network(kind, (3, 3), PORT_BANDWIDTH) as hosts:
        fabric = Fabric(kind, (3, 3), tuple(host.coordinate for host in hosts.hosts), ("eth0", "eth1"))
        plans = {"flat ring (DDP)": None, "hierarchical": build_hierarchical_plan(hosts, fabric=fabric)}
        if kind == "torus":
            plans["flat server"] = with_stage(build_hierarchical_plan(hosts), "server")
            plans["flat server on every host"] = with_stage(build_hierarchical_plan(hosts), "mesh")
        return {method: time_all_reduce(hosts, plan) for method, plan in plans.items()}


def benchmark_fabrics() -> None:
    bcube, torus = time_fabric("bcube"), time_fabric("torus")
    rows = [
        build_row(
            description,
            method,
            seconds,
            2 * 8 / 9 * GRADIENT_BITS / (ports * PORT_BANDWIDTH),
            times["flat ring (DDP)"],
        )
        for description, ports, times in (("BCube(3,2)", 2, bcube), ("3x3 torus", 4, torus))
        for method, seconds in times.items()
    ]
    gain = median(bcube["flat ring (DDP)"]) / median(bcube["hierarchical"])
    targets = [Target("BCube(3,2) against a flat ring", "at least 1.8x", f"{gain:.2f}x", gain >= 1.8)]
    for flat, goal, paper in (("flat server", 0.73, 0.73), ("flat ring (DDP)", 0.70, 0.75)):
        saved = 1 - median(torus["hierarchical"]) / median(torus[flat])
        goal_text = f"at least {goal:.0%} (HiPS reports {paper:.0%})"
        targets.append(
            Target(f"3x3 torus, time saved against a {flat}", goal_text, f"{saved:.0%}", saved >= goal)
        )
    publish_results(
        "hierarchy-fabrics",
        title="Hierarchical all-reduce on a BCube and a torus",
        method=(
            "The same 16 MiB on nine hosts with 100 Mbit/s ports, which forward for each other on shortest "
            "paths. The limit has every port of a host busy in both directions. The flat ring follows "
            "neighbouring hosts. The flat server is one of the workers, and takes and returns chunks through "
            "all four of its ports at once; on every host, each serves a ninth of the gradients. "
            f"Times are the median and the extremes of {STEP_COUNT} steps."
        ),
        rows=rows,
        targets=targets,
    )


if __name__ == "__main__":
    benchmark_racks()
    benchmark_fabrics()
