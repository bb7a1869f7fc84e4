import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from rackline.worker import loss as loss_module
from rackline.worker.recorder import Recorder


@pytest.fixture
def recorder(monkeypatch):
    """The Recorder of a LossObserver whose patches are undone after the test."""
    recorder = Recorder(0)
    monkeypatch.setattr(loss_module, "get_recorder", lambda: recorder)
    scaler_class = torch.amp.GradScaler
    for owner, name in ((torch.autograd, "backward"), (scaler_class, "scale"), (scaler_class, "update")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    observer = loss_module.LossObserver()
    monkeypatch.setattr(loss_module, "get_loss_observer", lambda: observer)
    observer.patch_backward()
    with register_optimizer_step_post_hook(lambda optimizer, *_: observer.end_optimizer_step(optimizer)):
        yield recorder


def create_optimizer(optimizer_class=torch.optim.SGD):
    weight = torch.ones((), requires_grad=True)
    return weight, optimizer_class([weight], lr=0.0)


def test_loss_is_sum_of_accumulated_backward_scalars(recorder):
    weight, optimizer = create_optimizer()
    for losses, expected in (([2.0, 4.0], 3.0), ([1.0, 2.0], 1.5)):
        for loss in losses:
            (weight * loss / 2).backward()
        optimizer.step()
        assert recorder.get_progress().loss == expected


def test_loss_is_unscaled_and_excludes_step_skipped_by_grad_scaler(recorder):
    weight, optimizer = create_optimizer()
    scaler, observed = torch.amp.GradScaler("cpu", init_scale=1024), []
    for loss in (2.0, float("inf"), 3.0):
        optimizer.zero_grad()
        scaler.scale(weight * loss).backward()
        scaler.step(optimizer)
        scaler.update()
        observed.append(recorder.get_progress().loss)
    assert observed == [2.0, 2.0, 3.0]


def test_loss_is_recorded_at_first_optimizer_step(recorder):
    pairs = [create_optimizer(), create_optimizer()]
    for step in range(2):
        for (weight, optimizer), loss in zip(pairs, (1.0 + step, 100.0), strict=True):
            (weight * loss).backward()
            optimizer.step()
        assert recorder.get_progress().loss == 1.0 + step


def test_backward_with_gradient_or_inputs_is_ignored(recorder):
    weight, optimizer = create_optimizer()
    (weight * 7).backward(torch.ones(()))
    (weight * 9).backward(inputs=[weight])
    (weight * 2).backward()
    optimizer.step()
    assert recorder.get_progress().loss == 2.0


def test_lbfgs_reports_first_evaluation(recorder):
    weight = torch.tensor(3.0, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight])

    def evaluate_loss():
        optimizer.zero_grad()
        loss = weight.square()
        loss.backward()
        return loss

    optimizer.step(evaluate_loss)
    assert recorder.get_progress().loss == 9.0


def test_reported_loss_overrides_logged_loss_which_overrides_backward(recorder):
    weight, optimizer = create_optimizer()
    loss_module.record_logged_loss(torch.tensor(5.0))
    weight.backward()
    optimizer.step()
    assert recorder.get_progress().loss == 5.0
    recorder.record_report(8.0, None)
    loss_module.record_logged_loss(6.0)
    assert recorder.get_progress().loss == 8.0


def test_history_sample_loss_matches_its_step():
    recorder = Recorder(0)
    for step in (1, 2, 3):
        recorder.record_step_start()
        recorder.record_step_end(None)
        recorder.record_observed_loss(10.0 * step)
    history = recorder.get_progress().history
    assert [(sample.step, sample.loss) for sample in history] == [(1, 10.0), (2, 20.0), (3, 30.0)]
