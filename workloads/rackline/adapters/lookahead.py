"""Extrapolates the weights, so that a stale gradient is computed near the point where it will be applied.

With momentum, stale gradients make the weights overshoot for several steps. So, as in Nesterov's method, the
parameters are extrapolated by `staleness` times the optimizer's last update. All ranks make the same updates,
and stay identical. State is keyed by parameter, because ranks collect a discarded DDP wrapper at different
times.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer
from torch.utils.weak import WeakIdKeyDictionary


@dataclass
class StaleGradients:
    """The gradients that one backward pass has returned."""

    staleness: int
    """The age of the gradients in steps. Zero in a synchronous step."""
    is_applied: bool = False
    """Whether an optimizer step has applied any of these gradients."""


class WeightExtrapolator:
    """Extrapolates stale weight updates. Call `begin_step` and `end_step` around every optimizer's step."""

    def __init__(self) -> None:
        self._unapplied_gradients = WeakIdKeyDictionary()
        self._last_updates = WeakIdKeyDictionary()
        self._weights_before_step = WeakIdKeyDictionary()

    def record_gradients(self, gradients: StaleGradients, parameters: Iterable[Tensor]) -> None:
        """Record that `parameters` hold `gradients`, so that their next update is extrapolated."""
        for parameter in parameters:
            self._unapplied_gradients[parameter] = gradients
            if parameter not in self._last_updates:
                self._last_updates[parameter] = 0.0

    def reset(self, parameters: Iterable[Tensor]) -> None:
        """Discard the last update of `parameters`, and treat their current weights as unextrapolated."""
        for parameter in parameters:
            self._last_updates.pop(parameter, None)

    def begin_step(self, optimizer: Optimizer) -> None:
        """Save the weights that `optimizer` is about to update."""
        # Where one optimizer wraps another, as ZeRO does, only the inner one's update is extrapolated.
        self._weights_before_step.clear()
        for parameter in list_parameters(optimizer):
            if parameter.requires_grad and parameter in self._last_updates:
                self._weights_before_step[parameter] = parameter.detach().clone()

    def end_step(self, optimizer: Optimizer) -> None:
        """Extrapolate the updates that `optimizer` has made from stale gradients."""
        for parameter in list_parameters(optimizer):
            gradients = self._unapplied_gradients.pop(parameter, None)
            previous_weights = self._weights_before_step.pop(parameter, None)
            if gradients:
                gradients.is_applied = True
            if previous_weights is None or parameter.grad is None:
                continue
            if gradients and gradients.staleness:
                found_inf = getattr(optimizer, "found_inf", None)
                self._extrapolate_weights(parameter, previous_weights, gradients.staleness, found_inf)
            else:
                del self._last_updates[parameter]

    def _extrapolate_weights(
        self, parameter: Tensor, previous_weights: Tensor, staleness: int, found_inf: object
    ) -> None:
        weights, last_update = parameter.detach(), self._last_updates[parameter]
        # A script may load a checkpoint after a NaN, which must not propagate to the loaded weights.
        update = torch.sub(weights, previous_weights, out=previous_weights).nan_to_num_(0, 0, 0)
        if isinstance(found_inf, Tensor):  # A GradScaler sets it to make a fused optimizer skip the step.
            update = torch.where(found_inf.to(update.device) > 0, last_update, update)
        weights.add_(update - last_update, alpha=staleness)
        self._last_updates[parameter] = update


def list_parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    """Yield the parameters of all groups of `optimizer`."""
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
