"""The metadata, tags and message sizes that workers and roles share."""

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rackline.codecs import Layout, Parameter
from rackline.plan import Plan, Route
from rackline.plan.document import Document
from rackline.sync.bucket import Bucket
from rackline.sync.context import CommContext
from rackline.sync.executor import Exchange
from rackline.sync.transport import Transport, Work

MESSAGE_SECONDS = 0.00125
"""The target transfer time of a message on a NIC, within the size bounds below. At half of it, the CPU time
of a message can exceed its transfer time."""
MIN_MESSAGE_NUMEL, MAX_MESSAGE_NUMEL = 2**13, 2**18
MIN_COMPRESSED_NUMEL = 2**17
"""The minimum values in a compressed message. With fewer, the fixed cost of a codec call is significant."""
NO_MODEL = -1


class Tag(enum.IntEnum):
    """The kind of a message."""

    HEADER = 0
    PUSH = enum.auto()
    PULL = enum.auto()
    SCALES = enum.auto()


@dataclass(frozen=True)
class BucketMetadata(Document):
    """The metadata that a role needs to reduce a bucket.

    It is sent again only if the parameters or precisions change.
    """

    route: Route
    index: int
    is_last: bool
    dtype_name: str
    keys: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    precisions: tuple[int, ...]
    """The precision of each block of the layout."""
    chunk_numel: int
    timeout_seconds: float

    @classmethod
    def from_bucket(
        cls, bucket: Bucket, layout: Layout, route: Route, context: CommContext, chunk_numel: int
    ) -> "BucketMetadata":
        """Return the metadata of `bucket`, with the precisions of `layout`."""
        return cls(
            route,
            bucket.index,
            bucket.is_last,
            str(bucket.values.dtype).removeprefix("torch."),
            tuple(parameter.key for parameter in bucket.parameters),
            tuple(parameter.shape for parameter in bucket.parameters),
            tuple(block.precision for block in layout.blocks),
            chunk_numel,
            context.timeout.total_seconds(),
        )

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(map(Parameter, self.keys, self.shapes))

    @cached_property
    def layout(self) -> Layout:
        layout = Layout.from_parameters(self.parameters)
        keys = (block.key for block in layout.blocks)
        return layout.with_precisions(dict(zip(keys, self.precisions, strict=True)))


class BucketHeader(NamedTuple):
    """The header message of one bucket in one step. Its metadata is in the store, under `digest`."""

    model_id: int
    digest: int
    overflow_count: int
    """The number of the model's steps whose result held an Inf or NaN."""
    closed_model_id: int
    """The id of a model that sends no more headers, or `NO_MODEL`."""

    def to_tensor(self) -> Tensor:
        """Return the header as a message."""
        return torch.tensor(self, dtype=torch.int64, device="cpu")


class Channel(Transport):
    """One model's tags and byte counters, on the transport that all models of a process share."""

    def __init__(self, transport: Transport, model_id: int) -> None:
        super().__init__(transport.rank, transport.members)
        self._transport, self._first_tag = transport, (model_id + 1) * len(Tag)

    def gather(self, rows: Tensor, senders: Sequence[int], tag: Tag) -> list[Work]:
        """Post a receive from each of `senders` into its row of `rows`."""
        return [self.receive(row, sender, tag) for row, sender in zip(rows, senders, strict=True)]

    def broadcast(self, tensor: Tensor, receivers: Sequence[int], tag: Tag) -> list[Work]:
        """Post a send of `tensor` to each of `receivers`."""
        return [self.send(tensor, receiver, tag) for receiver in receivers]

    def check_peer(self, peer: int) -> None:
        self._transport.check_peer(peer)

    def abort(self) -> None:
        self._transport.abort()

    def _send(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self._transport.send(tensor, peer, self._first_tag + tag).handle

    def _receive(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self._transport.receive(tensor, peer, self._first_tag + tag).handle


def merge_exchanges(exchanges: Iterable[Exchange]) -> Exchange:
    """Return an exchange that advances all of `exchanges` by one round at a time."""
    for rounds in zip_longest(*exchanges, fillvalue=()):
        yield [work for works in rounds for work in works]


def split_range(numel: int, part_numel: int) -> list[tuple[int, int]]:
    """Return consecutive ranges of `part_numel` values. The last may be shorter; there is at least one."""
    return list(pairwise((0, *range(part_numel, numel, part_numel), numel)))


def get_aligned_boundaries(layout: Layout, max_numel: int) -> list[int]:
    """Return the inner boundaries of chunks of at most `max_numel` values, in a bucket's `layout`.

    They lie between parameters, or between the rows of a larger parameter. Each part of a cut matrix, and
    each cut row, would be quantized by its own torch calls, which doubles the CPU time of a small model.
    """
    boundaries, chunk_start = [], 0
    for offset, block in zip(layout.offsets, layout.blocks, strict=False):
        row_numel = math.prod(block.shape[1:])
        if row_numel > max_numel:
            row_numel = 1
        row_count = block.length // row_numel
        part_count = math.ceil(row_count / (max_numel // row_numel))
        for start, stop in split_range(block.length, math.ceil(row_count / part_count) * row_numel):
            if offset + stop - chunk_start > max_numel:
                chunk_start = offset + start
                boundaries.append(chunk_start)
    return boundaries


def get_transfer_numel(plan: Plan, seconds: float, max_numel: int) -> int:
    """Return the float32 values that the slowest known NIC sends in `seconds`, up to `max_numel`."""
    rates = [bandwidth / 32 for level in plan.levels[:1] for bandwidth in level.bandwidths.values()]
    return min([max_numel, *(int(rate * seconds) for rate in rates)])


def get_message_numel(plan: Plan) -> int:
    """Return the number of values in an uncompressed message.

    Small messages fill the pipeline sooner but cost more CPU.
    """
    return max(MIN_MESSAGE_NUMEL, get_transfer_numel(plan, MESSAGE_SECONDS, MAX_MESSAGE_NUMEL))
