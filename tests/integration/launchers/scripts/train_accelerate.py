"""An Accelerate script with default settings."""

import torch
from accelerate import Accelerator
from train_ddp import print_result

accelerator = Accelerator()
torch.manual_seed(accelerator.process_index)
model = torch.nn.Linear(256, 256)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
for _ in range(3):
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(8, 256)).square().mean())
    optimizer.step()
print_result(model)
accelerator.wait_for_everyone()
