"""Comparisons of the Triton kernels with the eager path, for a GPU and for Triton's interpreter.

`python -m tests.kernel_checks interpret` needs TRITON_INTERPRET=1. `... compile` builds for real GPUs.
"""

import math
import sys

import torch

from rackline.codecs import ErrorFeedback, create_compressor
from rackline.codecs.dispatch import verify_fused_kernels
from tests.codec_fixtures import build_layout, generate_normal

BIT_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def create_compressor_pair(layout, device):
    """Return an eager compressor on the CPU and a fused one on `device`."""
    from rackline.codecs.fused import FusedQuantizer

    eager, fused = create_compressor("adaptive", layout), create_compressor("adaptive", layout, device)
    fused._fused = FusedQuantizer(fused.format, torch.device(device))
    return eager, fused


def check_fused_matches_eager(layout, dtype, device):
    eager, fused = create_compressor_pair(layout, device)
    eager_feedback, fused_feedback = ErrorFeedback(eager), ErrorFeedback(fused)
    payloads = torch.full((3, fused.payload_bytes + 4), 255, dtype=torch.uint8, device=device)[:, 4:]
    for step, scale in enumerate([1000, 1]):
        values = (generate_normal(layout.numel, seed=step) * scale).to(dtype)
        values[100 * step : 300 * step] = 0
        fused_feedback.compress(values.to(device), payloads[step], weight=0.25)
        expected_payload = eager_feedback.compress(values, weight=0.25)
        assert (payloads[step].cpu() == expected_payload).float().mean() > 0.95
        residuals = fused_feedback.residual.cpu(), eager_feedback.residual
        assert torch.isclose(*residuals, atol=1e-5 * scale).float().mean() > 0.95
        eager_feedback.residual.copy_(fused_feedback.residual)
    statistics = fused_feedback.error_statistics.cpu(), eager_feedback.error_statistics
    torch.testing.assert_close(*statistics, rtol=0.02, atol=0)

    fused.compress(values.to(device), payloads[2])
    assert (payloads[2].cpu() == eager.compress(values)).float().mean() > 0.95
    for accumulate in (True, False):
        expected = eager.decompress_reduce(payloads.cpu(), values.clone(), accumulate)
        actual = fused.decompress_reduce(payloads, values.to(device, copy=True), accumulate).cpu()
        assert torch.equal(actual.view(BIT_DTYPES[dtype.itemsize]), expected.view(BIT_DTYPES[dtype.itemsize]))


def check_non_finite_values_propagate(layout, device):
    _, fused = create_compressor_pair(layout, device)
    feedback, values = ErrorFeedback(fused), generate_normal(layout.numel, device=device)
    values[0::3001], values[1500::3001] = math.nan, math.inf
    assert not fused.decompress(feedback.compress(values))[~values.isfinite()].isfinite().any()
    assert feedback.residual.isfinite().all()


def run_in_interpreter():
    verify_fused_kernels(torch.device("cpu"))
    layout = build_layout((35, 140), (600,), (2, 300), (40, 110)).slice(30, 10450)
    # The interpreter truncates where a GPU rounds to bfloat16, so only the GPU tests cover that dtype.
    for dtype, precisions in [
        (torch.float32, {0: 9, 3: 5}),
        (torch.float16, {0: 3, 3: 15}),
        (torch.float64, {0: 39, 3: 9}),
    ]:
        check_fused_matches_eager(layout.with_precisions(precisions), dtype, "cpu")
    check_non_finite_values_propagate(layout, "cpu")


def compile_kernels():
    import triton
    from triton.backends.compiler import GPUTarget

    from rackline.codecs import kernels

    types = dict.fromkeys(["tiles", "segment_table", "row_table"], "*i32")
    types |= dict.fromkeys(["payload", "payloads"], "*u8") | dict.fromkeys(
        ["residual", "statistics"], "*fp32"
    )
    for capability, value_type in [(80, "*bf16"), (90, "*fp32")]:
        types |= {"values": value_type, "out": value_type, "weight": "fp32"}
        for kernel in (
            kernels.write_column_scales,
            kernels.write_row_scales,
            kernels.quantize,
            kernels.dequantize_reduce,
        ):
            signature = {name: types.get(name, "i32") for name in kernel.arg_names}
            source = triton.compiler.ASTSource(kernel, signature)
            assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]


if __name__ == "__main__":
    {"interpret": run_in_interpreter, "compile": compile_kernels}[sys.argv[1]]()
