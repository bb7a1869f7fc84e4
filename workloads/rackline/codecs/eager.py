"""Quantization with torch operators: the CPU path, and the reference and fallback for the fused kernels."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rackline.codecs.base import FeedbackState, round_up, zero_if_not_finite
from rackline.codecs.packing import LevelPlanes
from rackline.codecs.precision import QUANTIZERS
from rackline.codecs.scratch import get_scratch
from rackline.codecs.segments import (
    FEEDBACK_RATE,
    MAX_RESIDUAL,
    MIN_COLUMN_SCALE,
    MIN_FOLDED_ROW_SCALE,
    MIN_ROW_SCALE,
    PayloadFormat,
    Segment,
    slice_ranges,
)

MAX_BATCH_NUMEL = 2**19
"""The number of values up to which several payloads are decompressed together, to reduce torch calls."""


class EagerQuantizer:
    """Reads and writes payloads of one format. Its statistics have one entry for each row."""

    def __init__(self, payload_format: PayloadFormat, device: torch.device) -> None:
        self._format, self._device = payload_format, device
        self._segments = [_SegmentQuantizer(segment, device) for segment in payload_format.segments]
        self._row_counts = [segment.row_count for segment in payload_format.segments]
        self._exact_lengths = [length for _, length in payload_format.exact_ranges]
        self._field_bytes = [
            payload_format.exact_bytes,
            payload_format.scale_bytes,
            payload_format.word_bytes,
            payload_format.payload_bytes - payload_format.used_bytes,
        ]

    @cached_property
    def statistics_block_indices(self) -> Tensor:
        """The block that each entry of `FeedbackState.statistics` belongs to."""
        indices = [self._format.get_block_indices(segment) for segment in self._format.segments]
        return torch.cat(indices).to(self._device, non_blocking=True)

    def compute_column_scales(self, values: Tensor) -> Tensor:
        """Return the concatenated column scales that `compress` would select. There must be at least one."""
        matrices = (
            slice_ranges(values, segment.ranges)[0].view(segment.row_count, segment.column_count)
            for segment in self._format.segments
            if segment.has_column_scales
        )
        return torch.cat([_get_column_means(matrix.float().abs()) for matrix in matrices])

    def compress(
        self,
        values: Tensor,
        payload: Tensor,
        weight: float,
        state: FeedbackState | None,
        column_scales: Tensor | None = None,
    ) -> None:
        """Write the payload of `weight * values`, with `column_scales` if given, and update `state`."""
        exact, scales, words, padding = self._split_payload(payload)
        if self._exact_lengths:
            torch.mul(torch.cat(slice_ranges(values, self._format.exact_ranges)).float(), weight, out=exact)
        if not self._segments:
            return
        residual = state.residual if state else None
        statistics: Sequence[Tensor | None] = [None] * len(self._segments)
        if state and state.should_measure_error:
            if state.statistics is None:
                state.statistics = state.residual.new_zeros(sum(self._row_counts), 2)
            statistics = state.statistics.split_with_sizes(self._row_counts)
        given_scales: Sequence[Tensor | None] = [None] * len(self._segments)
        if column_scales is not None:
            given_scales = column_scales.split_with_sizes(self._format.scale_counts[1::2])
        fields = zip(self._segments, self._split_fields(scales, words), statistics, given_scales, strict=True)
        for segment, segment_fields, segment_statistics, segment_scales in fields:
            segment.compress(values, segment_fields, weight, residual, segment_statistics, segment_scales)
        padding.zero_()
        if residual is not None:
            zero_if_not_finite([residual], scales.amax())

    def decompress_sum(self, payloads: Tensor, total: Tensor, accumulate: bool) -> None:
        """Sum the rows of `payloads` into `total`, a float32 or float64 tensor. `accumulate` adds to it."""
        exact, scales, words, _ = self._split_payload(payloads)
        if self._exact_lengths:
            targets = slice_ranges(total, self._format.exact_ranges)
            for index, row in enumerate(exact.unbind()):
                store = torch._foreach_add_ if accumulate or index > 0 else torch._foreach_copy_
                store(targets, row.split_with_sizes(self._exact_lengths))
        if self._segments:
            fields = self._split_fields(scales.float(), words)
            for segment, segment_fields in zip(self._segments, fields, strict=True):
                segment.decompress_sum(segment_fields, total, accumulate)

    def _split_payload(self, payload: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        exact, scales, words, padding = payload.split_with_sizes(self._field_bytes, -1)
        return exact.view(torch.float32), scales.view(torch.bfloat16), words.view(torch.int16), padding

    def _split_fields(self, scales: Tensor, words: Tensor) -> Iterator["_SegmentFields"]:
        parts = scales.split_with_sizes(self._format.scale_counts, -1)
        return map(
            _SegmentFields, parts[0::2], parts[1::2], words.split_with_sizes(self._format.word_counts, -1)
        )


def _get_column_means(magnitudes: Tensor) -> Tensor:
    return magnitudes.sum(0).mul_(1 / len(magnitudes)).clamp_min_(MIN_COLUMN_SCALE)


class _SegmentFields(NamedTuple):
    row_scales: Tensor
    column_scales: Tensor
    words: Tensor


class _LevelScratch:
    """Scratch for the levels of one segment: a matrix for each payload, padded with rows to whole planes."""

    def __init__(
        self, buffer: Tensor, batch_shape: tuple[int, ...], shape: tuple[int, int], base: int
    ) -> None:
        row_count, column_count = shape
        self.planes = LevelPlanes(buffer.view(*batch_shape, QUANTIZERS[base].values_per_word, -1), base)
        self.matrix, padding = buffer.view(*batch_shape, -1, column_count).tensor_split([row_count], -2)
        self.padding = padding if padding.numel() else None
        self.payload_matrices = self.matrix.unbind() if batch_shape else ()


class _CompressionScratch:
    MATRIX_COUNT = 5

    def __init__(self, buffer: Tensor, shape: tuple[int, int], base: int) -> None:
        matrices, levels = buffer.tensor_split([self.MATRIX_COUNT * math.prod(shape)])
        self.levels = _LevelScratch(levels, (), shape, base)
        self.inputs, self.scales, self.feedback, self.values, self.residuals = matrices.view(-1, *shape)


class _SegmentQuantizer:
    def __init__(self, segment: Segment, device: torch.device) -> None:
        self._segment, self._quantizer, self._device = segment, segment.quantizer, device
        self._shape = (segment.row_count, segment.column_count)
        self._padded_numel = segment.word_count * self._quantizer.values_per_word
        self._is_matrix = len(segment.ranges) == 1 and segment.ranges[0].length == math.prod(self._shape)
        self._range_and_padding_lengths = [
            part
            for _, length in segment.ranges
            for part in (length, round_up(length, segment.column_count) - length)
        ]
        _, row_lengths = segment.get_rows()
        peak_per_sum = self._quantizer.spacing_per_mean * self._quantizer.max_magnitude / row_lengths
        self._peak_per_sum = peak_per_sum.float().unsqueeze(1).to(device)

    def compress(
        self,
        values: Tensor,
        fields: _SegmentFields,
        weight: float,
        residual: Tensor | None,
        statistics: Tensor | None,
        given_scales: Tensor | None,
    ) -> None:
        numel = _CompressionScratch.MATRIX_COUNT * math.prod(self._shape) + self._padded_numel
        scratch = get_scratch(
            self._device, numel, _CompressionScratch, self._shape, self._quantizer.level_count
        )
        matrix = self._gather_segment(values, scratch.values)
        # The scales later overwrite the magnitudes, since each further buffer costs cache misses.
        magnitudes = torch.abs(matrix, out=scratch.scales)
        scales, column_scales = self._write_scales(magnitudes, fields, weight, given_scales)
        if residual is None:
            if column_scales is not None:
                scales = torch.mul(scales, column_scales, out=magnitudes)
            inputs = torch.div(matrix, scales, out=scratch.inputs)
            self._round_to_levels(inputs if weight == 1 else inputs.mul_(weight), scratch.levels)
            scratch.levels.planes.pack(fields.words)
            return

        # A value that is exactly zero is sent as zero and keeps its residual. A CPU can check for one.
        may_have_zeros = not magnitudes.is_cpu or magnitudes.view(torch.int32).amin().item() <= 0
        is_nonzero = torch.sign(magnitudes, out=scratch.inputs) if may_have_zeros else None
        # Dividing the scales by the rate makes `feedback` the part of the residual that this step adds.
        scales.mul_(1 / FEEDBACK_RATE)
        if column_scales is not None:
            scales = torch.mul(scales, column_scales, out=magnitudes)
        residuals, limit = self._gather_segment(residual, scratch.residuals), MAX_RESIDUAL * FEEDBACK_RATE
        if is_nonzero is None:  # The whole residual is replaced, so it can be updated in place.
            feedback = residuals.div_(scales).clamp_(-limit, limit)
        else:
            feedback = torch.div(residuals, scales, out=scratch.feedback).clamp_(-limit, limit)
            feedback.mul_(is_nonzero)
            residuals.addcmul_(residuals, is_nonzero, value=-1)
        inputs = torch.addcdiv(feedback, matrix, scales, value=weight / FEEDBACK_RATE, out=scratch.inputs)
        errors = inputs.sub_(self._round_to_levels(inputs, scratch.levels))
        scratch.levels.planes.pack(fields.words)
        feedback.lerp_(errors, FEEDBACK_RATE)
        if is_nonzero is None:
            feedback.mul_(scales)
        else:
            residuals.addcmul_(feedback, scales)
        if not self._is_matrix:
            torch._foreach_copy_(slice_ranges(residual, self._segment.ranges), self._split_ranges(residuals))
        if statistics is not None:
            error_norms = torch.linalg.vector_norm(errors.mul_(scales), dim=1).mul_(FEEDBACK_RATE)
            input_norms = torch.linalg.vector_norm(matrix, dim=1).mul_(weight)
            statistics.add_(torch.stack([error_norms, input_norms], dim=1).square_())

    def decompress_sum(self, fields: _SegmentFields, total: Tensor, accumulate: bool) -> None:
        """Sum the values of `fields` into `total`, overwriting it unless `accumulate`.

        A level times two bfloat16 scales is exact in float32, so every processor gives the same bits.
        """
        payload_count, batch_size = fields.words.shape[0], max(MAX_BATCH_NUMEL // self._padded_numel, 1)
        if payload_count > batch_size:
            batches = zip(*(field.split(batch_size) for field in fields), strict=True)
            for index, batch in enumerate(batches):
                self.decompress_sum(_SegmentFields(*batch), total, accumulate or index > 0)
            return
        numel, base = payload_count * self._padded_numel, self._quantizer.level_count
        levels = get_scratch(self._device, numel, _LevelScratch, (payload_count,), self._shape, base)
        levels.planes.unpack(fields.words)
        levels.matrix.mul_(fields.row_scales.unsqueeze(-1))
        matrices = levels.payload_matrices
        targets = slice_ranges(total, self._segment.ranges)
        if not self._segment.has_column_scales:
            for index, matrix in enumerate(matrices):
                store = torch._foreach_add_ if accumulate or index > 0 else torch._foreach_copy_
                store(targets, self._split_ranges(matrix))
            return
        target = targets[0].view(self._shape)
        for index, (matrix, column_scales) in enumerate(
            zip(matrices, fields.column_scales.unbind(), strict=True)
        ):
            if accumulate or index > 0:
                target.addcmul_(matrix, column_scales)
            else:
                torch.mul(matrix, column_scales, out=target)

    def _write_scales(
        self, magnitudes: Tensor, fields: _SegmentFields, weight: float, given_scales: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the rounded scales as float32. `magnitudes` is divided by the column scales."""
        column_scales, min_row_scale = None, MIN_FOLDED_ROW_SCALE
        if self._segment.has_column_scales:
            means = _get_column_means(magnitudes) if given_scales is None else given_scales
            column_scales, min_row_scale = fields.column_scales.copy_(means).float(), MIN_ROW_SCALE
            magnitudes.div_(column_scales)
        # Magnitudes are ordered as their bits are, with NaN last, and integers compare faster.
        peaks = magnitudes.view(torch.int32).amax(1, keepdim=True).view(torch.float32)
        if self._quantizer.spacing_per_mean:
            peaks = torch.maximum(peaks, magnitudes.sum(1, keepdim=True).mul_(self._peak_per_sum))
        peaks.mul_(abs(weight) * self._quantizer.gain / self._quantizer.max_magnitude)
        return fields.row_scales.unsqueeze(1).copy_(peaks.clamp_min_(min_row_scale)).float(), column_scales

    def _round_to_levels(self, inputs: Tensor, levels: _LevelScratch) -> Tensor:
        """Write and return the levels of `inputs`, which are in units of the scales."""
        if levels.padding is not None:
            levels.padding.zero_()
        if self._quantizer.gain != 1:
            inputs = torch.mul(inputs, self._quantizer.gain, out=levels.matrix)
        max_level = self._quantizer.max_level
        return torch.round(inputs, out=levels.matrix).clamp_(-max_level, max_level)

    def _gather_segment(self, flat: Tensor, scratch: Tensor) -> Tensor:
        """Return the segment's part of `flat` as a float32 matrix: a view if possible, or else `scratch`."""
        sources = slice_ranges(flat, self._segment.ranges)
        if not self._is_matrix:
            torch._foreach_copy_(self._split_ranges(scratch.zero_()), sources)
            return scratch
        matrix = sources[0].view(self._shape)
        return matrix if matrix.dtype == torch.float32 else scratch.copy_(matrix)

    def _split_ranges(self, matrix: Tensor) -> tuple[Tensor, ...]:
        return matrix.view(-1).split_with_sizes(self._range_and_padding_lengths)[::2]
