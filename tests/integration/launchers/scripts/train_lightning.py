"""A Lightning script that sets neither `num_nodes` nor `devices`."""

import lightning
import torch
from train_ddp import print_result


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(256, 256)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = Regressor()
trainer = lightning.Trainer(accelerator="cpu", max_steps=3, barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(96, 256), batch_size=8))
print_result(model)
