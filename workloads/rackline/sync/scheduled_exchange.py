"""Executes a schedule on one chunk. The byte ranges are computed once and reused in every step."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from rackline.plan.schedule import Message, Round, Schedule
from rackline.sync.chunk import Chunk, ChunkShard
from rackline.sync.executor import Exchange
from rackline.sync.transport import Transport, Work

TAGS_PER_STREAM = 2**16


class _ReduceScatterRound(NamedTuple):
    transport: Transport
    tag: int
    sends: list[tuple[int, ChunkShard]]
    receives: dict[ChunkShard, list[int]]
    """The peers that send each shard, in the order of summation."""


class _ByteRange(NamedTuple):
    """Adjacent results, which are sent as one message."""

    peer: int
    byte_slice: slice
    raw_bytes: int


class _AllGatherRound(NamedTuple):
    transport: Transport
    tag: int
    sends: list[_ByteRange]
    receives: list[_ByteRange]


class _CompressedResult(NamedTuple):
    """A compressed sum, and its bytes in the buffer of all results."""

    shard: ChunkShard
    byte_slice: slice
    owner: int


class ScheduledExchange:
    """A callable that takes a chunk's values and returns the exchange that updates them in place."""

    def __init__(
        self, chunk: Chunk, schedule: Schedule, transports: Sequence[Transport], stream_index: int = 0
    ) -> None:
        """Bind a schedule to a chunk.

        Schedules with different rounds that are in flight together need different `stream_index`es.
        """
        self._chunk, self._transports = chunk, transports
        self._result_starts = [result.start for result in schedule.results]
        self._results = [] if schedule.result_codec == "none" else self._build_results(schedule)
        self._own_results = [result for result in self._results if result.owner == transports[0].rank]
        self._result_groups = [
            (shard, list(results)) for shard, results in groupby(self._results, lambda result: result.shard)
        ]
        tags = iter(range(stream_index * TAGS_PER_STREAM, (stream_index + 1) * TAGS_PER_STREAM))
        self._reduce_rounds = [
            self._bind_reduce_round(round_, next(tags)) for round_ in schedule.reduce_rounds
        ]
        self._gather_rounds = [
            self._bind_gather_round(round_, next(tags), is_compressed=bool(self._results))
            for round_ in schedule.gather_rounds
        ]
        self._copy_rounds = [
            self._bind_gather_round(round_, next(tags), is_compressed=False)
            for round_ in schedule.copy_rounds
        ]

    def __call__(self, values: Tensor) -> Exchange:
        # Exact results are received in place. None can arrive before this rank has sent its part of it.
        result_bytes = value_bytes = values.view(torch.uint8)
        if self._results:
            result_bytes = value_bytes.new_empty(self._results[-1].byte_slice.stop)

        # All receives are posted first, so that no message waits for a round trip on a busy link.
        posted_receives = [_post_reduce_receives(round_) for round_ in self._reduce_rounds]
        gather = _start_all_gather(self._gather_rounds, result_bytes)
        copy = _start_all_gather(self._copy_rounds, value_bytes)

        for (transport, tag, sends, _), (receives, buffers) in zip(
            self._reduce_rounds, posted_receives, strict=True
        ):
            yield receives + [
                transport.send(shard.compress(values), peer, tag, shard.raw_bytes) for peer, shard in sends
            ]
            for shard, payloads in buffers:
                shard.decompress_reduce(payloads, values)
        for result in self._own_results:
            result.shard.compress(values, result_bytes[result.byte_slice])
        yield from gather
        for shard, results in self._result_groups:
            payloads = result_bytes[results[0].byte_slice.start : results[-1].byte_slice.stop]
            if shard.raw_bytes:
                shard.decompress_reduce(payloads.view(len(results), -1), values, accumulate=False)
        yield from copy

    def _get_shard(self, codec: str, start: Fraction, stop: Fraction, stream: str) -> ChunkShard:
        chunk = self._chunk
        return chunk.get_shard(codec, chunk.get_offset(start), chunk.get_offset(stop), stream)

    def _build_results(self, schedule: Schedule) -> list[_CompressedResult]:
        codec = schedule.result_codec
        shards = [self._get_shard(codec, result.start, result.stop, "result") for result in schedule.results]
        offsets = list(accumulate((shard.payload_bytes for shard in shards), initial=0))
        return [
            _CompressedResult(shard, slice(*offsets[index : index + 2]), result.rank)
            for index, (result, shard) in enumerate(zip(schedule.results, shards, strict=True))
        ]

    def _bind_reduce_round(self, round_: Round, tag: int) -> _ReduceScatterRound:
        def list_shards(messages: Sequence[Message]) -> list[tuple[int, ChunkShard]]:
            shards = [
                (message.peer, self._get_shard(round_.tier.codec, message.start, message.stop, "reduce"))
                for message in messages
            ]
            return [(peer, shard) for peer, shard in shards if shard.raw_bytes]

        receives = defaultdict(list)
        for peer, shard in list_shards(round_.receives):
            receives[shard].append(peer)
        # Messages from one peer are matched in order, and a peer sends its ranges in ascending order.
        ordered = dict(sorted(receives.items(), key=lambda item: item[0].start))
        sends = list_shards(round_.sends)
        return _ReduceScatterRound(self._transports[round_.tier.transport_index], tag, sends, ordered)

    def _bind_gather_round(self, round_: Round, tag: int, is_compressed: bool) -> _AllGatherRound:
        return _AllGatherRound(
            self._transports[round_.tier.transport_index],
            tag,
            self._list_byte_ranges(round_.sends, is_compressed),
            self._list_byte_ranges(round_.receives, is_compressed),
        )

    def _list_byte_ranges(self, messages: Sequence[Message], is_compressed: bool) -> list[_ByteRange]:
        chunk, byte_ranges = self._chunk, []
        for peer, start, stop, origin in messages:
            first_byte, last_byte = (
                chunk.get_offset(bound) * chunk.dtype.itemsize for bound in (start, stop)
            )
            if first_byte == last_byte:
                continue
            byte_slice = slice(first_byte, last_byte)
            if is_compressed:
                first, last = (bisect_left(self._result_starts, bound) for bound in (start, stop))
                results = [result for result in self._results[first:last] if origin in (None, result.owner)]
                byte_slice = slice(results[0].byte_slice.start, results[-1].byte_slice.stop)
            byte_ranges.append(_ByteRange(peer, byte_slice, last_byte - first_byte))
        return byte_ranges


def _post_reduce_receives(round_: _ReduceScatterRound) -> tuple[list[Work], list[tuple[ChunkShard, Tensor]]]:
    works, buffers = [], []
    for shard, peers in round_.receives.items():
        payloads = shard.allocate_recv_buffer(len(peers))
        buffers.append((shard, payloads))
        works += [round_.transport.receive(payloads[row], peer, round_.tag) for row, peer in enumerate(peers)]
    return works, buffers


def _start_all_gather(rounds: Sequence[_AllGatherRound], buffer: Tensor) -> Exchange:
    """Post all receives now. The returned exchange posts each round's sends when it reaches that round."""
    posted_receives = [
        [transport.receive(buffer[byte_slice], peer, tag) for peer, byte_slice, _ in receives]
        for transport, tag, _, receives in rounds
    ]
    return (
        receives + [transport.send(buffer[byte_slice], peer, tag, raw) for peer, byte_slice, raw in sends]
        for (transport, tag, sends, _), receives in zip(rounds, posted_receives, strict=True)
    )
