"""Builds the `reasons` and default environment variables of a Plan."""

from collections.abc import Iterator
from dataclasses import replace

from rackline.plan import Plan
from rackline.planner.context import SchedulingContext
from rackline.planner.nccl import build_network_env
from rackline.planner.outcomes import pluralize
from rackline.planner.packing import Allocation, count_required_domains

MAX_WARNINGS = 3


def add_explanation(context: SchedulingContext, plan: Plan, notes: list[str], is_bound: bool = False) -> Plan:
    """Return `plan` with its `reasons` and `env`. `is_bound` means that another scheduler placed the pods."""
    allocation = context.get_allocation(plan.workers)
    nodes = [context.snapshot.nodes[leaf.name].node for leaf in allocation]
    env, network_reasons = build_network_env(context.pods, nodes)
    warnings = [*node.warnings for node in nodes][:MAX_WARNINGS]
    levels = ", ".join(context.topology.levels)
    warnings += [
        f"sync.stages names {name}, which is not a level here; the levels are {levels}."
        for name in context.job.spec.sync.stages
        if context.topology.find_level(name) is None
    ]
    reasons = (
        *_describe_placement(context, plan, allocation, is_bound),
        *_describe_links(context, plan, allocation),
        *plan.reasons,
        *notes,
        *network_reasons,
        *warnings,
    )
    return replace(plan, env=env, reasons=reasons)


def _describe_placement(
    context: SchedulingContext, plan: Plan, allocation: Allocation, is_bound: bool
) -> Iterator[str]:
    topology = context.topology
    workers, nodes = pluralize(context.worker_count, "worker"), pluralize(len(allocation), "node")
    racks = list(dict.fromkeys(leaf.get_ancestor(topology.rack_level) for leaf in allocation))
    if context.snapshot.is_simulated:
        yield f"The job has {workers} on this machine, each on a simulated node."
    elif len(allocation) == 1:
        yield f"The job has {workers} on node {plan.workers[0].node}."
    elif racks == [topology.root]:
        yield f"The job has {workers} on {nodes}; no label says which racks they are in."
    elif len(racks) == 1:
        yield f"The job has {workers} on {nodes} of {topology.levels[topology.rack_level]} {racks[0].name}."
    else:
        rack_count = pluralize(len(racks), topology.levels[topology.rack_level])
        cause = (
            "as another scheduler bound them"
            if is_bound
            else _explain_rack_count(context, plan, allocation, len(racks))
        )
        yield f"The job has {workers} on {nodes} in {rack_count}, {cause}, with consecutive ranks in each."
    if not context.job.has_launcher:
        yield "The first container has no command to wrap, so in a pod its script runs untouched."
    if context.job.is_delegated and not is_bound:
        yield "On a cluster another scheduler places this job's pods, perhaps elsewhere."


def _describe_links(context: SchedulingContext, plan: Plan, allocation: Allocation) -> Iterator[str]:
    links = [link for link in context.topology.find_links(leaf.name for leaf in allocation) if link.bandwidth]
    has_bandwidths = any(level.bandwidths for level in plan.levels)
    if links and not has_bandwidths and (network := context.find_bypass_network(allocation)):
        yield (
            f"The tensors travel over {network}, and bandwidth labels describe the pod network, "
            "so the Plan omits those bandwidths."
        )
    elif shared_links := [link for link in links if context.snapshot.link_job_counts.get(link)]:
        yield f"Running jobs also use {len(shared_links)} of its links, so it assumes an equal share of them."


def _explain_rack_count(
    context: SchedulingContext, plan: Plan, allocation: Allocation, rack_count: int
) -> str:
    slots, previous = context.workers.capacity.slots, context.hints.previous
    scope = next(iter(allocation)).get_ancestor(context.scope_level)
    rack_slots = map(slots.__getitem__, scope.get_descendants(context.topology.rack_level))
    min_rack_count = count_required_domains(rack_slots, context.worker_count)
    if rack_count <= min_rack_count:
        return "the fewest that fit it"
    if previous and allocation == context.get_allocation(previous.workers):
        return "where it ran before"
    if descriptions := context.workers.constraints.descriptions:
        return f"to satisfy {' and '.join(descriptions)}"
    if plan.servers or plan.fabric or plan.offload != "none":
        return "which have what its route needs"
    return f"which is predicted to be faster than the {min_rack_count} that it would fit in"
