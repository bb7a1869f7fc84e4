"""The reply of the switch's top-k mode: the indices and signs of a chunk's largest sums.

A sum is large relative to the mean magnitudes of its row and column. Unscaled, a few rows and parameters
would fill the selection, although Adam updates all of them at the same rate.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rackline.codecs import Block, Compressor, Layout
from rackline.codecs.base import FeedbackState, round_up
from rackline.codecs.segments import slice_ranges
from rackline.codecs.uniform import Int8Compressor

REPLY_BITS_PER_VALUE = 0.8
"""The budget for the indices, signs and scales that a worker receives. With the exact tensors and packet
headers, that is typically under 1/30 of the float32 bytes."""
MIN_DENSITY = 0.05
"""The fraction of the values that is selected even if the scales of a small matrix use up the budget."""
MIN_SCALED_ROW_NUMEL, MIN_SCALED_COLUMN_NUMEL = 32, 64
"""The shortest row and column with a scale of their own. Shorter ones would spend the budget on scales."""
PAGE_BITS = 3
"""An index is split as in Elias-Fano coding: these low bits, and a page number that is coded in unary."""
PAGE_NUMEL = 2**PAGE_BITS
BITS_PER_ENTRY = PAGE_BITS + 2
"""The low bits of the index and the sign, which fill half a byte, and one bit of the unary code."""
_SCALE_BITS = torch.finfo(torch.bfloat16).bits
_MIN_DIVISOR = torch.finfo(torch.float32).tiny


class _Matrix(NamedTuple):
    """A block as a matrix with a scale for each row. `column_scale_count` is 0 or `column_count`."""

    offset: int
    row_count: int
    column_count: int
    column_scale_count: int

    @classmethod
    def from_block(cls, offset: int, block: Block) -> "_Matrix":
        row_numel = math.prod(block.shape[1:])
        if row_numel < MIN_SCALED_ROW_NUMEL or block.start % row_numel or block.length % row_numel:
            return cls(offset, 1, block.length, 0)
        row_count = block.length // row_numel
        return cls(offset, row_count, row_numel, row_numel if row_count >= MIN_SCALED_COLUMN_NUMEL else 0)

    def get_view(self, values: Tensor) -> Tensor:
        return values.narrow(0, self.offset, self.row_count * self.column_count).view(self.row_count, -1)


class SelectionCompressor(Compressor):
    """Sends the `k` largest scaled values as `sign * row scale * column scale`, and exact blocks as float32.

    Zeros are never selected, so fewer than `k` values may be sent. It runs on a CPU, and ignores feedback:
    the workers keep the residual.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        inexact_indices = [index for index, block in enumerate(layout.blocks) if not block.is_exact]
        self._exact = Int8Compressor(layout, device, skipped_indices=set(inexact_indices))
        self._matrices = [
            _Matrix.from_block(layout.offsets[index], layout.blocks[index]) for index in inexact_indices
        ]
        self._scale_counts = [
            count for matrix in self._matrices for count in (matrix.row_count, matrix.column_scale_count)
        ]
        inexact_numel = sum(layout.blocks[index].length for index in inexact_indices)
        page_count = math.ceil(layout.numel / PAGE_NUMEL) if inexact_numel else 0
        # A worker also receives the agreed column scales of its upload.
        upload_segments = Int8Compressor(layout, device).format.segments
        scale_count = sum(self._scale_counts) + sum(segment.column_scale_count for segment in upload_segments)
        entry_bits = REPLY_BITS_PER_VALUE * inexact_numel - _SCALE_BITS * scale_count - page_count
        self.k = math.ceil(max(entry_bits / BITS_PER_ENTRY, MIN_DENSITY * inexact_numel))
        field_bytes = [
            self._exact.payload_bytes,
            torch.bfloat16.itemsize * sum(self._scale_counts),
            math.ceil(self.k / 2),
            math.ceil((self.k + page_count) / 8),
        ]
        self.payload_bytes = round_up(sum(field_bytes))
        self._field_bytes = [*field_bytes, self.payload_bytes - sum(field_bytes)]

    def _compress(self, values: Tensor, payload: Tensor, weight: float, state: FeedbackState | None) -> None:
        exact, scales, nibbles, unary_code, _ = payload.zero_().split_with_sizes(self._field_bytes)
        self._exact.compress(values, exact, weight=weight)
        if not self.k:
            return
        values = values.float() if weight == 1 else values.float() * weight
        scores, matrix_scales = values.abs(), self._split_scales(scales)
        for exact_scores in slice_ranges(scores, self._exact.format.exact_ranges):
            exact_scores.zero_()
        row_means = [
            _normalize_matrix(matrix.get_view(scores), column_scales)
            for matrix, _, column_scales in matrix_scales
        ]
        top_scores, top_indices = scores.topk(self.k, sorted=False)
        mask = torch.zeros_like(scores).index_copy_(0, top_indices, top_scores.gt(0).float())
        scores.mul_(mask)
        for (matrix, row_scales, _), means in zip(matrix_scales, row_means, strict=True):
            # The mean of the selected magnitudes minimizes the squared error. It also keeps an Inf or NaN.
            selected_counts = matrix.get_view(mask).sum(1).clamp_min_(1)
            row_scales.copy_(matrix.get_view(scores).sum(1).div_(selected_counts).mul_(means))
        indices = mask.nonzero().view(-1)
        _encode_entries(indices, values.index_select(0, indices) < 0, nibbles, unary_code)

    def _decompress_sum(self, payloads: Tensor, total: Tensor, accumulate: bool) -> None:
        for index, payload in enumerate(payloads):
            if accumulate or index > 0:
                total.add_(self._decode_payload(payload, torch.empty_like(total)))
            else:
                self._decode_payload(payload, total)

    def _decode_payload(self, payload: Tensor, values: Tensor) -> Tensor:
        exact, scales, nibbles, unary_code, _ = payload.split_with_sizes(self._field_bytes)
        indices, signs = _decode_entries(nibbles, unary_code)
        values.zero_().index_copy_(0, indices, signs.to(values.dtype))
        self._exact.decompress_reduce(exact.unsqueeze(0), values)
        for matrix, row_scales, column_scales in self._split_scales(scales):
            rows = matrix.get_view(values).mul_(row_scales.to(values.dtype).unsqueeze(1))
            if matrix.column_scale_count:
                rows.mul_(column_scales.to(values.dtype))
        return values

    def _split_scales(self, scales: Tensor) -> list[tuple[_Matrix, Tensor, Tensor]]:
        """Return each matrix with the bfloat16 views of its row scales and its column scales."""
        parts = scales.view(torch.bfloat16).split_with_sizes(self._scale_counts)
        return list(zip(self._matrices, parts[0::2], parts[1::2], strict=True))


def _normalize_matrix(magnitudes: Tensor, column_scales: Tensor) -> Tensor:
    """Divide `magnitudes` by its column means, then by its row means, and return the row means.

    The column means are written to `column_scales`. If that is empty, the columns are not scaled.
    """
    if len(column_scales):
        magnitudes.div_(column_scales.copy_(magnitudes.mean(0)).float().clamp_min_(_MIN_DIVISOR))
    row_means = magnitudes.mean(1).clamp_min_(_MIN_DIVISOR)
    magnitudes.div_(row_means.unsqueeze(1))
    return row_means


def _encode_entries(indices: Tensor, is_negative: Tensor, nibbles: Tensor, unary_code: Tensor) -> None:
    """Write the ascending `indices` and their signs to `nibbles` and to the zeroed `unary_code`."""
    entries = nibbles.new_zeros(2 * len(nibbles))
    entries[: len(indices)] = (indices & PAGE_NUMEL - 1).add_(is_negative, alpha=PAGE_NUMEL)
    low_entries, high_entries = entries.chunk(2)
    torch.bitwise_or(low_entries, high_entries << 4, out=nibbles)
    bit_offsets = (indices >> PAGE_BITS).add_(torch.arange(len(indices), device=indices.device))
    unary_code.index_add_(0, bit_offsets >> 3, (1 << (bit_offsets & 7)).byte())


def _decode_entries(nibbles: Tensor, unary_code: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices that `_encode_entries` wrote, and their signs as 1 or -1."""
    bit_masks = 1 << torch.arange(8, dtype=torch.uint8, device=unary_code.device)
    bit_offsets = (unary_code.unsqueeze(1) & bit_masks).view(-1).nonzero().view(-1)
    pages = bit_offsets.sub_(torch.arange(len(bit_offsets), device=bit_offsets.device))
    entries = torch.cat([nibbles & 15, nibbles >> 4])[: len(pages)]
    indices = pages.mul_(PAGE_NUMEL).add_(entries & PAGE_NUMEL - 1)
    return indices, (entries >> PAGE_BITS).float().mul_(-2).add_(1)
