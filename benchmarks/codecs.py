"""Throughput and memory of each codec, on one CPU thread or, with `--device cuda`, on a GPU."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, cycle

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.results import Target, format_spread, publish_results
from examples.char_lm import CharTransformer
from rackline.codecs import ErrorFeedback, Layout, create_compressor
from rackline.plan.codec_registry import CODECS

ROUND_COUNT = 15
GPU_CALLS_PER_ROUND = 20
BUCKET_LAYOUT_NAME = "25 MiB bucket"
GPT2_LAYOUT_NAME = "GPT-2 (124M), 475 MiB"
GPT2_BLOCK_SHAPES = [
    *((768,), (768,), (768, 2304), (2304,), (768, 768), (768,)),
    *((768,), (768,), (768, 3072), (3072,), (3072, 768), (768,)),
]
COMMON_METHOD = f"""Normal random gradients, with error feedback. Rates count float32 bytes: the median of \
{ROUND_COUNT} rounds, with the 10th and 90th percentiles. Decompression adds one payload to a sum. The limit \
is `Tensor.copy_` on the same tensors, timed in turn with each codec, so that both find the caches in the \
same state. Memory is the peak that torch allocates over two steps (residual, payload and scratch), as a \
multiple of the gradients."""
CPU_METHOD = f"""One thread. {COMMON_METHOD} The baseline for top-k is `torch.topk` of the magnitudes, \
unsorted, with no feedback or packing. The quantizing codecs make about 20 passes over the values in cache, \
because torch cannot fuse them without a compiler in the user's image. Their memory leaves out the \
scratch buffer of about 6 MiB that each thread keeps."""
GPU_METHOD = f"""{COMMON_METHOD} A round is the wall time of {GPU_CALLS_PER_ROUND} calls and one \
synchronization, so it includes the cost of launching from Python. Compression reads the gradients three \
times and reads and writes the residual, so memory traffic alone limits it to 39% of a copy's rate."""


@dataclass(frozen=True)
class Measurement:
    bits_per_value: float
    copy_rates: list[float]
    compress_rates: list[float]
    decompress_rates: list[float]
    memory_ratio: float

    @property
    def copy_fraction(self) -> float:
        return statistics.median(self.compress_rates) / statistics.median(self.copy_rates)

    def format_columns(self) -> dict[str, str]:
        return {
            "Bits a value": f"{self.bits_per_value:.2f}",
            "Copy, GB/s": format_spread(self.copy_rates, digits=1),
            "Compress, GB/s": format_spread(self.compress_rates, digits=1),
            "Of copy speed": f"{self.copy_fraction:.0%}",
            "Decompress, GB/s": format_spread(self.decompress_rates, digits=1),
            "Memory": f"{self.memory_ratio:.2f}x",
        }


def build_layouts(device: torch.device) -> dict[str, Layout]:
    shapes = {BUCKET_LAYOUT_NAME: [(1280, 1280)] * 4, "8,000 tiny tensors": [(16, 16), (16,)] * 4000}
    if device.type == "cuda":
        shapes[GPT2_LAYOUT_NAME] = [(50257, 768), (1024, 768), *GPT2_BLOCK_SHAPES * 12, (768,), (768,)]
    else:
        shapes["5 MiB transformer"] = [parameter.shape for parameter in CharTransformer().parameters()]
    return {name: Layout.from_parameters(enumerate(tensors)) for name, tensors in shapes.items()}


def measure_rates(values: Tensor, *functions: Callable[[], object]) -> list[list[float]]:
    """Return each function's rates in GB/s of `values`. They run in turn, after one warm-up round."""
    call_count = GPU_CALLS_PER_ROUND if values.is_cuda else 1
    synchronize = torch.get_device_module(values.device).synchronize

    def measure_rate(function: Callable[[], object]) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        synchronize()
        return call_count * values.nbytes / (time.perf_counter() - start) / 1e9

    rounds = [[measure_rate(function) for function in functions] for _ in range(ROUND_COUNT + 1)]
    return [list(rates) for rates in zip(*rounds[1:], strict=True)]


def measure_peak_bytes(name: str, layout: Layout, values: Tensor, total: Tensor) -> int:
    def run_two_steps() -> None:
        feedback = ErrorFeedback(create_compressor(name, layout, values.device))
        for _ in range(2):
            feedback.compressor.decompress_reduce(feedback.compress(values)[None], total)

    if values.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        run_two_steps()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run_two_steps()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measure_codec(name: str, layout: Layout, device: torch.device) -> Measurement:
    gradients = cycle([torch.randn(layout.numel, device=device) for _ in range(3)])
    total = next(gradients).clone()
    feedback = ErrorFeedback(create_compressor(name, layout, device))
    payload = feedback.compress(next(gradients))
    payloads = payload[None]
    rates = measure_rates(
        total,
        lambda: total.copy_(next(gradients)),
        lambda: feedback.compress(next(gradients), payload),
        lambda: feedback.compressor.decompress_reduce(payloads, total),
    )
    memory_ratio = measure_peak_bytes(name, layout, next(gradients), total) / total.nbytes
    return Measurement(8 * len(payload) / layout.numel, *rates, memory_ratio)


def build_targets(results: dict[tuple[str, str], Measurement], device: torch.device) -> list[Target]:
    targets = [
        Target(
            f"{name} compression against a copy, {kind}",
            "at least 30%",
            f"{result.copy_fraction:.0%}",
            result.copy_fraction >= 0.3,
        )
        for (kind, name), result in results.items()
        if kind in (BUCKET_LAYOUT_NAME, GPT2_LAYOUT_NAME) and name in ("int8", "adaptive")
    ]
    if device.type == "cpu":
        values = torch.randn(4 * 1280 * 1280)
        (rates,) = measure_rates(values, lambda: values.abs().topk(len(values) // 100, sorted=False))
        speedup = statistics.median(results[BUCKET_LAYOUT_NAME, "topk"].compress_rates) / statistics.median(
            rates
        )
        targets.append(
            Target(
                f"Top-1% against `torch.topk`, {BUCKET_LAYOUT_NAME}",
                "at least 8x",
                f"{speedup:.1f}x",
                speedup >= 8,
            )
        )
    memory = max(result.memory_ratio for (kind, _), result in results.items() if kind == BUCKET_LAYOUT_NAME)
    return [
        *targets,
        Target(
            f"Extra memory of any codec, {BUCKET_LAYOUT_NAME}",
            "at most 1.5x",
            f"{memory:.2f}x",
            memory <= 1.5,
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = torch.device(parser.parse_args().device)
    is_gpu = device.type == "cuda"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    names = ["int8", "int4", "adaptive", "ternary"] if is_gpu else [name for name in CODECS if name != "none"]
    results = {
        (kind, name): measure_codec(name, layout, device)
        for kind, layout in build_layouts(device).items()
        for name in names
    }
    publish_results(
        "codecs-gpu" if is_gpu else "codecs",
        title=f"Speed and memory of the codecs on a {'GPU' if is_gpu else 'CPU'}",
        method=GPU_METHOD if is_gpu else CPU_METHOD,
        rows=[
            {"Input": kind, "Codec": name, **result.format_columns()}
            for (kind, name), result in results.items()
        ],
        targets=build_targets(results, device),
        gpu_name=torch.cuda.get_device_name() if is_gpu else None,
    )


if __name__ == "__main__":
    main()
