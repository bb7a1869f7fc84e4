"""A software model of a network for the probe. Flows share links max-min fairly, roughly as in TCP."""

from rackline.cli.probe.schedule import ProbeSchedule
from rackline.planner import Inventory
from rackline.worker.probe_format import STREAM_COUNTS, FlowMeasurement
from tests.unit.planner.clusters import build_node


def build_schedule(*sizes, node_names=None):
    """Return the schedule for racks of `sizes`, with nodes r0-n0, r0-n1, r1-n0 and so on."""
    nodes = [
        build_node(f"r{rack}-n{index}", f"r{rack}")
        for rack, size in enumerate(sizes)
        for index in range(size)
    ]
    inventory = Inventory.from_objects(nodes)
    return ProbeSchedule(inventory.topology, node_names or inventory.nodes)


def simulate_measurements(
    schedule, get_bandwidth, connection_limit=float("inf"), draw_noise=lambda: 1, cpu_demand=0.1
):
    """Return what the probe would measure. `get_bandwidth(link)` is in bit/s."""
    return [
        [
            FlowMeasurement(rate * draw_noise(), cpu_demand)
            for rate in _allocate_max_min(
                map(schedule.get_path, flows), get_bandwidth, stream_count * connection_limit
            )
        ]
        for flows in schedule.flows_by_round
        for stream_count in STREAM_COUNTS
    ]


def _allocate_max_min(paths, get_bandwidth, flow_limit):
    paths = dict(enumerate(paths))
    remaining, rates = {link: get_bandwidth(link) for path in paths.values() for link in path}, {}
    while paths:
        flows_by_link = {link: [flow for flow, path in paths.items() if link in path] for link in remaining}
        bottleneck = min(
            (link for link in remaining if flows_by_link[link]),
            key=lambda link: remaining[link] / len(flows_by_link[link]),
        )
        share = min(remaining[bottleneck] / len(flows_by_link[bottleneck]), flow_limit)
        for flow in flows_by_link[bottleneck]:
            rates[flow] = share
            for link in paths.pop(flow):
                remaining[link] -= share
    return [rates[flow] for flow in sorted(rates)]
