"""The hierarchical all-reduce, based on HiPS: each domain reduces internally before it uses its uplink.

Each value then crosses a slow link once in each direction, each rank compresses only its own shard, and only
the slow level needs a codec.
"""

from collections.abc import Sequence

from rackline.plan import Plan, patterns
from rackline.plan.codec_registry import CODECS, get_lowest_ratio_codec
from rackline.plan.network import Network
from rackline.plan.schedule import Schedule, build_all_reduce_schedule
from rackline.plan.tiers import build_tier_sequences, list_transport_groups
from rackline.sync.backend import Backend
from rackline.sync.bucket import Bucket
from rackline.sync.chunk import Chunk, get_even_boundaries
from rackline.sync.scheduled_exchange import ScheduledExchange
from rackline.sync.strategy import ChunkExchange, Strategy

MAX_THREAD_COUNT = 12
MIN_IN_FLIGHT_CHUNKS = 4
MIN_EXACT_SHARD_NUMEL, MIN_COMPRESSED_SHARD_NUMEL = 2**12, 2**17
"""The minimum shard sizes. In a smaller shard, the fixed cost of a message or of a codec call is
significant."""
CHUNK_SECONDS = 0.005
"""The target transfer time of a chunk on the slowest link, up to `MAX_HOST_CHUNK_NUMEL` values."""
MAX_HOST_CHUNK_NUMEL = 2**20
DEVICE_CHUNK_NUMEL = 2**22
"""The chunk size on a GPU. It is larger than on a CPU, to amortize kernel launches."""


class HierarchicalStrategy(Strategy):
    """Executes `plan.schedule`'s all-reduce. For strategy `allreduce`, that is a ring over the nodes."""

    def __init__(self, plan: Plan, backend: Backend) -> None:
        super().__init__(plan, backend)
        self._transports = [
            backend.connect(*group) for group in list_transport_groups(plan, self.context.rank)
        ]
        self._tier_sequences = build_tier_sequences(plan)
        round_count = max(
            self._build_schedule(index).round_count for index in range(len(self._tier_sequences))
        )
        self.rounds_per_thread = 1 + round_count // MAX_THREAD_COUNT
        thread_count = min(round_count, MAX_THREAD_COUNT)
        if get_lowest_ratio_codec(plan.route.codecs) == "none":
            # More chunks would only queue on the slowest link, where they delay the acknowledgments of
            # the other direction and desynchronize the flows.
            chunks_per_sequence = max(MIN_IN_FLIGHT_CHUNKS, thread_count // 2)
        else:
            chunks_per_sequence = MIN_IN_FLIGHT_CHUNKS + thread_count  # Each round's codec needs a chunk.
        self.max_in_flight_chunks = chunks_per_sequence * len(self._tier_sequences)
        self.chunk_numel = get_chunk_numel(plan, backend) * len(self._tier_sequences)

    def get_chunk_boundaries(self, bucket: Bucket) -> Sequence[int]:
        numel = bucket.values.numel()
        return get_even_boundaries(numel, max(1, round(numel / self.chunk_numel)) * len(self._tier_sequences))

    def create_exchange(self, chunk: Chunk) -> ChunkExchange:
        rotation, sequence_index = divmod(chunk.index, len(self._tier_sequences))
        schedule = self._build_schedule(sequence_index, chunk.bucket_index + rotation)
        return ScheduledExchange(chunk, schedule, self._transports, sequence_index)

    def _build_schedule(self, sequence_index: int, rotation: int = 0) -> Schedule:
        return build_all_reduce_schedule(
            self._tier_sequences[sequence_index],
            self.context.rank,
            share_decompression=patterns.should_share_decompression(self.plan),
            rotation=rotation,
        )


def get_chunk_numel(plan: Plan, backend: Backend) -> int:
    """Return the number of values in a chunk of a hierarchical collective."""
    numel = DEVICE_CHUNK_NUMEL
    if backend.device.type == "cpu":
        values_per_second = [
            bandwidth / 32 / CODECS[level.codec].ratio
            for level in plan.levels[: Network(plan).widest_level + 1]
            for bandwidth in level.bandwidths.values()
        ]
        numel = min([MAX_HOST_CHUNK_NUMEL, *(int(rate * CHUNK_SECONDS) for rate in values_per_second)])
    if get_lowest_ratio_codec(plan.route.codecs) == "none":
        return max(numel, MIN_EXACT_SHARD_NUMEL * plan.world_size)
    node_count = Network(plan).node_count
    shard_count = plan.world_size * min(node_count, patterns.MAX_SHARD_COUNT) // node_count
    return max(numel, MIN_COMPRESSED_SHARD_NUMEL * shard_count)
