"""The traffic and codec work of each strategy per byte of gradient. `cost` converts them to time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rackline.plan import patterns
from rackline.plan.codec_registry import CODECS, get_lowest_ratio_codec
from rackline.plan.network import Link, Network

Codecs = Sequence[str]
"""The codec name of each level."""

QUANTIZING_CODECS = ("int8", "int4", "adaptive", "ternary")
"""The codecs whose integer levels a server or aggregator can add."""
SWITCH_TOP_K_UPLOAD_CODEC = "int8"
"""The codec of the uploads and partial sums in the switch's top-k mode. Coarser sums lower its recall."""


class Flow(NamedTuple):
    """The traffic through one link in its busier direction."""

    level: int
    rate: float
    """The link's rate in bytes per second."""
    fraction: float
    """The bytes sent per byte of gradient."""


class CodecWork(NamedTuple):
    """The fractions of the gradients that one process compresses and decompresses with `codec`."""

    codec: str
    compressed: float
    decompressed: float


class Load(NamedTuple):
    """The work of one all-reduce on the links and in the processes."""

    flows: Sequence[Flow]
    message_count: int
    """The messages that a trainer sends for each chunk."""
    trainer_work: Sequence[CodecWork] = ()
    """The codec work of the most loaded trainer."""
    helper_work: Sequence[CodecWork] = ()
    """The codec work of the most loaded server, aggregator or engine."""
    shard_count: int = 0
    """The compressed shards in which a trainer receives each chunk's result."""


def estimate_codec_seconds(work: Sequence[CodecWork]) -> float:
    """Return the seconds that `work` takes on one CPU thread, for each float32 byte of gradient."""
    return sum(
        compressed / CODECS[codec].encode_rate + decompressed / CODECS[codec].decode_rate
        for codec, compressed, decompressed in work
        if codec != "none"
    )


def _list_links(network: Network) -> Iterator[tuple[int, Link]]:
    return ((level, link) for level, links in enumerate(network.links) for link in links)


def get_ring_load(network: Network, codecs: Codecs) -> Load:
    """Return the load of a ring over all ranks. In rank order, it enters and leaves each domain once."""
    world_size, codec = network.plan.world_size, get_lowest_ratio_codec(codecs)
    crossing, _ = patterns.get_link_fractions("ring", world_size, 1)
    flows = [
        Flow(level, link.rate, 2 * crossing * network.get_wire_ratio(codec))
        for level, link in _list_links(network)
        if 0 < link.worker_count < len(network.plan.workers)
    ]
    return Load(flows, 2 * patterns.count_rounds("ring", world_size), [CodecWork(codec, 1, 2)])


class _StageLoad(NamedTuple):
    """One stage between a link's domain and the top. Amounts are fractions of the gradients."""

    level: int
    reduced: float
    """The fraction that crosses the link in the reduce-scatter."""
    gathered: float
    """The fraction that crosses the link in the all-gather."""
    owned: float
    """The fraction that the domain owns after the stage."""
    message_count: int


def _list_stage_loads(network: Network, link: Link, codecs: Codecs) -> Iterator[_StageLoad]:
    stages = [stage for stage in link.stages if stage.member_count > 1]
    result_codec, fabric = get_lowest_ratio_codec(codecs), network.plan.fabric
    should_limit_owners = result_codec != "none" and network.node_count > patterns.MAX_SHARD_COUNT
    owned, max_owner_count = 1.0, patterns.MAX_SHARD_COUNT
    for index, (level, local_count, member_count) in enumerate(stages):
        pattern = network.get_stage(level)
        crossing, kept = patterns.get_link_fractions(pattern, member_count, local_count)
        lower_codecs = (codecs[lower.level] for lower in stages[:index])
        is_compressed_top = index == len(stages) - 1 and result_codec != "none"
        if is_compressed_top and patterns.should_exchange_pairwise(
            pattern, member_count, codecs[level], result_codec, lower_codecs
        ):
            yield _StageLoad(level, 0, 2 * owned * crossing, owned, 1)
            return
        peer_counts = [size - 1 for size in (fabric.shape if fabric else [member_count])]
        if should_limit_owners and pattern == "mesh":
            peer_counts = [min(count, max_owner_count) for count in peer_counts]
        yield _StageLoad(level, owned * crossing, owned * crossing, owned * kept, 2 * sum(peer_counts))
        owned *= kept
        max_owner_count = patterns.get_remaining_shard_count(max_owner_count, member_count)


def get_hierarchy_load(network: Network, codecs: Codecs) -> Load:
    """Return the Load of a hierarchical all-reduce on `network` with `codecs`.

    Sums are reduced in each level's codec. Results are compressed once, in the codec of the lowest ratio.
    """
    plan, result_codec = network.plan, get_lowest_ratio_codec(codecs)
    tier_sequence_count = 1
    if plan.fabric and not plan.accelerated:  # NCCL selects its own interfaces.
        tier_sequence_count = len(plan.fabric.shape) * (2 if plan.fabric.kind == "torus" else 1)
    owner_count = network.node_count if patterns.should_share_decompression(plan) else plan.world_size
    ratios, result_ratio = list(map(network.get_wire_ratio, codecs)), network.get_wire_ratio(result_codec)
    flows, work_by_node, message_count = [], [], 0
    for level, link in _list_links(network):
        stages = list(_list_stage_loads(network, link, codecs))
        fraction = sum(
            stage.reduced * ratios[stage.level] + stage.gathered * result_ratio for stage in stages
        )
        flows.append(Flow(network.get_reducing_level(level), link.rate * tier_sequence_count, fraction))
        if level or not stages:
            continue
        process_count = link.worker_count * plan.processes_per_worker
        work = [
            CodecWork(codecs[stage.level], stage.reduced / process_count, stage.reduced / process_count)
            for stage in stages
        ]
        results_per_range = 1 if stages[-1].reduced else 2
        decompressed = results_per_range * owner_count / plan.world_size
        work_by_node.append([*work, CodecWork(result_codec, stages[-1].owned / process_count, decompressed)])
        local_message_count = 2 * (process_count - 1)
        message_count = max(message_count, sum(stage.message_count for stage in stages) + local_message_count)
    return Load(
        flows,
        message_count or 2 * (plan.world_size - 1),
        max(work_by_node, key=estimate_codec_seconds, default=()),
        shard_count=0 if result_codec == "none" else min(owner_count, patterns.MAX_SHARD_COUNT),
    )


def count_roundings(network: Network, codecs: Codecs) -> int:
    """Return the number of roundings by the lowest-ratio codec of `codecs` in a hierarchical all-reduce."""
    codec, counts = get_lowest_ratio_codec(codecs), [1]
    dimension_count = len(network.plan.fabric.shape) if network.plan.fabric else 1
    for link in network.links[0] if network.links else ():
        count = 1
        for stage in _list_stage_loads(network, link, codecs):
            if stage.reduced and codecs[stage.level] == codec:
                member_count = network.max_member_counts[stage.level]
                round_count = patterns.count_rounds(network.get_stage(stage.level), member_count)
                count += max(round_count, dimension_count)
        counts.append(count)
    return max(counts)


def get_engine_load(network: Network, codecs: Codecs) -> Load:
    """Return the Load of a hierarchical all-reduce that the NIC engines of `network` run with `codecs`."""
    load, core_count = get_hierarchy_load(network.engine_network, codecs), network.plan.engine_cores
    work = [
        CodecWork(codec, compressed / core_count, decompressed / core_count)
        for codec, compressed, decompressed in load.trainer_work
    ]
    return Load(load.flows, 2, helper_work=work)


def get_server_load(network: Network, codecs: Codecs) -> Load:
    """Return the Load on `network` with `codecs` when each parameter server sums an equal shard."""
    plan, codec = network.plan, get_lowest_ratio_codec(codecs)
    world_size, server_count = plan.world_size, len(plan.servers)
    flows = []
    for level, link in _list_links(network):
        local_rank_count = link.worker_count * plan.processes_per_worker
        pushed = local_rank_count * (server_count - link.server_count)
        pulled = (world_size - local_rank_count) * link.server_count
        flows.append(Flow(level, link.rate, (pushed + pulled) / server_count * network.get_wire_ratio(codec)))
    round_trip_count = 2 if codec in QUANTIZING_CODECS else 1  # The first agrees on the scales.
    return Load(
        flows,
        2 * round_trip_count * server_count,
        [CodecWork(codec, 1, 1)],
        [CodecWork(codec, 1 / server_count, world_size / server_count)],
        0 if codec == "none" else server_count,
    )


def get_aggregator_load(network: Network, codecs: Codecs) -> Load:
    """Return the Load of switch aggregation on `network`: one upload and one download per worker."""
    plan, codec = network.plan, get_lowest_ratio_codec(codecs)
    # Converting to fixed point, or quantizing for the top-k mode, costs about as much as int8 does.
    upload_codec, upload_ratio = "int8", 4 / network.value_bytes
    relay_ratio = network.get_wire_ratio(codec) if codec != "none" else upload_ratio
    if codec in QUANTIZING_CODECS:
        upload_codec, upload_ratio = codec, relay_ratio
    elif codec == "topk":
        upload_ratio = relay_ratio = network.get_wire_ratio(SWITCH_TOP_K_UPLOAD_CODEC)
    flows = {
        Flow(level, rate, rank_streams * upload_ratio + relay_streams * relay_ratio)
        for level, rate, rank_streams, relay_streams in network.aggregator_links
    }
    rank_count = max(len(aggregator.workers) for aggregator in plan.aggregators) * plan.processes_per_worker
    return Load(
        list(flows),
        2 if codec == "none" else 4,
        [CodecWork(upload_codec, 1, 0), CodecWork(codec, 0, 1)],
        [CodecWork(upload_codec, 0, rank_count), CodecWork(codec, 1, len(plan.aggregators) - 1)],
    )


def count_aggregator_roundings(network: Network, codecs: Codecs) -> int:
    """Return the roundings on the longest path: one by a worker, and one by each aggregator on it."""
    aggregators = network.plan.aggregators

    def get_depth(index: int | None) -> int:
        return 0 if index is None else 1 + get_depth(aggregators[index].parent)

    return 1 + max(map(get_depth, range(len(aggregators))))
