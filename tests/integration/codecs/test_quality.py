"""Training results under `fidelity: high`: the stored study, and short runs that train now."""

import itertools
from functools import cache
from statistics import fmean

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks import quality
from benchmarks.quality import Setting
from benchmarks.quality_fingerprint import compute_fingerprint, is_current_fingerprint
from benchmarks.quality_tasks import TASKS, create_optimizers, train_model
from rackline.codecs import Parameter, eager
from rackline.codecs.precision import get_error_bound
from rackline.plan.codec_registry import CODECS
from rackline.sync import Bucket, Communicator
from rackline.sync.precision_controller import PrecisionController, is_update_step
from rackline.sync.simulator import SimulatedJob
from tests.plans import build_routed_plan
from tests.ranks import create_context, run_ranks

HIGH_FIDELITY_CODEC_NAMES = [name for name, spec in CODECS.items() if spec.fidelity == "high"]


@pytest.fixture(autouse=True)
def single_thread():
    """Use one thread, as real ranks do: the order of a compressor's sums depends on the thread count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def list_parameters(model):
    return tuple(Parameter(key, tuple(tensor.shape)) for key, tensor in enumerate(model.parameters()))


@pytest.mark.parametrize("codec", HIGH_FIDELITY_CODEC_NAMES)
def test_stored_study_of_high_fidelity_codec_is_current_and_within_tolerance(codec):
    study, settings = quality.Study.load(), quality.list_comparison_settings(codec)
    if codec == quality.DEFAULT_CODEC:
        # Four racks are the slowest to simulate: AdamW is required, and the others are checked if stored.
        settings += [
            setting
            for setting in quality.list_default_settings()
            if setting.rack_count == 2 or setting.optimizer == "AdamW" or study.is_complete(setting)
        ]
    for setting in settings:
        assert study.is_complete(setting), (
            f"{setting} is missing or outdated: run python -m benchmarks.quality"
        )
        for step in setting.validation_steps:
            assert fmean(study.get_loss_changes(setting, step)) <= quality.LOSS_TOLERANCE, (setting, step)


@pytest.mark.parametrize(("constant", "value"), [("FEEDBACK_RATE", 0.5), ("MAX_RESIDUAL", 6.0)])
def test_fingerprint_detects_changed_arithmetic(constant, value, monkeypatch):
    assert is_current_fingerprint("adaptive", compute_fingerprint("adaptive"))
    monkeypatch.setattr(eager, constant, value)
    assert not is_current_fingerprint("adaptive", compute_fingerprint.__wrapped__("adaptive"))


def test_quality_benchmark_uses_cross_rack_stage_of_default_route():
    for rack_count in quality.RACK_COUNTS:
        default_route = build_routed_plan((2,) * rack_count, nic=2e9, uplink=1e8).route
        route = quality.build_plan(quality.list_default_settings()[0]._replace(rack_count=rack_count)).route
        assert (route.strategy, route.codecs[-1]) == (default_route.strategy, default_route.codecs[-1])
        assert route.stages[-1] == default_route.stages[-1]


def train_for_steps(setting, create_all_reduce):
    task = TASKS[setting.task]
    torch.manual_seed(0)
    model = task.create_model()
    optimizers = create_optimizers(task, setting.optimizer, model)
    error_bound = get_error_bound(type(optimizer).__name__ for optimizer in optimizers)
    all_reduce = create_all_reduce(quality.build_plan(setting), list_parameters(model), error_bound)
    schedule = {"rank_count": setting.rack_count, "validation_steps": [setting.step_count], "seed": 0}
    return train_model(task, model, optimizers, all_reduce, **schedule)[0]


def create_exact_all_reduce(plan, parameters, error_bound):
    return lambda gradients: sum(gradients) / len(gradients)


def create_simulated_all_reduce(plan, parameters, error_bound):
    job = SimulatedJob(plan, error_bound=error_bound)
    return lambda gradients: job.all_reduce(gradients, parameters)


def train_on_real_rank(rank, settings):
    context_names = itertools.count()

    def create_all_reduce(plan, parameters, error_bound):
        communicator = Communicator(plan, create_context(next(context_names)))
        controller = PrecisionController(communicator, [parameter.key for parameter in parameters])
        steps = itertools.count(1)

        def all_reduce(gradients):
            result = communicator.all_reduce(Bucket(gradients[rank], parameters)).wait()
            if is_update_step(next(steps)):
                controller.update(dist.group.WORLD, error_bound)
            return result

        return all_reduce

    return [train_for_steps(setting, create_all_reduce) for setting in settings]


@pytest.mark.slow
def test_loss_on_real_ranks_is_within_one_percent_of_exact_loss():
    settings = [
        Setting("adaptive", task, optimizer, rack_count=2, step_count=60)
        for task, optimizer in itertools.product(quality.TUNING_TASKS, ("AdamW", "Muon"))
    ]
    losses, peer_losses = run_ranks(2, train_on_real_rank, settings)
    assert losses == peer_losses
    for setting, loss in zip(settings, losses, strict=True):
        assert loss == pytest.approx(train_for_steps(setting, create_exact_all_reduce), rel=0.01), setting


@pytest.mark.slow
@pytest.mark.parametrize("rack_count", quality.RACK_COUNTS)
def test_simulated_ranks_train_to_same_loss_as_real_ranks(rack_count):
    settings = [
        Setting(codec, "transformer", "AdamW", rack_count, step_count=4) for codec in quality.LOSSY_CODECS
    ]
    real_losses = run_ranks(rack_count, train_on_real_rank, settings)[0]
    assert real_losses == [train_for_steps(setting, create_simulated_all_reduce) for setting in settings]


@cache
def train_with_corrupt_label(codec):
    """Return the number of clipped steps and the worst test loss, from one corrupt label onward."""
    torch.manual_seed(1)
    teacher = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 64)).requires_grad_(False)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
    optimizer, test_inputs = torch.optim.AdamW(model.parameters(), 2e-3, fused=True), torch.randn(256, 64)
    plan = quality.build_plan(Setting(codec, "", "", rack_count=4))
    job, parameters = SimulatedJob(plan, error_bound=get_error_bound(["AdamW"])), list(model.parameters())
    corrupt_step, clipped_step_count, worst_loss = 80, 0, 0.0
    for step in range(corrupt_step + 30):
        inputs = torch.randn(4, 16, 64)
        labels = teacher(inputs)
        if step == corrupt_step:
            labels[1, 0] += 1e6
        losses = map(nn.functional.mse_loss, map(model, inputs), labels)
        gradients = [nn.utils.parameters_to_vector(torch.autograd.grad(loss, parameters)) for loss in losses]
        parts = job.all_reduce(gradients, list_parameters(model)).split([p.numel() for p in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)
        if nn.utils.clip_grad_norm_(parameters, 1.0) > 1:
            clipped_step_count += 1
        optimizer.step()
        if step >= corrupt_step:
            worst_loss = max(
                worst_loss, nn.functional.mse_loss(model(test_inputs), teacher(test_inputs)).item()
            )
    return clipped_step_count, worst_loss


@pytest.mark.parametrize("codec", HIGH_FIDELITY_CODEC_NAMES)
def test_corrupt_label_loss_increase_matches_exact_training(codec):
    exact_count, exact_loss = train_with_corrupt_label("none")
    clipped_step_count, worst_loss = train_with_corrupt_label(codec)
    assert clipped_step_count == exact_count == 1
    assert worst_loss == pytest.approx(exact_loss, rel=0.1)
