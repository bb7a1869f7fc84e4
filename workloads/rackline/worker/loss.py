"""Observes the loss of a script that does not call `report`, without synchronizing with the device."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rackline.adapters.steps import StepCounter
from rackline.worker.recorder import get_recorder

MAX_PENDING_COPIES = 8


class ScalarReader:
    """Passes scalars to `on_value`. One on a GPU arrives in a later call, once its copy has finished."""

    def __init__(self, on_value: Callable[[float], None]) -> None:
        self._on_value = on_value
        self._copies: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def submit_scalar(self, scalar: Tensor) -> None:
        """Start to read `scalar`, which `is_readable_scalar` must accept."""
        if not scalar.is_cuda:
            self._on_value(scalar.item())
            return
        while self._copies and self._copies[0][1].query():
            self._on_value(self._copies.popleft()[0].item())
        if len(self._copies) < MAX_PENDING_COPIES:
            host_scalar, event = scalar.detach().to("cpu", non_blocking=True), torch.cuda.Event()
            event.record(torch.cuda.current_stream(scalar.device))
            self._copies.append((host_scalar, event))


def is_readable_scalar(value: object) -> bool:
    """Return whether `value` is a plain one-element tensor that can be read without a side effect."""
    if type(value) is not Tensor or value.numel() != 1 or not value.is_floating_point():
        return False
    return value.is_cpu or (value.is_cuda and not torch.cuda.is_current_stream_capturing())


class LossObserver:
    """The loss is the sum of the unscaled scalars that were backpropagated for one optimizer step."""

    def __init__(self) -> None:
        self._reader = ScalarReader(self._record_loss)
        self._steps = StepCounter()
        self._first: Tensor | float | None = None
        self._total: Tensor | float | None = None
        self._scale: Tensor | None = None
        self._is_backward_ignored = False

    def patch_backward(self) -> None:
        """Wrap `torch.autograd.backward`, which `Tensor.backward` calls, and GradScaler."""
        scaler_class: Any = torch.amp.GradScaler
        original_backward = torch.autograd.backward
        original_scale, original_update = scaler_class.scale, scaler_class.update

        @torch._disable_dynamo
        def add_loss(loss: object) -> None:
            self._add_loss(loss)

        def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
            # With `grad_tensors` or `inputs`, the tensor is an activation or the objective of an inner step.
            if grad_tensors is None and kwargs.get("inputs") is None:
                add_loss(tensors)
            return original_backward(tensors, grad_tensors, *args, **kwargs)

        def scale(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = original_scale(scaler, *args, **kwargs)
            self._scale = getattr(scaler, "_scale", None)
            return outputs

        def update(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            # After an overflow the optimizer's step is skipped, and its losses must not enter the next sum.
            self._first = self._total = None
            return original_update(scaler, *args, **kwargs)

        torch.autograd.backward = functools.wraps(original_backward)(backward)
        scaler_class.scale = functools.wraps(original_scale)(scale)
        scaler_class.update = functools.wraps(original_update)(update)

    def end_optimizer_step(self, optimizer: object) -> None:
        """Report the losses since the last call, if `optimizer` is the first of its training step."""
        # L-BFGS evaluates one loss several times in a step.
        loss = self._first if isinstance(optimizer, torch.optim.LBFGS) else self._total
        self._first = self._total = None
        if loss is None or not self._steps.begins_step(id(optimizer)):
            return
        if isinstance(loss, float):
            self._record_loss(loss)
        else:
            self._reader.submit_scalar(loss)

    def record_logged_loss(self, loss: object) -> None:
        """Report a loss from a trainer's log. Backpropagated scalars are ignored from now on."""
        if isinstance(loss, float):
            self.ignore_backward()
            self._record_loss(loss)
        elif isinstance(loss, Tensor) and is_readable_scalar(loss):
            self.ignore_backward()
            self._reader.submit_scalar(loss)

    def ignore_backward(self) -> None:
        """Stop observing `backward`."""
        self._is_backward_ignored, self._first, self._total = True, None, None

    def _add_loss(self, loss: Any) -> None:
        scale, self._scale = self._scale, None
        if self._is_backward_ignored or not is_readable_scalar(loss):
            return
        if scale is None and loss.is_cpu:
            value = loss.item()  # This needs no synchronization, and is cheaper than a copy.
        else:
            value = loss.detach().to(torch.float32, copy=True)
            if scale is not None:
                value /= scale.to(value.device, non_blocking=True)
        if self._total is None:
            self._first = self._total = value
        elif isinstance(self._total, float) or isinstance(value, float) or self._total.device == value.device:
            self._total = self._total + value

    def _record_loss(self, loss: float) -> None:
        get_recorder().record_observed_loss(loss)


@functools.cache
def get_loss_observer() -> LossObserver:
    """Return this process's LossObserver."""
    return LossObserver()


@torch._disable_dynamo
def record_logged_loss(loss: object) -> None:
    """Report `loss`, from a trainer's log, if it is a scalar."""
    get_loss_observer().record_logged_loss(loss)
