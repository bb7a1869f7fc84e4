"""Finds the bottleneck of a job's step from the timings of its ranks.

Every rank waits for the slowest one and then for the network. So the shortest wait of any rank is the
network's, and the rest of each rank's wait is for slower ranks.
"""

import statistics
from collections.abc import Mapping, Sequence

from rackline.plan import Progress, RankProgress
from rackline.plan.progress import StepTiming
from rackline.plan.reasons import format_bandwidth, format_seconds
from rackline.spec.diagnosis import Bottleneck, Diagnosis, RankTiming

MAX_LISTED_RANKS = 32
MIN_BOTTLENECK_FRACTION = 0.2
"""The minimum fraction of the step time that is reported as a bottleneck."""

type PlacedRank = tuple[RankProgress, str | None]
"""A rank's report and its node."""


def get_network_seconds(ranks: Sequence[PlacedRank]) -> float | None:
    """Return the seconds of each step that even the slowest rank waits, or None if no rank measured it."""
    return min((rank.timing.wait_seconds for rank, _ in ranks if rank.timing), default=None)


def get_network_wait(first_report: Progress, ranks: Sequence[PlacedRank]) -> float | None:
    """Return the fraction of the step in `first_report` that all `ranks` wait, or None if it is unknown."""
    network_seconds = get_network_seconds(ranks)
    if network_seconds is None or not first_report.step_seconds:
        return first_report.network_wait  # The runtime of release 0.1.0 reports no timings by rank.
    return round(min(max(network_seconds / first_report.step_seconds, 0), 1), 4)


def diagnose_step(ranks: Sequence[PlacedRank], bandwidths: Mapping[str, float]) -> Diagnosis | None:
    """Return the diagnosis of `ranks`, or None if none has been timed. `bandwidths` is bit/s by level."""
    network_seconds = get_network_seconds(ranks) or 0.0
    timings = [
        _build_rank_timing(rank.rank, node, rank.timing, network_seconds)
        for rank, node in ranks
        if rank.timing
    ]
    timings.sort(key=lambda timing: timing.straggler_seconds)
    listed_timings = (
        timings if len(timings) <= MAX_LISTED_RANKS else [*timings[: MAX_LISTED_RANKS - 1], timings[-1]]
    )
    diagnosis = _diagnose_stall(ranks) or (_diagnose_timings(timings, bandwidths) if timings else None)
    by_rank = tuple(sorted(listed_timings, key=lambda timing: timing.rank))
    return diagnosis and diagnosis.model_copy(update={"ranks": by_rank})


def _build_rank_timing(rank: int, node: str | None, timing: StepTiming, network_seconds: float) -> RankTiming:
    compute_seconds = timing.step_seconds - timing.wait_seconds - (timing.data_seconds or 0)
    return RankTiming(
        rank=rank,
        node=node,
        data_seconds=timing.data_seconds,
        compute_seconds=round(max(compute_seconds, 0), 6),
        straggler_seconds=round(timing.wait_seconds - network_seconds, 6),
        network_seconds=network_seconds,
    )


def _describe_rank(rank: int, node: str | None) -> str:
    return f"Rank {rank} on {node}" if node else f"Rank {rank}"


def _diagnose_stall(ranks: Sequence[PlacedRank]) -> Diagnosis | None:
    """Return the diagnosis of an overdue step, or None.

    A rank reports its stack once its step is overdue. The blocking rank is one that is not in an exchange.
    """
    overdue = [(rank, node) for rank, node in ranks if rank.stack]
    if not overdue:
        return None
    rank, node = min(overdue, key=lambda entry: (entry[0].waiting, entry[0].step, entry[0].rank))
    activity = "has been in one gradient exchange" if rank.waiting else "has not started a step"
    return Diagnosis(
        bottleneck=Bottleneck.STALL,
        message=f"{_describe_rank(rank.rank, node)} {activity} for {rank.step_age:.0f} s. "
        "Its stack shows whether it is stalled, or evaluating or saving.",
        rank=rank.rank,
        stack=rank.stack,
    )


def _diagnose_timings(timings: Sequence[RankTiming], bandwidths: Mapping[str, float]) -> Diagnosis:
    """Return the bottleneck of `timings`, which starts with the slowest rank."""
    slowest, *others = timings
    data_seconds = slowest.data_seconds or 0.0
    step_seconds = data_seconds + slowest.compute_seconds + slowest.network_seconds
    median_compute_seconds = statistics.median_low(timing.compute_seconds for timing in others or timings)
    excess_seconds = {
        Bottleneck.DATA_LOADING: data_seconds,
        Bottleneck.SLOW_RANK: slowest.compute_seconds - median_compute_seconds,
        Bottleneck.NETWORK: slowest.network_seconds,
    }
    bottleneck = max(excess_seconds, key=excess_seconds.__getitem__)
    if not step_seconds or excess_seconds[bottleneck] < MIN_BOTTLENECK_FRACTION * step_seconds:
        message = "Computation takes most of each step. Data loading, slow ranks and the network cost little."
        return Diagnosis(bottleneck=Bottleneck.COMPUTE, message=message)

    subject, fraction = _describe_rank(slowest.rank, slowest.node), excess_seconds[bottleneck] / step_seconds
    if bottleneck == Bottleneck.NETWORK:
        wait = format_seconds(slowest.network_seconds)
        message = f"All ranks wait {wait} for the network, {fraction:.0%} of a step."
        if bandwidths:
            level = min(bandwidths, key=bandwidths.__getitem__)
            message += f" The slowest links are between {level}s, at {format_bandwidth(bandwidths[level])}."
        return Diagnosis(bottleneck=bottleneck, message=message)
    if bottleneck == Bottleneck.DATA_LOADING:
        message = (
            f"{subject} spends {format_seconds(data_seconds)} between steps, {fraction:.0%} of a step. "
            "Check its data loader's workers and its storage."
        )
    else:
        message = (
            f"{subject} computes for {format_seconds(slowest.compute_seconds)} a step, and the others for "
            f"{format_seconds(median_compute_seconds)}. Check its node, and the size of its batches."
        )
    return Diagnosis(bottleneck=bottleneck, message=message, rank=slowest.rank)
