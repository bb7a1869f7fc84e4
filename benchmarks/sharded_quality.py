"""Validation loss of sharded training on a compressed route. The arguments select some of `CASES`."""

import math
import sys
from statistics import mean

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.network import create_rack_network
from benchmarks.results import Target, publish_results
from benchmarks.sharded_script import (
    compute_loss,
    create_deepspeed_step,
    create_fsdp_step,
    create_hybrid_mesh,
    shard_model,
)
from benchmarks.training import build_network_plan, run_ranks, with_fixed_route
from examples.char_lm import VOCABULARY_SIZE, Corpus
from rackline.plan import Plan, Route
from rackline.worker.recorder import get_recorder
from tests.ranks import install_plan

MODEL_WIDTH, CONTEXT_LENGTH, BATCH_SIZE, STEP_COUNT, LEARNING_RATE = 128, 16, 16, 200, 4e-3
SEEDS = (0, 1, 2)
COMPRESSED_ROUTE = Route("hierarchical", ("none", "adaptive"), ("mesh", "mesh"))

METHOD_DESCRIPTION = """\
A {name} character model with {thousands:.0f}k parameters, on which nothing was tuned; AdamW, {step_count}
steps, {rank_count} ranks in two racks. The links are unshaped, and the route is fixed to the most lossy one
that the default fidelity permits there: `adaptive` between racks, for gradients and for any weight
differences. The result is the mean over the paired seeds. {reason}"""


class GatedConvolution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.convolution = nn.LayerNorm(MODEL_WIDTH), nn.Conv1d(MODEL_WIDTH, 2 * MODEL_WIDTH, 3)

    def forward(self, states: Tensor) -> Tensor:
        padded = nn.functional.pad(self.norm(states).mT, (2, 0))
        return states + nn.functional.glu(self.convolution(padded).mT)


class GatedRecurrence(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.gru = nn.LayerNorm(MODEL_WIDTH), nn.GRU(MODEL_WIDTH, MODEL_WIDTH, batch_first=True)

    def forward(self, states: Tensor) -> Tensor:
        return states + self.gru(self.norm(states))[0]


class CharModel(nn.Module):
    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(VOCABULARY_SIZE, MODEL_WIDTH), nn.Sequential(*blocks)
        self.head = nn.Sequential(nn.LayerNorm(MODEL_WIDTH), nn.Linear(MODEL_WIDTH, VOCABULARY_SIZE))

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(text)))


MODELS = {
    "convolutional": lambda: CharModel([GatedConvolution(), GatedConvolution()]),
    "recurrent": lambda: CharModel([GatedRecurrence()]),
}
CASES = {
    "convolutional": ("FSDP2", "convolutional"),
    "recurrent": ("FSDP2", "recurrent"),
    "hsdp": ("HSDP", "convolutional"),
    "zero2": ("ZeRO-2", "convolutional"),
    "zero3": ("ZeRO-3", "convolutional"),
}
"""The script and the model of each case."""


def train_model(script: str, name: str, seed: int) -> float:
    """Return the final validation loss. `seed` fixes the weights and the batches."""
    torch.manual_seed(seed)
    corpus, model = Corpus(CONTEXT_LENGTH), MODELS[name]()
    is_deepspeed = script.startswith("ZeRO")
    if not is_deepspeed:
        shard_model(model, create_hybrid_mesh() if script == "HSDP" else None)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    if is_deepspeed:
        # By default, ZeRO-3 would keep all parameters of so small a model unsharded.
        run_step = create_deepspeed_step(
            model, optimizer, stage=int(script[-1]), stage3_param_persistence_threshold=0
        )
    else:
        run_step = create_fsdp_step(model, optimizer)
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    for step in range(1, STEP_COUNT + 1):
        progress = step / (STEP_COUNT + 1)
        schedule = min(progress / 0.05, (1 + math.cos(math.pi * progress)) / 2)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * schedule
        run_step(*corpus.sample_batch(BATCH_SIZE, generator))
    with torch.no_grad():
        share = slice(dist.get_rank(), None, dist.get_world_size())
        loss = compute_loss(model.eval(), *(tensor[share] for tensor in corpus.validation))
    dist.all_reduce(loss, dist.ReduceOp.AVG)
    return loss.item()


def train_pairs(script: str, name: str, plan: Plan) -> tuple[list[tuple[float, float]], str]:
    """For `run_ranks`: return each seed's loss without the runtime and with it, and the runtime's status."""
    stock_losses = [train_model(script, name, seed) for seed in SEEDS]
    install_plan(plan)
    losses = [train_model(script, name, seed) for seed in SEEDS]
    return list(zip(stock_losses, losses, strict=True)), get_recorder().get_progress().reason


def compare_losses(case: str) -> None:
    script, name = CASES[case]
    with create_rack_network((2, 2) if script == "HSDP" else (1, 1), nic=None) as network:
        plan = with_fixed_route(build_network_plan(network), COMPRESSED_ROUTE)
        pairs, reason = run_ranks(network, train_pairs, script, name, plan)[0]
    change = mean(loss / stock_loss - 1 for stock_loss, loss in pairs)
    parameter_count = sum(tensor.numel() for tensor in MODELS[name]().parameters())
    publish_results(
        f"sharded_quality-{case}",
        title=f"{script}'s validation loss: a {name} model",
        method=METHOD_DESCRIPTION.format(
            name=name,
            thousands=parameter_count / 1e3,
            step_count=STEP_COUNT,
            rank_count=plan.world_size,
            reason=reason,
        ),
        rows=[
            {
                "Seed": seed,
                "Stock": f"{stock_loss:.4f}",
                "Rackline": f"{loss:.4f}",
                "Change": f"{loss / stock_loss - 1:+.2%}",
            }
            for seed, (stock_loss, loss) in zip(SEEDS, pairs, strict=True)
        ],
        targets=[
            Target(
                f"{script} validation loss against stock, {name} model",
                "within 0.5%",
                f"{change:+.2%}",
                change <= 0.005,
            )
        ],
    )


if __name__ == "__main__":
    for case_name in sys.argv[1:] or CASES:
        compare_losses(case_name)
