"""Trains with TrainingState so that every value equals the step number, at any world size."""

import fcntl
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from rackline.worker import TrainingState
from rackline.worker.state.records import SharedBuffer

directory, rank = Path(sys.argv[1]), int(os.environ["RANK"])
generation = os.environ["RACKLINE_GENERATION"]
identity = f"rank={rank} generation={generation} pid={os.getpid()}"
start_ticks = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]
lock_file = (directory / f"rank-{rank}.lock").open("w")
try:
    fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    sys.stdout.write(f"duplicate {identity}\n")
sys.stdout.write(f"process {identity} start_ticks={start_ticks}\n")


class Model(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.weights = torch.nn.ParameterList(tensors)

    def forward(self, scale):
        return -scale * sum(weight.sum() for weight in self.weights)


def write_header(buffer, header, original=SharedBuffer.write_header):
    if (directory / f"kill-in-commit-{generation}-{rank}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    original(buffer, header)


SharedBuffer.write_header = write_header
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Model([torch.zeros(10_000) for _ in range(4)]))
optimizer = torch.optim.SGD(model.parameters(), lr=1)
local_counter = torch.nn.ParameterList([torch.zeros(1000)]).requires_grad_(False)
state = TrainingState(model=model, optimizer=optimizer, local_counter=local_counter)
values = torch.cat([*model.parameters(), *local_counter]).unique().tolist()
is_torn = values != [state.step]
sys.stdout.write(f"start {identity} world={dist.get_world_size()} step={state.step} torn={int(is_torn)}\n")

while True:
    optimizer.zero_grad()
    model(1).backward()
    optimizer.step()
    local_counter[0].add_(1)
    time.sleep(0.02)
    if rank == 0:
        sys.stdout.write(f"step number={state.step + 1} generation={generation}\n")
    state.commit()
    should_finish = torch.tensor(int((directory / "finish").exists()))
    dist.all_reduce(should_finish)
    if should_finish:
        break
