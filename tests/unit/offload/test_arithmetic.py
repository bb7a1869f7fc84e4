"""Properties of the aggregator's arithmetic and of its slot sizes."""

import threading
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rackline.codecs import Layout, create_compressor
from rackline.codecs.precision import PRECISIONS
from rackline.plan.codec_registry import CODECS
from rackline.plan.traffic import QUANTIZING_CODECS
from rackline.sync import SyncError
from rackline.sync.offload.fixed_point import BLOCK_NUMEL, FixedPointSummation
from rackline.sync.offload.parameter_server import get_server_ranges
from rackline.sync.offload.protocol import get_aligned_boundaries
from rackline.sync.offload.reply import get_reply_bytes
from rackline.sync.offload.selection import SelectionCompressor
from rackline.sync.offload.slot_pool import SlotPool
from rackline.sync.offload.summation import LevelSummation
from rackline.sync.offload.tree import MAX_PADDING_BYTES, MIN_SLOT_COUNT, AggregatorTree, create_compressors
from tests.integration.offload.jobs import build_switch_plan

hypothesis_settings = settings(max_examples=60, deadline=None, derandomize=True)
seeds = st.integers(0, 2**32 - 1)
MIXED_LAYOUT = Layout.from_parameters(enumerate([(7,), (70, 70), (3, 400), (17000,), (40, 130)]))


def sum_in_fixed_point(rows):
    summation = FixedPointSummation(rows.shape[1], len(rows))
    return summation.sum_payloads(torch.stack([summation.encode(row) for row in rows]))


def sum_levels(rows, compressor):
    """Return the integer sum of `rows`, and the float sum of the same payloads."""
    summation = LevelSummation(compressor)
    scales = torch.stack([summation.compute_column_scales(row) for row in rows]).mean(0)
    payloads = torch.stack([summation.encode(row, scales) for row in rows])
    float_sum = compressor.decompress_reduce(payloads, torch.zeros(rows.shape[1], dtype=torch.float64))
    return summation.sum_payloads(payloads), float_sum


def generate_rows(seed, sender_count, numel, min_exponent):
    generator = torch.Generator().manual_seed(seed)
    scales = 10.0 ** (min_exponent + 6 * torch.rand(sender_count, 1, generator=generator))
    return torch.randn(sender_count, numel, generator=generator) * scales


@hypothesis_settings
@given(seeds, st.integers(1, 17), st.integers(1, 3 * BLOCK_NUMEL), st.integers(-15, 30))
def test_fixed_point_sum_is_accurate_and_independent_of_order(seed, sender_count, numel, min_exponent):
    rows = generate_rows(seed, sender_count, numel, min_exponent)
    total = sum_in_fixed_point(rows)
    assert (total - rows.double().sum(0)).abs().max() <= sender_count * 2**-22 * rows.abs().max()
    assert torch.equal(total, sum_in_fixed_point(rows.flip(0)))


@hypothesis_settings
@given(seeds, st.sampled_from(PRECISIONS), st.integers(1, 9), st.integers(0, 2000), st.integers(-15, 20))
def test_integer_sum_of_levels_matches_float_sum(seed, precision, sender_count, start, min_exponent):
    layout = MIXED_LAYOUT.with_precisions(dict.fromkeys(range(5), precision)).slice(start, MIXED_LAYOUT.numel)
    rows = generate_rows(seed, sender_count, layout.numel, min_exponent)
    total, expected = sum_levels(rows, create_compressor("adaptive", layout))
    assert (total - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("codec", QUANTIZING_CODECS)
def test_shared_column_scales_keep_error_within_tolerance(codec):
    generator = torch.Generator().manual_seed(0)
    row_scales, column_scales = torch.randn(2, 8, 128, generator=generator).mul(0.3).exp()
    rows = torch.randn(8, 128, 128, generator=generator) * row_scales[:, :, None] * column_scales[0] ** 3
    rows, compressor = rows.flatten(1), create_compressor(codec, Layout.from_parameters([(0, (128, 128))]))
    with_own_scales = sum(compressor.decompress(compressor.compress(row)) for row in rows)
    total, _ = sum_levels(rows, compressor)
    assert (total - rows.sum(0)).norm() < 1.05 * (with_own_scales - rows.sum(0)).norm()


@pytest.mark.parametrize("sender_count", [1, 2, 3, 64, 65])
def test_largest_values_do_not_overflow_accumulator(sender_count):
    rows = torch.tensor([1 - 2**-24, 2**-24 - 1]).repeat(sender_count, 1)
    torch.testing.assert_close(sum_in_fixed_point(rows), rows.sum(0))
    rows = torch.full((sender_count, 64 * 64), 0.99)
    total, _ = sum_levels(rows, create_compressor("int8", Layout.from_parameters([(0, (64, 64))])))
    torch.testing.assert_close(total, rows.sum(0), rtol=0.01, atol=0)


def test_zeros_are_preserved_and_tiny_values_add_no_bias():
    rows = torch.zeros(2, 2 * BLOCK_NUMEL)
    rows[0, 0], rows[1, 1:BLOCK_NUMEL] = 1, -1e-12
    assert sum_in_fixed_point(rows).tolist() == [1] + [0] * (2 * BLOCK_NUMEL - 1)
    total, _ = sum_levels(torch.zeros(3, MIXED_LAYOUT.numel), create_compressor("int4", MIXED_LAYOUT))
    assert not total.any()


@pytest.mark.parametrize("non_finite", [torch.inf, -torch.inf, torch.nan, -torch.nan])
def test_non_finite_value_makes_only_its_block_nan(non_finite):
    rows = torch.ones(3, 2 * BLOCK_NUMEL)
    rows[1, 5] = non_finite
    assert sum_in_fixed_point(rows).isnan().tolist() == [True] * BLOCK_NUMEL + [False] * BLOCK_NUMEL


@pytest.mark.parametrize("non_finite", [torch.inf, torch.nan])
@pytest.mark.parametrize("index", [3, 100, 5000, 10000])
def test_integer_sum_propagates_non_finite_value(non_finite, index):
    rows = torch.ones(3, MIXED_LAYOUT.numel)
    rows[1, index] = non_finite
    total, _ = sum_levels(rows, create_compressor("int4", MIXED_LAYOUT))
    assert not total[index].isfinite()


def select_values(values, layout):
    """Return `values` after the top-k mode's compression, and the number that it may select."""
    compressor = SelectionCompressor(layout, values.device)
    return compressor.decompress(compressor.compress(values)), compressor.k


@hypothesis_settings
@given(seeds, st.integers(1, 20000), st.floats(0, 1), st.booleans())
def test_selection_returns_indices_and_signs_of_exact_top_k(seed, numel, density, is_ascending):
    generator = torch.Generator().manual_seed(seed)
    magnitudes = (1 + torch.randperm(numel, generator=generator)) * (
        torch.rand(numel, generator=generator) < density
    )
    magnitudes = magnitudes.sort().values if is_ascending else magnitudes
    values = magnitudes * torch.randn(numel, generator=generator).sign()
    result, k = select_values(values, Layout.flat(numel))
    indices = magnitudes.topk(min(k, int(magnitudes.count_nonzero()))).indices
    expected = torch.zeros(numel).index_copy_(
        0, indices, values[indices].sign() * values[indices].abs().mean()
    )
    torch.testing.assert_close(result, expected, rtol=0.01, atol=0)


def test_selection_is_independent_of_row_and_column_scales():
    generator = torch.Generator().manual_seed(0)
    layout, values = Layout.from_parameters([(0, (512, 512))]), torch.randn(512, 512, generator=generator)
    scales = torch.outer(*torch.randn(2, 512, generator=generator).mul(0.5).exp())
    result, k = select_values((values * scales).flatten(), layout)
    assert result[values.flatten().abs().topk(k).indices].count_nonzero() > 0.9 * k
    # The largest 12% of a normal distribution hold half of its squared norm.
    assert (result.view(512, 512) / scales - values).norm() < 0.75 * values.norm()


@pytest.mark.parametrize("non_finite", [torch.inf, torch.nan])
@pytest.mark.parametrize("index", [3, 100, 5000, 10000, MIXED_LAYOUT.numel + 100])
def test_selection_propagates_non_finite_value(non_finite, index):
    layout = Layout((*MIXED_LAYOUT.blocks, *Layout.from_parameters([(5, (96, 64))]).blocks))
    values = torch.ones(layout.numel)
    values[index] = non_finite
    assert not select_values(values, layout)[0][index].isfinite()


@pytest.mark.parametrize("shape", [(768, 192), (96, 768), (40, 4096), (4001, 16), (64, 64, 3, 3), (100000,)])
def test_top_k_reply_and_agreed_scales_fit_thirtieth_of_float32_bytes(shape):
    layout = Layout.from_parameters([(0, shape)])
    upload_compressor, reply_compressor = create_compressors("topk", layout)
    scale_count = sum(segment.column_scale_count for segment in upload_compressor.format.segments)
    assert get_reply_bytes(reply_compressor) + 2 * scale_count <= 4 * layout.numel / 30


@hypothesis_settings
@given(st.integers(0, 10**7), st.integers(1, 70))
def test_server_ranges_have_equal_size(numel, server_count):
    lengths = [stop - start for start, stop in get_server_ranges(numel, server_count)]
    assert (len(lengths), sum(lengths)) == (server_count, numel)
    assert min(lengths) >= 0 and max(lengths) - min(lengths) <= 32


@hypothesis_settings
@given(st.lists(st.tuples(st.integers(1, 90), st.integers(1, 90)), min_size=1), st.integers(20, 5000))
def test_aligned_chunks_fit_limit_and_cut_only_oversized_rows_and_parameters(shapes, max_numel):
    layout = Layout.from_parameters(enumerate(shapes))
    for start, stop in pairwise((0, *get_aligned_boundaries(layout, max_numel), layout.numel)):
        assert 0 < stop - start <= max_numel
        first_block = layout.slice(start, stop).blocks[0]
        row_count, row_numel = first_block.shape
        assert first_block.start % row_numel == 0 or row_numel > max_numel
        assert first_block.start == 0 or row_count * row_numel > max_numel


@hypothesis_settings
@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(2**20, 2**30))
def test_minimum_slot_count_fits_in_half_of_memory(racks, memory):
    tree = AggregatorTree(build_switch_plan(racks=racks, memory=memory))
    for node in tree.nodes:
        assert MIN_SLOT_COUNT * node.get_max_slot_bytes(tree.quantized_numel) <= memory / 2
        assert tree.fixed_point_numel <= tree.quantized_numel


@hypothesis_settings
@given(st.sampled_from(list(CODECS)), st.lists(st.sampled_from([(1,), (255,), (3, 400), (70, 70)])), seeds)
def test_reply_of_any_codec_fits_in_slot(codec, shapes, seed):
    bucket = Layout.from_parameters(enumerate([*shapes, (64, 64)]))
    start = seed % bucket.numel
    layout = bucket.slice(start, min(bucket.numel, start + BLOCK_NUMEL * (1 + seed % 3)))
    for compressor in create_compressors(codec, layout):
        assert get_reply_bytes(compressor) <= 4 * layout.numel + MAX_PADDING_BYTES


def test_slot_pool_blocks_until_memory_is_released():
    pool, addresses = SlotPool(256), []

    def acquire_slot():
        with pool.acquire_slot(100) as slot:
            addresses.append(slot.data_ptr())

    waiter = threading.Thread(target=acquire_slot)
    with pool.acquire_slot(65) as first:
        with pool.acquire_slot(128) as second:
            assert second.data_ptr() == first.data_ptr() + 128
            waiter.start()
            waiter.join(0.05)
            assert not addresses
        waiter.join()
    assert addresses == [second.data_ptr()]
    with pytest.raises(ValueError, match="exceeds the pool's 256 bytes"), pool.acquire_slot(257):
        pass


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"memory": 1000}, r"at least \d+ bytes of memory"),
        ({"workers": ()}, "exactly one aggregator"),
        ({"parent": None}, "one tree"),
        ({"parent": 1}, "one tree"),
    ],
)
def test_invalid_aggregator_tree_is_rejected(changes, message):
    plan = build_switch_plan()
    with pytest.raises(SyncError, match=message):
        AggregatorTree(
            replace(plan, aggregators=(plan.aggregators[0], replace(plan.aggregators[1], **changes)))
        )
