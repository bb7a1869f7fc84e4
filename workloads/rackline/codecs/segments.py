"""The payload format of the quantizing codecs, which the eager and the fused paths share.

A segment is a matrix of values with one quantizer, a bfloat16 scale for each row and, if it is a range of
rows of one parameter, a scale for each column. All other values (vectors, small or thin parameters, and
rows that a chunk boundary cuts) are folded into rows of `FOLDED_COLUMN_COUNT`.

A payload holds the exact values as float32, then the scales of each segment (rows first), then the
int16 words of each segment, then padding.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rackline.codecs.base import round_up
from rackline.codecs.layout import (
    MIN_MATRIX_COLUMNS,
    MIN_MATRIX_NUMEL,
    MIN_MATRIX_ROWS,
    MIN_UNSHARED_NUMEL,
    Block,
    Layout,
)
from rackline.codecs.precision import QUANTIZERS, Quantizer

SEGMENT_NUMEL = 2**18
"""The number of values in a segment, chosen so that it stays in the CPU cache through all passes."""
MIN_SPLIT_ROWS = 128
"""A wide matrix is split into segments of at least this many rows, to amortize the column scales."""
FOLDED_COLUMN_COUNT = 128
MIN_FOLDED_NUMEL = 33
"""The shortest quantized range. A shorter one is sent as float32, which is smaller than one padded row at 8
bits."""

FEEDBACK_RATE = 0.25
"""The fraction of the residual that each step feeds back. A rate of 1 doubles the error variance."""
MAX_RESIDUAL = 4.0
"""The residual bound, in scales of the current input. Any excess is from an earlier outlier, and is
discarded."""
MIN_COLUMN_SCALE = 1e-24
MIN_ROW_SCALE = 1e-13
MIN_FOLDED_ROW_SCALE = MIN_COLUMN_SCALE * MIN_ROW_SCALE
"""The minimums keep divisions finite, and products of scales above the slow subnormal range."""


class Range(NamedTuple):
    """A range of `length` values from `offset` in the chunk."""

    offset: int
    length: int


@dataclass(frozen=True)
class Segment:
    quantizer: Quantizer
    ranges: Sequence[Range]
    """Each starts a new row, and its last row is padded with zeros."""
    row_count: int
    column_count: int
    has_column_scales: bool

    @property
    def plane_row_count(self) -> int:
        """The number of word rows.

        Row i is digit `i // plane_row_count` of word row `i % plane_row_count`.
        """
        return math.ceil(self.row_count / self.quantizer.values_per_word)

    @property
    def word_count(self) -> int:
        return self.plane_row_count * self.column_count

    @property
    def column_scale_count(self) -> int:
        return self.column_count if self.has_column_scales else 0

    def get_rows(self) -> tuple[Tensor, Tensor]:
        """Return each row's offset in the chunk and its number of values, as int64 CPU tensors."""
        offsets, lengths = [], []
        for offset, length in self.ranges:
            starts = torch.arange(0, length, self.column_count, device="cpu")
            offsets.append(offset + starts)
            lengths.append((length - starts).clamp_max_(self.column_count))
        return torch.cat(offsets), torch.cat(lengths)


class PayloadFormat:
    """The segments and field sizes for the blocks of `layout` whose indices are keys of `precisions`."""

    def __init__(self, layout: Layout, precisions: Mapping[int, int]) -> None:
        self.layout = layout
        self.segments: list[Segment] = []
        exact_ranges = []
        folded_ranges: dict[int, list[Range]] = {}
        for index, precision in precisions.items():
            block, offset = layout.blocks[index], layout.offsets[index]
            if block.is_exact:
                exact_ranges.append(Range(offset, block.length))
                continue
            if precision not in QUANTIZERS:
                raise ValueError(
                    f"parameter {block.key} has precision {precision}: choose one of {list(QUANTIZERS)}"
                )
            segments, remainders = _split_block(block, offset, QUANTIZERS[precision])
            self.segments += segments
            folded_ranges.setdefault(precision, []).extend(remainders)
        for precision, ranges in folded_ranges.items():
            merged = merge_ranges(ranges, MIN_UNSHARED_NUMEL)
            exact_ranges += [part for part in merged if part.length < MIN_FOLDED_NUMEL]
            long_ranges = [part for part in merged if part.length >= MIN_FOLDED_NUMEL]
            self.segments += _fold_ranges(long_ranges, QUANTIZERS[precision])
        self.exact_ranges = merge_ranges(sorted(exact_ranges))

        self.scale_counts = [
            count for segment in self.segments for count in (segment.row_count, segment.column_scale_count)
        ]
        self.word_counts = [segment.word_count for segment in self.segments]
        self.exact_bytes = torch.float32.itemsize * sum(length for _, length in self.exact_ranges)
        self.scale_bytes = torch.bfloat16.itemsize * sum(self.scale_counts)
        self.word_bytes = torch.int16.itemsize * sum(self.word_counts)
        self.used_bytes = self.exact_bytes + self.scale_bytes + self.word_bytes
        self.payload_bytes = round_up(self.used_bytes)

    def get_block_indices(self, segment: Segment) -> Tensor:
        """Return the index of the block that holds the first value of each row of `segment`."""
        boundaries = torch.tensor(self.layout.offsets[1:], device="cpu")
        return torch.bucketize(segment.get_rows()[0], boundaries, right=True)


def merge_ranges(ranges: Iterable[Range], length_limit: float = math.inf) -> list[Range]:
    """Return `ranges` with adjacent ones merged, except those of `length_limit` values or more."""
    merged: list[Range] = []
    can_extend = False
    for offset, length in ranges:
        is_short = length < length_limit
        if can_extend and is_short and merged[-1].offset + merged[-1].length == offset:
            merged[-1] = Range(merged[-1].offset, merged[-1].length + length)
        else:
            merged.append(Range(offset, length))
        can_extend = is_short
    return merged


def slice_ranges(values: Tensor, ranges: Iterable[Range]) -> list[Tensor]:
    """Return a view of `values` for each range."""
    return [values[offset : offset + length] for offset, length in ranges]


def _split_block(block: Block, offset: int, quantizer: Quantizer) -> tuple[list[Segment], list[Range]]:
    """Return the segments of the block's whole rows, and the ranges that must be folded."""
    column_count = math.prod(block.shape[1:])
    head_length = -block.start % column_count
    row_count, tail_length = divmod(block.length - head_length, column_count)
    if column_count < MIN_MATRIX_COLUMNS or row_count < MIN_MATRIX_ROWS or block.length < MIN_MATRIX_NUMEL:
        return [], [Range(offset, block.length)]
    segment_count = max(min(round(block.length / SEGMENT_NUMEL), row_count // MIN_SPLIT_ROWS), 1)
    rows_per_segment = round_up(math.ceil(row_count / segment_count), quantizer.values_per_word)
    segments = []
    for first_row in range(0, row_count, rows_per_segment):
        segment_rows = min(rows_per_segment, row_count - first_row)
        values = Range(offset + head_length + first_row * column_count, segment_rows * column_count)
        segments.append(Segment(quantizer, [values], segment_rows, column_count, has_column_scales=True))
    head, tail = Range(offset, head_length), Range(offset + block.length - tail_length, tail_length)
    return segments, [remainder for remainder in (head, tail) if remainder.length]


def _fold_ranges(ranges: Iterable[Range], quantizer: Quantizer) -> Iterator[Segment]:
    max_row_count = round_up(SEGMENT_NUMEL // FOLDED_COLUMN_COUNT, quantizer.values_per_word)
    pending: list[Range] = []
    row_count = 0
    for offset, length in ranges:
        while length:
            range_length = min(length, (max_row_count - row_count) * FOLDED_COLUMN_COUNT)
            pending.append(Range(offset, range_length))
            row_count += math.ceil(range_length / FOLDED_COLUMN_COUNT)
            offset, length = offset + range_length, length - range_length
            if row_count == max_row_count:
                yield Segment(quantizer, pending, row_count, FOLDED_COLUMN_COUNT, has_column_scales=False)
                pending, row_count = [], 0
    if pending:
        yield Segment(quantizer, pending, row_count, FOLDED_COLUMN_COUNT, has_column_scales=False)
