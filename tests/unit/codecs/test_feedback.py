"""The state that `ErrorFeedback` keeps: residuals and error statistics."""

import pytest
import torch

from rackline.codecs import Layout, add_bounded_residual, create_compressor
from rackline.sync.residuals import DeferredResiduals, Residual
from tests.codec_fixtures import MODEL_SHAPES, build_layout, create_feedback, generate_normal, run_round_trip

MODEL_LAYOUT = build_layout(*MODEL_SHAPES)


def test_state_dict_transfers_residuals_to_other_chunk_boundaries():
    values, state_dict, residuals = generate_normal(MODEL_LAYOUT.numel), {}, []
    for start, stop in [(0, 30001), (30001, MODEL_LAYOUT.numel)]:
        feedback = create_feedback("adaptive", MODEL_LAYOUT.slice(start, stop))
        assert feedback.state_dict() == {}
        feedback.compress(values[start:stop])
        state_dict |= feedback.state_dict()
        residuals.append(feedback.residual)
    assert (1, 30001 - MODEL_LAYOUT.offsets[1]) in state_dict
    deferred = DeferredResiduals()
    deferred.extend(Residual(key, offset, residual) for (key, offset), residual in state_dict.items())
    restored = torch.zeros(200000 - 100)
    for offset, residual in deferred.pop_overlaps([MODEL_LAYOUT.slice(100, 200000)])[0]:
        restored[offset : offset + len(residual)] += residual
    assert torch.equal(restored, torch.cat(residuals)[100:200000])


def test_cast_codec_keeps_no_residual():
    feedback, values = create_feedback("bf16", MODEL_LAYOUT), generate_normal(MODEL_LAYOUT.numel)
    assert torch.equal(run_round_trip(feedback, values, weight=0.3), (values * 0.3).bfloat16().float())
    assert feedback.residual is None


def test_error_statistics_measure_each_block():
    layout = build_layout((200, 300), (50,), (20000,), (600, 1000)).with_precisions({0: 5, 3: 39})
    feedback, values = create_feedback("adaptive", layout), generate_normal(layout.numel)
    errors = run_round_trip(feedback, values, weight=0.5) - 0.5 * values
    lengths = [block.length for block in layout.blocks]
    expected = torch.tensor(
        [[part.square().sum() for part in tensor.split(lengths)] for tensor in (errors, 0.5 * values)]
    ).T
    expected[1] = 0
    torch.testing.assert_close(feedback.error_statistics, expected, rtol=1e-3, atol=0)
    feedback.reset_error_statistics()
    assert not feedback.error_statistics.any()


def test_replacing_compressor_keeps_residual():
    feedback, values = create_feedback("adaptive", MODEL_LAYOUT), generate_normal(MODEL_LAYOUT.numel)
    feedback.compress(values)
    expected_residual = feedback.residual.clone()
    feedback.compressor = create_compressor("adaptive", MODEL_LAYOUT.with_precisions({1: 39}))
    assert torch.equal(feedback.residual, expected_residual)
    assert not feedback.error_statistics.any()
    with pytest.raises(ValueError, match="by one of 8"):
        feedback.compressor = create_compressor("adaptive", Layout.flat(8))


@pytest.mark.parametrize("repeat_count", [1, 30])
def test_add_bounded_residual_limits_each_block_to_norm_of_values(repeat_count):
    layout = build_layout(*[(2,)] * 3 * repeat_count)
    values = torch.tensor([3.0, 4, 3, 4, 0, 0]).repeat(repeat_count)
    add_bounded_residual(layout, torch.tensor([1, 1, 0, 1e6, 1, 1]).repeat(repeat_count), values)
    torch.testing.assert_close(values, torch.tensor([4.0, 5, 3, 9, 0, 0]).repeat(repeat_count))
