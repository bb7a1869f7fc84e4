"""The stages that a hierarchy may use on a placement. The cost model selects among them."""

from collections.abc import Mapping
from itertools import pairwise, product

from rackline.plan.model import Stage
from rackline.plan.network import Network

MAX_FLAT_NODE_COUNT = 32
"""The node limit of a flat stage, in which every pair of nodes exchanges a message per chunk."""


def list_stage_choices(network: Network, requested: Mapping[str, Stage]) -> list[tuple[Stage, ...]]:
    """Return the stage assignments to evaluate, the default first.

    `requested` is keyed by level name.

    On a switched network, a mesh sends a ring's bytes in one round, and spreads a server's bytes over all
    links. On a torus, only a ring matches the physical links. Below fast uplinks, a separate reduction only
    adds a rounding.
    """
    plan = network.plan
    default_stage: Stage = "ring" if plan.fabric and plan.fabric.kind == "torus" else "mesh"
    default = tuple(requested.get(level.name, default_stage) for level in plan.levels)
    if requested or plan.fabric or network.node_count > MAX_FLAT_NODE_COUNT:
        return [default]
    skippable_ranges = [
        range(level, above)
        for level, above in pairwise(network.max_member_counts)
        if all(_has_bandwidths(network, crossed + 1) for crossed in range(level, above))
    ]
    choices: list[tuple[Stage, ...]] = []
    for ranges in product(*[((), levels) for levels in skippable_ranges]):
        skipped = {level for levels in ranges for level in levels}
        choices.append(tuple("skip" if level in skipped else stage for level, stage in enumerate(default)))
    return choices


def _has_bandwidths(network: Network, level: int) -> bool:
    """Return whether all bandwidths of `level` are known. A skipped stage sends more over these links."""
    bandwidths = network.plan.levels[level].bandwidths
    return all(worker.domains[level] in bandwidths for worker in network.plan.workers)
