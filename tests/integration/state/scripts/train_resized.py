"""Trains for two epochs with Hugging Face's Trainer, then with Lightning's, and prints each batch's rows."""

import os

import lightning
import torch
from faults import TEST_DIRECTORY, inject_faults, print_value
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

ROWS = torch.arange(40.0).unsqueeze(1)
GENERATION = int(os.environ["RACKLINE_GENERATION"])


class TrainerModel(nn.Linear):
    def forward(self, inputs):
        inject_faults("trainer-step", trainer.state.global_step)
        learning_rate = trainer.optimizer.param_groups[0]["lr"]
        print_value("trainer_batch", [GENERATION, inputs.flatten().tolist(), learning_rate])
        return {"loss": super().forward(inputs).sum()}


class LightningModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def training_step(self, batch):
        inject_faults("lightning-step", self.global_step)
        print_value("lightning_batch", batch.flatten().tolist())
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


arguments = TrainingArguments(
    str(TEST_DIRECTORY / "trainer"),
    use_cpu=True,
    ddp_backend="gloo",
    num_train_epochs=2,
    per_device_train_batch_size=2,
    learning_rate=1,
    save_strategy="no",
    disable_tqdm=True,
)
trainer = Trainer(TrainerModel(1, 1), arguments, train_dataset=[{"inputs": row} for row in ROWS])
trainer.train()

lightning.Trainer(
    accelerator="cpu", default_root_dir=TEST_DIRECTORY / "lightning", max_epochs=2, barebones=True
).fit(LightningModel(), DataLoader(ROWS, batch_size=2))
