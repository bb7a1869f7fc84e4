"""Triton kernels for the payload format of `segments`. They match `eager`, and `fused` launches them.

Each program reads its tile from a table, so the number of launches is independent of the layout. No
kernel uses atomics, so results are deterministic. Chunks start at arbitrary offsets, so specializing on
alignment would only multiply the number of compilations.
"""

import triton
import triton.language as tl

from rackline.codecs import base, segments

FEEDBACK_RATE = tl.constexpr(segments.FEEDBACK_RATE)
MAX_RESIDUAL = tl.constexpr(segments.MAX_RESIDUAL)
MIN_COLUMN_SCALE = tl.constexpr(segments.MIN_COLUMN_SCALE)
FLOAT16_MAX = tl.constexpr(base.FLOAT16_MAX)
ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)
"""A constant whose addition and subtraction rounds a float32 to the nearest integer, and never yields
-0.0."""

# The columns of the int32 segment table. Payload indices count 16-bit units.
FIRST_ROW = tl.constexpr(0)
ROW_COUNT = tl.constexpr(1)
COLUMN_COUNT = tl.constexpr(2)
PLANE_ROW_COUNT = tl.constexpr(3)
LEVEL_COUNT = tl.constexpr(4)
VALUES_PER_WORD = tl.constexpr(5)
ROW_SCALE_INDEX = tl.constexpr(6)
COLUMN_SCALE_INDEX = tl.constexpr(7)  # -1 if the segment has no column scales.
WORD_INDEX = tl.constexpr(8)
STATISTICS_INDEX = tl.constexpr(9)
# These hold the bits of a float32.
PEAK_PER_MEAN = tl.constexpr(10)
SCALE_PER_PEAK = tl.constexpr(11)
LEVEL_GAIN = tl.constexpr(12)
MIN_ROW_SCALE = tl.constexpr(13)
SEGMENT_FIELD_COUNT = tl.constexpr(14)

# A tile is (segment index, first row, first column, 0), or (-1, chunk offset, payload index, length)
# for exact values. A row is (chunk offset, length).
TILE_FIELD_COUNT = tl.constexpr(4)
COLUMN_SCALE_TILE_ROWS = tl.constexpr(64)
COLUMN_SCALE_TILE_COLUMNS = tl.constexpr(32)
ROW_SCALE_TILE_ROWS = tl.constexpr(4)
ROW_SCALE_TILE_COLUMNS = tl.constexpr(256)
WORD_TILE_ROWS = tl.constexpr(4)
WORD_TILE_COLUMNS = tl.constexpr(128)
EXACT_TILE_NUMEL = tl.constexpr(512)


@triton.jit
def _load_tile(tiles):
    tile = tiles + tl.program_id(0) * TILE_FIELD_COUNT
    return tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)


@triton.jit
def _load_float_field(field):
    return tl.load(field).to(tl.float32, bitcast=True)


@triton.jit
def _load_rows(row_table, segment, rows, mask):
    """Return the chunk offsets and lengths of `rows`. The length is 0 where `mask` is false."""
    entries = row_table + 2 * (tl.load(segment + FIRST_ROW) + rows)
    return tl.load(entries, mask=mask, other=0), tl.load(entries + 1, mask=mask, other=0)


@triton.jit
def _load_scales(pointers, mask):
    """Return the bfloat16 scales at the int16 `pointers` as float32, and 1 where `mask` is false."""
    bits = tl.load(pointers, mask=mask, other=0x3F80).to(tl.int32) << 16
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _store_scales(pointers, scales, minimum, mask):
    """Store `max(scales, minimum)` rounded to bfloat16, preserving NaN."""
    bits = tl.maximum(scales, minimum).to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    tl.store(pointers, tl.where(scales != scales, 0x7FC0, rounded).to(tl.int16), mask=mask)


@triton.jit
def _load_column_scales(units, segment, columns):
    index = tl.load(segment + COLUMN_SCALE_INDEX)
    count = tl.where(index >= 0, tl.load(segment + COLUMN_COUNT), 0)
    return _load_scales(units + index + columns, columns < count)


@triton.jit
def _round_to_integer(values):
    return (values + ROUNDING_BIAS) - ROUNDING_BIAS


@triton.jit
def _load_total(pointers, mask):
    total = tl.load(pointers, mask=mask, other=0.0)
    if pointers.dtype.element_ty != tl.float64:
        total = total.to(tl.float32)
    return total


@triton.jit
def _store_total(pointers, total, mask):
    if pointers.dtype.element_ty == tl.float16:
        total = tl.minimum(tl.maximum(total, -FLOAT16_MAX), FLOAT16_MAX) + total * 0.0
    tl.store(pointers, total.to(pointers.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["values", "payload"])
def write_column_scales(tiles, segment_table, row_table, values, payload):
    """Write the mean magnitude of each column in one tile of a segment to `payload`."""
    segment_index, _, first_column, _ = _load_tile(tiles)
    segment = segment_table + segment_index * SEGMENT_FIELD_COUNT
    row_count, column_count = tl.load(segment + ROW_COUNT), tl.load(segment + COLUMN_COUNT)
    matrix = values + tl.load(row_table + 2 * tl.load(segment + FIRST_ROW))
    columns = first_column + tl.arange(0, COLUMN_SCALE_TILE_COLUMNS)
    sums = tl.zeros((COLUMN_SCALE_TILE_ROWS, COLUMN_SCALE_TILE_COLUMNS), tl.float32)
    for first_row in range(0, row_count, COLUMN_SCALE_TILE_ROWS):
        rows = first_row + tl.arange(0, COLUMN_SCALE_TILE_ROWS)[:, None]
        mask = (rows < row_count) & (columns[None, :] < column_count)
        inputs = tl.load(matrix + rows * column_count + columns[None, :], mask=mask, other=0.0)
        sums += tl.abs(inputs.to(tl.float32))
    pointers = payload.to(tl.pointer_type(tl.int16)) + tl.load(segment + COLUMN_SCALE_INDEX) + columns
    _store_scales(pointers, tl.sum(sums, 0) / row_count, MIN_COLUMN_SCALE, columns < column_count)


@triton.jit(do_not_specialize=["values", "payload"])
def write_row_scales(tiles, segment_table, row_table, values, payload, weight):
    """Write the row scales of one tile of a segment to `payload`, relative to its column scales."""
    segment_index, first_row, _, _ = _load_tile(tiles)
    segment = segment_table + segment_index * SEGMENT_FIELD_COUNT
    units = payload.to(tl.pointer_type(tl.int16))
    rows = first_row + tl.arange(0, ROW_SCALE_TILE_ROWS)
    is_row = rows < tl.load(segment + ROW_COUNT)
    offsets, lengths = _load_rows(row_table, segment, rows, is_row)
    sums = tl.zeros((ROW_SCALE_TILE_ROWS, ROW_SCALE_TILE_COLUMNS), tl.float32)
    maxima = tl.zeros((ROW_SCALE_TILE_ROWS, ROW_SCALE_TILE_COLUMNS), tl.float32)
    for first_column in range(0, tl.load(segment + COLUMN_COUNT), ROW_SCALE_TILE_COLUMNS):
        columns = first_column + tl.arange(0, ROW_SCALE_TILE_COLUMNS)[None, :]
        inputs = tl.load(values + offsets[:, None] + columns, mask=columns < lengths[:, None], other=0.0)
        magnitudes = tl.abs(inputs.to(tl.float32)) / _load_column_scales(units, segment, columns)
        sums += magnitudes
        maxima = tl.maximum(maxima, magnitudes)
    means = tl.sum(sums, 1) / tl.maximum(lengths, 1)
    # The maximum ignores NaN, so adding `means * 0.0` propagates it.
    peaks = tl.maximum(tl.max(maxima, 1), means * _load_float_field(segment + PEAK_PER_MEAN)) + means * 0.0
    scales = peaks * (tl.abs(weight) * _load_float_field(segment + SCALE_PER_PEAK))
    pointers = units + tl.load(segment + ROW_SCALE_INDEX) + rows
    _store_scales(pointers, scales, _load_float_field(segment + MIN_ROW_SCALE), is_row)


@triton.jit(do_not_specialize=["values", "payload", "padding_index"])
def quantize(
    tiles,
    segment_table,
    row_table,
    values,
    payload,
    weight,
    padding_index,
    residual,
    statistics,
):
    """Weight, feed back, round and pack one tile of words. `residual` and `statistics` may be None."""
    segment_index, first_row, first_column, exact_length = _load_tile(tiles)
    units = payload.to(tl.pointer_type(tl.int16))
    tl.store(units + padding_index, 0, mask=(padding_index >= 0) & (tl.program_id(0) == 0))
    if segment_index < 0:
        indices = tl.arange(0, EXACT_TILE_NUMEL)
        exact = tl.load(values + first_row + indices, mask=indices < exact_length).to(tl.float32)
        targets = payload.to(tl.pointer_type(tl.float32)) + first_column + indices
        tl.store(targets, exact * weight, mask=indices < exact_length)
    else:
        segment = segment_table + segment_index * SEGMENT_FIELD_COUNT
        row_count, column_count = tl.load(segment + ROW_COUNT), tl.load(segment + COLUMN_COUNT)
        plane_row_count, level_count = tl.load(segment + PLANE_ROW_COUNT), tl.load(segment + LEVEL_COUNT)
        max_level, gain = (level_count // 2).to(tl.float32), _load_float_field(segment + LEVEL_GAIN)
        row_scales = units + tl.load(segment + ROW_SCALE_INDEX)
        word_rows = first_row + tl.arange(0, WORD_TILE_ROWS)[:, None]
        columns = first_column + tl.arange(0, WORD_TILE_COLUMNS)[None, :]
        column_scales = _load_column_scales(units, segment, columns)
        words = tl.zeros((WORD_TILE_ROWS, WORD_TILE_COLUMNS), tl.float32)
        values_per_word = tl.load(segment + VALUES_PER_WORD)
        for iteration in range(values_per_word):
            rows = word_rows + (values_per_word - 1 - iteration) * plane_row_count
            is_row = (word_rows < plane_row_count) & (rows < row_count)
            offsets, lengths = _load_rows(row_table, segment, rows, is_row)
            mask = columns < lengths
            scales = _load_scales(row_scales + rows, is_row) * column_scales
            gradients = tl.load(values + offsets + columns, mask=mask, other=0.0).to(tl.float32) * weight
            inputs = gradients
            if residual is not None:
                # A value that is exactly zero is sent as zero and keeps its residual.
                previous = tl.load(residual + offsets + columns, mask=mask, other=0.0)
                previous = tl.minimum(tl.maximum(previous, -MAX_RESIDUAL * scales), MAX_RESIDUAL * scales)
                inputs = tl.where(gradients != 0, gradients + FEEDBACK_RATE * previous, 0.0)
            levels = _round_to_integer(tl.minimum(tl.maximum(inputs / scales * gain, -max_level), max_level))
            words = words * level_count + levels
            if residual is not None:
                errors = inputs - levels * scales
                updated = errors + (1 - FEEDBACK_RATE) * previous
                updated = tl.where(updated * 0.0 == 0, updated, 0.0)
                tl.store(residual + offsets + columns, updated, mask=mask & (gradients != 0))
                if statistics is not None:
                    first_entry = tl.load(segment + STATISTICS_INDEX)
                    entries = statistics + 2 * (
                        first_entry + first_column // WORD_TILE_COLUMNS * row_count + rows
                    )
                    squared_errors = tl.sum(errors * errors, 1)[:, None]
                    squared_norms = tl.sum(gradients * gradients, 1)[:, None]
                    tl.store(entries, tl.load(entries, mask=is_row) + squared_errors, mask=is_row)
                    tl.store(entries + 1, tl.load(entries + 1, mask=is_row) + squared_norms, mask=is_row)
        pointers = units + tl.load(segment + WORD_INDEX) + word_rows * column_count + columns
        tl.store(pointers, words.to(tl.int16), mask=(word_rows < plane_row_count) & (columns < column_count))


@triton.jit(do_not_specialize=["payloads", "payload_stride", "peer_count", "out", "accumulate"])
def dequantize_reduce(tiles, segment_table, row_table, payloads, payload_stride, peer_count, out, accumulate):
    """Sum one tile of words over all payloads, in order, onto `out` if `accumulate` is 1 and over it if 0."""
    segment_index, first_row, first_column, exact_length = _load_tile(tiles)
    stride = payload_stride.to(tl.int64)
    if segment_index < 0:
        indices = tl.arange(0, EXACT_TILE_NUMEL)
        exact_total = _load_total(out + first_row + indices, indices < exact_length * accumulate)
        for peer in range(peer_count):
            sources = (payloads + peer * stride).to(tl.pointer_type(tl.float32)) + first_column + indices
            exact = tl.load(sources, mask=indices < exact_length).to(exact_total.dtype)
            # Adding the first payload to zero would turn -0.0 into 0.0.
            exact_total = tl.where(accumulate + peer == 0, exact, exact_total + exact)
        _store_total(out + first_row + indices, exact_total, indices < exact_length)
    else:
        segment = segment_table + segment_index * SEGMENT_FIELD_COUNT
        row_count, column_count = tl.load(segment + ROW_COUNT), tl.load(segment + COLUMN_COUNT)
        plane_row_count = tl.load(segment + PLANE_ROW_COUNT)
        level_count = tl.load(segment + LEVEL_COUNT).to(tl.float32)
        row_scale_index = tl.load(segment + ROW_SCALE_INDEX)
        word_rows = first_row + tl.arange(0, WORD_TILE_ROWS)[:, None]
        columns = first_column + tl.arange(0, WORD_TILE_COLUMNS)[None, :]
        word_indices = tl.load(segment + WORD_INDEX) + word_rows * column_count + columns
        is_word = (word_rows < plane_row_count) & (columns < column_count)
        inverse_power = tl.full((), 1.0, tl.float32)
        for plane in range(tl.load(segment + VALUES_PER_WORD)):
            rows = word_rows + plane * plane_row_count
            is_row = (word_rows < plane_row_count) & (rows < row_count)
            offsets, lengths = _load_rows(row_table, segment, rows, is_row)
            next_inverse_power = inverse_power / level_count
            total = _load_total(out + offsets + columns, columns < lengths * accumulate)
            for peer in range(peer_count):
                units = (payloads + peer * stride).to(tl.pointer_type(tl.int16))
                words = tl.load(units + word_indices, mask=is_word, other=0).to(tl.float32)
                higher_digits = _round_to_integer(words * next_inverse_power)
                levels = _round_to_integer(words * inverse_power) - higher_digits * level_count
                levels *= _load_scales(units + row_scale_index + rows, is_row)
                total += (levels * _load_column_scales(units, segment, columns)).to(total.dtype)
            _store_total(out + offsets + columns, total, columns < lengths)
            inverse_power = next_inverse_power
