"""Layouts, packing, and the behavior that is specific to one family of compressors."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rackline.codecs import Block, create_compressor
from rackline.codecs.packing import LevelPlanes
from rackline.codecs.precision import QUANTIZERS
from tests.codec_fixtures import build_layout, generate_normal


def compress_and_decompress(name, values):
    compressor = create_compressor(name, build_layout(values.shape))
    return compressor.decompress(compressor.compress(values.flatten())).view_as(values)


def test_slice_keeps_key_and_offset_of_each_parameter():
    bucket = build_layout((100, 100), (0,), (10,), (200, 100))
    assert bucket.slice(9000, 10500).slice(500, 1100).blocks == (
        Block(0, (100, 100), 9500, 500),
        Block(2, (10,), 0, 10, is_exact=True),
        Block(3, (200, 100), 0, 90),
    )
    assert bucket.slice(10000, 10000).numel == 0
    with pytest.raises(ValueError, match="not within"):
        bucket.slice(0, bucket.numel + 1)


def test_exact_budget_is_allocated_to_smallest_tensors():
    bucket = build_layout(*[(1000,)] * 10, *[(10,)] * 10, (300, 300))
    assert [block.is_exact for block in bucket.blocks] == [False] * 10 + [True] * 10 + [False]


@pytest.mark.parametrize("quantizer", QUANTIZERS.values(), ids=QUANTIZERS)
def test_packing_round_trips_every_level_combination(quantizer):
    base, values_per_word = quantizer.level_count, quantizer.values_per_word
    digits = torch.arange(base).float() - base // 2
    levels = torch.stack(torch.meshgrid([digits] * values_per_word, indexing="ij")).flatten(1)
    words = torch.empty(base**values_per_word, dtype=torch.int16)
    LevelPlanes(levels.clone(), base).pack(words)
    unpacked = torch.empty_like(levels)
    LevelPlanes(unpacked, base).unpack(words)
    assert torch.equal(unpacked.view(torch.int32), levels.view(torch.int32))


@pytest.mark.parametrize(("name", "error_bound"), [("ternary", 0.7), ("adaptive", 0.25)])
def test_error_is_proportional_to_row_and_column_magnitude(name, error_bound):
    magnitudes = torch.logspace(-4, 0, 200).unsqueeze(1) * torch.logspace(-4, 0, 300)
    values = generate_normal(200, 300) * magnitudes
    error = (compress_and_decompress(name, values) - values) / magnitudes
    assert error[:20, :30].std() < error_bound
    assert error[-20:, -30:].std() < error_bound


def test_sparse_matrix_values_are_not_clipped():
    values = torch.eye(256)
    assert (compress_and_decompress("adaptive", values) - values).abs().max() < 0.3


@pytest.mark.parametrize("shape", [(10, 2000), (4000, 8), (60, 64)])
@pytest.mark.parametrize("name", ["int4", "adaptive", "ternary"])
def test_small_and_thin_parameters_use_int8(name, shape):
    layout = build_layout(shape, (1000, 600)).slice(0, math.prod(shape))
    values = generate_normal(layout.numel)
    assert torch.equal(*(create_compressor(codec, layout).compress(values) for codec in (name, "int8")))


def test_ternary_does_not_shrink_gradient():
    values = generate_normal(200, 300)
    assert 1 <= (compress_and_decompress("ternary", values) * values).sum() / values.square().sum() < 1.15


def generate_unrepresentative_sample():
    values = generate_normal(200_000)
    values[::61] *= 100
    return values


@pytest.mark.parametrize(
    "values",
    [
        generate_normal(20_000),
        generate_normal(300_000) ** 3,
        generate_normal(2**16),
        generate_unrepresentative_sample(),
        torch.linspace(1, 2, 20_003),
    ],
    ids=["short", "several pages", "one whole page", "unrepresentative sample", "largest in tail"],
)
def test_topk_selects_largest_magnitudes(values):
    indices = values.abs().topk(math.ceil(len(values) / 100)).indices
    expected = torch.zeros_like(values).index_copy(0, indices, values[indices].bfloat16().float())
    assert torch.equal(compress_and_decompress("topk", values), expected)


def test_topk_selects_exactly_k_values_on_ties():
    assert compress_and_decompress("topk", torch.ones(50_000)).sum() == 500


def test_lowrank_recovers_low_rank_matrix():
    values = generate_normal(300, 4) @ generate_normal(4, 200, seed=1)
    assert (compress_and_decompress("lowrank", values) - values).norm() < 0.02 * values.norm()


def test_payloads_in_multiple_batches_are_summed_in_order():
    compressor = create_compressor("adaptive", build_layout((400, 500)))
    payloads = torch.stack([compressor.compress(generate_normal(200000, seed=seed)) for seed in range(5)])
    total = compressor.decompress_reduce(payloads, torch.ones(200000), accumulate=False)
    assert torch.equal(total, sum(map(compressor.decompress, payloads)))


def test_scratch_created_in_inference_mode_is_usable_outside_it():
    values = generate_normal(70, 90)

    def compress_in_both_modes():
        with torch.inference_mode():
            first = compress_and_decompress("adaptive", values)
        return torch.equal(first, compress_and_decompress("adaptive", values))

    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(compress_in_both_modes).result()
