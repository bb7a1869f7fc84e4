"""Decides when to measure the links and which route to use, from step times. It does no communication."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from rackline.plan import Route
from rackline.plan.cost import is_native
from rackline.plan.step_model import ComputeTimes, get_step_penalty

MAX_TRIAL_COUNT = 3
TRIAL_MARGIN = 1.2
"""The error factor of the estimates. Routes within this factor of the best estimate are timed."""
SLOWDOWN_FACTOR = 1.25
"""The step slowdown, caused by network wait, that triggers a measurement if it lasts for two windows."""
IMMEDIATE_SLOWDOWN_FACTOR = 2.0
"""The slowdown that triggers a measurement in one window. Other load on a host often causes a smaller one."""
MAX_SEARCH_FRACTION = 0.005
"""The fraction of training time spent on periodic measurements, which detect recovered links."""
MIN_CHANGE_FACTOR = 1.5
"""The factor below which a change in measured bandwidth or compute time is treated as noise."""


class StepTimes(NamedTuple):
    """The medians of a window of steps, combined over the ranks."""

    step: float
    wait: float
    """The minimum gradient wait over the ranks, which is pure network time."""
    backward: float
    deviation: float = 0.0
    """Half of the range of the window's step times."""

    @property
    def compute(self) -> ComputeTimes:
        return ComputeTimes(self.step - self.wait, self.backward)


class Measurement(NamedTuple):
    """The result of measuring the links."""

    bandwidths: dict[str, float]
    """Bit/s by level name."""
    seconds: float
    """The duration of the measurement."""


class RoutePolicy:
    """Selects a route by timing those with the lowest estimated step time, each over a window of steps."""

    def __init__(
        self,
        route: Route,
        measure_links: Callable[[], Measurement],
        estimate_routes: Callable[[dict[str, float], ComputeTimes], dict[Route, float]],
    ) -> None:
        """Start on `route`. `estimate_routes` returns the estimated step seconds of the permitted routes."""
        self.route = route
        self.measurement: Measurement | None = None
        self._measure_links, self._estimate_routes = measure_links, estimate_routes
        self._trials: deque[Route] = deque()
        self._estimates: dict[Route, float] = {}
        self._results: dict[Route, StepTimes] = {}
        self._baseline: StepTimes | None = None
        """The times of `route` when it was selected. None during a search."""
        self._searched_bandwidths: dict[str, float] = {}
        self._seconds_since_measurement = 0.0
        self._previous_slowdown = 1.0

    @property
    def is_searching(self) -> bool:
        """Whether routes are still being timed."""
        return self._baseline is None

    def update_route(self, times: StepTimes, step_count: int) -> Route:
        """Record the `times` of the last `step_count` steps on `route`, and return the route to use next."""
        self._seconds_since_measurement += times.step * step_count
        has_slowed, has_compute_dropped = self._detect_slowdown(times), self._has_compute_dropped(times)
        has_changed = has_slowed or has_compute_dropped
        if self.measurement is None or has_changed or self._is_measurement_due(self.measurement):
            # The measurement covers the workers' links, and not a helper's link or cores.
            has_helper_route_slowed = _has_helpers(self.route) and has_slowed
            self.measurement = self._measure_links()
            self._seconds_since_measurement, self._previous_slowdown = 0.0, 1.0
            bandwidths = self.measurement.bandwidths
            if has_helper_route_slowed or has_compute_dropped or self._has_network_changed(bandwidths):
                self._start_search(times, bandwidths)
            else:
                self._baseline = times
        if self.is_searching:
            self._results[self.route] = times
            if self._trials:
                self.route = self._trials.popleft()
            else:
                self.route = self._select_timed_route()
                self._baseline = self._results[self.route]
        return self.route

    def get_measured_seconds(self, route: Route) -> float | None:
        """Return the step time of `route` in the latest search, or None if it was not timed there."""
        return self._results[route].step if route in self._results else None

    def _select_timed_route(self) -> Route:
        """Return the fastest timed route. Within the noise, prefer the native one, then a lower estimate."""
        best, *others = sorted(
            self._results, key=lambda route: (not is_native(route), self._get_penalized_estimate(route))
        )
        for route in others:
            times, best_times = self._results[route], self._results[best]
            noise = min(times.deviation + best_times.deviation, times.step * (TRIAL_MARGIN - 1))
            if (times.step + noise) * get_step_penalty(route) < best_times.step * get_step_penalty(best):
                best = route
        return best

    def _get_penalized_estimate(self, route: Route) -> float:
        return self._estimates.get(route, math.inf) * get_step_penalty(route)

    def _has_compute_dropped(self, times: StepTimes) -> bool:
        """Return whether steps compute much faster than in the search, so they overlap less of the transfer.

        The first steps are often slowed by compilation or by a cold data loader.
        """
        searched = None if self.is_searching else self._results.get(self.route)
        return searched is not None and times.compute.total * MIN_CHANGE_FACTOR < searched.compute.total

    def _detect_slowdown(self, times: StepTimes) -> bool:
        """Record the slowdown in `times`, and return whether it is large or lasting enough to measure."""
        if not (self._baseline and self._baseline.step):
            return False
        slowdown = 1 + (times.wait - self._baseline.wait) / self._baseline.step
        is_sustained = min(self._previous_slowdown, slowdown) > SLOWDOWN_FACTOR
        self._previous_slowdown = slowdown
        return is_sustained or slowdown > IMMEDIATE_SLOWDOWN_FACTOR

    def _is_measurement_due(self, last: Measurement) -> bool:
        if self.is_searching or is_native(self.route):
            return False
        return self._seconds_since_measurement * MAX_SEARCH_FRACTION > last.seconds

    def _has_network_changed(self, bandwidths: dict[str, float]) -> bool:
        if self._searched_bandwidths.keys() != bandwidths.keys():
            return True
        ratios = (bandwidths[level] / previous for level, previous in self._searched_bandwidths.items())
        return any(max(ratio, 1 / ratio) > MIN_CHANGE_FACTOR for ratio in ratios)

    def _start_search(self, times: StepTimes, bandwidths: dict[str, float]) -> None:
        self._searched_bandwidths, self._baseline, self._results = bandwidths, None, {}
        estimates = self._estimates = self._estimate_routes(bandwidths, times.compute)
        limit = min(estimates.values(), default=0.0) * TRIAL_MARGIN
        candidates = sorted(
            (route for route, seconds in estimates.items() if seconds <= limit),
            key=self._get_penalized_estimate,
        )
        if is_native(self.route):
            # A route cannot shorten the compute time, so it gains nothing where the network wait is small.
            candidates = [
                route
                for route in candidates
                if times.compute.total * get_step_penalty(route) < times.step
                and self._get_penalized_estimate(route) < self._get_penalized_estimate(self.route)
            ]
        trials = candidates[:MAX_TRIAL_COUNT]
        if _has_helpers(self.route):
            # A helper may be far slower than its estimate, so the best route without one is timed too,
            # unless even its estimate is slower than the measured steps.
            host_routes = [route for route in estimates if not _has_helpers(route)]
            best = min(host_routes, key=self._get_penalized_estimate, default=None)
            if best and best not in trials and estimates[best] < times.step * TRIAL_MARGIN:
                trials.append(best)
        self._trials = deque(route for route in trials if route != self.route)


def _has_helpers(route: Route) -> bool:
    return route.offload != "none" or route.strategy == "parameter-server"
