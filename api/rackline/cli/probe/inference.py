"""Infers link bandwidths from measured flows.

The throughput of a link is a lower bound on its bandwidth. It equals the bandwidth only if the link was the
bottleneck: every other link on the flows' paths has a significantly higher measured throughput.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rackline.cli.probe.schedule import ProbeSchedule
from rackline.planner.topology import Domain
from rackline.worker.probe_format import STREAM_COUNTS, Flow, FlowMeasurement

SATURATION_RATIO = 0.8
"""The fraction of its highest measured load at which a link counts as a possible bottleneck."""
MAX_CPU_DEMAND = 0.5
"""The runnable fraction of time at which a thread counts as a possible bottleneck."""
MIN_AGREEMENT_RATIO = 0.85
_MIN_TRAFFIC_FRACTION = 0.25
"""The minimum fraction of a run's traffic for an inference, so that one stalled flow is ignored."""


@dataclass(frozen=True)
class LinkEstimate:
    link: Domain
    bandwidth: float
    """The bandwidth in bit/s. It is only a lower bound unless `is_measured` is true."""
    is_measured: bool
    note: str = ""


class _TestRun:
    """One link test in one direction."""

    def __init__(self, schedule: ProbeSchedule, measurements: Sequence[tuple[Flow, FlowMeasurement]]) -> None:
        self.flows = [(schedule.get_path(flow), measurement) for flow, measurement in measurements]
        self.loads: dict[Domain, float] = defaultdict(float)
        for path, measurement in self.flows:
            for link in path:
                self.loads[link] += measurement.throughput

    def is_limited_by(self, links: set[Domain], max_loads: dict[Domain, float]) -> bool:
        """Return whether enough traffic crossed no possibly saturated link other than `links`."""
        saturated = {
            link for link, load in self.loads.items() if load >= SATURATION_RATIO * max_loads[link]
        } - links
        return self._is_significant([saturated.isdisjoint(path) for path, _ in self.flows])

    @property
    def is_cpu_bound(self) -> bool:
        return self._is_significant(
            [measurement.cpu_demand >= MAX_CPU_DEMAND for _, measurement in self.flows]
        )

    def _is_significant(self, flow_mask: list[bool]) -> bool:
        throughputs = [measurement.throughput for _, measurement in self.flows]
        return (
            sum(itertools.compress(throughputs, flow_mask)) / max(sum(throughputs), 1) > _MIN_TRAFFIC_FRACTION
        )


def estimate_links(
    schedule: ProbeSchedule, results: Sequence[Sequence[FlowMeasurement]]
) -> list[LinkEstimate]:
    """Return an estimate for each tested link. `results` has each round forward and then in reverse."""
    runs_by_link: dict[Domain, list[_TestRun]] = defaultdict(list)
    directed_rounds = (tests for tests in schedule.rounds for _ in STREAM_COUNTS)
    for tests, measurements in zip(directed_rounds, results, strict=True):
        remaining = iter(measurements)
        for test in tests:
            runs_by_link[test.link].append(
                _TestRun(schedule, [(flow, next(remaining)) for flow in test.flows])
            )
    max_loads: dict[Domain, float] = defaultdict(float)
    for run in itertools.chain.from_iterable(runs_by_link.values()):
        for link, load in run.loads.items():
            max_loads[link] = max(max_loads[link], load)
    links = sorted(runs_by_link, key=lambda link: (link.level, link.order))
    return [_estimate_link(link, runs_by_link[link], max_loads) for link in links]


def _estimate_link(link: Domain, runs: list[_TestRun], max_loads: dict[Domain, float]) -> LinkEstimate:
    loads, lower_bound = [run.loads[link] for run in runs], max_loads[link]
    if any(run.is_cpu_bound for run in runs):
        return LinkEstimate(link, lower_bound, False, "the probe was short of CPU")
    siblings = link.ancestors[0].children
    is_bottleneck = all(run.is_limited_by({link}, max_loads) for run in runs)
    # No traffic can distinguish the only two children of a domain, and none between them depends on it.
    is_equal_pair = len(siblings) == 2 and all(
        max_loads[sibling] >= MIN_AGREEMENT_RATIO * lower_bound for sibling in siblings
    )
    is_pair_bottleneck = is_equal_pair and all(run.is_limited_by(set(siblings), max_loads) for run in runs)
    if not (is_bottleneck or is_pair_bottleneck):
        return LinkEstimate(link, lower_bound, False, "other links were full first")
    if min(loads) < MIN_AGREEMENT_RATIO * lower_bound:
        note = "its runs disagree: the network is busy, or limits each connection"
        return LinkEstimate(link, lower_bound, False, note)
    if is_bottleneck:
        return LinkEstimate(link, statistics.fmean(loads), True)
    names = " and ".join(sibling.name for sibling in siblings)
    return LinkEstimate(
        link, statistics.fmean(loads), True, f"the slower of {names}; they cannot be told apart"
    )
