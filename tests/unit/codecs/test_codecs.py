"""Properties of every registered codec, on seeded random layouts."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rackline.codecs import Layout, create_compressor, reset_residuals_on_overflow, segments, topk
from rackline.plan.codec_registry import CODECS
from tests.codec_fixtures import (
    MODEL_SHAPES,
    build_layout,
    create_feedback,
    flush_residual,
    generate_layouts,
    generate_normal,
    run_round_trip,
)

FEEDBACK_CODECS = [name for name in CODECS if name not in ("none", "bf16")]
QUANTIZING_CODECS = ["int8", "int4", "adaptive", "ternary"]
MODEL_LAYOUT = build_layout(*MODEL_SHAPES)
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, requires_cuda])])
def device(request):
    return request.param


@pytest.mark.parametrize("name", CODECS)
def test_payload_is_deterministic_and_decompresses_identically_on_any_device(name, device):
    for layout in generate_layouts():
        values = generate_normal(layout.numel, device=device)
        first, second, receiver = (
            create_feedback(name, layout, target) for target in (device, device, "cpu")
        )
        buffers = torch.tensor([[0], [255]], dtype=torch.uint8, device=device)
        buffers = buffers.repeat(1, 4 + receiver.compressor.payload_bytes)
        payload = first.compress(values, buffers[0, 4:])
        assert len(payload) % 4 == 0
        assert torch.equal(payload, second.compress(values, buffers[1, 4:]))
        assert torch.equal(values.cpu(), generate_normal(layout.numel))

        decompressed = receiver.compressor.decompress(payload.cpu(), torch.full((layout.numel,), math.nan))
        assert torch.equal(decompressed, first.compressor.decompress(payload).cpu())
        total = first.compressor.decompress_reduce(payload[None], values.clone())
        assert torch.equal(decompressed + values.cpu(), total.cpu())
        assert receiver.residual is None


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_decompress_reduce_sums_strided_payloads_in_row_order(name, dtype, device):
    layout = build_layout((130, 129), (300,), (20000,)).slice(50, 30000)
    compressor = create_compressor(name, layout, device)
    payloads = torch.empty(3, compressor.payload_bytes + 4, dtype=torch.uint8, device=device)[:, 4:]
    for seed, payload in enumerate(payloads):
        values = generate_normal(layout.numel, seed=seed, device=device).to(dtype)
        compressor.compress(values, payload, weight=0.5)
    initial = generate_normal(layout.numel, seed=9, device=device).to(dtype)
    for accumulate in (True, False):
        expected = initial.to(torch.promote_types(dtype, torch.float32)) * accumulate
        for payload in payloads:
            expected += compressor.decompress(payload)
        assert torch.equal(
            compressor.decompress_reduce(payloads, initial.clone(), accumulate), expected.to(dtype)
        )
    assert not compressor.decompress_reduce(payloads[:0], initial, accumulate=False).any()


@pytest.mark.parametrize("name", FEEDBACK_CODECS)
@pytest.mark.parametrize("segment_numel", [4096, 2**20])
def test_sent_values_plus_residual_equal_weighted_input(name, segment_numel, device, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_NUMEL", segment_numel)
    monkeypatch.setattr(segments, "MIN_SPLIT_ROWS", 32)
    monkeypatch.setattr(topk, "TILE_NUMEL", segment_numel)
    for layout in generate_layouts(6):
        feedback = create_feedback(name, layout, device)
        # Constant magnitudes keep the scales constant, so the bound on the residual discards nothing.
        magnitudes = generate_normal(layout.numel, seed=9, device=device)
        steps = [
            magnitudes * generate_normal(layout.numel, seed=seed, device=device).sign() for seed in range(3)
        ]
        sent = sum(run_round_trip(feedback, values, weight=0.3) for values in steps)
        torch.testing.assert_close(sent + flush_residual(feedback), 0.3 * sum(steps), atol=1e-4, rtol=0)
        assert not flush_residual(feedback).any()


@pytest.mark.parametrize(
    ("name", "error_bound"),
    {"none": 0, "bf16": 0.002, "int8": 0.01, "int4": 0.14, "adaptive": 0.2, "ternary": 0.56}.items(),
)
@pytest.mark.parametrize("scale", [1e-20, 1, 1e30])
def test_relative_error_is_independent_of_scale(name, error_bound, scale, device):
    values = generate_normal(MODEL_LAYOUT.numel, device=device)
    feedback = create_feedback(name, MODEL_LAYOUT, device)
    for payload in (feedback.compress(values * scale), feedback.compressor.compress(values * scale)):
        error = feedback.compressor.decompress(payload).double() - values * scale
        assert error.norm() <= error_bound * scale * values.norm()


@pytest.mark.parametrize("name", QUANTIZING_CODECS)
def test_residual_is_bounded_under_constant_heavy_tailed_gradient(name):
    layout = build_layout((96, 128), (5000, 2))
    feedback, values = create_feedback(name, layout), generate_normal(layout.numel) ** 5
    for _ in range(150):
        feedback.compress(values)
    assert flush_residual(feedback).norm() < 4 * values.norm()


@pytest.mark.parametrize("name", [name for name, spec in CODECS.items() if spec.fidelity == "high"])
def test_outlier_does_not_dominate_later_steps(name, device):
    feedback = create_feedback(name, MODEL_LAYOUT, device)
    for seed in range(2):
        feedback.compress(generate_normal(MODEL_LAYOUT.numel, seed=seed, device=device) * 1e6)
    errors = []
    for seed in range(2, 12):
        values = generate_normal(MODEL_LAYOUT.numel, seed=seed, device=device)
        errors.append((run_round_trip(feedback, values) - values).norm() / values.norm())
    assert max(errors) < 0.7
    assert errors[-1] < 0.21


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("non_finite", [math.inf, -math.inf, math.nan])
def test_non_finite_value_propagates_and_does_not_persist(name, non_finite, device):
    generator = random.Random(1)
    for layout in filter(lambda layout: layout.numel, generate_layouts(6)):
        feedback, values = create_feedback(name, layout, device), generate_normal(layout.numel, device=device)
        index = generator.randrange(layout.numel)
        overflowed = values * 1e20
        overflowed[index] = non_finite
        assert not run_round_trip(feedback, overflowed)[index].isfinite()
        assert run_round_trip(feedback, values).abs().max() < 100
        assert not run_round_trip(feedback, torch.full_like(values, non_finite)).isfinite().all()
        assert run_round_trip(feedback, values).abs().max() < 100


@pytest.mark.parametrize("name", FEEDBACK_CODECS)
def test_finite_float16_input_never_overflows(name, device):
    layout = build_layout((100, 200), (20000,))
    feedback, out = create_feedback(name, layout, device), torch.empty(layout.numel, device=device).half()
    values = (generate_normal(layout.numel, device=device) * 30000).clamp(-65504, 65504).half()
    for _ in range(10):
        assert feedback.compressor.decompress(feedback.compress(values), out).isfinite().all()
    values[5] = math.inf
    assert not feedback.compressor.decompress(feedback.compress(values), out)[5].isfinite()


@pytest.mark.parametrize("name", FEEDBACK_CODECS)
def test_overflow_resets_residuals_of_finite_chunks(name, device):
    feedback = create_feedback(name, Layout.flat(5000), device)
    result = run_round_trip(feedback, generate_normal(5000, device=device) * 65536)
    large_result = torch.full((9,), 60000.0, dtype=torch.float16, device=device)
    reset_residuals_on_overflow([feedback], [result, large_result])
    assert feedback.residual.any()
    reset_residuals_on_overflow([feedback], [result, torch.tensor([math.inf], device=device)])
    assert not feedback.residual.any()


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("width", [4, 16, 200])
def test_zero_gradient_embedding_rows_decompress_to_zero(name, width):
    feedback = create_feedback(name, build_layout((3000, width)))
    assert not run_round_trip(feedback, torch.zeros(3000 * width)).any()
    for step in range(3):
        gradient = torch.zeros(3000, width)
        gradient[50::100] = generate_normal(30, width, seed=step)
        result = run_round_trip(feedback, gradient.view(-1)).view(3000, width)
        assert result[50::100].any()
        result[50::100] = 0
        assert not result.any()


@pytest.mark.parametrize("name", FEEDBACK_CODECS)
@pytest.mark.parametrize("shapes", [[(100, 200)] * 3, [(20000,)] * 3, [(10, 10)] * 200])
def test_unused_parameter_sends_zeros_and_keeps_residual(name, shapes, device):
    layout = build_layout(*shapes)
    feedback, values = create_feedback(name, layout, device), generate_normal(layout.numel, device=device)
    feedback.compress(values)
    unused = slice(*layout.offsets[1:3])
    expected_residual = feedback.residual[unused].clone()
    values[unused] = 0
    assert not run_round_trip(feedback, values)[unused].any()
    assert expected_residual.any()
    assert torch.equal(feedback.residual[unused], expected_residual)


@pytest.mark.parametrize("name", FEEDBACK_CODECS)
def test_biases_stay_exact_across_chunk_boundary(name):
    values, boundary = generate_normal(MODEL_LAYOUT.numel), MODEL_LAYOUT.offsets[2] + 100
    chunks = [
        run_round_trip(create_feedback(name, MODEL_LAYOUT.slice(start, stop)), values[start:stop])
        for start, stop in [(0, boundary), (boundary, MODEL_LAYOUT.numel)]
    ]
    sizes = [math.prod(shape) for shape in MODEL_SHAPES]
    is_exact = list(map(torch.equal, torch.cat(chunks).split(sizes), values.split(sizes)))
    assert is_exact == [len(shape) == 1 for shape in MODEL_SHAPES]


@pytest.mark.parametrize("name", CODECS)
def test_registry_ratio_matches_payload_size(name):
    ratio = create_compressor(name, MODEL_LAYOUT).payload_bytes / (4 * MODEL_LAYOUT.numel)
    assert ratio == pytest.approx(CODECS[name].ratio, rel=0.2)


@pytest.mark.parametrize("name", FEEDBACK_CODECS)
def test_thousands_of_tiny_tensors_are_compressed_in_few_calls(name):
    layout = build_layout(*[(16, 16), (16,)] * 3000)
    feedback, values = create_feedback(name, layout), generate_normal(layout.numel)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        payload = feedback.compress(values)
    assert len(payload) < values.nbytes * max(1.1 * CODECS[name].ratio, 0.06)
    assert len(profile.events()) < 1000


@pytest.mark.parametrize("name", CODECS)
def test_decompress_is_thread_safe_and_unaffected_by_autocast(name):
    feedback = create_feedback(name, MODEL_LAYOUT)
    with torch.autocast("cpu"):
        payloads = [feedback.compress(generate_normal(MODEL_LAYOUT.numel, seed=seed)) for seed in range(4)]
        expected = list(map(feedback.compressor.decompress, payloads))
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(feedback.compressor.decompress, payloads), expected))


@pytest.mark.parametrize("name", CODECS)
def test_host_reads_no_value_from_accelerator(name):
    """Compression does not synchronize the host with the device.

    Meta tensors have no values, so any synchronizing operation raises.
    """
    feedback = create_feedback(name, MODEL_LAYOUT, "meta")
    for _ in range(2):
        result = run_round_trip(feedback, torch.empty(MODEL_LAYOUT.numel, device="meta"))
        reset_residuals_on_overflow([feedback], [result])
    assert result.is_meta
    assert feedback.error_statistics.is_meta


@requires_cuda
@pytest.mark.gpu
@pytest.mark.parametrize("name", CODECS)
def test_cuda_round_trip_does_not_synchronize(name):
    feedback, values = (
        create_feedback(name, MODEL_LAYOUT, "cuda"),
        generate_normal(MODEL_LAYOUT.numel, device="cuda"),
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        reset_residuals_on_overflow([feedback], [result := run_round_trip(feedback, values)])
        statistics = feedback.error_statistics
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()
    assert statistics.isfinite().all()


def test_invalid_arguments_raise_descriptive_errors():
    with pytest.raises(ValueError, match=r"unknown codec 'int3'.*int4"):
        create_compressor("int3", Layout.flat(8))
    with pytest.raises(ValueError, match=r"parameter 0 has precision 8: choose one of \[3, 5, 9"):
        create_compressor("adaptive", Layout.flat(8).with_precisions({0: 8}))
    compressor = create_compressor("int8", Layout.flat(8))
    with pytest.raises(ValueError, match=r"floating-point tensor of 8 elements, not torch\.int16"):
        compressor.compress(torch.zeros(8, dtype=torch.int16))
    with pytest.raises(ValueError, match=f"uint8 tensor of {compressor.payload_bytes} elements"):
        compressor.decompress(torch.zeros(4, dtype=torch.uint8))
