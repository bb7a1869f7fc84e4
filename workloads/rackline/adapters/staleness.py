"""The DDP hook under bounded staleness, and the rules for when a script must train synchronously."""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rackline.adapters.context import AdapterContext
from rackline.adapters.ddp_hook import CommHookState
from rackline.adapters.lookahead import StaleGradients, WeightExtrapolator, list_parameters
from rackline.adapters.weight_changes import WeightChangeDetector
from rackline.plan import Plan, Traffic
from rackline.sync import Bucket
from rackline.sync.precision_controller import is_update_step
from rackline.sync.staleness import StaleGradientQueue

SYNCHRONOUS_STEPS_PER_STALENESS = 32
"""The synchronous steps after an external weight change, per step of staleness. Refilling the queue costs
`staleness` steps with zero gradients, so a script that changes its weights often must stay synchronous."""


class StalenessTracker:
    """The state that the stale models of a process share."""

    def __init__(self) -> None:
        self.overflow_count = 0
        """The number of overflowed steps of all models, since a GradScaler then skips each model's step."""
        self.extrapolator = WeightExtrapolator()
        self.change_detector = WeightChangeDetector()
        self._has_optimizer_hooks = False

    def track_model(self, module: torch.nn.Module) -> None:
        """Start to observe the weights of `module`, and the steps of all optimizers."""
        if not self._has_optimizer_hooks:
            self._has_optimizer_hooks = True
            register_optimizer_step_pre_hook(self._begin_optimizer_step)
            register_optimizer_step_post_hook(self._end_optimizer_step)
        # Under an earlier wrapper's `join()`, some ranks may have taken steps that others did not.
        self.extrapolator.reset(module.parameters())
        # An embedding with `max_norm` changes its rows in forward, differently on each rank.
        self.change_detector.watch_parameters(
            parameter
            for submodule in module.modules()
            if getattr(submodule, "max_norm", None) is None
            for parameter in submodule.parameters(recurse=False)
            if parameter.requires_grad
        )

    @torch._disable_dynamo
    def _begin_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        self.change_detector.begin_update(list_parameters(optimizer))
        self.extrapolator.begin_step(optimizer)

    @torch._disable_dynamo
    def _end_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        self.extrapolator.end_step(optimizer)
        self.change_detector.end_update(list_parameters(optimizer))


class StaleCommHookState(CommHookState):
    """The hook state that returns gradient sums delayed by `plan.staleness` steps."""

    def __init__(self, model: Any, plan: Plan, tracker: StalenessTracker, context: AdapterContext) -> None:
        self._tracker, self._progress = tracker, context.progress
        self._queue: StaleGradientQueue | None = None
        self._is_enabled, self._gradients = True, StaleGradients(plan.staleness, is_applied=True)
        self._synchronous_step_count = 0
        """The remaining number of synchronous steps after a weight change."""
        self._overflow_counts: deque[int] = deque(maxlen=2)
        """The overflow count at the start of each of the last two passes. Another model may overflow
        immediately before this model's pass."""
        self._weights = list(model.module.parameters())
        tracker.track_model(model.module)
        super().__init__(model, plan, context.optimizers)

    def disable_staleness(self, cause: str) -> None:
        """Switch to synchronous training. All ranks must call it between the same two steps."""
        if self._is_enabled:
            self._is_enabled = False
            self._progress.add_reason(f"Staleness is off: {cause}.")

    def on_forward(self, inputs: object) -> None:
        """Ignore `inputs`: parameter servers do not use input shapes."""

    def update_precisions(self) -> None:
        self._step_count += 1
        if self._queue and "adaptive" in self.plan.route.codecs and is_update_step(self._step_count):
            self._queue.update_precisions(self._group, self._agree_on_error_bound())

    def get_traffic(self) -> tuple[Traffic, ...]:
        queue = self._queue
        return queue.get_traffic() if queue else self._final_traffic

    def close(self) -> None:
        super().close()
        self._weights = []
        if self._queue:
            self._queue.close()
            self._final_traffic, self._queue = self._queue.get_traffic(), None

    def _begin_bucket(self, bucket: dist.GradBucket) -> None:
        if self._queue is None:
            keys = [parameter.key for parameter in self._parameters.values()]
            self._queue = StaleGradientQueue(self.plan, self._create_context(), keys)
        if bucket.index() == 0:
            self._begin_backward(self._queue)
        if self._is_enabled and not bucket.buffer().is_sparse:
            self._tracker.extrapolator.record_gradients(self._gradients, bucket.parameters())

    def _begin_backward(self, queue: StaleGradientQueue) -> None:
        has_overflowed = any(count != self._tracker.overflow_count for count in self._overflow_counts)
        self._overflow_counts.append(self._tracker.overflow_count)
        self._synchronous_step_count = max(0, self._synchronous_step_count - 1)
        if self._is_enabled and self._tracker.change_detector.pop_change(self._weights):
            # The gradients in flight, and the last update, belong to the replaced weights.
            self._synchronous_step_count = SYNCHRONOUS_STEPS_PER_STALENESS * self.plan.staleness
            self._tracker.extrapolator.reset(self._weights)
        elif not (self._gradients.is_applied or has_overflowed):
            # A stale sum would be added to the next pass's gradients, or replace another loss's.
            self.disable_staleness(
                "two backward passes outside no_sync() ran without an optimizer step between them"
            )
        queue.is_synchronous = not self._is_enabled or self._synchronous_step_count > 0
        self._gradients = StaleGradients(0 if queue.is_synchronous else self.plan.staleness)

    def _all_reduce(self, bucket: Bucket, weight: float) -> Future[Tensor]:
        assert self._queue
        previous_count = self._queue.overflow_count
        future = self._queue.all_reduce(bucket, weight)
        self._tracker.overflow_count += self._queue.overflow_count - previous_count
        return future
