"""Trains until it is stopped. Before each step, rank 1 reads the bottleneck to inject from a file."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from rackline.worker import recorder

DELAY_SECONDS = 0.5
# The timings then follow a change within a few steps, and a stall is reported after five step times.
recorder.WINDOW_STEPS, recorder.OVERDUE_SECONDS = 3, 1


def load_batch(bottleneck):
    time.sleep({"DataLoading": DELAY_SECONDS, "Stall": 3600}.get(bottleneck, 0))
    return torch.randn(4, 256)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.AdamW(model.parameters())
while True:
    bottleneck = Path(sys.argv[1]).read_text() if dist.get_rank() == 1 else None
    loss = model(load_batch(bottleneck)).square().mean()
    if bottleneck == "SlowRank":
        time.sleep(DELAY_SECONDS)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
