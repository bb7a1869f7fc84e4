"""A small DDP job that writes its own checkpoint after every step, and reports no step to Rackline."""

import os
import signal
import sys
import time
from pathlib import Path

WAS_PRELOADED = "torch" in sys.modules

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

from rackline.worker import get_restart_count  # noqa: E402

directory = Path(sys.argv[1])
checkpoint_path = directory / "checkpoint.pt"
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
sys.stdout.write(
    f"start pid={os.getpid()} rank={rank} world={world_size} restarts={get_restart_count()} "
    f"preloaded={int(WAS_PRELOADED)} seed={torch.initial_seed()}\n"
)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
step = 0
if checkpoint_path.exists():
    step, model_state, optimizer_state = torch.load(checkpoint_path)
    model.load_state_dict(model_state)
    optimizer.load_state_dict(optimizer_state)

signal.signal(signal.SIGTERM, lambda *_: (directory / f"stop-{os.getpid()}").touch())
while True:
    optimizer.zero_grad()
    model(torch.ones(4, 8)).square().mean().backward()
    optimizer.step()
    step += 1
    if rank == 0:
        torch.save((step, model.state_dict(), optimizer.state_dict()), directory / "partial.pt")
        (directory / "partial.pt").replace(checkpoint_path)
        sys.stdout.write(f"step number={step} world={world_size}\n")
    flags = torch.tensor([(directory / name).exists() for name in ("finish", f"stop-{os.getpid()}")]).int()
    dist.all_reduce(flags)
    if flags.any():
        sys.exit(143 if flags[1] else 0)
    time.sleep(0.05)
