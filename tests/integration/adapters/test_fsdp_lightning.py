"""An unchanged Lightning script with FSDP2. Hugging Face Trainer shards only on GPUs: see tests/gpu."""

import os
import tempfile

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from rackline.worker.recorder import get_recorder
from tests.integration.adapters.ddp_scripts import MODEL_WIDTH, build_mlp, build_plan
from tests.integration.adapters.fsdp_scripts import gather_update, get_local_weights
from tests.ranks import install_plan, run_ranks

pytestmark = pytest.mark.slow

STEP_COUNT = 8


def train_with_lightning():
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(build_mlp(), build_mlp())

        def configure_model(self):
            for module in (*self.layers, self.layers):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])
            self.initial_weights = get_local_weights(self)

        def training_step(self, batch):
            return self.layers(batch).sub(0.5).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    torch.manual_seed(0)
    model = Regressor()
    with tempfile.TemporaryDirectory() as directory:
        lightning.Trainer(
            accelerator="cpu",
            strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
            num_nodes=2,
            max_steps=STEP_COUNT,
            accumulate_grad_batches=2,
            default_root_dir=directory,
            barebones=True,
        ).fit(model, DataLoader(torch.randn(256, MODEL_WIDTH), batch_size=8))
    return gather_update(model, model.initial_weights)


def train_with_and_without_runtime(rank):
    os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0", MASTER_PORT="29500")  # The port is not opened.
    expected = train_with_lightning()
    install_plan(build_plan(("none", "int8"), racks=(1, 1)))
    return expected, train_with_lightning(), get_recorder().get_progress()


def test_model_parallel_strategy_attaches_and_matches_stock():
    for expected, update, progress in run_ranks(2, train_with_and_without_runtime):
        assert 0 < (update - expected).norm() < 0.015 * expected.norm()
        assert (progress.attached, progress.step) == (True, STEP_COUNT)
        assert "as int8 differences" in progress.reason
