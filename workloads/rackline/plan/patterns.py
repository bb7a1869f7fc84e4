"""The communication pattern of one stage: how sibling domains reduce-scatter and all-gather.

`schedule` expands these patterns into each rank's messages, and `traffic` sums them into link loads.
"""

import functools
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

from rackline.plan.codec_registry import CODECS
from rackline.plan.model import Plan, Stage

MAX_SHARD_COUNT = 32
"""The limit on a chunk's compressed shards that a rank decompresses. Each has a fixed cost, so larger jobs
rotate the ownership of this many shards among their members instead of giving each member one."""


class Transfer(NamedTuple):
    """One send and one receive of a member. Members and shards are indexes within the stage."""

    round_index: int
    destination: int
    sent_shard: int
    source: int
    received_shard: int


def count_rounds(stage: Stage, member_count: int) -> int:
    """Return the number of rounds in each direction of a stage."""
    return member_count - 1 if stage == "ring" else 1


def list_transfers(stage: Stage, member_count: int, member: int, *, gather: bool) -> Iterator[Transfer]:
    """Yield the transfers of `member` in the stage's all-gather if `gather`, else in its reduce-scatter.

    Member i owns shard i after the reduce-scatter.
    """
    for hop in range(member_count - 1):
        if stage == "ring":
            round_index, destination, source = hop, member + 1, member - 1
            sent = member - hop if gather else member - hop - 1
            received = sent - 1
        else:
            # Each member starts with a different peer, so that no port receives from all of them at once.
            round_index, destination, source = 0, member + hop + 1, member - hop - 1
            sent, received = (member, source) if gather else (destination, member)
        yield Transfer(
            round_index, *(index % member_count for index in (destination, sent, source, received))
        )


def get_shard_fractions(
    stage: Stage, member_count: int, max_owner_count: int | None = None, rotation: int = 0
) -> list[Fraction]:
    """Return the fraction of the stage's values that each member owns.

    In a mesh of more than `max_owner_count` members, `rotation` selects the members that own a shard.
    """
    owner_count, first_owner = member_count, 0
    if stage == "server":
        owner_count = 1
    elif stage != "ring" and max_owner_count and max_owner_count < member_count:
        owner_count, first_owner = max_owner_count, rotation * max_owner_count
    return [
        Fraction(1, owner_count) if (member - first_owner) % member_count < owner_count else Fraction(0)
        for member in range(member_count)
    ]


def get_remaining_shard_count(shard_count: int, member_count: int) -> int:
    """Return the owner limit of the next stage, after a stage of `member_count` with limit `shard_count`."""
    return max(2, shard_count // member_count)


@functools.cache
def get_link_fractions(stage: Stage, member_count: int, local_count: int) -> tuple[float, float]:
    """Return the load on a link whose domain has the first `local_count` members, as fractions of the values.

    The first fraction crosses the link in the reduce-scatter, averaged over both directions; the all-gather
    is symmetric. The second is the fraction that those members then own.
    """
    fractions = [float(fraction) for fraction in get_shard_fractions(stage, member_count)]
    crossing = 0.0
    for member in range(local_count):
        for transfer in list_transfers(stage, member_count, member, gather=False):
            if transfer.destination >= local_count:
                crossing += fractions[transfer.sent_shard]
            if transfer.source >= local_count:
                crossing += fractions[transfer.received_shard]
    return crossing / 2, sum(fractions[:local_count])


def should_exchange_pairwise(
    stage: Stage, member_count: int, codec: str, result_codec: str, lower_codecs: Iterable[str]
) -> bool:
    """Return whether the top stage's members exchange their whole sums instead of reduce-scattering.

    Two members then move the same bytes in one round and with one rounding. Both compressed sums must be
    forwarded through the lower stages, so that must not cost more than their reduce-scatter did.
    """
    if member_count != 2 or stage == "server" or codec != result_codec:
        return False
    return codec == "none" or all(2 * CODECS[codec].ratio <= CODECS[lower].ratio for lower in lower_codecs)


def should_share_decompression(plan: Plan) -> bool:
    """Return whether each process of a node decompresses a part of the results and copies it to the others.

    GPUs copy far faster than they decompress. CPU processes gain only when there are many shards.
    """
    return bool(plan.levels) and (plan.accelerated or plan.world_size > MAX_SHARD_COUNT)
