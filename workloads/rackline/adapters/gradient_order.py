"""Restores the bucket layout that a resumed DDP model had before the restart.

DDP reduces its first step in buckets of parameter order, and then rebuilds them in the order in which the
gradients became ready. Among three ranks or more, a value's position in its bucket determines the order of
the additions, so the first step after a resume would round differently from an uninterrupted run.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from rackline.plan import Plan

AttachModel = Callable[[Any], Plan | None]
"""Attaches the runtime to a DDP model, and returns its Plan."""


class GradientOrderRegistry:
    """Holds each DDP model's parameter indexes in gradient order.

    It identifies a model by its construction order relative to the last `load_state_dict`. A replay
    communicates, so it runs in that call or in the model's constructor, which all ranks reach together.
    """

    def __init__(self) -> None:
        self._is_enabled = False
        self._orders: dict[int, list[int]] = {}
        self._models: list[tuple[weakref.ref[Any], AttachModel]] = []
        self._first_index = 0
        self._handles: list[RemovableHandle] = []

    def register_model(self, model: Any, attach: AttachModel) -> None:
        """Add the newly constructed DDP `model`, and replay its order if one was loaded."""
        model_index = self._first_index + len(self._models)
        self._models.append((weakref.ref(model), attach))
        self._replay_order(model_index, model, attach)

    def record_order(self, model: Any, plan: Plan | None) -> None:
        """Record the order of `model`, unless it is recorded. Call it before the first forward pass."""
        if not (self._is_enabled and _can_replay(model, plan)):
            return
        models = enumerate((reference() for reference, _ in self._models), self._first_index)
        model_index = next((index for index, candidate in models if candidate is model), None)
        if model_index is None or self._orders.get(model_index):
            return
        parameters = list(model.module.parameters())
        order = self._orders[model_index] = []
        recorded_indexes: set[int] = set()

        def record_gradient(index: int, _: Tensor) -> None:
            if index not in recorded_indexes:
                recorded_indexes.add(index)
                order.append(index)

        self._handles += [
            parameter.register_post_accumulate_grad_hook(functools.partial(record_gradient, index))
            for index, parameter in enumerate(parameters)
            if parameter.requires_grad
        ]

    def state_dict(self) -> dict[int, list[int]]:
        """Stop recording, and return the orders. Call it between steps."""
        while self._handles:
            self._handles.pop().remove()
        return self._orders

    def load_state_dict(self, state_dict: dict[int, list[int]]) -> None:
        """Replay the orders in `state_dict`, now or at model construction, and enable recording.

        All ranks must call it together.
        """
        self._orders, self._first_index, self._is_enabled = dict(state_dict), -len(self._models), True
        for model_index, (reference, attach) in enumerate(self._models, self._first_index):
            if (model := reference()) is not None:
                self._replay_order(model_index, model, attach)

    def _replay_order(self, model_index: int, model: Any, attach: AttachModel) -> None:
        if (order := self._orders.get(model_index)) and _can_replay(model, attach(model)):
            parameters = list(model.module.parameters())
            _replay_backward(model, [parameters[index] for index in order])


@functools.cache
def get_gradient_order_registry() -> GradientOrderRegistry:
    """Return this process's GradientOrderRegistry."""
    return GradientOrderRegistry()


def _can_replay(model: Any, plan: Plan | None) -> bool:
    """Return whether the buckets of `model` affect exact results, and a replay has no other effect."""
    if not (plan and plan.fidelity == "exact" and not plan.staleness and plan.world_size > 2):
        return False
    if model.find_unused_parameters or model.static_graph or model.mixed_precision:
        return False
    has_sparse_gradients = any(getattr(module, "sparse", False) is True for module in model.module.modules())
    has_hooks = any(
        parameter._backward_hooks
        or parameter._post_accumulate_grad_hooks
        or hasattr(parameter, "_in_backward_optimizers")
        for parameter in model.module.parameters()
    )
    return not has_sparse_gradients and not has_hooks


@torch.enable_grad()
def _replay_backward(model: Any, parameters: list[Tensor]) -> None:
    """Reduce zero gradients in the order of `parameters`, and rebuild the buckets in that order."""
    # Autograd runs the node that was created last first.
    outputs = [parameter.view_as(parameter) for parameter in reversed(parameters)]
    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward([])
    torch.autograd.backward(outputs, [output.new_zeros(()).expand_as(output) for output in outputs])
    for parameter in parameters:
        parameter.grad = None
    model.reducer._rebuild_buckets()
