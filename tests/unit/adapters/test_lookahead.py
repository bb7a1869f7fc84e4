"""Weight extrapolation under staleness, and the detection of weights that change outside a step."""

import math
from collections import deque

import pytest
import torch

from rackline.adapters.lookahead import StaleGradients, WeightExtrapolator
from rackline.adapters.weight_changes import WeightChangeDetector


class ExtrapolatedOptimizer:
    """Extrapolates the steps of the one-parameter `optimizer` and of its `inner_optimizers`."""

    def __init__(self, optimizer, *inner_optimizers):
        self._optimizer, self._extrapolator = optimizer, WeightExtrapolator()
        for observed in (optimizer, *inner_optimizers):
            observed.register_step_pre_hook(lambda stepped, *_: self._extrapolator.begin_step(stepped))
            observed.register_step_post_hook(lambda stepped, *_: self._extrapolator.end_step(stepped))

    def apply_gradients(self, *gradients, staleness=2):
        [weight] = self._optimizer.param_groups[0]["params"]
        for gradient in gradients:
            weight.grad = torch.full_like(weight, gradient)
            self._extrapolator.record_gradients(StaleGradients(staleness), [weight])
            self._optimizer.step()
        return weight.item()


@pytest.fixture
def weight():
    return torch.zeros(1, requires_grad=True)


def test_weights_are_extrapolated_only_while_gradients_are_stale(weight):
    optimizer = ExtrapolatedOptimizer(torch.optim.SGD([weight], lr=1))
    assert [optimizer.apply_gradients(gradient) for gradient in (-1, -4, 0)] == [1 + 2, 5 + 8, 5]
    assert optimizer.apply_gradients(-1, staleness=0) == 6


def test_nested_optimizers_extrapolate_once(weight):
    class OuterOptimizer(torch.optim.Optimizer):
        def step(self):
            inner.step()

    inner = torch.optim.SGD([weight], lr=1)
    assert ExtrapolatedOptimizer(OuterOptimizer([weight], {}), inner).apply_gradients(-1) == 3


def test_nan_update_does_not_propagate_to_loaded_checkpoint(weight):
    optimizer = ExtrapolatedOptimizer(torch.optim.SGD([weight], lr=1))
    assert math.isnan(optimizer.apply_gradients(-1, math.nan))
    weight.detach().fill_(7)
    assert optimizer.apply_gradients(0) == 7


def test_step_skipped_by_fused_optimizer_does_not_change_weights(weight):
    fused = torch.optim.SGD([weight], lr=1, fused=True)
    optimizer = ExtrapolatedOptimizer(fused)
    expected = optimizer.apply_gradients(-1)
    fused.grad_scale, fused.found_inf = None, torch.ones(())
    assert optimizer.apply_gradients(math.inf) == expected


@pytest.mark.parametrize(("staleness", "should_converge"), [(0, False), (2, True)])
def test_stale_gradients_with_momentum_converge_only_with_extrapolation(weight, staleness, should_converge):
    optimizer = ExtrapolatedOptimizer(torch.optim.SGD([weight], lr=0.1, momentum=0.9))
    gradients = deque([0, 0])
    for _ in range(300):
        gradients.append(weight.item() - 1)
        optimizer.apply_gradients(gradients.popleft(), staleness=staleness)
    assert (abs(weight.item() - 1) < 0.01) is should_converge


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128])
def test_detector_reports_only_changes_outside_optimizer_steps(dtype):
    weights, detector = [torch.ones(3, 5, dtype=dtype).T], WeightChangeDetector()

    def run_step(update):
        detector.begin_update(weights)
        weights[0].add_(update)
        detector.end_update(weights)

    detector.watch_parameters(weights)
    run_step(1)
    assert not detector.pop_change(weights)
    weights[0].mul_(2).div_(2)
    assert not detector.pop_change(weights)
    weights[0][0, 0] = 7
    run_step(1)
    assert detector.pop_change(weights)
    run_step(math.nan)
    assert not detector.pop_change(weights)
    weights[0].fill_(1)
    assert detector.pop_change(weights)
