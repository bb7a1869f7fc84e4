"""Measures each level's bandwidth through the script's process group, and thus its actual transport."""

import time
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.distributed as dist

from rackline.plan import Plan

MIN_PROBE_SECONDS = 0.04
"""The minimum probe duration. A shorter transfer mostly measures latency and the switches' buffers."""
MIN_PROBE_BYTES, MAX_PROBE_BYTES = 2**18, 2**25
"""The bounds of the bytes that each rank sends. Twice the maximum is allocated while a probe runs."""
PROBE_TAG = 2**30


class _Flow(NamedTuple):
    source: int
    destination: int


def measure_link_bandwidths(plan: Plan, group: dist.ProcessGroup, device: torch.device) -> dict[str, float]:
    """Return the bit/s of each level's slowest link, by level name. All ranks of `group` must call it.

    `plan` describes the group's ranks. A level is omitted if none of its domains has a sibling. Every rank
    gets the same result.
    """
    bandwidths = {}
    for index, level in enumerate(plan.levels):
        flows, flows_per_domain = _list_flows(plan, index)
        if not flows:
            continue
        # The first transfer also opens the connections.
        _time_flows(flows, MIN_PROBE_BYTES // 16, group, device)
        probe_bytes = MIN_PROBE_BYTES
        while (seconds := _time_flows(flows, probe_bytes, group, device)) < MIN_PROBE_SECONDS:
            if probe_bytes == MAX_PROBE_BYTES:
                break
            growth = max(2, round(1.5 * MIN_PROBE_SECONDS / seconds))
            probe_bytes = min(MAX_PROBE_BYTES, probe_bytes * growth)
        # Interference can only increase the time, so take the minimum.
        seconds = min(seconds, _time_flows(flows, probe_bytes, group, device))
        bandwidths[level.name] = 8 * probe_bytes * flows_per_domain / seconds
    return bandwidths


def _list_flows(plan: Plan, level_index: int) -> tuple[list[_Flow], int]:
    """Return the flows from each domain to its next sibling, and the number of senders in each domain."""
    ranks_by_domain: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank in range(plan.world_size):
        ranks_by_domain[plan.get_worker(rank).domains[level_index:]].append(rank)
    domains_by_parent = defaultdict(list)
    for path, ranks in ranks_by_domain.items():
        domains_by_parent[path[1:]].append(ranks)
    rings = [siblings for siblings in domains_by_parent.values() if len(siblings) > 1]
    count = min((len(ranks) for siblings in rings for ranks in siblings), default=0)
    flows = [
        _Flow(source, destination)
        for siblings in rings
        for sources, destinations in zip(siblings, [*siblings[1:], siblings[0]], strict=True)
        for source, destination in zip(sources[:count], destinations[:count], strict=True)
    ]
    return flows, count


def _time_flows(
    flows: list[_Flow], probe_bytes: int, group: dist.ProcessGroup, device: torch.device
) -> float:
    """Return the seconds until the last of `flows` has transferred `probe_bytes`."""
    rank, global_ranks = dist.get_rank(group), dist.get_process_group_ranks(group)
    sent, received = torch.zeros(2, probe_bytes, dtype=torch.uint8, device=device)
    receives = [
        dist.P2POp(dist.irecv, received, global_ranks[source], group, PROBE_TAG)
        for source, destination in flows
        if destination == rank
    ]
    sends = [
        dist.P2POp(dist.isend, sent, global_ranks[destination], group, PROBE_TAG)
        for source, destination in flows
        if source == rank
    ]
    works = []
    if receives and device.type == "cpu":
        # Gloo's ready-to-receive notification would otherwise queue behind the data of the other direction.
        works, receives = dist.batch_isend_irecv(receives), []
    _all_reduce_max(0, group, device)
    start = time.perf_counter()
    if sends:
        works += dist.batch_isend_irecv(receives + sends)
    for work in works:
        work.wait()
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return _all_reduce_max(time.perf_counter() - start, group, device)


def _all_reduce_max(value: float, group: dist.ProcessGroup, device: torch.device) -> float:
    tensor = torch.tensor([value], dtype=torch.float32, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.item()
