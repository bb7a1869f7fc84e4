"""The parameter-server route: workers push an equal shard of each chunk to each server, and pull the sums.

Pulls overlap later pushes.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rackline.codecs import ErrorFeedback
from rackline.plan import Plan
from rackline.plan.codec_registry import CODECS, get_lowest_ratio_codec
from rackline.sync.backend import Backend
from rackline.sync.chunk import Chunk, ChunkShard, get_even_boundaries
from rackline.sync.executor import Exchange
from rackline.sync.offload.client import RoleClientStrategy
from rackline.sync.offload.protocol import (
    MIN_COMPRESSED_NUMEL,
    BucketHeader,
    BucketMetadata,
    Channel,
    Tag,
    get_message_numel,
    merge_exchanges,
    split_range,
)
from rackline.sync.offload.reply import get_reply_bytes, write_reply
from rackline.sync.offload.service import BucketService, ExitCallback
from rackline.sync.offload.summation import create_summation
from rackline.sync.strategy import ChunkExchange

MAX_IN_FLIGHT_CHUNKS = 8
"""The limit on chunks in flight. Idle link time is never recovered, so more only desynchronize the flows."""
MIN_PAYLOAD_BYTES = 2**17
"""The payload size below which a shard is doubled. With smaller ones, TCP BBR underestimates bandwidth."""
MAX_BUFFERED_NUMEL = 2**22
"""The maximum number of values that a server buffers for one chunk, summed over all ranks."""


def get_server_ranges(numel: int, server_count: int) -> list[tuple[int, int]]:
    """Return `server_count` nearly equal ranges of `numel` values, regardless of tensor boundaries."""
    return list(pairwise((0, *get_even_boundaries(numel, server_count), numel)))


class ParameterServerStrategy(RoleClientStrategy):
    """The worker's side of the parameter-server route."""

    max_in_flight_chunks = MAX_IN_FLIGHT_CHUNKS

    def __init__(self, plan: Plan, backend: Backend) -> None:
        super().__init__(plan, backend, "server", range(len(plan.servers)))
        self._codec = get_lowest_ratio_codec(plan.route.codecs)
        shard_numel = max(get_message_numel(plan), _get_min_shard_numel(self._codec))
        self.chunk_numel = min(shard_numel, MAX_BUFFERED_NUMEL // plan.world_size) * len(plan.servers)
        if self._codec == "none":
            # A chunk's pushes are written before the next chunk's are posted. Otherwise the first server to
            # post its receives would get all chunks in flight first, and delay the others' first sums.
            self.rounds_per_thread = 2

    def create_role_exchange(self, chunk: Chunk) -> ChunkExchange:
        ranges = get_server_ranges(chunk.layout.numel, len(self.role_ranks))
        shards = [chunk.get_shard(self._codec, *bounds) for bounds in ranges]
        shard_exchanges = [
            (shard, self._create_shard_exchange(shard, server_rank))
            for shard, server_rank in zip(shards, self.role_ranks, strict=True)
            if shard.raw_bytes
        ]
        # Starting at different servers spreads the first burst over their links.
        first = self.context.rank % len(shard_exchanges)
        shard_exchanges = shard_exchanges[first:] + shard_exchanges[:first]

        def run_exchange(values: Tensor) -> Exchange:
            yield from merge_exchanges(
                start(values[shard.start : shard.stop]) for shard, start in shard_exchanges
            )
            if shards[0].feedback and not values.sum(dtype=torch.float32).isfinite():
                self.overflow_count += 1

        return run_exchange

    def _create_shard_exchange(self, shard: ChunkShard, server_rank: int) -> ChunkExchange:
        if feedback := shard.feedback:
            return functools.partial(
                self.reduce_shard, server_rank, create_summation(feedback), feedback.compressor
            )
        return functools.partial(self._reduce_exact_shard, server_rank)

    def _reduce_exact_shard(self, server_rank: int, values: Tensor) -> Exchange:
        # The sum is sent only once the whole shard has arrived, so it can overwrite the shard.
        value_bytes = values.view(torch.uint8)
        pull = self.channel.receive(value_bytes, server_rank, Tag.PULL)
        yield [self.channel.send(value_bytes, server_rank, Tag.PUSH)]
        yield [pull]


class _BucketState(NamedTuple):
    identity: object
    """The key of the residuals, which are discarded when it changes: after a bucket rebuild or an
    overflow."""
    digest: int
    chunks: list[Chunk]
    """This server's shard of each of the workers' chunks."""


class ParameterServer(BucketService):
    """Sums the workers' shards, and compresses each sum once. The optimizer stays in the workers."""

    role = "server"
    max_in_flight_chunks = MAX_IN_FLIGHT_CHUNKS

    def __init__(self, plan: Plan, index: int, store: dist.Store, request_exit: ExitCallback) -> None:
        super().__init__(plan, index, store, request_exit)
        self.client_ranks = range(plan.world_size)
        self._buckets_by_model: dict[int, dict[int, _BucketState]] = {}

    def start_exchanges(
        self, header: BucketHeader, metadata: BucketMetadata, channel: Channel
    ) -> Sequence[Exchange]:
        codec, exchanges = get_lowest_ratio_codec(metadata.route.codecs), []
        for chunk in self._get_chunks(header, metadata):
            if feedback := chunk.get_shard(codec).feedback:
                exchanges.append(self._sum_compressed_chunk(channel, feedback))
            else:
                exchanges.append(self._sum_exact_chunk(channel, chunk))
        return exchanges

    def release_model(self, model_id: int) -> None:
        self._buckets_by_model.pop(model_id, None)

    def _get_chunks(self, header: BucketHeader, metadata: BucketMetadata) -> list[Chunk]:
        buckets = self._buckets_by_model.setdefault(header.model_id, {})
        identity = (metadata.parameters, metadata.dtype, header.overflow_count)
        state = buckets.get(metadata.index)
        if state is None or state.identity != identity:
            chunks = self._create_chunks(metadata)
        else:
            chunks = state.chunks
            if state.digest != header.digest:
                precisions = {block.key: block.precision for block in metadata.layout.blocks}
                for chunk in chunks:
                    chunk.set_precisions(precisions)
        buckets[metadata.index] = _BucketState(identity, header.digest, chunks)
        return chunks

    def _create_chunks(self, metadata: BucketMetadata) -> list[Chunk]:
        chunks = []
        for offset, end in split_range(metadata.layout.numel, metadata.chunk_numel):
            start, stop = get_server_ranges(end - offset, len(self.plan.servers))[self.index]
            if start < stop:
                layout = metadata.layout.slice(offset + start, offset + stop)
                chunks.append(Chunk(layout, metadata.dtype, torch.device("cpu")))
        return chunks

    def _sum_exact_chunk(self, channel: Channel, chunk: Chunk) -> Exchange:
        payloads = torch.empty(len(self.client_ranks), chunk.layout.numel, dtype=chunk.dtype)
        yield channel.gather(payloads, self.client_ranks, Tag.PUSH)
        yield channel.broadcast(payloads.sum(0), self.client_ranks, Tag.PULL)

    def _sum_compressed_chunk(self, channel: Channel, feedback: ErrorFeedback) -> Exchange:
        summation = create_summation(feedback)
        payloads = torch.empty(len(self.client_ranks), summation.payload_bytes, dtype=torch.uint8)
        total = yield from summation.gather(channel, self.client_ranks, payloads)
        reply = torch.empty(get_reply_bytes(feedback.compressor), dtype=torch.uint8)
        write_reply(feedback, total, reply)
        yield channel.broadcast(reply, self.client_ranks, Tag.PULL)


def _get_min_shard_numel(codec: str) -> int:
    if codec == "none":
        return 0
    payload_bytes = 4 * CODECS[codec].ratio * MIN_COMPRESSED_NUMEL
    return 2 * MIN_COMPRESSED_NUMEL if payload_bytes < MIN_PAYLOAD_BYTES else MIN_COMPRESSED_NUMEL
