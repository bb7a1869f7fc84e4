"""Builds reduction trees greedily from measured links. Each tree sums an equal shard of every chunk.

It uses only + * / and comparisons, so that every rank builds the same trees from the same rates.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from rackline.plan.schedule import Message, Round, Schedule, Shard
from rackline.plan.tiers import Tier

Tree = tuple[int, ...]
"""Each rank's parent. The root is its own parent."""

MAX_TREE_COUNT = 16
HOP_PENALTY = 0.05
"""The approximate relative delay of the pipeline for each additional level of tree depth."""
REFINEMENT_PASS_COUNT = 3


@dataclass(frozen=True)
class LinkRates:
    """The links between the ranks, and their rates in bytes per second."""

    domains: Sequence[Sequence[str]]
    """The domains of each rank, narrowest first."""
    rates: dict[Hashable, float]
    """The rates, keyed by pair of ranks (a frozenset), and by (level, domain) for a NIC or an uplink."""

    def list_path_links(self, source: int, destination: int) -> Iterator[Hashable]:
        """Yield the pair's key, then the source's and the destination's link at each level they differ in."""
        yield frozenset((source, destination))
        for level, domains in enumerate(zip(self.domains[source], self.domains[destination], strict=True)):
            if domains[0] != domains[1]:
                yield from ((level, domain) for domain in domains)


class _LinkLoads:
    """The seconds that each link is busy when every tree sends one byte."""

    def __init__(self, links: LinkRates) -> None:
        ranks = range(len(links.domains))
        self.busy_seconds: defaultdict[Hashable, float] = defaultdict(float)
        self._edge_costs = {
            (source, destination): [
                (link, 1 / links.rates[link]) for link in links.list_path_links(source, destination)
            ]
            for source in ranks
            for destination in ranks
            if source != destination
        }

    def add_edge(self, source: int, destination: int, sign: int = 1) -> None:
        for link, seconds in self._edge_costs[source, destination]:
            self.busy_seconds[link] += sign * seconds

    def add_tree(self, tree: Tree, sign: int = 1) -> None:
        for rank, parent in enumerate(tree):
            if rank != parent:
                self.add_edge(rank, parent, sign)

    def get_marginal_cost(self, source: int, destination: int) -> float:
        """Return the increase in the sum of the loads' fourth powers, a smooth proxy of their maximum."""
        cost = 0.0
        for link, seconds in self._edge_costs[source, destination]:
            load = self.busy_seconds[link]
            square_before, square_after = load * load, (load + seconds) * (load + seconds)
            cost += square_after * square_after - square_before * square_before
        return cost


def build_stars(world_size: int) -> list[Tree]:
    """Return trees of depth one: a reduce-scatter and an all-gather, which is optimal on uniform links."""
    tree_count = min(world_size, MAX_TREE_COUNT)
    return [(index * world_size // tree_count,) * world_size for index in range(tree_count)]


def estimate_seconds(forest: Sequence[Tree], links: LinkRates) -> float:
    """Return the seconds that `forest` takes for each byte of gradient."""
    loads = _LinkLoads(links)
    for tree in forest:
        loads.add_tree(tree)
    depth = max(max(_list_depths(tree)) for tree in forest)
    return max(loads.busy_seconds.values(), default=0.0) / len(forest) * (1 + HOP_PENALTY * (depth - 1))


def build_trees(links: LinkRates) -> list[Tree]:
    """Rebuild each tree in turn under the load of the others, and return the best forest of any pass."""
    forest, loads = build_stars(len(links.domains)), _LinkLoads(links)
    candidates = [list(forest)]
    for tree in forest:
        loads.add_tree(tree)
    for _ in range(REFINEMENT_PASS_COUNT):
        for index, tree in enumerate(forest):
            loads.add_tree(tree, -1)
            forest[index] = _build_tree(_find_root(tree), len(tree), loads)
        candidates.append(list(forest))
    return min(candidates, key=lambda candidate: estimate_seconds(candidate, links))


def build_schedule(forest: Sequence[Tree], rank: int, codec: str) -> Schedule:
    """Return a round for each depth: the deepest edges reduce first, and broadcast last."""
    tier, depths_by_tree = Tier((), codec), [_list_depths(tree) for tree in forest]
    max_depth = max(map(max, depths_by_tree))
    reduce_rounds, gather_rounds = ([Round(tier) for _ in range(max_depth)] for _ in range(2))
    shards = [
        Shard(Fraction(index, len(forest)), Fraction(index + 1, len(forest)), _find_root(tree))
        for index, tree in enumerate(forest)
    ]
    for tree, depths, (start, stop, _) in zip(forest, depths_by_tree, shards, strict=True):
        if depth := depths[rank]:
            reduce_rounds[max_depth - depth].sends.append(Message(tree[rank], start, stop))
            gather_rounds[depth - 1].receives.append(Message(tree[rank], start, stop))
        for child, parent in enumerate(tree):
            if parent == rank and child != rank:
                reduce_rounds[max_depth - depth - 1].receives.append(Message(child, start, stop))
                gather_rounds[depth].sends.append(Message(child, start, stop))
    return Schedule(reduce_rounds, shards, codec, gather_rounds)


def _build_tree(root: int, world_size: int, loads: _LinkLoads) -> Tree:
    """Build one tree greedily by marginal cost.

    Costs only rise, so outdated heap entries are updated lazily.
    """
    parents, depths = {root: root}, {root: 0}

    def create_entry(parent: int, rank: int) -> tuple[float, int, int]:
        return loads.get_marginal_cost(parent, rank) * (1 + 4 * HOP_PENALTY * depths[parent]), parent, rank

    heap = sorted(create_entry(root, rank) for rank in range(world_size) if rank != root)
    while len(parents) < world_size:
        _, parent, rank = entry = heapq.heappop(heap)
        if rank in parents:
            continue
        if (updated_entry := create_entry(parent, rank)) > entry:
            heapq.heappush(heap, updated_entry)
            continue
        parents[rank], depths[rank] = parent, depths[parent] + 1
        loads.add_edge(parent, rank)
        for child in range(world_size):
            if child not in parents:
                heapq.heappush(heap, create_entry(rank, child))
    return tuple(parents[rank] for rank in range(world_size))


def _find_root(tree: Tree) -> int:
    return next(rank for rank, parent in enumerate(tree) if rank == parent)


def _list_depths(tree: Tree) -> list[int]:
    def get_depth(rank: int) -> int:
        return 0 if tree[rank] == rank else 1 + get_depth(tree[rank])

    return [get_depth(rank) for rank in range(len(tree))]
