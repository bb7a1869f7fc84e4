"""Tracks the optimizers of each parameter, which determine the compression error bound."""

from collections.abc import Callable, Container, Iterator
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from rackline.codecs.precision import get_error_bound

WRAPPER_OPTIMIZER_NAMES = {"ZeroRedundancyOptimizer"}
"""Optimizers that delegate the update to an inner optimizer, which is observed separately."""


class OptimizerRegistry:
    """Observes every optimizer's steps."""

    def __init__(self, on_step: Callable[[Optimizer], None]) -> None:
        self._on_step = on_step
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._hook = register_optimizer_step_post_hook(self._record_step)

    def observe_compiled_steps(self) -> None:
        """Also observe steps under `torch.compile`, at the cost of a graph break after each."""
        self._hook.remove()
        self._hook = register_optimizer_step_post_hook(self._record_untraced_step)

    def __iter__(self) -> Iterator[Optimizer]:
        """Iterate over the optimizers that have taken a step."""
        return iter(self._optimizers)

    def agree_on_error_bound(
        self, parameter_ids: Container[int], group: dist.ProcessGroup, device: torch.device
    ) -> float:
        """Return the error bound of the optimizers of `parameter_ids`, as the minimum over `group`.

        It is the strictest bound until an optimizer that holds one of them has taken a step.
        """
        names = {
            type(optimizer).__name__
            for optimizer in self._optimizers
            for parameter_group in optimizer.param_groups
            if any(id(parameter) in parameter_ids for parameter in parameter_group["params"])
        }
        bound = torch.tensor(
            [get_error_bound(names - WRAPPER_OPTIMIZER_NAMES)], dtype=torch.float64, device=device
        )
        dist.all_reduce(bound, dist.ReduceOp.MIN, group)
        return bound.item()

    @torch._disable_dynamo
    def _record_untraced_step(self, optimizer: Optimizer, *_: object) -> None:
        self._optimizers.add(optimizer)
        self._on_step(optimizer)

    def _record_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._optimizers.add(optimizer)
            self._on_step(optimizer)
