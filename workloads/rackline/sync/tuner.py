"""Adapts a job's route to its measured links and step times. The ranks agree on it at step boundaries."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor

from rackline.plan import Plan, Route, RouteRequest
from rackline.plan.step_model import ComputeTimes, estimate_route_step_seconds, with_bandwidths
from rackline.sync.context import uses_nccl
from rackline.sync.link_probe import measure_link_bandwidths
from rackline.sync.route_policy import Measurement, RoutePolicy, StepTimes

WARM_UP_STEP_COUNT = 2
"""The first steps on a route allocate buffers, connect, and wait for DDP to rebuild its buckets."""
ADAPTIVE_WARM_UP_STEP_COUNT = 4
"""The first precision updates of the `adaptive` codec rebuild its compressors."""
MIN_WINDOW_STEP_COUNT = 3
MIN_WINDOW_SECONDS = 0.1
"""Short steps are noisy, and would show the cost of sharing their times."""
STEADY_WINDOW_STEP_COUNT = 5

StepEstimator = Callable[[Plan, RouteRequest, int, float, ComputeTimes], dict[Route, float]]


class RouteTuner:
    """Selects the route from measured step times.

    All ranks must call `end_step` for the same steps. Every window of steps, they share their times.
    """

    def __init__(
        self,
        plan: Plan,
        request: RouteRequest,
        group: dist.ProcessGroup,
        device: torch.device,
        value_bytes: float,
        is_route_affordable: Callable[[Route], bool] = lambda route: True,
        estimate_step_seconds: StepEstimator = estimate_route_step_seconds,
    ) -> None:
        """Create the tuner.

        `plan` describes the ranks of `group`, and has the real `gradient_bytes`.

        `is_route_affordable` tells whether this rank has the memory for a route. `estimate_step_seconds`
        lists and prices the candidate routes.
        """
        self._plan, self._request, self._group, self._value_bytes = plan, request, group, value_bytes
        self._device = device if uses_nccl(group, device) else torch.device("cpu")
        self._is_route_affordable, self._estimate_step_seconds = is_route_affordable, estimate_step_seconds
        self.policy = RoutePolicy(plan.route, self._measure_links, self._estimate_routes)
        self._samples: list[StepTimes] = []
        self._skipped_step_count = _count_warm_up_steps(plan.route)
        self._step_count, self._window_step_count = 0, MIN_WINDOW_STEP_COUNT

    def end_step(self, times: StepTimes | None) -> Route:
        """Record this rank's latest `times`, if any are known, and return the route for the next step."""
        self._step_count += 1
        if times and self._step_count > self._skipped_step_count:
            self._samples.append(times)
        if self._step_count < self._skipped_step_count + self._window_step_count:
            return self.policy.route

        previous_route, combined = self.policy.route, self._combine_samples()
        route = self.policy.update_route(combined, self._step_count)
        minimum = MIN_WINDOW_STEP_COUNT if self.policy.is_searching else STEADY_WINDOW_STEP_COUNT
        self._window_step_count = max(minimum, math.ceil(MIN_WINDOW_SECONDS / max(combined.step, 1e-3)))
        self._skipped_step_count = 0 if route == previous_route else _count_warm_up_steps(route)
        self._step_count, self._samples = 0, []
        return route

    def _combine_samples(self) -> StepTimes:
        steps, waits, backwards, _ = zip(*self._samples or [StepTimes(0.0, 0.0, 0.0)], strict=True)
        step, negated_wait, backward, step_range = self._all_reduce_max(
            [median(steps), -median(waits), median(backwards), max(steps) - min(steps)]
        )
        return StepTimes(step, -negated_wait, backward, step_range / 2)

    def _all_reduce_max(self, values: list[float]) -> list[float]:
        tensor: Tensor = torch.tensor(values, dtype=torch.float32, device=self._device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def _measure_links(self) -> Measurement:
        start = time.perf_counter()
        bandwidths = measure_link_bandwidths(self._plan, self._group, self._device)
        (seconds,) = self._all_reduce_max([time.perf_counter() - start])
        return Measurement(bandwidths, seconds)

    def _estimate_routes(self, bandwidths: dict[str, float], compute: ComputeTimes) -> dict[Route, float]:
        plan = replace(with_bandwidths(self._plan, bandwidths), accelerated=self._device.type == "cuda")
        estimates = self._estimate_step_seconds(
            plan, self._request, plan.gradient_bytes or 0, self._value_bytes, compute
        )
        # The ranks' math libraries may round a near tie differently, so they share each estimate.
        routes = sorted(estimates, key=Route.to_json)
        shared = self._all_reduce_max(
            [estimates[route] if self._is_route_affordable(route) else math.inf for route in routes]
        )
        return {route: seconds for route, seconds in zip(routes, shared, strict=True) if seconds < math.inf}


def _count_warm_up_steps(route: Route) -> int:
    return ADAPTIVE_WARM_UP_STEP_COUNT if "adaptive" in route.codecs else WARM_UP_STEP_COUNT
