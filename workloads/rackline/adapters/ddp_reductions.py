"""Detects the backward passes in which DDP reduces a model's gradients.

They are the only event that DDP requires of every rank. The ranks may differ in their forward passes, in
their calls of `torch.autograd.grad`, and in whether the loss depends on the model's output at all.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import Node, get_gradient_edge

from rackline.adapters.steps import Timestamp


def is_in_backward() -> bool:
    """Return whether this thread is running a part of a backward pass."""
    return torch._C._current_graph_task_id() != -1


def create_observed_engine(on_start: Callable[[], None], on_end: Callable[[], None]) -> Any:
    """Return a replacement for `Variable._execution_engine` that reports each outermost backward pass.

    `on_end` runs on the script's thread, after a pass that succeeded. The engine's own callbacks cannot do
    this: under reentrant checkpointing, a parameter's hook queues them on a nested pass.
    """
    engine = Variable._execution_engine
    run_unobserved = engine.run_backward

    def run_backward(_: object, /, *arguments: Any, **keywords: Any) -> Any:
        if is_in_backward():
            return run_unobserved(*arguments, **keywords)
        on_start()
        gradients = run_unobserved(*arguments, **keywords)
        on_end()
        return gradients

    # All instances of the engine's class share one C++ engine.
    methods = {"run_backward": torch._disable_dynamo(run_backward, recursive=False)}
    return type("ObservedEngine", (type(engine),), methods)()


class Reduction(NamedTuple):
    """The times of a backward pass whose gradients DDP has reduced."""

    backward_start: Timestamp
    backward_end: Timestamp
    """The time at which gradient computation ended and DDP began to wait for the reduction."""


class ReductionTracker:
    """Tracks the state of one DDP model's reducer, through hooks on the same autograd nodes."""

    def __init__(self, model: Any, trainable_ids: Container[int], on_start: Callable[[], None]) -> None:
        """Register the hooks.

        `trainable_ids` are the parameters that the reducer was built for. Each reduction calls `on_start`.
        """
        self._device, self._on_start = model.device, on_start
        self._check_finalized = type(model.reducer)._check_reducer_finalized
        self._is_expected = self._is_reducing = False
        self._thread_id: int | None = None
        """The id of the training thread. Another thread's backward pass must not end this reduction."""
        self._backward_thread_ids: dict[int, None] = {}
        """The threads that are in a backward pass, in the order in which they entered it."""
        self._graph_task_id: int | None = None
        self._backward_start: Timestamp | None = None
        self._backward_end: Timestamp | None = None
        self.has_gradients = False
        """Whether the latest backward pass has reached the model's parameters."""
        parameters = [
            parameter
            for name, parameter in model.module.named_parameters()
            if id(parameter) in trainable_ids and name not in model.parameters_to_ignore
        ]
        if not (model.find_unused_parameters or model.static_graph):
            # A reduction needs every gradient, so two hooks suffice. These usually run last and first.
            parameters = parameters[:1] + parameters[1:][-1:]
        for parameter in parameters:
            handle = _get_gradient_accumulator(parameter).register_prehook(self._record_gradient)
            weakref.finalize(model, handle.remove)

    def expect_reduction(self) -> None:
        """Record that the next gradients are reduced. Call it with `Reducer.prepare_for_backward`."""
        self._is_expected = True
        if not is_in_backward():
            self._thread_id = threading.get_ident()

    def begin_backward(self) -> None:
        """Record the start of an outermost backward pass, which may not reach the model."""
        self.has_gradients = False
        self._backward_thread_ids[threading.get_ident()] = None
        if self._is_expected and not self._is_reducing:
            self._backward_start = Timestamp(self._device)

    def pop_reduction(self, reducer: Any) -> Reduction | None:
        """Return the reduction that `reducer` has completed since the last call, if any."""
        self._backward_thread_ids.pop(threading.get_ident(), None)
        if not self._is_reducing or self._thread_id not in (None, threading.get_ident()):
            return None
        try:
            self._check_finalized(reducer)
        except RuntimeError:
            return None  # The remaining gradients, or `finalize_backward`, are still pending.
        end = self._backward_end or Timestamp(self._device)
        reduction = Reduction(self._backward_start or end, end)
        self._is_expected = self._is_reducing = False
        self._backward_start = self._backward_end = None
        return reduction

    def _record_gradient(self, _: object) -> None:
        self.has_gradients = True
        if not self._is_expected:
            return
        if not self._is_reducing:
            self._is_reducing = True
            self._thread_id = self._find_backward_thread()
            self._on_start()
        if (graph_task_id := torch._C._current_graph_task_id()) != self._graph_task_id:
            self._graph_task_id = graph_task_id
            # DDP queues its wait later, on the pass that computes the last gradient.
            Variable._execution_engine.queue_callback(functools.partial(self._end_graph_task, graph_task_id))

    def _find_backward_thread(self) -> int | None:
        """Return the id of the thread that started the backward pass in which this hook runs.

        A CPU's hooks run on that thread. A GPU's do not, so there the forward pass's thread is preferred.
        """
        active_ids = self._backward_thread_ids.copy()
        candidates = (threading.get_ident(), self._thread_id, *reversed(active_ids))
        return next((thread_id for thread_id in candidates if thread_id in active_ids), self._thread_id)

    def _end_graph_task(self, graph_task_id: int) -> None:
        if graph_task_id == self._graph_task_id:
            self._backward_end = Timestamp(self._device)


def _get_gradient_accumulator(parameter: Tensor) -> Node:
    """Return the node that accumulates into `parameter.grad`. The reducer keeps it, even if frozen."""
    requires_grad = parameter.requires_grad
    with torch.enable_grad():
        node: Node = get_gradient_edge(parameter.requires_grad_(True)).node
    parameter.requires_grad_(requires_grad)
    return node
