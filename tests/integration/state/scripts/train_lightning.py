"""A Lightning script with no resume code. It trains twice, the second time without faults."""

import lightning
import torch
from faults import TEST_DIRECTORY, compute_digest, inject_faults, print_value
from torch import nn
from torch.utils.data import DataLoader


class Regressor(lightning.LightningModule):
    def __init__(self, activation):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(8, 32), activation(), nn.Dropout(0.2), nn.Linear(32, 1))

    def on_train_batch_start(self, *_):
        inject_faults("step", self.global_step)

    def training_step(self, batch):
        loss = (self.layers(batch) - batch[:, :1]).square().mean()
        self.log("train_loss", 123.0 + loss.detach() * 0)
        return loss

    def validation_step(self, batch):
        self.layers(batch + torch.randn(()))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Probe(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


digests = []
for name in ("resumed", "uninterrupted"):
    lightning.seed_everything(0)
    model, rows = Regressor(nn.Tanh), torch.randn(40, 8)
    trainer = lightning.Trainer(
        accelerator="cpu",
        default_root_dir=TEST_DIRECTORY / name,
        max_epochs=4,
        accumulate_grad_batches=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(rows, batch_size=2, shuffle=True), DataLoader(rows[:4], batch_size=2))
    digests.append(compute_digest(model.parameters()))
    if name == "resumed" and trainer.global_rank == 0:
        # The other rank takes no part, so this fit must not start a collective.
        probe = lightning.Trainer(devices=1, max_steps=1, barebones=True, default_root_dir=TEST_DIRECTORY)
        probe.fit(Probe(), DataLoader(rows))
        print_value("probe_steps", probe.global_step)
print_value("digests", digests)
