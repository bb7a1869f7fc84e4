"""The communication hook that passes one DDP model's buckets to a Communicator."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel.distributed import _find_tensors

from rackline.adapters.memory import needs_residuals
from rackline.adapters.optimizers import OptimizerRegistry
from rackline.adapters.residuals import get_residual_registry
from rackline.plan import Plan, Route, Traffic
from rackline.plan.cost import is_native
from rackline.sync import Bucket, CommContext, Communicator, Parameter
from rackline.sync.precision_controller import PrecisionController, is_update_step

_PLACEHOLDER_PARAMETER = Parameter(-1, (1,))


class CommHookState:
    """The state of one model's communication hook.

    It must not refer to the model: DDP's reducer holds it through a reference that the garbage collector
    cannot traverse.
    """

    def __init__(self, model: Any, plan: Plan, optimizers: OptimizerRegistry) -> None:
        """Register the hook on the DDP `model`. `plan` describes the ranks of its process group."""
        self.plan = plan
        self.communicator: Communicator | None = None
        """The model's Communicator. None until the first bucket."""
        self.user_hook: Callable[[dist.GradBucket], Future[Tensor]] | None = None
        """A hook that the script registered later. DDP accepts only one, so `_run_hook` calls it."""
        self.active_rank_count: dist.Work | None = None
        """Under `join(divide_by_initial_world_size=False)`, DDP's count of the ranks that have inputs."""
        self._group, self._device = model.process_group, model.device
        self.precision_controller: PrecisionController | None = None
        self._optimizers = optimizers
        self._step_count = 0
        self._early_forward_passes: list[list[int]] = []
        self._final_traffic: tuple[Traffic, ...] = ()
        self._parameters = {
            # DDP reduces a complex number as two real ones.
            id(tensor): Parameter(key, (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape))
            for key, tensor in enumerate(model.module.parameters())
        }
        # Not `register_comm_hook`, which would make the hook part of the model when that is pickled.
        dist._register_comm_hook(model.reducer, self, CommHookState._run_hook)

    def on_forward(self, inputs: object) -> None:
        """Pass the shapes of a forward pass's `inputs` to the strategy."""
        if is_native(self.plan.route):
            return
        dimensions = [
            size for tensor in _find_tensors(inputs) if not tensor.is_nested for size in tensor.shape
        ]
        if self.communicator:
            self.communicator.on_forward(dimensions)
        else:
            self._early_forward_passes.append(dimensions)

    def end_step(self) -> None:
        """End the step after a backward pass.

        Under `skip_all_reduce_unused_params`, no bucket may be the last.
        """
        if self.communicator:
            self.communicator.end_step()

    def configure(self, route: Route) -> None:
        """Use `route` from the next step."""
        self.plan = self.plan.with_route(route)
        if self.communicator and self.precision_controller:
            self.communicator.configure(route)
            self.precision_controller.reset(self._agree_on_error_bound())
            self._step_count = 0

    def update_precisions(self) -> None:
        """Count a step, and update the codec's precisions in an update step. All ranks must call it."""
        self._step_count += 1
        if (
            self.precision_controller
            and needs_residuals(self.plan.route)
            and is_update_step(self._step_count)
        ):
            self.precision_controller.update(self._group, self._agree_on_error_bound())

    def get_traffic(self) -> tuple[Traffic, ...]:
        """Return the bytes that this rank has sent for the model."""
        communicator = self.communicator
        return communicator.get_traffic() if communicator else self._final_traffic

    def close(self) -> None:
        """Release the Communicator and the process group, and keep the traffic counters."""
        self._group = self.active_rank_count = self.precision_controller = None
        if self.communicator:
            self.communicator.close()
            self._final_traffic, self.communicator = self.communicator.get_traffic(), None

    def _run_hook(self, bucket: dist.GradBucket) -> Future[Tensor]:
        if self.user_hook:
            return self.user_hook(bucket)
        rank_count = self.plan.world_size
        if self.active_rank_count:
            rank_count = self.active_rank_count.get_future().wait()[0].item()
        weight, values = 1 / rank_count, bucket.buffer()
        is_dense = not values.is_sparse and values.numel() > 0
        if is_native(self.plan.route):
            values.mul_(weight)
            if self.communicator and is_dense:
                self.communicator.flush_residuals(self._convert_bucket(bucket))
            return self._all_reduce_natively(values)
        self._begin_bucket(bucket)
        if is_dense:
            return self._all_reduce(self._convert_bucket(bucket), weight)
        # Sparse and empty gradients are small already.
        futures = [self._all_reduce_natively(values.mul_(weight))]
        if bucket.is_last():
            # A placeholder bucket notifies the strategy of the end of the step.
            placeholder = Bucket(
                torch.zeros(1, device=self._device), (_PLACEHOLDER_PARAMETER,), bucket.index()
            )
            futures.append(self._all_reduce(placeholder, weight))
        return torch.futures.collect_all(futures).then(lambda done: done.wait()[0].wait())

    def _convert_bucket(self, bucket: dist.GradBucket) -> Bucket:
        parameters = tuple(self._parameters[id(tensor)] for tensor in bucket.parameters())
        return Bucket(bucket.buffer(), parameters, bucket.index(), bucket.is_last())

    def _all_reduce_natively(self, values: Tensor) -> Future[Tensor]:
        work = dist.all_reduce(values, group=self._group, async_op=True)
        future: Future[Tensor] = work.get_future().then(lambda done: done.wait()[0])
        return future

    def _begin_bucket(self, bucket: dist.GradBucket) -> None:
        if self.communicator is None:
            self.communicator = Communicator(self.plan, self._create_context())
            get_residual_registry().register_communicator(self.communicator)
            keys = [parameter.key for parameter in self._parameters.values()]
            self.precision_controller = PrecisionController(self.communicator, keys)
            self._step_count = 0
            for dimensions in self._early_forward_passes:
                self.communicator.on_forward(dimensions)

    def _all_reduce(self, bucket: Bucket, weight: float) -> Future[Tensor]:
        assert self.communicator
        return self.communicator.all_reduce(bucket, weight)

    def _agree_on_error_bound(self) -> float:
        return self._optimizers.agree_on_error_bound(self._parameters, self._group, self._device)

    def _create_context(self) -> CommContext:
        # This all-reduce raises if a rank has failed, whereas a store rendezvous would block until timeout.
        dist.all_reduce(torch.zeros(1, device=self._device), group=self._group)
        return CommContext.from_process_group(self._group, self._device)
