"""Quantization with the Triton kernels: at most 3 launches to compress, and 1 to decompress and reduce.

Importing this module needs Triton.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from rackline.codecs import kernels
from rackline.codecs.base import FeedbackState
from rackline.codecs.segments import MIN_FOLDED_ROW_SCALE, MIN_ROW_SCALE, PayloadFormat, Segment

PAYLOAD_UNIT_BYTES = torch.int16.itemsize
LAUNCH_OPTIONS = {"enable_fp_fusion": True}
"""The kernel launch options. Triton warns if fusion is unset. Decompression multiplies exactly, so fusion
cannot change its result."""


class FusedQuantizer:
    """Reads and writes payloads of one format. Its statistics have one entry for each row of each tile."""

    def __init__(self, payload_format: PayloadFormat, device: torch.device) -> None:
        self._format, self._device = payload_format, device
        segments = payload_format.segments
        self._statistics_count = sum(segment.row_count * _count_tile_columns(segment) for segment in segments)
        has_padding = payload_format.used_bytes < payload_format.payload_bytes
        self._padding_index = payload_format.used_bytes // PAYLOAD_UNIT_BYTES if has_padding else -1

        column_tiles, row_tiles, word_tiles = [], [], [_build_exact_tiles(payload_format)]
        for index, segment in enumerate(segments):
            columns = range(0, segment.column_scale_count, kernels.COLUMN_SCALE_TILE_COLUMNS.value)
            column_tiles.append(_build_tiles(index, range(1), columns))
            rows = range(0, segment.row_count, kernels.ROW_SCALE_TILE_ROWS.value)
            row_tiles.append(_build_tiles(index, rows, range(1)))
            rows = range(0, segment.plane_row_count, kernels.WORD_TILE_ROWS.value)
            columns = range(0, segment.column_count, kernels.WORD_TILE_COLUMNS.value)
            word_tiles.append(_build_tiles(index, rows, columns))
        self._column_tiles = self._upload_table(column_tiles)
        self._row_tiles = self._upload_table(row_tiles)
        self._word_tiles = self._upload_table(word_tiles)
        self._tables = (
            self._upload_table(_build_segment_records(payload_format)),
            self._upload_table([torch.stack(segment.get_rows(), dim=1) for segment in segments]),
        )
        self._device_index = self._word_tiles.get_device()

    @cached_property
    def statistics_block_indices(self) -> Tensor:
        """The block that each entry of `FeedbackState.statistics` belongs to."""
        indices = [
            self._format.get_block_indices(segment).int().repeat(_count_tile_columns(segment))
            for segment in self._format.segments
        ]
        return torch.cat(indices).to(self._device, non_blocking=True)

    def compress(self, values: Tensor, payload: Tensor, weight: float, state: FeedbackState | None) -> None:
        """Write the payload of `weight * values`, and update `state`."""
        statistics = None
        if state and state.should_measure_error and self._statistics_count:
            if state.statistics is None:
                state.statistics = state.residual.new_zeros(self._statistics_count, 2)
            statistics = state.statistics
        arguments = (*self._tables, values, payload)
        with torch.cuda.device(self._device_index):
            if tile_count := self._column_tiles.shape[0]:
                kernels.write_column_scales[tile_count,](self._column_tiles, *arguments, **LAUNCH_OPTIONS)
            if tile_count := self._row_tiles.shape[0]:
                kernels.write_row_scales[tile_count,](
                    self._row_tiles, *arguments, float(weight), **LAUNCH_OPTIONS
                )
            kernels.quantize[self._word_tiles.shape[0],](
                self._word_tiles,
                *arguments,
                float(weight),
                self._padding_index,
                state.residual if state else None,
                statistics,
                **LAUNCH_OPTIONS,
            )

    def decompress_reduce(self, payloads: Tensor, out: Tensor, accumulate: bool) -> None:
        """Sum the values of the rows of `payloads` onto `out`, or overwrite it."""
        with torch.cuda.device(self._device_index):
            kernels.dequantize_reduce[self._word_tiles.shape[0],](
                self._word_tiles,
                *self._tables,
                payloads,
                payloads.stride(0),
                payloads.shape[0],
                out,
                int(accumulate),
                **LAUNCH_OPTIONS,
            )

    def _upload_table(self, parts: list[Tensor]) -> Tensor:
        """Concatenate `parts` on the device.

        The copy is blocking, so that the table is valid on every stream.
        """
        table = torch.cat(parts) if parts else torch.empty(0, device="cpu")
        return table.int().to(self._device)


def _count_tile_columns(segment: Segment) -> int:
    tile_width: int = kernels.WORD_TILE_COLUMNS.value
    return math.ceil(segment.column_count / tile_width)


def _build_tiles(segment_index: int, first_rows: range, first_columns: range) -> Tensor:
    fields = ([segment_index], first_rows, first_columns, [0])
    return torch.cartesian_prod(*(torch.tensor(field, dtype=torch.int64, device="cpu") for field in fields))


def _build_exact_tiles(payload_format: PayloadFormat) -> Tensor:
    tiles, payload_index, tile_numel = [], 0, kernels.EXACT_TILE_NUMEL.value
    for offset, length in payload_format.exact_ranges:
        tiles += [
            (-1, offset + start, payload_index + start, min(length - start, tile_numel))
            for start in range(0, length, tile_numel)
        ]
        payload_index += length
    return torch.tensor(tiles, dtype=torch.int64, device="cpu").view(-1, kernels.TILE_FIELD_COUNT.value)


def _build_segment_records(payload_format: PayloadFormat) -> list[Tensor]:
    """Return each segment's fields, in the order that `kernels` defines."""
    records = []
    first_row = statistics_index = 0
    scale_index = payload_format.exact_bytes // PAYLOAD_UNIT_BYTES
    word_index = scale_index + payload_format.scale_bytes // PAYLOAD_UNIT_BYTES
    for segment in payload_format.segments:
        quantizer = segment.quantizer
        integers = [
            first_row,
            segment.row_count,
            segment.column_count,
            segment.plane_row_count,
            quantizer.level_count,
            quantizer.values_per_word,
            scale_index,
            scale_index + segment.row_count if segment.has_column_scales else -1,
            word_index,
            statistics_index,
        ]
        floats = [
            quantizer.spacing_per_mean * quantizer.max_magnitude,
            quantizer.gain / quantizer.max_magnitude,
            quantizer.gain,
            MIN_ROW_SCALE if segment.has_column_scales else MIN_FOLDED_ROW_SCALE,
        ]
        float_bits = torch.tensor(floats, dtype=torch.float32, device="cpu").view(torch.int32)
        records.append(torch.cat([torch.tensor(integers, device="cpu"), float_bits]))
        first_row += segment.row_count
        scale_index += segment.row_count + segment.column_scale_count
        word_index += segment.word_count
        statistics_index += segment.row_count * _count_tile_columns(segment)
    return records
