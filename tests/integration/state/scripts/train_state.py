"""Trains with TrainingState, then again without it, and prints the digest of each result."""

import argparse
import os
import random

import numpy
import torch
import torch.distributed as dist
from faults import compute_digest, inject_faults, print_value
from torch import nn

from rackline.adapters.residuals import get_residual_registry
from rackline.worker import TrainingState
from rackline.worker.state.records import SharedBuffer

parser = argparse.ArgumentParser()
parser.add_argument("wrapper", choices=["ddp", "fsdp"])
parser.add_argument("--directory")
parser.add_argument("--steps", type=int, default=24)
options = parser.parse_args()


def build_objects():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 257),
        nn.BatchNorm1d(257),
        nn.Dropout(0.2),
        nn.Linear(257, 257),
        nn.Tanh(),
        nn.Linear(257, 2),
    )
    if options.wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    for seed_generator in (torch.manual_seed, random.seed, numpy.random.seed):
        seed_generator(1 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 15])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train_step(model, optimizer, scheduler):
    inputs = torch.randn(8, 64) * random.random() + numpy.random.rand()
    optimizer.zero_grad()
    (model(inputs) - inputs[:, :2]).square().mean().backward()
    optimizer.step()
    scheduler.step()


def compute_state_digest(model, optimizer, **_):
    moments = [optimizer.state[parameter]["exp_avg_sq"] for parameter in model.parameters()]
    return compute_digest([*model.parameters(), *moments])


def compute_residual_norm(states):
    residuals = [
        entry[2] for state in states.values() for entries in state["residuals"].values() for entry in entries
    ]
    return sum(values.double().square().sum().item() for values in residuals)


def write_header(buffer, header, original=SharedBuffer.write_header):
    inject_faults("commit", header.step)
    original(buffer, header)


dist.init_process_group("gloo")
SharedBuffer.write_header = write_header
objects = build_objects()
generation = int(os.environ["RACKLINE_GENERATION"])
objects["model"]._register_load_state_dict_pre_hook(lambda *_: inject_faults("restore", generation))
state = TrainingState(**objects, directory=options.directory)
if state.step:
    pending_states = get_residual_registry()._pending_states
    print_value(
        "restored",
        [dist.get_rank(), state.step, compute_state_digest(**objects), compute_residual_norm(pending_states)],
    )
for step in range(state.step, options.steps):
    inject_faults("step", step)
    train_step(**objects)
    residual_norm = compute_residual_norm(get_residual_registry().state_dict())
    print_value("trained", [dist.get_rank(), step + 1, compute_state_digest(**objects), residual_norm])
    state.commit()
resumed_digest = compute_digest(objects["model"].state_dict().values())

objects = build_objects()
for _ in range(options.steps):
    train_step(**objects)
print_value("digests", [resumed_digest, compute_digest(objects["model"].state_dict().values())])
dist.barrier()
dist.destroy_process_group()
