"""Peak memory of an FSDP2 rank, with and without the runtime, as ranks are added."""

import ctypes
import multiprocessing
import resource
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks.network import create_rack_network
from benchmarks.results import Target, publish_results
from benchmarks.sharded_quality import COMPRESSED_ROUTE
from benchmarks.sharded_script import create_fsdp_step, shard_model
from benchmarks.training import build_network_plan, run_ranks, with_fixed_route
from examples.char_lm import CharTransformer, Corpus

MODEL_WIDTH, LAYER_COUNT, CONTEXT_LENGTH, STEP_COUNT = 256, 24, 8, 5
RACK_SIZES = (1, 2, 4)
M_MMAP_THRESHOLD = -3


def train_model(layer_count: int) -> None:
    with torch.device("meta"):
        model = CharTransformer(MODEL_WIDTH, layer_count, CONTEXT_LENGTH)
    shard_model(model).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(std=0.02)
    run_step, corpus = create_fsdp_step(model, torch.optim.AdamW(model.parameters())), Corpus(CONTEXT_LENGTH)
    for _ in range(STEP_COUNT):
        run_step(*corpus.sample_batch(1, torch.default_generator))


def measure_peak_bytes() -> int:
    """For `run_ranks`: return the peak resident bytes, beyond those after a model with no blocks."""
    # With a fixed threshold, glibc returns a freed tensor to the kernel, as a GPU's allocator would reuse it.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**15)
    train_model(0)
    initial_bytes = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    train_model(LAYER_COUNT)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_bytes


def main() -> None:
    multiprocessing.get_context("forkserver").set_forkserver_preload(
        ["torch._dynamo", "benchmarks.sharded_script"]
    )
    rows, peaks = [], []
    for size in RACK_SIZES:
        with create_rack_network((size, size), nic=None) as network:
            plan = with_fixed_route(build_network_plan(network), COMPRESSED_ROUTE)
            stock_peak, peak = (
                max(run_ranks(network, measure_peak_bytes, plan=used)) for used in (None, plan)
            )
        peaks.append(peak)
        rows.append(
            {"Ranks": 2 * size, "Stock (MB)": f"{stock_peak / 1e6:.0f}", "Rackline (MB)": f"{peak / 1e6:.0f}"}
        )
    publish_results(
        "sharded_memory",
        title="FSDP2's peak memory",
        method=f"A transformer with 76 MB of float32 weights in {LAYER_COUNT} blocks; AdamW, and almost no "
        "activations. Two equal racks, with `adaptive` between them and a weight cache. The figure is the "
        "highest rank's peak resident memory, less that of the libraries.",
        rows=rows,
        targets=[
            Target(
                "Peak memory of an FSDP2 rank",
                "falls as ranks are added",
                ", ".join(f"{peak / 1e6:.0f}" for peak in peaks) + " MB",
                all(later < earlier for earlier, later in pairwise(peaks)),
            )
        ],
    )


if __name__ == "__main__":
    main()
