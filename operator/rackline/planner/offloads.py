"""Places switch aggregators and NIC engines."""

from dataclasses import replace

from rackline.plan import Aggregator, Plan
from rackline.plan.reasons import format_bytes
from rackline.planner.context import SchedulingContext
from rackline.planner.outcomes import pluralize
from rackline.planner.packing import expand_in_rank_order
from rackline.planner.search import place_workers
from rackline.planner.settings import RACK_LEVEL_NAME
from rackline.planner.topology import Domain
from rackline.spec import labels

MIN_SLOT_MEMORY = 2**20
DEFAULT_SLOT_MEMORY_RANGE = (4 * 2**20, 64 * 2**20)
JOBS_PER_AGGREGATOR_NODE = 4

_SINGLE_NODE_REASON = "the gradients never leave one node"


def plan_engines(context: SchedulingContext) -> Plan | str:
    """Return a plan with a NIC engine in each worker and no route, or the reason why there is none."""
    if labels.NIC_OFFLOAD_CORES not in context.topology.feature_labels:
        return f"no node has the label {labels.NIC_OFFLOAD_CORES}"
    group = context.build_group(context.pods.build_worker_with_engine(1), context.worker_count)
    if not (workers := place_workers(context, group)):
        return "too few nodes have free offload cores, and the CPU for them, in addition to a worker"
    if len(workers) == 1:
        return _SINGLE_NODE_REASON
    states = [(context.snapshot.nodes[leaf.name], count) for leaf, count in workers.items()]

    def can_fit(core_count: int) -> bool:
        requirements = context.pods.build_worker_with_engine(core_count).requirements
        return all(state.compute_fit(requirements)[0] >= count for state, count in states)

    max_cores = min(
        min(state.free[labels.NIC_OFFLOAD_CORES], state.free["cpu"] // 1000) for state, _ in states
    )
    core_count = next(filter(can_fit, range(max_cores, 0, -1)))
    reason = f"Each worker has a NIC engine, on {pluralize(core_count, 'reserved core')}."
    plan = context.build_plan(expand_in_rank_order(workers), get_bandwidth=context.get_bandwidth)
    return replace(plan, engine_cores=core_count, reasons=(reason,))


def plan_aggregators(context: SchedulingContext) -> Plan | str:
    """Return a plan with aggregators and no route, or the reason why there is none.

    Each of the job's racks gets an aggregator, because workers send uncompressed gradients to their
    aggregator.
    """
    topology = context.topology
    if labels.AGGREGATOR_MEMORY not in topology.feature_labels:
        return f"no node has the label {labels.AGGREGATOR_MEMORY}"
    level = (
        min(topology.rack_level, context.scope_level)
        if RACK_LEVEL_NAME in topology.levels
        else context.scope_level
    )
    if not (aggregator_nodes := _select_aggregator_nodes(context, level)):
        return "no node has aggregator memory free, and capacity for the aggregator's pod"
    nodes_without_aggregator = {
        name for name, leaf in topology.leaves.items() if leaf.get_ancestor(level) not in aggregator_nodes
    }
    worker_context = replace(
        context, excluded_nodes=context.excluded_nodes | nodes_without_aggregator
    ).with_pods(context.pods.build_aggregator(MIN_SLOT_MEMORY), dict.fromkeys(aggregator_nodes.values(), 1))
    if not (allocation := place_workers(worker_context, worker_context.workers)):
        return "the workers do not fit in racks that each have an aggregator free"
    if len(allocation) == 1:
        return _SINGLE_NODE_REASON

    workers = expand_in_rank_order(allocation)
    node_ranks: dict[Domain, list[int]] = {}
    for node_rank, leaf in enumerate(workers):
        node_ranks.setdefault(aggregator_nodes[leaf.get_ancestor(level)], []).append(node_rank)
    leaves = list(node_ranks)
    # The traffic of every other rack crosses the root's uplink.
    root_index = max(
        range(len(leaves)), key=lambda index: context.get_bandwidth(leaves[index].get_ancestor(level)) or 0
    )
    plan = context.build_plan(workers, leaves)
    aggregators = tuple(
        Aggregator(
            node=member.node,
            index=member.index,
            domains=member.domains,
            memory=_compute_slot_memory(context, leaf),
            workers=tuple(node_ranks[leaf]),
            parent=None if member.index == root_index else root_index,
        )
        for member, leaf in zip(plan.servers, leaves, strict=True)
    )
    memory = format_bytes(min(aggregator.memory for aggregator in aggregators))
    tree = f"a tree of {len(leaves)} aggregators, one per rack" if len(leaves) > 1 else "one aggregator"
    reason = f"The job has {tree}, with {memory} of slot memory."
    return replace(plan, servers=(), aggregators=aggregators, reasons=(reason,))


def _select_aggregator_nodes(context: SchedulingContext, level: int) -> dict[Domain, Domain]:
    """Return, for each domain of `level` in which an aggregator fits, the node with the fastest NIC."""
    slots = context.build_group(context.pods.build_aggregator(MIN_SLOT_MEMORY), 1).capacity.slots
    worker_slots = context.workers.capacity.slots
    return {
        domain: max(
            filter(slots.__getitem__, domain.get_descendants(0)),
            key=lambda leaf: (context.estimate_bandwidth(leaf), not worker_slots[leaf]),
        )
        for domain in context.topology.root.get_descendants(level)
        if slots[domain]
    }


def _compute_slot_memory(context: SchedulingContext, leaf: Domain) -> int:
    """Return the slot memory to allocate on `leaf`: a fraction of its total, so that other jobs fit."""
    state = context.snapshot.nodes[leaf.name]
    minimum, maximum = DEFAULT_SLOT_MEMORY_RANGE
    share = state.node.allocatable[labels.AGGREGATOR_MEMORY] // JOBS_PER_AGGREGATOR_NODE
    return min(max(share, minimum), maximum, state.free[labels.AGGREGATOR_MEMORY])
