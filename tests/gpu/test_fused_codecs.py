"""The fused codec kernels on a real GPU."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from rackline.codecs import create_compressor, dispatch
from tests.codec_fixtures import (
    MODEL_SHAPES,
    build_layout,
    create_feedback,
    generate_layouts,
    generate_normal,
)
from tests.kernel_checks import check_fused_matches_eager, check_non_finite_values_propagate

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
MODEL_LAYOUT = build_layout(*MODEL_SHAPES)


def count_kernel_launches(function):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profiler.events())


def test_fused_kernels_pass_first_use_check():
    dispatch.verify_fused_kernels(torch.device("cuda"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_fused_kernels_match_eager_path(dtype):
    for layout in [*generate_layouts(), build_layout((1500, 700), (40000, 16), (600000,))]:
        if layout.numel > 1000:
            check_fused_matches_eager(layout, dtype, "cuda")


def test_fused_kernels_propagate_non_finite_values():
    check_non_finite_values_propagate(MODEL_LAYOUT, "cuda")


@pytest.mark.parametrize("name", ["adaptive", "int8"])
def test_launch_count_is_independent_of_tensor_and_peer_count(name):
    layout = build_layout(*MODEL_SHAPES * 20)
    feedback, values = create_feedback(name, layout, "cuda"), generate_normal(layout.numel, device="cuda")
    payloads = feedback.compress(values).repeat(7, 1)
    assert count_kernel_launches(lambda: feedback.compress(values, payloads[0], weight=0.5)) == 3
    assert count_kernel_launches(lambda: feedback.compressor.decompress_reduce(payloads, values)) == 1


def test_mismatching_kernels_fall_back_to_compatible_eager_path(monkeypatch, caplog):
    from rackline.codecs.fused import FusedQuantizer

    fused, values = (
        create_compressor("adaptive", MODEL_LAYOUT, "cuda"),
        generate_normal(MODEL_LAYOUT.numel, device="cuda"),
    )
    with monkeypatch.context() as patch:
        patch.setattr(FusedQuantizer, "decompress_reduce", lambda *arguments, **keywords: None)
        patch.setattr(dispatch, "can_use_fused_kernels", dispatch.can_use_fused_kernels.__wrapped__)
        fallback = create_feedback("adaptive", MODEL_LAYOUT, "cuda")
        payload = fallback.compress(values)
        decompressed = fallback.compressor.decompress(payload)
    assert "to different values" in caplog.text
    assert (decompressed - values).norm() < 0.2 * values.norm()
    assert torch.equal(decompressed, fused.decompress(payload))
