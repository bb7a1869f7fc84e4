"""A plain DDP script. Each rank trains on different data and prints its final weights' checksum."""

import torch
import torch.distributed as dist


def print_result(model):
    checksum = sum(parameter.double().sum().item() for parameter in model.parameters())
    print(f"result {dist.get_rank()} {dist.get_world_size()} {checksum}\n", end="")


def train_model():
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 256)).square().mean().backward()
        optimizer.step()
    print_result(model)
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train_model()
