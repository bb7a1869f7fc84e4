"""A plain DDP script. Each rank writes its versions, losses and gradient error to `rank-N.json`."""

import copy
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

STEP_COUNT = 20


def flatten_gradients(model):
    return parameters_to_vector(parameter.grad for parameter in model.parameters())


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    layers = [nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 64)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    reference_model = copy.deepcopy(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    losses = []
    for _ in range(STEP_COUNT):
        inputs = torch.randn(64, 64)
        reference_model.load_state_dict(model.module.state_dict())
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    nn.functional.mse_loss(reference_model(inputs), inputs).backward()
    exact_gradient = flatten_gradients(reference_model) / dist.get_world_size()
    dist.all_reduce(exact_gradient)
    result = {
        "python": list(sys.version_info[:2]),
        "torch": torch.__version__,
        "launcher_executable": str(Path(f"/proc/{os.getppid()}/exe").resolve()),
        "losses": losses,
        "gradient_error": float((flatten_gradients(model) - exact_gradient).norm() / exact_gradient.norm()),
        "parameter_sum": parameters_to_vector(model.parameters()).double().sum().item(),
    }
    Path(f"rank-{rank}.json").write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
