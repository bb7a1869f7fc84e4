"""Chooses the number of parameter servers, and their nodes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rackline.plan import Plan
from rackline.plan.routes import estimate_best_route_seconds
from rackline.planner.context import SchedulingContext
from rackline.planner.outcomes import pluralize
from rackline.planner.packing import Allocation, Slots, compute_distances, expand_in_rank_order
from rackline.planner.search import place_workers
from rackline.planner.snapshot import OTHER_PODS, TERMINATING_PODS
from rackline.planner.topology import Domain
from rackline.spec import TrainingJob

MAX_AUTOMATIC_SERVERS = 64
"""The default limit, since every worker connects to every server. `sync.servers` may exceed it."""
MAX_SLOWDOWN = 1.05
"""The slowdown, relative to the best server count, within which the smallest count is selected."""
NOMINAL_NIC_BANDWIDTH = 10e9
"""The bit/s assumed if no NIC's bandwidth is known, so that the cost model still divides the load."""


class _ServerPlacement(NamedTuple):
    workers: Allocation
    servers: Sequence[Domain]
    """The node of each server."""


def count_delegated_servers(job: TrainingJob) -> int:
    """Return the server count when the nodes are unknown: one per worker, which loads all NICs equally."""
    sync = job.spec.sync
    return sync.servers or (min(job.spec.workers, MAX_AUTOMATIC_SERVERS) if sync.requires_servers else 0)


def plan_required_servers(context: SchedulingContext) -> Plan | None:
    """Plan a job that must have servers. Return None if they do not fit together with the workers."""
    placements = [*_list_placements(context, workers) for workers in _list_worker_allocations(context)]
    if not placements and (workers := _place_workers_after_servers(context)):
        placements = list(_list_placements(context, workers))
    return (
        context.add_route(_build_plan(context, _select_placement(context, placements)))
        if placements
        else None
    )


def plan_optional_servers(context: SchedulingContext, workers: Allocation) -> Plan | None:
    """Return a plan with servers on idle nodes of the workers' racks, or None unless they are selected."""
    topology = context.topology
    has_nic_bandwidths = topology.min_bandwidths[0] is not None
    is_eligible = len(workers) > 2 and context.worker_count <= MAX_AUTOMATIC_SERVERS
    if not (is_eligible and has_nic_bandwidths and context.hints.may_use_idle_nodes):
        return None
    if context.no_helpers_reason or context.find_bypass_network(workers):
        return None
    racks = {leaf.get_ancestor(min(topology.rack_level, context.scope_level)) for leaf in workers}
    server_context = context.with_pods(context.pods.worker, workers)
    requirements, nodes = server_context.servers.requirements, context.snapshot.nodes
    idle_leaves = [
        leaf
        for rack in sorted(racks, key=lambda rack: rack.order)
        for leaf in rack.get_descendants(0)
        if leaf not in workers
        and nodes[leaf.name].usage_by_job.keys() <= {OTHER_PODS, TERMINATING_PODS}
        and nodes[leaf.name].compute_fit(requirements)[0]
    ]
    # With at most half as many servers as worker nodes, the gain over a ring is small.
    if 2 * len(idle_leaves) <= len(workers):
        return None
    servers = _interleave_racks(context, idle_leaves)[: len(workers)]
    plan = context.add_route(_build_plan(context, _ServerPlacement(workers, servers)))
    return plan if plan.strategy == "parameter-server" else None


def _list_worker_allocations(context: SchedulingContext) -> Iterator[Allocation]:
    """Yield the best allocation, then one in the largest domain of its level, which has nodes for servers."""
    if not (best := place_workers(context, context.workers)):
        return
    yield best
    if context.hints.previous is None:
        enclosing_level = next(
            level
            for level in range(context.scope_level + 1)
            if len({leaf.get_ancestor(level) for leaf in best}) == 1
        )
        level = min(max(enclosing_level, context.topology.rack_level), context.scope_level)
        largest = max(
            context.topology.root.get_descendants(level), key=context.workers.capacity.slots.__getitem__
        )
        if (alternative := place_workers(context, context.workers, [largest])) and alternative != best:
            yield alternative


def _place_workers_after_servers(context: SchedulingContext) -> Allocation | None:
    """Return a worker allocation computed after the servers are placed, or None.

    Otherwise the workers could occupy the only nodes on which a server fits.
    """
    slots, worker_slots = context.servers.capacity.slots, context.workers.capacity.slots
    server_count = context.servers.pod_count
    for scope in context.workers.find_scopes():
        leaves = sorted(scope.get_descendants(0), key=lambda leaf: (worker_slots[leaf] > 0, -slots[leaf]))
        servers = [*[leaf] * min(slots[leaf], server_count) for leaf in leaves]
        if len(servers) >= server_count:
            worker_context = context.with_pods(context.pods.server, Counter(servers[:server_count]))
            if workers := place_workers(worker_context, worker_context.workers, [scope]):
                return workers
    return None


def _list_placements(context: SchedulingContext, workers: Allocation) -> Iterator[_ServerPlacement]:
    server_context = context.with_pods(context.pods.worker, workers)
    group, scope = server_context.servers, next(iter(workers)).get_ancestor(context.scope_level)
    if group.constraints.error:
        return
    slots = {leaf: count for leaf in scope.get_descendants(0) if (count := group.capacity.slots[leaf])}
    max_count = min(context.worker_count, MAX_AUTOMATIC_SERVERS)
    counts = {2**power for power in range(max_count.bit_length())} | {min(len(workers), max_count), max_count}
    distances, rack_level = compute_distances(workers, slots), context.topology.rack_level
    leaves = _interleave_racks(context, list(slots))
    preference_orders = (
        sorted(
            leaves, key=lambda leaf: (distances[leaf] > rack_level, distances[leaf] == 0, distances[leaf])
        ),
        sorted(leaves, key=distances.__getitem__),
        sorted(leaves, key=lambda leaf: (distances[leaf] == 0, distances[leaf])),
    )
    requested_count = context.job.spec.sync.servers
    for count in [requested_count] if requested_count else sorted(counts):
        if sum(slots.values()) < count:
            continue
        options = dict.fromkeys(_assign_round_robin(order, slots, count) for order in preference_orders)
        valid = [servers for servers in options if group.is_valid(Counter(servers))]
        if not valid and (solution := replace(group, pod_count=count).solve([scope])):
            valid = [tuple(expand_in_rank_order(solution))]
        for servers in valid:
            yield _ServerPlacement(workers, servers)


def _interleave_racks(context: SchedulingContext, leaves: list[Domain]) -> list[Domain]:
    """Order `leaves` as the fastest node of each rack, then the second fastest of each, and so on."""
    rack_counts: Counter[Domain] = Counter()
    indices = {}
    for leaf in sorted(leaves, key=lambda leaf: -context.estimate_bandwidth(leaf)):
        rack = leaf.get_ancestor(context.topology.rack_level)
        indices[leaf] = rack_counts[rack]
        rack_counts[rack] += 1
    return sorted(indices, key=indices.__getitem__)


def _assign_round_robin(leaves: Sequence[Domain], slots: Slots, server_count: int) -> tuple[Domain, ...]:
    servers: list[Domain] = []
    for round_index in range(server_count):
        if len(servers) < server_count:
            servers += [leaf for leaf in leaves[:server_count] if slots[leaf] > round_index]
    return tuple(expand_in_rank_order(Counter(servers[:server_count])))


def _select_placement(context: SchedulingContext, placements: list[_ServerPlacement]) -> _ServerPlacement:
    topology = context.topology

    def count_racks(placement: _ServerPlacement) -> int:
        return len(
            {leaf.get_ancestor(topology.rack_level) for leaf in (*placement.workers, *placement.servers)}
        )

    def get_bandwidth(domain: Domain) -> float:
        is_nominal = domain.level == 0 and not topology.min_bandwidths[0]
        return NOMINAL_NIC_BANDWIDTH if is_nominal else context.estimate_bandwidth(domain)

    def predict_seconds(placement: _ServerPlacement) -> float:
        plan = context.build_plan(expand_in_rank_order(placement.workers), placement.servers, get_bandwidth)
        return round(estimate_best_route_seconds(plan, context.route_request), 9)

    if not any(topology.min_bandwidths[topology.rack_level :]):
        # The cost model would treat the unknown uplinks as free.
        min_racks = min(map(count_racks, placements))
        placements = [placement for placement in placements if count_racks(placement) == min_racks]
    seconds = list(map(predict_seconds, placements))
    acceptable = [index for index, value in enumerate(seconds) if value <= min(seconds) * MAX_SLOWDOWN]
    best_index = min(
        acceptable,
        key=lambda index: (count_racks(placements[index]), len(placements[index].servers), seconds[index]),
    )
    return placements[best_index]


def _build_plan(context: SchedulingContext, placement: _ServerPlacement) -> Plan:
    workers, servers = placement
    colocated_count = len([leaf for leaf in servers if leaf in workers])
    if colocated_count == 0:
        location = "on separate nodes from the workers"
    elif colocated_count == len(servers):
        location = "on the workers' nodes"
    else:
        location = f"{colocated_count} on the workers' nodes"
    origin = "as requested" if context.job.spec.sync.servers else "the number that the cost model favors"
    reason = f"The job has {pluralize(len(servers), 'server')} ({origin}), {location}."
    plan = context.build_plan(expand_in_rank_order(workers), expand_in_rank_order(Counter(servers)))
    return replace(plan, reasons=(reason,))
