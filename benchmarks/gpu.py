"""GPT-2 on a GPU: step time over NCCL on shaped links, and validation loss with the fused codec.

It needs CUDA and `transformers`; the step times also need root and iproute2. With one GPU, both ranks
share it.
"""

import argparse
import os
import re
import sysconfig
import time
import zlib
from pathlib import Path
from statistics import mean

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.nn.parallel import DistributedDataParallel

from benchmarks.network import create_rack_network
from benchmarks.results import Target, format_spread, publish_results
from benchmarks.training import build_network_plan, run_ranks
from rackline.adapters import get_adapters
from rackline.codecs.precision import get_error_bound
from rackline.plan.reasons import describe_route, format_bandwidth
from rackline.sync import Parameter
from rackline.sync.simulator import SimulatedJob
from tests.gpu.nccl import create_nccl_group
from tests.plans import build_placed_plan, with_codecs

VOCABULARY_SIZE, CONTEXT_LENGTH, BATCH_SIZE = 50257, 512, 8
LINK_BANDWIDTH = 1e10
WARM_UP_STEPS, RACKLINE_WARM_UP_STEPS, TIMED_STEPS = 3, 30, 15
STOCK_HOOKS = {
    "plain DDP": None,
    "DDP, bf16 hook": default_hooks.bf16_compress_hook,
    "no communication (the floor)": debugging_hooks.noop_hook,
}
RACKLINE_ROW_LABEL = "Rackline, default settings"


def build_gpt2(seed: int) -> nn.Module:
    """Return GPT-2 (124M) with random weights and no dropout, on the current GPU."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    with torch.device("cuda"):
        return GPT2LMHeadModel(GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False))


def compute_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        logits = model(tokens[:, :-1]).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def time_steps(method: str) -> tuple[list[float], int, str]:
    """Return the seconds of each timed step, the peak memory, and Rackline's route."""
    group, _ = create_nccl_group(interface="eth0")
    model = DistributedDataParallel(build_gpt2(0), process_group=group, init_sync=False)
    if hook := STOCK_HOOKS.get(method):
        model.register_comm_hook(group, hook)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    seconds = []
    for _ in range(TIMED_STEPS + (RACKLINE_WARM_UP_STEPS if method == RACKLINE_ROW_LABEL else WARM_UP_STEPS)):
        start = time.perf_counter()
        optimizer.zero_grad()
        tokens = torch.randint(VOCABULARY_SIZE, (BATCH_SIZE, CONTEXT_LENGTH + 1), device="cuda")
        compute_loss(model, tokens).backward()
        optimizer.step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    route = describe_route(get_adapters().ddp.models[model].plan) if method == RACKLINE_ROW_LABEL else ""
    print(dist.get_rank(), method, route, *(f"{1000 * step:.0f}" for step in seconds), flush=True)
    return seconds[-TIMED_STEPS:], torch.cuda.max_memory_allocated(), route


def benchmark_step_time() -> None:
    with create_rack_network((2,), nic=LINK_BANDWIDTH) as network:
        plan = build_network_plan(network, accelerated=True)
        results = {
            method: run_ranks(
                network, time_steps, method, plan=plan if method == RACKLINE_ROW_LABEL else None
            )[0]
            for method in (RACKLINE_ROW_LABEL, *STOCK_HOOKS)
        }
    speedup = mean(results["DDP, bf16 hook"][0]) / mean(results[RACKLINE_ROW_LABEL][0])
    publish_results(
        "gpu-step",
        title="GPT-2 over NCCL",
        method=(
            f"GPT-2 (124M) with bf16 autocast, AdamW and {BATCH_SIZE} sequences of {CONTEXT_LENGTH} "
            "random tokens "
            f"a rank. Two ranks, each in a network namespace with a {format_bandwidth(LINK_BANDWIDTH)} link, "
            f"use NCCL's sockets. They have {min(2, torch.cuda.device_count())} GPU(s) between them; one GPU "
            f"is time-sliced, which slows every method. Rackline took {results[RACKLINE_ROW_LABEL][2]}, and "
            f"is timed after {RACKLINE_WARM_UP_STEPS} steps."
        ),
        rows=[
            {"Method": method, "Step, ms": format_spread(seconds, 1000), "Peak memory, MiB": memory >> 20}
            for method, (seconds, memory, _) in results.items()
        ],
        targets=[Target("Step against DDP's bf16 hook", "at least 2x", f"{speedup:.2f}x", speedup >= 2)],
        gpu_name=torch.cuda.get_device_name(),
    )


def load_sequences(token_count: int) -> Tensor:
    """Return rows of hashed words of the Python source that is installed, in a fixed random order."""
    tokens: list[int] = []
    for path in sorted(Path(sysconfig.get_path("purelib")).glob("[st]*/**/*.py")):
        words = re.findall(rb"\w+|\S", path.read_bytes()[:50_000])
        tokens += (zlib.crc32(word) % VOCABULARY_SIZE for word in words)
        if len(tokens) >= token_count:
            break
    rows = torch.tensor(tokens).unfold(0, CONTEXT_LENGTH + 1, CONTEXT_LENGTH + 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].cuda()


def train_on_simulated_ranks(
    codec: str, sequences: Tensor, step_count: int, seed: int
) -> tuple[float, float]:
    """Return the final validation loss and the bits a value, on two ranks."""
    model, (validation, training) = build_gpt2(seed), sequences.tensor_split([32 * BATCH_SIZE])
    tensors = list(model.parameters())
    parameters = tuple(Parameter(key, tuple(tensor.shape)) for key, tensor in enumerate(tensors))
    optimizer = torch.optim.AdamW(tensors, lr=3e-4, fused=True)
    plan = with_codecs(build_placed_plan((2,), accelerated=True), (codec, "none"))
    job = SimulatedJob(plan, torch.device("cuda", 0), get_error_bound(["AdamW"]))
    generator = torch.Generator().manual_seed(seed)
    for step in range(1, step_count + 1):
        batches = training[torch.randint(len(training), (2, BATCH_SIZE), generator=generator)]
        gradients = [
            nn.utils.parameters_to_vector(torch.autograd.grad(compute_loss(model, batch), tensors))
            for batch in batches
        ]
        averaged = job.all_reduce(gradients, parameters).split([tensor.numel() for tensor in tensors])
        for tensor, gradient in zip(tensors, averaged, strict=True):
            tensor.grad = gradient.view_as(tensor)
        nn.utils.clip_grad_norm_(tensors, 1.0)
        progress = step / (step_count + 1)
        optimizer.param_groups[0]["lr"] = 3e-4 * min(progress / 0.1, 1.0, (1 - progress) / 0.5)
        optimizer.step()
    with torch.no_grad():
        loss = mean(compute_loss(model, batch).item() for batch in validation.split(BATCH_SIZE))
    traffic = job.communicators[0].get_traffic()[0]
    return loss, 32 * traffic.sent_bytes / traffic.raw_bytes


def benchmark_loss(step_count: int, seed_count: int) -> None:
    sequences, rows, changes = load_sequences(2 * step_count * BATCH_SIZE * CONTEXT_LENGTH), [], []
    for seed in range(seed_count):
        exact, _ = train_on_simulated_ranks("none", sequences, step_count, seed)
        adaptive, bits = train_on_simulated_ranks("adaptive", sequences, step_count, seed)
        changes.append(adaptive / exact - 1)
        rows.append(
            {
                "Seed": seed,
                "Exact": f"{exact:.4f}",
                "`adaptive`": f"{adaptive:.4f} ({changes[-1]:+.2%})",
                "Bits a value": f"{bits:.2f}",
            }
        )
        print(rows[-1], flush=True)
    change = mean(changes)
    publish_results(
        "gpu-loss",
        title="GPT-2's validation loss with the fused codec",
        method=(
            f"GPT-2 (124M) from random weights, {step_count} AdamW steps on hashed words of Python source, "
            "with paired seeds. Two ranks are simulated in one process, with the real Communicator and the "
            "fused kernels. Nothing was tuned on this model. GPU training is not deterministic, so two exact "
            "runs would differ too."
        ),
        rows=rows,
        targets=[Target("Loss against exact training", "within 0.25%", f"{change:+.2%}", change <= 0.0025)],
        gpu_name=torch.cuda.get_device_name(),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["step", "loss"])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("benchmarks.gpu needs a CUDA device; its stored results are kept.")
        raise SystemExit
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    if options.only != "loss":
        benchmark_step_time()
    if options.only != "step":
        benchmark_loss(options.steps, options.seeds)
