"""Selects the route of one DDP model, attaches its hook, and adapts the route between steps."""

import time
import weakref
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from rackline.adapters.context import AdapterContext
from rackline.adapters.ddp_buckets import shrink_buckets
from rackline.adapters.ddp_hook import CommHookState
from rackline.adapters.ddp_memory import ResidualMemoryCheck
from rackline.adapters.ddp_reductions import ReductionTracker
from rackline.adapters.measurements import summarize_measurements
from rackline.adapters.memory import is_gpu, needs_residuals, without_residuals
from rackline.adapters.route_agreement import agree_on_route
from rackline.adapters.staleness import StaleCommHookState, StalenessTracker
from rackline.adapters.steps import StepTimer, is_capturing
from rackline.plan import Plan, Route
from rackline.plan.cost import is_native
from rackline.plan.reasons import describe_route, format_bytes
from rackline.plan.routes import select_route_for_size
from rackline.plan.strategy_registry import get_strategy_spec
from rackline.sync.tuner import RouteTuner

SUMMARY_INTERVAL_SECONDS = 2.0
"""The interval between measurement summaries. Each runs the cost model, which can take milliseconds."""


class DdpModelState:
    """The route and hook of one DDP model, without a reference to the model.

    While the route is DDP's native all-reduce, no hook is registered.
    """

    def __init__(
        self,
        model: Any,
        context: AdapterContext,
        staleness: StalenessTracker,
        initial_trainable_ids: list[int],
    ) -> None:
        self._context, self._staleness = context, staleness
        self._initial_trainable_ids = initial_trainable_ids
        self._device, self._timer = model.device, StepTimer(model.device)
        self._active_rank_count: dist.Work | None = None
        self._memory_check: ResidualMemoryCheck | None = None
        self._is_graph_captured = self._begins_step = False
        self._has_reduced = self._has_new_reducer = False
        self.reductions: ReductionTracker | None = None
        """None until the first forward pass, and if the gradients bypass DDP's reducer."""
        self._next_summary_time = 0.0
        self.hook: CommHookState | None = None
        self.tuner: RouteTuner | None = None
        self.plan: Plan | None = None
        """The Plan of the model's process group, with its current route. None if not attached."""
        if cause := _get_unsupported_reason(model, context.plan):
            context.report_not_attached(cause)
            return

        ranks, value_bytes = dist.get_process_group_ranks(model.process_group), _get_value_bytes(model)
        gradient_bytes = model._get_ddp_logging_data()["total_parameter_size_bytes"]
        plan = self.plan = agree_on_route(
            context.plan.select_ranks(ranks), ranks, select_route_for_size, gradient_bytes, value_bytes
        )
        self._selected_route = plan.route
        # Timing must not change the results of a script that enables deterministic algorithms.
        request = None if torch.are_deterministic_algorithms_enabled() else plan.tuning
        if is_gpu(model.device) and (request or _has_residuals_on_device(plan)):
            self._memory_check = ResidualMemoryCheck(context, model.device, gradient_bytes / value_bytes)
            plan = self.plan = plan.with_route(without_residuals(plan.route))
        if request:
            self.tuner = RouteTuner(
                plan, request, model.process_group, model.device, value_bytes, self._has_memory_for_route
            )
        if model.find_unused_parameters:
            self.plan = replace(plan, staleness=0)
        self._attach_hook(model)
        self._report_route(plan)
        if plan.staleness and model.find_unused_parameters:
            context.progress.add_reason(
                "Staleness is off: DDP would drop late gradients of parameters that a step does not use."
            )

    def begin_forward(self, model: Any, inputs: object) -> None:
        """End the input timing and attach the hook.

        Call it before each forward pass with gradients enabled.
        """
        self._context.inputs.end_wait(self._device)
        self._attach_hook(model)
        if self.reductions is None and _has_bucket_reducer(model):
            self.reductions = ReductionTracker(model, set(self._initial_trainable_ids), self._begin_step)
            self._context.stop_counting_optimizer_steps()
        if self.hook:
            self.hook.on_forward(inputs)

    def end_backward(self, model: Any) -> None:
        """End the step if DDP has reduced the gradients of `model`.

        Call it after every backward pass. All ranks end the same steps.
        """
        if self.reductions is None:
            return
        if reduction := self.reductions.pop_reduction(model.reducer):
            self._timer.record_step(reduction.backward_start, reduction.backward_end)
            self._end_step(model)
        elif self.reductions.has_gradients:
            self._context.inputs.begin_wait()

    def enter_join(self, model: Any) -> None:
        """Attach the hook and disable staleness. All ranks must call it before they enter `join()`."""
        self._attach_hook(model)
        if isinstance(self.hook, StaleCommHookState):
            self.hook.disable_staleness("under join() the ranks wait for each other in every step")

    def set_active_rank_count(self, model: Any, count: dist.Work | None) -> None:
        """Store the all-reduce with which `join()` counts the ranks that still have inputs, if any."""
        self._active_rank_count = count
        if self.hook:
            divides_by_active_count = count and not model._divide_by_initial_world_size
            self.hook.active_rank_count = count if divides_by_active_count else None

    def delegate_to_user_hook(self) -> None:
        """Stop tuning the route, because the script registered a hook after the first forward pass."""
        gradient_bytes = self.plan.gradient_bytes if self.plan else None
        self.plan = self.tuner = None
        self._context.progress.record_attach_status(
            False, "The script has since registered a communication hook of its own.", None, gradient_bytes
        )

    def _attach_hook(self, model: Any, can_replace_reducer: bool = True) -> None:
        plan, progress = self.plan, self._context.progress
        if self.hook or plan is None or is_native(plan.route):
            return
        if can_replace_reducer:
            is_replaced = shrink_buckets(model, plan.gradient_bytes or 0, self._initial_trainable_ids)
            self._has_new_reducer = is_replaced and self._has_reduced
        if plan.staleness:
            self.hook = StaleCommHookState(model, plan, self._staleness, self._context)
        else:
            self.hook = CommHookState(model, plan, self._context.optimizers)
        progress.add_traffic_source(self.hook.get_traffic)
        weakref.finalize(model, self.hook.close)

    def _begin_step(self) -> None:
        self._begins_step = self._context.steps.begins_step(id(self))
        if self._begins_step:
            self._context.progress.record_step_start()

    def _end_step(self, model: Any) -> None:
        context, self._has_reduced = self._context, True
        context.memory.record_peaks()
        context.record_device_wait(self._device)
        if self._begins_step:
            times = self._timer.latest
            context.progress.record_step_end(times.wait if times else None, context.inputs.pop_seconds())
        if self.hook:
            self.hook.end_step()
        if self._has_new_reducer and not model._join_config.enable:
            # DDP would do this in the next forward pass, with a broadcast that the script cannot expect.
            model.reducer._rebuild_buckets()
        self._has_new_reducer = False
        # A CUDA graph replays the buffers of the route and precisions that it was captured with.
        self._is_graph_captured |= is_capturing(self._device)
        if self._is_graph_captured:
            return
        if (self.hook or self.tuner or self._memory_check) and self._is_step_on_all_ranks(model):
            if self.hook:
                self.hook.update_precisions()
            self._update_route(model)
        if self.plan and time.monotonic() >= self._next_summary_time:
            self._next_summary_time = time.monotonic() + SUMMARY_INTERVAL_SECONDS
            policy = self.tuner.policy if self.tuner else None
            measurements = summarize_measurements(self.plan, policy, self.hook, self._timer.latest)
            context.progress.record_measurements(self.plan.gradient_bytes, measurements)

    def _is_step_on_all_ranks(self, model: Any) -> bool:
        """Return False if a rank has no inputs left under `join()`, and only shadows DDP's collectives."""
        if not model._join_config.enable:
            return True
        if self._active_rank_count is None:  # Only the first of several joinables counts the ranks.
            return False
        active_count: float = self._active_rank_count.get_future().wait()[0].item()
        return active_count == dist.get_world_size(model.process_group)

    def _update_route(self, model: Any) -> None:
        if self.plan is None or (route := self._select_next_route(model, self.plan.route)) == self.plan.route:
            return
        self.plan = self.plan.with_route(route)
        if self.hook:
            self.hook.configure(route)
        elif model._join_config.enable:  # A rank may have run its last forward pass.
            self._attach_hook(model, can_replace_reducer=False)
        self._report_route(self.plan)

    def _select_next_route(self, model: Any, route: Route) -> Route:
        if (check := self._memory_check) and check.has_memory is None:
            check.update(model.process_group)
            if check.has_memory is False:
                self._context.progress.add_reason(
                    f"A codec with residuals needs {format_bytes(check.required_bytes)} of GPU memory, "
                    "which exceeds a rank's headroom."
                )
            return self._selected_route if check.has_memory and not self.tuner else route
        if self.tuner is None:
            return route
        if self.tuner.policy.is_searching:
            # The host may be several steps ahead of a GPU, and would report the previous route's times.
            self._timer.wait_for_device()
        return self.tuner.end_step(self._timer.latest)

    def _has_memory_for_route(self, route: Route) -> bool:
        if self._memory_check is None or not needs_residuals(route):
            return True
        has_residuals = self.plan is not None and needs_residuals(self.plan.route)
        return has_residuals or self._memory_check.try_reserve()

    def _report_route(self, plan: Plan) -> None:
        size = format_bytes(plan.gradient_bytes or 0)
        reason = f"The ranks average {size} of gradients by {describe_route(plan)}."
        self._context.progress.record_attach_status(
            not is_native(plan.route), reason, plan.route, plan.gradient_bytes
        )


def _has_bucket_reducer(model: Any) -> bool:
    return not (model._use_python_reducer or model._delay_all_reduce_all_params)


def _has_residuals_on_device(plan: Plan) -> bool:
    """Return whether the route keeps residuals on the model's device, and not with a copy on the host."""
    return needs_residuals(plan.route) and get_strategy_spec(plan.route).runs_on_device and not plan.staleness


def _get_value_bytes(model: Any) -> int:
    """Return the element size of most of the gradients' bytes. A complex number is two real ones."""
    bytes_by_size = Counter({4: 0})
    for parameter in model.module.parameters():
        if parameter.requires_grad:
            bytes_by_size[parameter.dtype.to_real().itemsize] += parameter.nbytes
    return bytes_by_size.most_common(1)[0][0]


def _get_unsupported_reason(model: Any, plan: Plan) -> str | None:
    world_size = dist.get_world_size()
    if world_size != plan.world_size:
        return f"it has {world_size} ranks, and the job was planned for {plan.world_size}"
    if dist.get_world_size(model.process_group) == 1:
        return "there is only one rank" + ("" if world_size == 1 else " in its DDP group")
    if not _has_bucket_reducer(model):
        return "its gradients do not pass through DDP's buckets"
    if hook := model._get_ddp_logging_data().get("comm_hook"):
        return f"it has a communication hook of its own, {hook}"
    if model.is_multi_device_module or model.device_type not in ("cpu", "cuda"):
        return "its model is not on the CPU or on one CUDA device"
    return None
