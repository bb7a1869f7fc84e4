"""The aggregators' tree, and the chunk sizes that fit their memory. They are identical on every member."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rackline.codecs import Compressor, ErrorFeedback, Layout, create_compressor
from rackline.codecs.uniform import UniformCompressor
from rackline.plan import Plan, Route
from rackline.plan.codec_registry import get_lowest_ratio_codec
from rackline.plan.traffic import QUANTIZING_CODECS, SWITCH_TOP_K_UPLOAD_CODEC
from rackline.sync.executor import SyncError
from rackline.sync.offload.fixed_point import BLOCK_NUMEL, FixedPointSummation
from rackline.sync.offload.protocol import (
    MIN_COMPRESSED_NUMEL,
    get_aligned_boundaries,
    get_message_numel,
    get_transfer_numel,
)
from rackline.sync.offload.rendezvous import get_role_rank
from rackline.sync.offload.selection import SelectionCompressor
from rackline.sync.offload.summation import LevelSummation, Summation

MIN_FIXED_POINT_NUMEL = 2**16
"""The minimum values in a fixed-point chunk. With fewer, its fixed cost prevents one aggregator from
saturating many workers' links."""
MIN_QUANTIZED_NUMEL = MIN_COMPRESSED_NUMEL * 3 // 2
"""The minimum limit on a quantized chunk. Chunks end between parameters, so most are below the limit."""
MIN_SLOT_COUNT, MAX_SLOT_COUNT = 3, 16
IN_FLIGHT_SECONDS = 0.02
"""The limit on uncompressed traffic in flight, in NIC transfer time. More only desynchronizes the streams."""
MAX_PADDING_BYTES = 2048
"""The maximum overhead of a message beyond 4 bytes per value and one exponent per block."""
LEVEL_UPLOAD_CODECS = (*QUANTIZING_CODECS, "topk")
"""The codecs for which the workers upload quantization levels. For the others they upload fixed point."""


@dataclass(frozen=True)
class TreeNode:
    """One aggregator. Half of its memory is the slot pool, and half is for scratch tensors."""

    worker_ranks: list[int]
    child_ranks: list[int]
    parent_rank: int | None
    pool_bytes: int

    def get_max_slot_bytes(self, numel: int) -> int:
        """Return the memory for a chunk in any codec: a message for each client, and the result."""
        message_bytes = 4 * numel + numel // BLOCK_NUMEL + MAX_PADDING_BYTES
        return (len(self.worker_ranks) + len(self.child_ranks) + 1) * message_bytes

    def create_summation(self, compressor: Compressor, feedback: ErrorFeedback | None = None) -> Summation:
        """Return the Summation for a chunk whose partial sums are compressed by `compressor`."""
        if isinstance(compressor, UniformCompressor):
            return LevelSummation(compressor, feedback)
        return FixedPointSummation(compressor.layout.numel, len(self.worker_ranks))


class AggregatorTree:
    """The tree of a Plan's aggregators.

    Raises SyncError if the aggregators do not form a tree over all workers, or lack memory.
    """

    def __init__(self, plan: Plan) -> None:
        _validate_aggregators(plan)
        self.nodes = [_create_node(plan, index) for index in range(len(plan.aggregators))]
        message_numel = get_message_numel(plan)
        self.fixed_point_numel = self._find_max_chunk_numel(max(MIN_FIXED_POINT_NUMEL, message_numel))
        self.quantized_numel = self._find_max_chunk_numel(max(MIN_QUANTIZED_NUMEL, message_numel))
        in_flight_numel = get_transfer_numel(plan, IN_FLIGHT_SECONDS, MAX_SLOT_COUNT * self.fixed_point_numel)
        self.max_in_flight_fixed_point_chunks = max(
            MIN_SLOT_COUNT + 1, in_flight_numel // self.fixed_point_numel
        )
        """The uncompressed chunks that a worker has in flight."""

    def get_codec(self, route: Route) -> str:
        """Return the codec of the results. One without integer levels applies only between aggregators."""
        codec = get_lowest_ratio_codec(route.codecs)
        return codec if codec in LEVEL_UPLOAD_CODECS or len(self.nodes) > 1 else "none"

    def get_chunk_boundaries(self, codec: str, layout: Layout) -> Sequence[int]:
        """Return the offsets at which a bucket with `layout` is split into chunks, for `codec`."""
        if codec in LEVEL_UPLOAD_CODECS:
            return get_aligned_boundaries(layout, self.quantized_numel)
        return range(self.fixed_point_numel, layout.numel, self.fixed_point_numel)

    def _find_max_chunk_numel(self, max_numel: int) -> int:
        for numel in range(max_numel // BLOCK_NUMEL * BLOCK_NUMEL, 0, -BLOCK_NUMEL):
            if all(MIN_SLOT_COUNT * node.get_max_slot_bytes(numel) <= node.pool_bytes for node in self.nodes):
                return numel
        min_bytes = max(2 * MIN_SLOT_COUNT * node.get_max_slot_bytes(BLOCK_NUMEL) for node in self.nodes)
        raise SyncError(f"This job needs at least {min_bytes} bytes of memory at each aggregator.")


def create_compressors(codec: str, layout: Layout) -> tuple[Compressor, Compressor]:
    """Return a chunk's compressor for the partial sums, and its compressor for the root's reply."""
    if codec == "topk":
        upload_compressor = create_compressor(SWITCH_TOP_K_UPLOAD_CODEC, layout)
        return upload_compressor, SelectionCompressor(layout, torch.device("cpu"))
    compressor = create_compressor(codec, layout)
    return compressor, compressor


def _create_node(plan: Plan, index: int) -> TreeNode:
    aggregator, process_count = plan.aggregators[index], plan.processes_per_worker
    child_indexes = [child for child, member in enumerate(plan.aggregators) if member.parent == index]
    return TreeNode(
        [
            worker * process_count + local_rank
            for worker in aggregator.workers
            for local_rank in range(process_count)
        ],
        [get_role_rank(plan, child) for child in child_indexes],
        None if aggregator.parent is None else get_role_rank(plan, aggregator.parent),
        aggregator.memory // 2,
    )


def _validate_aggregators(plan: Plan) -> None:
    aggregators = plan.aggregators
    served_workers = sorted(worker for aggregator in aggregators for worker in aggregator.workers)
    if served_workers != list(range(len(plan.workers))) or not all(member.workers for member in aggregators):
        raise SyncError(
            "Each worker needs exactly one aggregator, and each aggregator at least one worker: "
            f"got {[member.workers for member in aggregators]} for {len(plan.workers)} workers."
        )
    parents = [aggregator.parent for aggregator in aggregators]
    reachable = [parents.index(None)] if None in parents else []
    for ancestor in reachable:
        reachable.extend(index for index, parent in enumerate(parents) if parent == ancestor)
    if len(reachable) != len(aggregators):
        raise SyncError(f"The aggregators' parents must form one tree, not {parents}.")
