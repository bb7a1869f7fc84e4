"""A Lightning script that does not import Rackline."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 4))
        self.losses = []

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


lightning.seed_everything(0)
inputs, model = torch.randn(512, 64), Classifier()
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", num_nodes=2, max_epochs=6, logger=False, enable_progress_bar=False
)
trainer.fit(model, DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), batch_size=32))
checksum = sum(parameter.double().sum().item() for parameter in model.parameters())
sys.stdout.write(f"result {model.losses[0]} {model.losses[-1]} {checksum}\n")
