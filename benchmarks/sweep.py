"""Default settings against plain DDP, on models and networks that nothing was tuned to."""

import copy
import statistics
import time
from dataclasses import replace
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks import network as networks
from benchmarks.results import Target, format_spread, publish_results
from benchmarks.training import build_member, build_network_plan, get_slowest_times, run_ranks
from examples.digits import DigitsDataset
from rackline.plan import Aggregator, RouteRequest
from rackline.plan.reasons import describe_route, format_bandwidth
from rackline.plan.routes import select_route_for_size

DEFAULT_SETTINGS_CASES = [
    ("50,000 parameters", (1, 1), 5e7, 5e7, 300),
    ("50,000 parameters", (2, 2), 2e9, 1e8, 300),
    ("50,000 parameters", (2, 2), 2e9, 1e9, 300),
    ("50,000 parameters", (8, 8), 1e9, 2e8, 60),
    ("50,000 parameters", (1, 1), None, None, 1000),
    ("2,000 tiny tensors", (1, 1), 5e7, 5e7, 25),
    ("2,000 tiny tensors", (2, 2), 2e9, 1e9, 25),
    ("2,000 tiny tensors", (1, 1), None, None, 50),
    ("distilgpt2", (1, 1), 2e9, 1e9, 6),
    ("distilgpt2", (1, 1), 1e10, 1e10, 14),
    ("distilgpt2", (1, 1), None, None, 14),
]
ROUTE_CASES = [
    ("50,000 parameters", 4, 1e8, 100),
    ("2,000 tiny tensors", 4, 1e8, 8),
    ("distilgpt2", 2, 1e9, 3),
]
"""A model, its workers, their NICs and the steps."""


class ResidualBlock(nn.Linear):
    def forward(self, inputs):
        return inputs + 0.02 * super().forward(inputs).tanh()


class Classifier(nn.Sequential):
    def forward(self, images, labels):
        return nn.functional.cross_entropy(super().forward(images.flatten(1)), labels)


class LanguageModel(nn.Module):
    def __init__(self, model_directory):
        from transformers import AutoModelForCausalLM, AutoTokenizer, logging

        super().__init__()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.model = AutoModelForCausalLM.from_pretrained(model_directory).eval()
        text = " ".join(" ".join(topics.values()).split())[:100_000]
        tokens = AutoTokenizer.from_pretrained(model_directory)(text).input_ids
        self.rows = torch.tensor(tokens[: len(tokens) // 32 * 32]).view(-1, 32)
        self.validation = (self.rows[:16],)

    def sample_batch(self, size, generator):
        return (self.rows[torch.randint(16, len(self.rows), (size // 16,), generator=generator)],)

    def forward(self, tokens):
        return self.model(tokens, labels=tokens).loss


def build_workload(name, model_directory):
    """Return the model, its data and its learning rate."""
    if name == "distilgpt2":
        model = LanguageModel(model_directory)
        return model, model, 5e-5
    if name == "50,000 parameters":
        return Classifier(nn.Linear(64, 660), nn.ReLU(), nn.Linear(660, 10)), DigitsDataset(), 1e-3
    return (
        Classifier(nn.Linear(64, 16), *(ResidualBlock(16, 16) for _ in range(998)), nn.Linear(16, 10)),
        DigitsDataset(),
        3e-3,
    )


def train_ddp_and_rackline(name, model_directory, steps):
    """Return the step times, losses and model bytes of a DDP and a Rackline copy of one model.

    They alternate on the same batches, so that drift in machine speed affects both equally.
    """
    torch.manual_seed(0)
    module, data, rate = build_workload(name, model_directory)
    models = [DistributedDataParallel(copy.deepcopy(module), init_sync=False) for _ in range(2)]
    forwards = [DistributedDataParallel.forward.__wrapped__, DistributedDataParallel.forward]
    optimizers = [torch.optim.AdamW(model.parameters(), lr=rate, fused=True) for model in models]
    generator, seconds = torch.Generator().manual_seed(dist.get_rank()), ([], [])
    for step in range(steps + 2):
        batch = data.sample_batch(32, generator)
        for side in (step % 2, 1 - step % 2):
            dist.barrier()
            start = time.perf_counter()
            optimizers[side].zero_grad()
            forwards[side](models[side], *batch).backward()
            optimizers[side].step()
            seconds[side].append(time.perf_counter() - start)
    with torch.no_grad():
        losses = [model.module(*data.validation).item() for model in models]
    return seconds, losses, sum(parameter.nbytes for parameter in module.parameters())


def compare_with_ddp(network, plan, name, model_directory, steps):
    """Return the speedup over plain DDP, and the cells of its row."""
    results = run_ranks(network, train_ddp_and_rackline, name, model_directory, steps, plan=plan)
    plain, adapted = (get_slowest_times([seconds[side][2:] for seconds, *_ in results]) for side in range(2))
    _, losses, size = results[0]
    gain = statistics.median(a / b for a, b in zip(plain, adapted, strict=True))
    cells = {
        "Route": describe_route(select_route_for_size(plan, size)),
        "DDP, ms": format_spread(plain, 1000, 1),
        "Rackline, ms": format_spread(adapted, 1000, 1),
        "Gain": f"{gain:.2f}x",
        "Steps": steps + 2,
        "Loss, DDP / Rackline": f"{losses[0]:.3f} / {losses[1]:.3f}",
    }
    print(name, *cells.values(), sep=" | ", flush=True)
    return gain, cells


def benchmark_named_routes(model_directory):
    rows = []
    for name, workers, nic, steps in ROUTE_CASES:
        with networks.create_rack_network(
            [workers], nic, extra=[(0, nic)] * workers + [(0, 10e9)]
        ) as network:
            *servers, aggregator_host = (
                build_member(network, workers + index, index % workers) for index in range(workers + 1)
            )
            aggregator = Aggregator(**vars(aggregator_host), memory=2**25, workers=(*range(workers),))
            for request, helpers in (
                (RouteRequest("parameter-server"), {"servers": tuple(servers)}),
                (RouteRequest("decentralized"), {}),
                (RouteRequest(offload="switch"), {"aggregators": (aggregator,)}),
                (RouteRequest(offload="nic"), {"engine_cores": 1}),
            ):
                _, cells = compare_with_ddp(
                    network,
                    build_network_plan(network, request, workers, **helpers),
                    name,
                    model_directory,
                    steps,
                )
                rows.append({"Model": name, "Workers, NIC": f"{workers}, {format_bandwidth(nic)}", **cells})
    publish_results(
        "sweep-routes",
        title="Other models on the other routes",
        method=(
            "As above, in one rack, with a strategy or an offload named and fidelity `high`. There are as "
            "many servers as workers, and the aggregator has a 10 Gbit/s port. A lone aggregator takes dense "
            "values, so with two workers it saves nothing."
        ),
        rows=rows,
    )


def benchmark_default_settings(model_directory):
    rows, ratios = [], []
    for name, racks, nic, uplink, steps in DEFAULT_SETTINGS_CASES:
        with networks.create_rack_network(racks, nic, uplink) as network:
            gain, cells = compare_with_ddp(
                network, replace(build_network_plan(network), tuning=None), name, model_directory, steps
            )
        links = f"{format_bandwidth(nic)} / {format_bandwidth(uplink)}" if nic else "unshaped"
        rows.append({"Model": name, "Racks": "+".join(map(str, racks)), "NIC / uplink": links, **cells})
        ratios.append(gain)
    publish_results(
        "sweep",
        title="Other models and networks",
        method=(
            "Whole training steps on the route that correct labels select; unshaped links have no labels. "
            "Plain DDP and Rackline take turns in the same processes, and the gain is the median ratio of "
            "the pairs. The two small models learn the digits, and the pretrained distilgpt2 (82M "
            "parameters) reads Python's documentation. Validation losses are after these few steps, far "
            "from convergence."
        ),
        rows=rows,
        targets=[
            Target(
                "Worst case against plain DDP",
                "at most 3% slower",
                f"{min(ratios):.2f}x",
                min(ratios) >= 1 / 1.03,
            )
        ],
    )


if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    # The ranks have no route out, so they are given the model as a model_directory.
    files = snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    benchmark_default_settings(files)
    benchmark_named_routes(files)
