"""A rank's messages for one chunk of an all-reduce: a reduce-scatter up the tiers, and an all-gather down.

Inside a domain every value has one owner, which holds the domain's sum. To join sibling domains, the chunk
is split wherever any of them changes owner. The owners of each such range, one per sibling, form a reduce
group and divide the range among themselves. With equal domains that is the mixed-radix scheme of HiPS; with
unequal ones a rank belongs to several groups. Ranges are fractions, so one schedule fits any chunk size.
"""

import functools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate, chain, pairwise
from operator import attrgetter
from typing import NamedTuple

from rackline.plan import patterns
from rackline.plan.codec_registry import get_lowest_ratio_codec
from rackline.plan.tiers import Tier, TierSequence


class Shard(NamedTuple):
    """A range of a chunk, and the rank that owns it."""

    start: Fraction
    stop: Fraction
    rank: int


class Message(NamedTuple):
    """A range of a chunk that is sent to, or received from, `peer`."""

    peer: int
    start: Fraction
    stop: Fraction
    origin: int | None = None
    """The rank whose result the message holds, if an all-gather has two results for this range."""


@dataclass
class Round:
    """Messages that may be in flight together."""

    tier: Tier
    sends: list[Message] = field(default_factory=list)
    receives: list[Message] = field(default_factory=list)


@dataclass(frozen=True)
class Schedule:
    """One rank's part of a collective. All ranks have the same number of rounds; some may be empty."""

    reduce_rounds: Sequence[Round] = ()
    """The rounds whose received values are added to the rank's local values."""
    results: Sequence[Shard] = ()
    """The sums that this rank decompresses, in order. Each is compressed once, by its owner. Two that
    cover one range are added."""
    result_codec: str = "none"
    """The codec of the results. All ranks decompress the same bytes, so their results are bit-identical."""
    gather_rounds: Sequence[Round] = ()
    """The rounds that forward the compressed results unchanged."""
    copy_rounds: Sequence[Round] = ()
    """The rounds that send decompressed values, for the ranges that another process of the node
    decompresses."""

    @property
    def round_count(self) -> int:
        return len(self.reduce_rounds) + len(self.gather_rounds) + len(self.copy_rounds)


ReduceGroup = list[Shard]
"""One shard, possibly empty, for each sibling domain."""


class _JoinedTier(NamedTuple):
    tier: Tier
    groups: list[ReduceGroup]
    groups_by_rank: dict[int, list[ReduceGroup]]
    max_member_count: int


class _Reduction(NamedTuple):
    """The part of a schedule that all ranks share."""

    tiers: list[_JoinedTier]
    results: list[Shard]
    result_codec: str
    is_top_pairwise: bool


def build_all_reduce_schedule(
    tier_sequence: TierSequence, rank: int, *, share_decompression: bool = False, rotation: int = 0
) -> Schedule:
    """Return the all-reduce schedule of `rank` over `tier_sequence`.

    With `share_decompression`, each process of a node decompresses only the ranges that it owned there.
    `rotation` should count the chunks: it selects the owners where not every member owns a shard.
    """
    reduction = _join_tiers(tier_sequence, rotation if _should_limit_shard_count(tier_sequence) else 0)
    reduce_rounds = [_build_rounds(joined, rank, gather=False) for joined in reduction.tiers]
    gather_rounds = [_build_rounds(joined, rank, gather=True) for joined in reduction.tiers]
    is_compressed = reduction.result_codec != "none"
    if reduction.is_top_pairwise:
        pairwise_round = [_build_pairwise_round(reduction.tiers[-1], rank)]
        # Exact sums are added at once, since a + b equals b + a. Compressed ones are both forwarded.
        reduce_rounds[-1], gather_rounds[-1] = ([], pairwise_round) if is_compressed else (pairwise_round, [])
    results, copy_rounds = reduction.results, []
    if share_decompression and is_compressed and reduction.tiers[0].tier.is_local:
        copy_rounds = gather_rounds.pop(0)
        for group in reduction.tiers[0].groups_by_rank.get(rank, ()):
            results = _select_shards(results, next(shard for shard in group if shard.rank == rank))
    return Schedule(
        list(chain(*reduce_rounds)),
        results,
        reduction.result_codec,
        list(chain(*reversed(gather_rounds))),
        copy_rounds,
    )


def list_sibling_domains(domains: Iterable[int], tier: Tier) -> Iterable[list[int]]:
    """Group `domains`, each named by its lowest rank, by their parent domain in `tier`."""
    siblings = defaultdict(list)
    for domain in sorted(domains, key=tier.order.__getitem__ if tier.order else int):
        siblings[tier.domains[domain]].append(domain)
    return siblings.values()


def _select_shards(shards: list[Shard], within: Shard) -> list[Shard]:
    first, last = (bisect_left(shards, bound, key=attrgetter("start")) for bound in within[:2])
    return shards[first:last]


def _should_limit_shard_count(tier_sequence: TierSequence) -> bool:
    is_compressed = any(tier.codec != "none" for tier in tier_sequence)
    return is_compressed and len(set(tier_sequence[0].domains)) > patterns.MAX_SHARD_COUNT


@functools.lru_cache(maxsize=64)
def _join_tiers(tier_sequence: TierSequence, rotation: int) -> _Reduction:
    shards_by_domain = {
        rank: [Shard(Fraction(0), Fraction(1), rank)] for rank in range(len(tier_sequence[0].domains))
    }
    max_owner_count = patterns.MAX_SHARD_COUNT if _should_limit_shard_count(tier_sequence) else None
    joined_tiers = []
    for tier in tier_sequence:
        owner_limit = None if tier.is_local else max_owner_count
        shards_by_domain, groups = _join_domains(shards_by_domain, tier, owner_limit, rotation)
        if not groups:
            continue
        groups_by_rank = defaultdict(list)
        for group in groups:
            for shard in group:
                groups_by_rank[shard.rank].append(group)
        joined_tiers.append(_JoinedTier(tier, groups, groups_by_rank, max(map(len, groups))))
        if owner_limit:
            max_owner_count = patterns.get_remaining_shard_count(
                owner_limit, joined_tiers[-1].max_member_count
            )

    (results,) = shards_by_domain.values()
    codec = get_lowest_ratio_codec(joined.tier.codec for joined in joined_tiers)
    is_top_pairwise = False
    if joined_tiers:
        *lower, top = joined_tiers
        lower_codecs = (joined.tier.codec for joined in lower if not joined.tier.is_local)
        is_top_pairwise = patterns.should_exchange_pairwise(
            top.tier.stage, top.max_member_count, top.tier.codec, codec, lower_codecs
        )
        if is_top_pairwise:
            results = [
                Shard(pair[0].start, pair[1].stop, shard.rank) for pair in top.groups for shard in pair
            ]
    return _Reduction(joined_tiers, results, codec, is_top_pairwise)


def _join_domains(
    shards_by_domain: dict[int, list[Shard]], tier: Tier, max_owner_count: int | None, rotation: int
) -> tuple[dict[int, list[Shard]], list[ReduceGroup]]:
    """Return the shards of each of the tier's domains, and the reduce groups that produce them."""
    shards_by_parent, all_groups = {}, []
    for siblings in list_sibling_domains(shards_by_domain, tier):
        sibling_shards = [shards_by_domain[domain] for domain in siblings]
        starts = [[shard.start for shard in shards] for shards in sibling_shards]
        ranges = list(pairwise(sorted({Fraction(1)}.union(*starts))))
        groups = []
        for index, (start, stop) in enumerate(ranges, rotation):
            ranks = [
                shards[bisect_right(shard_starts, start) - 1].rank
                for shards, shard_starts in zip(sibling_shards, starts, strict=True)
            ]
            fractions = patterns.get_shard_fractions(tier.stage, len(ranks), max_owner_count, index)
            bounds = accumulate((fraction * (stop - start) for fraction in fractions), initial=start)
            groups.append([Shard(*bound, rank) for bound, rank in zip(pairwise(bounds), ranks, strict=True)])
        shards_by_parent[min(siblings)] = [
            shard for group in groups for shard in group if shard.start < shard.stop
        ]
        if len(siblings) > 1:
            all_groups += groups
    return shards_by_parent, all_groups


def _build_rounds(joined: _JoinedTier, rank: int, *, gather: bool) -> list[Round]:
    stage = joined.tier.stage
    rounds = [Round(joined.tier) for _ in range(patterns.count_rounds(stage, joined.max_member_count))]
    for group in joined.groups_by_rank.get(rank, ()):
        member = [shard.rank for shard in group].index(rank)
        for transfer in patterns.list_transfers(stage, len(group), member, gather=gather):
            current = rounds[transfer.round_index]
            for messages, peer, shard in (
                (current.sends, transfer.destination, group[transfer.sent_shard]),
                (current.receives, transfer.source, group[transfer.received_shard]),
            ):
                if shard.start != shard.stop:
                    messages.append(Message(group[peer].rank, shard.start, shard.stop))
    return rounds


def _build_pairwise_round(top: _JoinedTier, rank: int) -> Round:
    pairwise_round = Round(top.tier)
    for first, second in top.groups_by_rank.get(rank, ()):
        peer = second.rank if first.rank == rank else first.rank
        pairwise_round.sends.append(Message(peer, first.start, second.stop, origin=rank))
        pairwise_round.receives.append(Message(peer, first.start, second.stop, origin=peer))
    return pairwise_round
