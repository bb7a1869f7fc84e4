"""Scripts in which a stale gradient could give a wrong result. One set of processes runs them all."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist

from rackline.adapters.staleness import SYNCHRONOUS_STEPS_PER_STALENESS
from rackline.worker.recorder import get_recorder
from tests.integration.adapters.ddp_scripts import DDP, build_mlp, generate_batch, get_weights, train_model
from tests.integration.offload.jobs import build_server_plan, run_job
from tests.ranks import install_plan

pytestmark = pytest.mark.slow


def train_with_new_wrappers():
    module, wrappers = build_mlp(), []
    for _ in range(3):
        wrappers = [*wrappers * dist.get_rank(), DDP(module)]  # Rank 0 alone releases the previous wrappers.
        gc.collect()
        train_model(wrappers[-1], step_count=6)
    return get_weights(module)


def train_with_nan_rollback():
    model, rollback_count = DDP(build_mlp()), 0
    optimizer, checkpoint = torch.optim.SGD(model.parameters(), lr=0.01), copy.deepcopy(model.state_dict())
    for step in range(16):
        optimizer.zero_grad()
        loss = model(generate_batch(step)).square().mean()
        (loss * (torch.nan if step == 2 else 1)).backward()
        optimizer.step()
        if loss.isnan():
            model.load_state_dict(checkpoint)
            rollback_count += 1
    return rollback_count, get_recorder().get_progress().reason


def train_with_reload():
    """Return the gradient that each step is given. Step `t` computes `t + 1`, and step 5 follows a reload."""
    model = DDP(torch.nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    checkpoint, gradients = copy.deepcopy(model.state_dict()), []
    for step in range(5 + 2 * SYNCHRONOUS_STEPS_PER_STALENESS + 4):
        if step == 3 and dist.get_rank() == 0:  # As an evaluation of averaged weights does.
            current = copy.deepcopy(model.state_dict())
            model.load_state_dict(checkpoint)
            model.load_state_dict(current)
        if step == 5:
            model.load_state_dict(checkpoint)
        optimizer.zero_grad()
        model(torch.tensor([step + 1.0])).backward()
        gradients.append(round(model.module.weight.grad.item()))
        optimizer.step()
        if step == 5:
            update = (model.module.weight - checkpoint["module.weight"]).item()
    return gradients, update


def train_two_models_with_overflow():
    models = [DDP(build_mlp()), DDP(build_mlp())]
    optimizer = torch.optim.SGD(torch.nn.ModuleList(models).parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    for step in range(14):
        optimizer.zero_grad()
        factors = [torch.inf if step == overflow_step else 1 for overflow_step in (1, 8)]
        losses = [
            factor * model(generate_batch(step)).mean() for factor, model in zip(factors, models, strict=True)
        ]
        scaler.scale(sum(losses)).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), get_recorder().get_progress().reason


def accumulate_without_no_sync():
    model = DDP(torch.nn.Linear(2**14, 1, bias=False))  # The status describes the largest model.
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(3):
        optimizer.zero_grad()
        for part in torch.eye(4, 2**14):
            model(part).sum().backward()
        optimizer.step()
    return model.module.weight.grad.flatten()[:4].tolist(), get_recorder().get_progress().reason


def run_scripts(rank, plan):
    install_plan(plan)
    scripts = (
        train_with_new_wrappers,
        train_with_nan_rollback,
        train_with_reload,
        train_two_models_with_overflow,
        accumulate_without_no_sync,
    )
    return {script.__name__: script() for script in scripts}


@pytest.fixture(scope="module")
def results():
    return run_job(build_server_plan(staleness=2), run_scripts)


def test_replicas_stay_identical_when_wrappers_are_collected_at_different_times(results):
    assert all(
        torch.equal(result["train_with_new_wrappers"], results[0]["train_with_new_wrappers"])
        for result in results
    )


def test_one_nan_causes_one_rollback(results):
    rollback_count, reason = results[0]["train_with_nan_rollback"]
    assert rollback_count == 1
    assert "Staleness is off" not in reason


def test_reload_discards_stale_gradients_and_runs_synchronously(results):
    refill_step = 5 + 2 * SYNCHRONOUS_STEPS_PER_STALENESS
    expected = [0, 0, 1, 2, 3, *range(6, refill_step + 1), 0, 0, refill_step + 1, refill_step + 2]
    for result in results:
        assert result["train_with_reload"] == (expected, pytest.approx(-0.06, abs=1e-6))


def test_accumulation_without_no_sync_trains_synchronously(results):
    gradient, reason = results[0]["accumulate_without_no_sync"]
    assert gradient == pytest.approx([1] * 4)
    assert "Staleness is off" in reason


def test_step_skipped_by_grad_scaler_keeps_staleness_enabled(results):
    scale, reason = results[0]["train_two_models_with_overflow"]
    assert scale == 256
    assert "Staleness is off" not in reason
