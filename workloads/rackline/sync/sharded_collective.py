"""Sets up the chunks of a reduce-scatter or an all-gather, which have one shard for each rank."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from rackline.codecs import Block, Layout
from rackline.plan import Plan, Route
from rackline.plan.sharded_schedule import build_sharded_schedules
from rackline.plan.tiers import build_level_tiers
from rackline.sync.backend import Backend
from rackline.sync.chunk import Chunk, get_even_boundaries
from rackline.sync.chunked_collective import ChunkedCollective
from rackline.sync.executor import Exchange
from rackline.sync.hierarchical import get_chunk_numel
from rackline.sync.residuals import DeferredResiduals
from rackline.sync.scheduled_exchange import ScheduledExchange
from rackline.sync.strategy import ChunkExchange

Shards = Sequence[int] | Sequence[Layout]
"""Each rank's shard: its number of values, or its layout, which lets a codec treat each tensor separately."""


class ShardedCollective(ChunkedCollective):
    """A collective with one shard for each rank.

    Each chunk holds a slice of every shard, so that all links are used concurrently, and is a temporary copy,
    so that the input is not modified.
    """

    keeps_residuals = True

    def __init__(
        self,
        shards: Sequence[Layout],
        precisions: Mapping[int, int],
        like: Tensor,
        rank: int,
        owners: Sequence[int],
        chunk_numel: int,
        create_exchange: Callable[[Chunk], ChunkExchange],
        deferred: DeferredResiduals,
    ) -> None:
        """Create the chunks.

        `like` gives the dtype and device, and `owners` the order of the shards within a chunk.
        """
        self.shards, self.dtype = shards, like.dtype
        self._own_index = owners.index(rank)
        shard_starts = list(accumulate((shard.numel for shard in shards), initial=0))
        chunk_count = max(1, round(shard_starts[-1] / chunk_numel))
        boundaries = [(0, *get_even_boundaries(shard.numel, chunk_count), shard.numel) for shard in shards]
        self._own_slices = [slice(*bounds) for bounds in pairwise(boundaries[rank])]
        """For each chunk, its range of this rank's shard."""
        self._full_slices: list[list[slice]] = []
        """For each chunk, its ranges of the concatenated shards."""
        chunks = []
        for index in range(chunk_count):
            ranges = [(owner, *boundaries[owner][index : index + 2]) for owner in owners]
            layouts = [shards[owner].slice(start, stop) for owner, start, stop in ranges]
            layout = Layout(tuple(block for part in layouts for block in part.blocks))
            offsets = list(accumulate((part.numel for part in layouts), initial=0))
            chunks.append(
                Chunk(
                    layout.with_precisions(precisions),
                    like.dtype,
                    like.device,
                    shard_offsets=offsets,
                    keeps_residuals=self.keeps_residuals,
                )
            )
            self._full_slices.append(
                [
                    slice(shard_starts[owner] + start, shard_starts[owner] + stop)
                    for owner, start, stop in ranges
                ]
            )
        super().__init__(chunks, create_exchange, deferred)

    def _split_chunk(self, index: int, values: Tensor) -> list[Tensor]:
        return list(values.split_with_sizes([part.stop - part.start for part in self._full_slices[index]]))


class ReduceScatterCollective(ShardedCollective):
    """Reads all shards, and writes this rank's."""

    def _read_chunk(self, index: int, source: Tensor) -> Tensor:
        return torch.cat([source[part] for part in self._full_slices[index]])

    def _write_chunk(self, index: int, values: Tensor, destination: Tensor) -> None:
        destination[self._own_slices[index]].copy_(self._split_chunk(index, values)[self._own_index])


class AllGatherCollective(ShardedCollective):
    """Reads this rank's shard, and writes all."""

    keeps_residuals = False

    def _read_chunk(self, index: int, source: Tensor) -> Tensor:
        values = source.new_empty(self.chunks[index].layout.numel)
        self._split_chunk(index, values)[self._own_index].copy_(source[self._own_slices[index]])
        return values

    def _write_chunk(self, index: int, values: Tensor, destination: Tensor) -> None:
        views = [destination[part] for part in self._full_slices[index]]
        torch._foreach_copy_(views, self._split_chunk(index, values))


class DirectAllGatherCollective(AllGatherCollective):
    """An exact all-gather of one chunk, with its shards in rank order. It receives into the destination."""

    def start_exchanges(
        self, source: Tensor, destination: Tensor, weight: float, wait_for_source: Callable[[], None] | None
    ) -> list[Exchange]:
        def run_chunk() -> Exchange:
            if wait_for_source:
                wait_for_source()
            with torch.inference_mode():
                self._split_chunk(0, destination)[self._own_index].copy_(source)
            yield from self._exchanges[0](destination)

        return [run_chunk()]


ShardedKind = type[ReduceScatterCollective] | type[AllGatherCollective]
_STREAM_INDEXES = {ReduceScatterCollective: 256, AllGatherCollective: 257}


def create_sharded_collective(
    kind: ShardedKind,
    plan: Plan,
    backend: Backend,
    layouts: Sequence[Layout],
    like: Tensor,
    *,
    compress: bool,
    precisions: Mapping[int, int],
    deferred: DeferredResiduals,
) -> ShardedCollective:
    """Return a collective over the hierarchy of `plan`, exact or, with `compress`, in its route's codecs."""
    level_count, rank = len(plan.levels), backend.context.rank
    codecs = plan.route.codecs if compress else ("none",) * level_count
    plan = plan.with_route(replace(Route.exact("hierarchical", level_count), codecs=codecs))
    schedules = build_sharded_schedules(build_level_tiers(plan), rank)
    create_exchange = functools.partial(
        ScheduledExchange,
        schedule=schedules.reduce_scatter if kind is ReduceScatterCollective else schedules.all_gather,
        transports=[backend.connect()],
        stream_index=_STREAM_INDEXES[kind],
    )
    chunk_numel = get_chunk_numel(plan, backend)
    # A single exact round has no stages that chunks could overlap, so it needs no copies.
    is_direct = len(schedules.all_gather.gather_rounds) == 1 and set(codecs) == {"none"}
    if kind is AllGatherCollective and is_direct and schedules.owners == sorted(schedules.owners):
        kind, chunk_numel = DirectAllGatherCollective, sys.maxsize
    return kind(layouts, precisions, like, rank, schedules.owners, chunk_numel, create_exchange, deferred)


def resolve_shards(
    shards: Shards | None, full: Tensor, local_shard: Tensor, rank: int, world_size: int
) -> Sequence[Layout]:
    """Return the layout of each shard. Raises ValueError if `full` or `local_shard` does not match them."""
    shards = [local_shard.numel()] * world_size if shards is None else shards
    numels = [shard if isinstance(shard, int) else shard.numel for shard in shards]
    if len(numels) != world_size or full.shape != (sum(numels),) or local_shard.shape != (numels[rank],):
        raise ValueError(
            f"rank {rank} of {world_size} with shard sizes {numels} cannot use tensors of shapes "
            f"{tuple(full.shape)} and {tuple(local_shard.shape)}: "
            "they must be flat, and hold all shards and this rank's shard"
        )
    if full.dtype != local_shard.dtype:
        raise ValueError(f"input and output must have one dtype, not {full.dtype} and {local_shard.dtype}")
    full_layout = Layout((Block(0, (len(full),), 0, len(full)),))
    return [
        shard if isinstance(shard, Layout) else full_layout.slice(*bounds)
        for shard, bounds in zip(shards, pairwise(accumulate(numels, initial=0)), strict=True)
    ]
