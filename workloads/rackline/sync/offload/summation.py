"""The upload of a shard from the workers to a server or aggregator, and its summation there."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from rackline.codecs import Compressor, ErrorFeedback
from rackline.codecs.base import round_up
from rackline.codecs.eager import EagerQuantizer
from rackline.codecs.packing import LevelPlanes
from rackline.codecs.precision import MAX_PRECISION, QUANTIZERS
from rackline.codecs.scratch import get_scratch
from rackline.codecs.segments import Segment, slice_ranges
from rackline.codecs.uniform import UniformCompressor
from rackline.sync.executor import Exchange
from rackline.sync.offload.protocol import Channel, Tag
from rackline.sync.transport import Work

ACCUMULATOR_BITS = 30
"""The bits that a sum may use in an int32, which leaves headroom for rounding."""
_LEVEL_BITS = (MAX_PRECISION // 2).bit_length()
_MIN_ROW_SCALE = 2.0**-100
"""The minimum row scale, which keeps the unit of an all-zero row a normal float32."""


class Summation(ABC):
    """The sender and receiver sides of one shard's upload.

    A worker runs `push`, and its role runs `gather`.
    """

    payload_bytes: int

    def push(self, channel: Channel, role_rank: int, values: Tensor, raw_bytes: int) -> Exchange:
        """Send `values` to the role. `raw_bytes` is counted as their size without compression."""
        yield [channel.send(self.encode(values), role_rank, Tag.PUSH, raw_bytes)]

    def gather(
        self, channel: Channel, ranks: Sequence[int], payloads: Tensor
    ) -> Generator[Sequence[Work], None, Tensor]:
        """Receive the payloads of `ranks` into the rows of `payloads`, and return their sum."""
        yield channel.gather(payloads, ranks, Tag.PUSH)
        return self.sum_payloads(payloads)

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """Return the uint8 payload of `values`."""

    @abstractmethod
    def sum_payloads(self, payloads: Tensor) -> Tensor:
        """Return the float32 sum of the values in the rows of `payloads`."""


class FloatSummation(Summation):
    """Summation for any codec: the role decompresses each payload and adds floats."""

    def __init__(self, feedback: ErrorFeedback) -> None:
        self._feedback = feedback
        self.payload_bytes = feedback.compressor.payload_bytes

    def encode(self, values: Tensor) -> Tensor:
        return self._feedback.compress(values)

    def sum_payloads(self, payloads: Tensor) -> Tensor:
        compressor = self._feedback.compressor
        return compressor.decompress_reduce(payloads, torch.empty(compressor.layout.numel), accumulate=False)


class LevelSummation(Summation):
    """Integer summation for the quantizing codecs, whose values are `level * row scale * column scale`.

    The workers first agree on the mean of their column scales. The role then aligns each worker's row scale
    to a common exponent, and adds the levels times those integers. Agreeing on row scales too would double
    the error, because a row's magnitude varies between workers. Exact blocks are added as float32.
    """

    def __init__(self, compressor: UniformCompressor, feedback: ErrorFeedback | None = None) -> None:
        self._compressor, self._format, self._feedback = compressor, compressor.format, feedback
        self.payload_bytes = compressor.payload_bytes
        self._column_scale_count = sum(segment.column_scale_count for segment in self._format.segments)

    def push(self, channel: Channel, role_rank: int, values: Tensor, raw_bytes: int) -> Exchange:
        agreed_scales, works = torch.empty(self._column_scale_count, dtype=torch.bfloat16, device="cpu"), []
        if self._column_scale_count:
            works = [
                channel.receive(agreed_scales, role_rank, Tag.SCALES),
                channel.send(self.compute_column_scales(values), role_rank, Tag.SCALES, raw_bytes=0),
            ]
        yield works
        yield [channel.send(self.encode(values, agreed_scales), role_rank, Tag.PUSH, raw_bytes)]

    def gather(
        self, channel: Channel, ranks: Sequence[int], payloads: Tensor
    ) -> Generator[Sequence[Work], None, Tensor]:
        receives = channel.gather(payloads, ranks, Tag.PUSH)
        scale_ranks = ranks if self._column_scale_count else ()
        scales = torch.empty(len(scale_ranks), self._column_scale_count, dtype=torch.bfloat16)
        yield channel.gather(scales, scale_ranks, Tag.SCALES)
        yield channel.broadcast(scales.mean(0), scale_ranks, Tag.SCALES) + receives
        return self.sum_payloads(payloads)

    def compute_column_scales(self, values: Tensor) -> Tensor:
        """Return this worker's proposal for the column scales, as bfloat16."""
        return self._quantizer.compute_column_scales(values).bfloat16()

    def encode(self, values: Tensor, column_scales: Tensor | None = None) -> Tensor:
        """Return the payload of `values`. Payloads that are summed must have the same `column_scales`."""
        payload = torch.empty(self.payload_bytes, dtype=torch.uint8, device="cpu")
        state = self._feedback.begin_compression() if self._feedback else None
        if self.payload_bytes:
            self._quantizer.compress(values.detach(), payload, 1.0, state, column_scales)
        return payload

    def sum_payloads(self, payloads: Tensor) -> Tensor:
        payload_format, total = self._format, torch.empty(self._format.layout.numel)
        if not self.payload_bytes:
            return total
        field_bytes = [payload_format.exact_bytes, payload_format.scale_bytes, payload_format.word_bytes]
        exact, scales, words = payloads[:, : payload_format.used_bytes].split_with_sizes(field_bytes, dim=1)
        if payload_format.exact_ranges:
            targets = slice_ranges(total, payload_format.exact_ranges)
            torch._foreach_copy_(targets, exact.view(torch.float32).sum(0).split(list(map(len, targets))))
        if payload_format.segments:
            scale_fields = scales.view(torch.bfloat16).float().split(payload_format.scale_counts, dim=1)
            word_fields = words.view(torch.int16).split(payload_format.word_counts, dim=1)
            for segment, row_scales, column_scales, segment_words in zip(
                payload_format.segments, scale_fields[0::2], scale_fields[1::2], word_fields, strict=True
            ):
                _sum_segment(segment, row_scales, column_scales[0], segment_words, total)
        return total

    @cached_property
    def _quantizer(self) -> EagerQuantizer:
        return EagerQuantizer(self._format, self._compressor.device)


def create_summation(feedback: ErrorFeedback) -> Summation:
    """Return the summation for the current compressor of `feedback`, which a worker's `push` updates."""
    compressor: Compressor = feedback.compressor
    if isinstance(compressor, UniformCompressor):
        return LevelSummation(compressor, feedback)
    return FloatSummation(feedback)


def _sum_segment(
    segment: Segment, row_scales: Tensor, column_scales: Tensor, words: Tensor, total: Tensor
) -> None:
    """Write to `total` the sum of one segment. `row_scales` and `words` have a row for each worker."""
    multiplier_bits = ACCUMULATOR_BITS - _LEVEL_BITS - (len(words) - 1).bit_length()
    largest = row_scales.amax(0).clamp_min_(_MIN_ROW_SCALE)
    # Dividing by the mantissa leaves the power of two, and turns an Inf or NaN scale into NaN.
    units = (largest / torch.frexp(largest).mantissa).mul_(2.0**-multiplier_bits)
    multipliers = (row_scales / units).round_().int().unsqueeze(2)
    shape, base = (segment.row_count, segment.column_count), segment.quantizer.level_count
    numel = 2 * math.prod(shape) + segment.word_count * segment.quantizer.values_per_word
    scratch = get_scratch(total.device, numel, _SumScratch, shape, base)
    scratch.accumulator.zero_()
    for worker_words, worker_multipliers in zip(words, multipliers, strict=True):
        scratch.planes.unpack(worker_words)
        scratch.accumulator.addcmul_(scratch.integer_levels.copy_(scratch.matrix), worker_multipliers)
    sums = scratch.matrix.copy_(scratch.accumulator).mul_(units.unsqueeze(1))
    if segment.has_column_scales:
        sums.mul_(column_scales)
    offset = 0
    for target in slice_ranges(total, segment.ranges):
        target.copy_(sums.view(-1)[offset : offset + len(target)])
        offset += round_up(len(target), segment.column_count)


class _SumScratch:
    def __init__(self, buffer: Tensor, shape: tuple[int, int], base: int) -> None:
        integers, levels = buffer.tensor_split([2 * math.prod(shape)])
        self.accumulator, self.integer_levels = integers.view(torch.int32).view(2, *shape)
        self.planes = LevelPlanes(levels.view(QUANTIZERS[base].values_per_word, -1), base)
        self.matrix = levels[: math.prod(shape)].view(shape)
