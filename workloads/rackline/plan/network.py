"""Represents a Plan's placement as a tree of links, the input of the cost model."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from rackline.plan.codec_registry import get_wire_ratio
from rackline.plan.model import Member, Plan, Stage


class CollectiveStage(NamedTuple):
    """One stage of the reduction, relative to a link."""

    level: int
    """The level that supplies its codec and its pattern."""
    local_count: int
    """The number of stage members in the link's domain: one, unless the levels below were skipped."""
    member_count: int


class Link(NamedTuple):
    """The uplink of one domain.

    Among links with equal load, only the slowest is kept, to bound their number.
    """

    rate: float
    """Bytes per second. It is infinite if unknown, so that an unlabeled link never causes compression."""
    worker_count: int
    server_count: int
    stages: tuple[CollectiveStage, ...]
    """The stages that the domain's workers participate in, from its level upward."""


class AggregatorLink(NamedTuple):
    """A link on a path to or from an aggregator."""

    level: int
    rate: float
    rank_stream_count: int
    relay_stream_count: int
    """Streams between two aggregators."""


@dataclass(frozen=True)
class Network:
    """The links of `plan`, when its levels use the given stages."""

    plan: Plan
    stages: tuple[Stage, ...] = ()
    """The stage of each level, or empty for a mesh at every level."""
    value_bytes: float = 4
    """The size of one gradient value in the model."""
    _by_stages: dict[tuple[Stage, ...], "Network"] = field(default_factory=dict, init=False, compare=False)

    def with_stages(self, stages: tuple[Stage, ...]) -> "Network":
        """Return the same placement with `stages`. The result is cached."""
        if set(stages) <= {"mesh"} and not self.stages:
            return self
        return self._by_stages.setdefault(stages, replace(self, stages=stages))

    def get_wire_ratio(self, codec: str) -> float:
        """Return the bytes that `codec` sends for each byte of gradient."""
        return get_wire_ratio(codec, self.value_bytes)

    def get_stage(self, level: int) -> Stage:
        """Return the stage of the level with index `level`."""
        return self.stages[level] if self.stages else "mesh"

    def get_reducing_level(self, level: int) -> int:
        """Return the first level from `level` upward whose stage is not skipped."""
        top = len(self.plan.levels) - 1
        return next((above for above in range(level, top) if self.get_stage(above) != "skip"), top)

    def get_rate(self, level: int, domain: str) -> float:
        """Return the uplink rate of `domain` at `level` in bytes per second, or infinity if unknown."""
        return (self.plan.levels[level].bandwidths.get(domain) or math.inf) / 8

    def get_min_rate(self, level: int) -> float:
        """Return the rate of the slowest link of `level`, in bytes per second."""
        return min(link.rate for link in self.links[level])

    @cached_property
    def links(self) -> list[set[Link]]:
        """The links of each level."""
        links = []
        for level, stages in enumerate(self._list_stages_by_domain()):
            workers = count_members(self.plan.workers, level)
            servers = count_members(self.plan.servers, level)
            min_rates: dict[tuple[int, int, tuple[CollectiveStage, ...]], float] = {}
            for domain in workers.keys() | servers.keys():
                load = (workers[domain], servers[domain], stages.get(domain, ()))
                min_rates[load] = min(self.get_rate(level, domain), min_rates.get(load, math.inf))
            links.append({Link(rate, *load) for load, rate in min_rates.items()})
        return links

    def _list_stages_by_domain(self) -> list[dict[str, tuple[CollectiveStage, ...]]]:
        depth = len(self.plan.levels)
        paths = {(*worker.domains, "") for worker in self.plan.workers}
        stages: list[dict[str, tuple[CollectiveStage, ...]]] = [{}] * depth + [{"": ()}]
        for level in reversed(range(depth)):
            last = self.get_reducing_level(level)
            first = next(below for below in range(depth) if self.get_reducing_level(below) == last)
            members = {(path[first], path[level], path[last + 1]) for path in paths}
            member_counts = Counter(parent for _, _, parent in members)
            local_counts = Counter((domain, parent) for _, domain, parent in members)
            stages[level] = {
                domain: (CollectiveStage(last, count, member_counts[parent]), *stages[last + 1][parent])
                for (domain, parent), count in local_counts.items()
            }
        return stages[:depth]

    @cached_property
    def node_count(self) -> int:
        """The number of nodes that have workers."""
        return len({worker.domains[:1] for worker in self.plan.workers})

    @cached_property
    def engine_network(self) -> "Network":
        """The network between the NIC engines."""
        return replace(self, plan=self.plan.as_engine_plan())

    @cached_property
    def widest_level(self) -> int:
        """The widest level that the job spans. A flat strategy uses its codec."""
        first, *others = self.plan.members
        for level in reversed(range(len(self.plan.levels))):
            if any(member.domains[level] != first.domains[level] for member in others):
                return level
        return 0

    @cached_property
    def aggregator_links(self) -> set[AggregatorLink]:
        """The links between the aggregators and their workers and parents."""
        plan = self.plan
        rank_streams: Counter[tuple[int, str]] = Counter()
        relay_streams: Counter[tuple[int, str]] = Counter()
        for aggregator in plan.aggregators:
            peers = [
                (rank_streams, plan.workers[index], plan.processes_per_worker) for index in aggregator.workers
            ]
            if aggregator.parent is not None:
                peers.append((relay_streams, plan.aggregators[aggregator.parent], 1))
            for streams, peer, count in peers:
                for level, domains in enumerate(zip(peer.domains, aggregator.domains, strict=True)):
                    if domains[0] != domains[1]:
                        streams.update({(level, domain): count for domain in domains})
        return {
            AggregatorLink(link[0], self.get_rate(*link), rank_streams[link], relay_streams[link])
            for link in rank_streams + relay_streams
        }

    @cached_property
    def max_member_counts(self) -> dict[int, int]:
        """The size of the largest stage, by level, for the levels with more than one member."""
        stages = sorted({stage for link in self.links[0] for stage in link.stages}) if self.links else []
        counts: dict[int, int] = {}
        for stage in stages:
            if stage.member_count > counts.get(stage.level, 1):
                counts[stage.level] = stage.member_count
        return counts


def count_members(members: Iterable[Member], level: int) -> Counter[str]:
    """Return the number of `members` in each domain of `level`."""
    return Counter(member.domains[level] for member in members)
