"""Schedules for reduce-scatter and all-gather, in which the caller fixes each shard's owner.

In every domain one rank is the proxy for each shard: its owner if that is inside, otherwise a rank chosen
so that the load is even. A reduce-scatter sums each shard at its proxies, tier by tier, so it crosses each
link once. An all-gather sends the same messages in reverse.
"""

from collections import defaultdict
from fractions import Fraction
from typing import NamedTuple

from rackline.plan.codec_registry import get_lowest_ratio_codec
from rackline.plan.schedule import Message, Round, Schedule, Shard, list_sibling_domains
from rackline.plan.tiers import TierSequence


class ShardedSchedules(NamedTuple):
    """One rank's schedules. Of n shards, the one at index i of `owners` covers i / n to (i + 1) / n."""

    owners: list[int]
    """The order in which a chunk holds the ranks' shards. Those with one proxy are adjacent where the
    domains are equal, and so are sent as one message."""
    reduce_scatter: Schedule
    all_gather: Schedule


class _ProxyDomain(NamedTuple):
    ranks: list[int]
    proxies: list[int]
    """The proxy rank of each shard, indexed by the shard's owner."""


def build_sharded_schedules(tier_sequence: TierSequence, rank: int) -> ShardedSchedules:
    """Return the schedules of `rank` over `tier_sequence`. Every stage is a mesh."""
    world_size = len(tier_sequence[0].domains)
    domains = {peer: _ProxyDomain([peer], [peer] * world_size) for peer in range(world_size)}
    joins, sort_keys = [], []
    for tier in tier_sequence:
        parents = {}
        for siblings in list_sibling_domains(domains, tier):
            children = [domains[sibling] for sibling in siblings]
            parent = parents[min(siblings)] = _join_domains(children)
            if rank in parent.ranks:
                own_children, own_parent = children, parent
        if len(parents) < len(domains):
            joins.append((tier, own_children, own_parent))
            sort_keys.append(max(parents.values(), key=lambda domain: len(domain.ranks)).proxies)
        domains = parents
    owners = sorted(range(world_size), key=lambda owner: [proxies[owner] for proxies in sort_keys])
    shards = [
        Shard(Fraction(index, world_size), Fraction(index + 1, world_size), owner)
        for index, owner in enumerate(owners)
    ]

    reduce_rounds = []
    for tier, children, parent in joins:
        sends: defaultdict[int, list[Message]] = defaultdict(list)
        receives: defaultdict[int, list[Message]] = defaultdict(list)
        for shard in shards:
            destination = parent.proxies[shard.rank]
            for source in (child.proxies[shard.rank] for child in children):
                if source == rank != destination:
                    _append_shard(sends[destination], destination, shard)
                elif destination == rank != source:
                    _append_shard(receives[source], source, shard)
        reduce_rounds.append(
            Round(tier, _sort_messages_by_peer(sends, rank), _sort_messages_by_peer(receives, rank))
        )
    gather_rounds = [Round(forward.tier, forward.receives, forward.sends) for forward in reduce_rounds[::-1]]
    codec = get_lowest_ratio_codec(tier.codec for tier, _, _ in joins)
    return ShardedSchedules(owners, Schedule(reduce_rounds), Schedule((), shards, codec, gather_rounds))


def _join_domains(children: list[_ProxyDomain]) -> _ProxyDomain:
    child_by_rank = {rank: child for child in children for rank in child.ranks}
    ranks = list(child_by_rank)
    proxies = [
        child_by_rank.get(owner, child_by_rank[ranks[owner % len(ranks)]]).proxies[owner]
        for owner in range(len(children[0].proxies))
    ]
    return _ProxyDomain(ranks, proxies)


def _append_shard(messages: list[Message], peer: int, shard: Shard) -> None:
    if messages and messages[-1].stop == shard.start:
        messages[-1] = messages[-1]._replace(stop=shard.stop)
    else:
        messages.append(Message(peer, shard.start, shard.stop))


def _sort_messages_by_peer(messages_by_peer: dict[int, list[Message]], rank: int) -> list[Message]:
    """Order the messages from the peer after `rank`, so that no port receives from all ranks at once."""
    peers = sorted(messages_by_peer, key=lambda peer: (peer < rank, peer))
    return [message for peer in peers for message in messages_by_peer[peer]]
