"""The collectives of a sharded model on one process group, and their route."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rackline.adapters.context import AdapterContext
from rackline.adapters.memory import needs_residuals, without_residuals
from rackline.adapters.route_agreement import agree_on_route
from rackline.adapters.sharded_memory import (
    agree_on_memory_budget,
    estimate_cache_bytes,
    estimate_max_buffer_bytes,
    estimate_residual_bytes,
    raise_malloc_thresholds,
)
from rackline.adapters.sharded_parameter import ShardedParameter, build_shard_layouts
from rackline.adapters.sharded_status import GroupStatus, report_model_status
from rackline.adapters.weight_cache import WeightCache
from rackline.codecs import Layout, reset_residuals_on_overflow
from rackline.plan import Plan, Route, Traffic
from rackline.plan.codec_registry import get_lowest_ratio_codec
from rackline.plan.cost import is_native, with_native_all_reduce
from rackline.plan.network import Network
from rackline.plan.sharded_cost import list_cache_levels
from rackline.plan.sharded_routes import estimate_sharded_step_seconds, select_sharded_route
from rackline.sync import Bucket, CommContext, Communicator
from rackline.sync.precision_controller import PrecisionController, is_update_step
from rackline.sync.route_policy import StepTimes
from rackline.sync.tuner import RouteTuner

BACKWARD_FRACTION = 2 / 3
"""Of a step's computation, for the tuner's estimates: backward has twice the operations of forward."""
MAX_CONSECUTIVE_BUDGET_ATTEMPTS = 64
"""Later attempts to measure the headroom back off exponentially: a model may never see an optimizer step."""


class ShardedGroup:
    """The collectives and the route of one process group of a sharded model.

    All ranks of `group` must call its collectives and `update_route` in the same order.

    It takes no persistent memory until the ranks have measured their headroom. Call `report_status` once all
    of a model's groups exist.
    """

    def __init__(
        self,
        context: AdapterContext,
        framework: str,
        group: dist.ProcessGroup,
        device: torch.device,
        units: Sequence[Sequence[ShardedParameter]],
        gather_count: int,
        agree_on_error_bound: Callable[[], float],
    ) -> None:
        """Create the state for `group`.

        `units` are the parameters that are gathered together, `gather_count` times a step.

        With a `gather_count` of 0, the ranks are replicas that only all-reduce.
        """
        self._context, self._framework, self._group, self._device = context, framework, group, device
        self._units, self.gather_count = units, gather_count
        self._agree_on_error_bound = agree_on_error_bound
        self.has_reduced = False
        """Adapters set it when the group reduces gradients, on any route."""
        self.cache: WeightCache | None = None
        self.communicator: Communicator | None = None
        """None until the first route that is not the framework's own."""
        self.status_groups = [self]
        """The groups of the same model, which the status describes together."""
        self._budget_bytes: float | None = None
        self._buffer_bytes, self._budget_attempt_count = 0.0, 0
        self._reservation = context.memory.create_reservation(device)
        self._layouts: dict[int, tuple[list[int], list[Layout]]] = {}
        self._closed_traffic: list[Traffic] = []
        self._reduction_count, self._step_start = 0, (time.perf_counter(), context.waits.total_seconds)

        ranks = dist.get_process_group_ranks(group)
        parameters = [parameter for unit in units for parameter in unit]
        self._keys = [parameter.key for parameter in parameters]
        self._gradient_numel, bytes_by_size = 0, Counter({4: 0})
        for parameter in parameters:
            numel = parameter.shard_numel * (len(ranks) if gather_count else 1)
            bytes_by_size[parameter.dtype.itemsize] += numel * parameter.dtype.itemsize
            self._gradient_numel += numel if parameter.is_trainable else 0
        self._value_bytes = value_bytes = bytes_by_size.most_common(1)[0][0]
        plan = context.plan.select_ranks(ranks)
        self.plan = plan = agree_on_route(
            plan, ranks, select_sharded_route, bytes_by_size.total(), value_bytes, gather_count
        )
        """The plan, with the route in use."""
        self._tuning_group, self._tuner = group, self._create_tuner(plan, group)
        self._is_follower = False
        self._followers: list[ShardedGroup] = []
        """The groups that take this one's route, at their next `update_route`."""
        self._requested_route = self._selected_route = self._restrict_route(plan.route)
        context.progress.add_traffic_source(self.get_traffic)
        self._apply_route()

    @property
    def is_native(self) -> bool:
        """Whether the framework's own collectives are to be used."""
        return is_native(self.plan.route)

    def tune_with_shard_group(self, shards: "ShardedGroup") -> None:
        """Select one route for these replicas and their `shards`, which must together cover all ranks.

        A step's time depends on every group of the mesh, so separate tuners would time each other's trials.
        """
        ranks, world = list(range(self._context.plan.world_size)), dist.group.WORLD
        model_bytes = shards.plan.gradient_bytes or 0
        plan = agree_on_route(
            self._context.plan, ranks, select_sharded_route, model_bytes, self._value_bytes, 0
        )
        if world and (tuner := self._create_tuner(plan, world)):
            self._tuning_group, self._tuner, self._followers = world, tuner, [shards]
            shards._tuner, shards._is_follower = None, True
            for group in (self, shards):
                group._requested_route = group._restrict_route(plan.route)
                group._apply_route()

    def update_route(self) -> None:
        """Adapt the route and precisions. Call it between steps."""
        has_reduced, self.has_reduced = self.has_reduced, False
        if self.cache:
            self.cache.wait_for_updates()
        if has_reduced and self.communicator and not self.is_native:
            self._end_reduction(self.communicator)
        if self._budget_bytes is None:
            if self._tuner or not self.is_native:
                self._measure_budget()
        elif has_reduced and self._tuner:
            self._tune_route(self._tuner)
        if self._requested_route != self._selected_route:
            self._apply_route()
            self.report_status()

    def get_shard_layouts(self, parameters: Sequence[ShardedParameter], index: int) -> list[Layout]:
        """Return the layout of each rank's shards of `parameters`. The last result for `index` is cached."""
        keys = [parameter.key for parameter in parameters]
        if index not in self._layouts or self._layouts[index][0] != keys:
            self._layouts[index] = keys, build_shard_layouts(parameters, range(self.plan.world_size))
        return self._layouts[index][1]

    def reduce_scatter(
        self, output: Tensor, input: Tensor, shards: Sequence[Layout], weight: float, index: int
    ) -> Future[Tensor]:
        """Reduce `input`, the concatenation of `shards`. Each `index` has its own residuals."""
        assert self.communicator
        return self.communicator.reduce_scatter(output, input, shards=shards, weight=weight, key=str(index))

    def all_reduce(self, bucket: Bucket, weight: float) -> Future[Tensor]:
        """Replace `bucket.values` by the sum over ranks of `weight * bucket.values`."""
        assert self.communicator
        return self.communicator.all_reduce(bucket, weight)

    def all_gather(self, output: Tensor, input: Tensor, index: int = 0) -> Future[Tensor]:
        """Write to `output` the exact concatenation of every rank's `input`.

        Gathers that are in flight together need different values of `index`.
        """
        assert self.communicator
        return self.communicator.all_gather(output, input, key=f"{input.dtype}/{len(input)}/{index}")

    def gather(
        self, output: Tensor, input: Tensor, parameters: Sequence[ShardedParameter], is_refreshed: bool
    ) -> Callable[[], object]:
        """Start to gather `input`, this rank's shards of `parameters`.

        Return the completion callback.

        `is_refreshed` means that `cache.refresh` was called for the forward pass in progress.
        """
        shard_bytes = sum(parameter.shard_numel * parameter.dtype.itemsize for parameter in parameters)
        if not (self.cache and 0 < shard_bytes == input.nbytes and self.cache.has_parameters(parameters)):
            return self.all_gather(output, input, parameters[0].key).wait
        # A backward pass must use the weights of its forward pass.
        if not is_refreshed and torch._C._current_graph_task_id() == -1:
            self.cache.refresh(True, [parameter.key for parameter in parameters])
        return self.cache.gather(output, parameters)

    @contextmanager
    def observe_optimizer_step(self, keys: Sequence[int] | None = None) -> Iterator[None]:
        """Attribute to an optimizer the changes, in this context, of the parameters with `keys`, or all."""
        buckets = self.cache.list_buckets(keys) if self.cache else []
        for bucket in buckets:
            bucket.begin_optimizer_step()
        yield
        for bucket in buckets:
            bucket.end_optimizer_step()

    def get_traffic(self) -> list[Traffic]:
        """Return the bytes that this rank has sent for the group."""
        sources: tuple[Communicator | WeightCache | None, ...] = (self.communicator, self.cache)
        return [
            *self._closed_traffic,
            *(traffic for source in sources if source for traffic in source.get_traffic()),
        ]

    def close(self) -> None:
        """Release everything but the traffic counts, including the script's process group."""
        self._close_cache()
        if communicator := self.communicator:
            communicator.close()
            self.communicator = None
            self._closed_traffic += communicator.get_traffic()
            del self._precision_controller
        del self._tuning_group, self._followers, self._reservation
        del self._group, self._tuner, self._units, self._agree_on_error_bound

    def report_status(self) -> None:
        """Report the routes of all `status_groups`."""
        report_model_status(self._context, [group._get_status() for group in self.status_groups])

    def _create_tuner(self, plan: Plan, group: dist.ProcessGroup) -> RouteTuner | None:
        # Timing must not change the results of a script that asks for determinism.
        if not plan.tuning or Network(plan).node_count == 1 or torch.are_deterministic_algorithms_enabled():
            return None
        estimate = functools.partial(estimate_sharded_step_seconds, self.gather_count)
        return RouteTuner(
            plan, plan.tuning, group, self._device, self._value_bytes, self._has_memory_for_route, estimate
        )

    def _tune_route(self, tuner: RouteTuner) -> None:
        previous_route = tuner.policy.route
        if (route := tuner.end_step(self._measure_step())) != previous_route:
            for group in (self, *self._followers):
                group._requested_route = group._restrict_route(route)

    def _restrict_route(self, route: Route) -> Route:
        """Return `route` without the codecs of levels whose links this group does not cross."""
        levels = Network(self.plan).max_member_counts
        if not levels:
            return with_native_all_reduce(self.plan).route
        codecs = (codec if level in levels else "none" for level, codec in enumerate(route.codecs))
        return replace(route, codecs=tuple(codecs))

    def _measure_budget(self) -> None:
        self._budget_attempt_count += 1
        is_power_of_two = self._budget_attempt_count.bit_count() == 1
        if self._budget_attempt_count > MAX_CONSECUTIVE_BUDGET_ATTEMPTS and not is_power_of_two:
            return
        self._budget_bytes = agree_on_memory_budget(self._context, self._reservation, self._tuning_group)
        if self._budget_bytes is not None:
            self._apply_route()
            self.report_status()

    def _has_memory_for_route(self, route: Route) -> bool:
        return estimate_residual_bytes(self.plan, route, self._gradient_numel) <= (self._budget_bytes or 0)

    def _apply_route(self) -> None:
        route = self._selected_route = self._requested_route
        self.plan = self.plan.with_route(
            route if self._has_memory_for_route(route) else without_residuals(route)
        )
        buffer_bytes = estimate_residual_bytes(self.plan, self.plan.route, self._gradient_numel)
        level = self._select_cache_level((self._budget_bytes or 0) - buffer_bytes)
        if self.cache and self.cache.level == level:
            self.cache.configure(self.plan.route)
        else:
            self._close_cache()
            if level is not None:
                self.cache = WeightCache(self.plan, level, self._group, self._device, self._units)
        if level is not None:
            buffer_bytes += estimate_cache_bytes(self.plan, level, self._units)
        self._reserve_memory(buffer_bytes)
        if not self.is_native:
            self._configure_communicator()
        elif self.communicator:
            self.communicator.load_state_dict({"precisions": {}, "residuals": {}})
        self._buffer_bytes = buffer_bytes

    def _reserve_memory(self, buffer_bytes: float) -> None:
        if self._tuner or self._is_follower:  # A later route may take more.
            cached_units = self._units if self._can_cache else ()
            buffer_bytes = estimate_max_buffer_bytes(self.plan, self._gradient_numel, cached_units)
        self._reservation.size_bytes = min(buffer_bytes, self._budget_bytes or 0)

    def _select_cache_level(self, budget_bytes: float) -> int | None:
        if self.is_native or not self._can_cache:
            return None
        levels = list_cache_levels(Network(self.plan), self.plan.route)
        return next(
            (
                level
                for level in levels
                if estimate_cache_bytes(self.plan, level, self._units) <= budget_bytes
            ),
            None,
        )

    @property
    def _can_cache(self) -> bool:
        return any(
            parameter.get_shard and parameter.shard_numel for unit in self._units for parameter in unit
        )

    def _configure_communicator(self) -> None:
        if self.communicator:
            self.communicator.configure(self.plan.route)
        else:
            context = CommContext.from_process_group(self._group, self._device)
            self.communicator = Communicator(self.plan, context)
            if self._device.type == "cpu":
                raise_malloc_thresholds()
        codecs, rounding_count = self.plan.route.codecs, None
        if self.gather_count > 1:  # A reduce-scatter rounds once at each level.
            levels = Network(self.plan).max_member_counts
            rounding_count = [codecs[level] for level in levels].count(get_lowest_ratio_codec(codecs))
        self._precision_controller = PrecisionController(self.communicator, self._keys, rounding_count)
        self._reduction_count = 0
        if needs_residuals(self.plan.route):
            self._precision_controller.reset(self._agree_on_error_bound())

    def _close_cache(self) -> None:
        cache, self.cache = self.cache, None
        if cache:
            cache.close()
            self._closed_traffic += cache.get_traffic()

    def _end_reduction(self, communicator: Communicator) -> None:
        communicator.end_step()
        if not needs_residuals(self.plan.route):
            return
        # After a reduce-scatter, an overflow shows in its owner's result, and in other ranks' residuals.
        communicator.wait_for_device()
        feedbacks = communicator.list_feedbacks()
        residuals = [feedback.residual for feedback in feedbacks if feedback.residual is not None]
        reset_residuals_on_overflow(feedbacks, residuals)
        self._reduction_count += 1
        if is_update_step(self._reduction_count):
            self._precision_controller.update(self._group, self._agree_on_error_bound())

    def _measure_step(self) -> StepTimes:
        start_seconds, start_wait_seconds = self._step_start
        self._step_start = now, wait_seconds = time.perf_counter(), self._context.waits.total_seconds
        step = now - start_seconds
        wait = min(step, wait_seconds - start_wait_seconds)
        return StepTimes(step, wait, BACKWARD_FRACTION * (step - wait))

    def _get_status(self) -> GroupStatus:
        return GroupStatus(
            self._framework,
            is_sharded=self.gather_count > 0,
            plan=self.plan,
            cache_level=self.cache.level if self.cache else None,
            buffer_bytes=self._buffer_bytes,
            budget_bytes=self._budget_bytes,
            is_memory_limited=self.plan.route != self._selected_route or (self._can_cache and not self.cache),
        )
