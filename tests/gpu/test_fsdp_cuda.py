"""FSDP2 on GPUs, over NCCL."""

import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from rackline.worker.recorder import get_recorder
from tests.gpu.nccl import create_nccl_group
from tests.plans import build_placed_plan, with_codecs
from tests.ranks import install_plan, run_ranks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

STEP_COUNT = 6
ERROR_BOUNDS = {("none", "none"): 1e-3, ("none", "int8"): 0.03, ("none", "adaptive"): 0.3}
FSDP_OPTIONS = {
    "float32": {},
    "mixed precision": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    "CPU offload": {"offload_policy": CPUOffloadPolicy()},
}


def get_local_weights(model):
    return torch.cat([parameter.to_local().detach().flatten().cpu() for parameter in model.parameters()])


def train_model(mesh, device, options):
    """Return this rank's shard of the update."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(5))).to(device)
    for module in (*model[1:], model):
        fully_shard(module, mesh=mesh, **options)
    optimizer, initial_weights = torch.optim.SGD(model.parameters(), lr=1.0), get_local_weights(model)
    torch.manual_seed(dist.get_rank())
    for _ in range(STEP_COUNT):
        model(torch.randn(32, 1024, device=device)).float().sub(0.5).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return get_local_weights(model) - initial_weights


def measure_errors(rank):
    group, device = create_nccl_group()
    mesh, plan = DeviceMesh.from_group(group, "cuda"), build_placed_plan((2, 2), accelerated=True)
    expected = {name: train_model(mesh, device, options) for name, options in FSDP_OPTIONS.items()}
    errors = {}
    for codecs in ERROR_BOUNDS:
        install_plan(with_codecs(plan, codecs))
        for name, options in FSDP_OPTIONS.items():
            error = train_model(mesh, device, options) - expected[name]
            errors[codecs, name] = (error.norm() / expected[name].norm()).item()
    return errors, get_recorder().get_progress()


def test_training_over_nccl_matches_stock_fsdp():
    for errors, progress in run_ranks(4, measure_errors):
        for (codecs, name), error in errors.items():
            assert error < max(ERROR_BOUNDS[codecs], 0.02 if name == "mixed precision" else 0), (codecs, name)
        assert "Weights cross racks once a step" in progress.reason
        assert 0 < progress.network_wait <= 1


def train_with_trainer(rank, store_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

    _, device = create_nccl_group()
    dist.destroy_process_group()
    dist.init_process_group("nccl", init_method=store_path.as_uri(), rank=rank, world_size=2)
    os.environ.update(LOCAL_RANK=str(device.index))
    install_plan(with_codecs(build_placed_plan((1, 1), accelerated=True), ("none", "int8")))
    set_seed(0)
    rows = [(torch.arange(16) + start) % 64 for start in range(640)]
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=96, n_layer=2, n_head=2))
    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            directory,
            fsdp="full_shard auto_wrap",
            fsdp_config={"version": 2},
            max_steps=20,
            learning_rate=3e-3,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
        trainer.train()
    return [
        entry["loss"] for entry in trainer.state.log_history if "loss" in entry
    ], get_recorder().get_progress()


def test_hugging_face_trainer_with_fsdp2_attaches(tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    for losses, progress in run_ranks(2, train_with_trainer, tmp_path / "store"):
        assert losses[-1] < losses[0] / 2
        assert (progress.attached, progress.step) == (True, 20)
        assert "as int8 differences" in progress.reason
