from dataclasses import replace

import pytest

from rackline.cli.diagnosis_view import format_diagnosis
from rackline.lifecycle import ProgressReport, compute_decision
from rackline.lifecycle.untrusted import read_progress
from rackline.plan import Progress, RankProgress
from rackline.plan.progress import Measurements, StepTiming
from tests.unit.lifecycle.builders import build_running_snapshot

DEFAULT_MEASUREMENTS = Measurements(
    {"node": 2e9, "rack": 1e8}, 3.4, 0.18, native_step_seconds=4.0, native_step_measured=True
)


def build_ranks(*timings):
    """Return a RankProgress for each of `timings`, which are (data, compute, wait) in seconds."""
    return [
        RankProgress(rank, step=9, timing=StepTiming(data + compute + wait, wait, data))
        for rank, (data, compute, wait) in enumerate(timings)
    ]


def build_snapshot(ranks, measurements=DEFAULT_MEASUREMENTS):
    snapshot = build_running_snapshot(len(ranks))
    first = Progress(step=9, step_seconds=1.0, network_wait=0.99, measurements=measurements)
    reports = {
        pod.name: ProgressReport(replace(first, ranks=(rank,)))
        for pod, rank in zip(snapshot.pods, ranks, strict=True)
    }
    return replace(snapshot, progress_reports=reports)


@pytest.mark.parametrize(
    ("timings", "bottleneck", "rank", "evidence"),
    [
        ([(0, 0.1, 0.9), (0.89, 0.1, 0.01), (0, 0.1, 0.9)], "DataLoading", 1, "Rank 1 on n1 spends 890 ms"),
        ([(0.9, 0.1, 0)] * 3, "DataLoading", 0, "90% of a step"),
        (
            [(0, 0.3, 0.7), (0, 0.3, 0.7), (0, 0.95, 0.05)],
            "SlowRank",
            2,
            "950 ms a step, and the others for 300 ms",
        ),
        ([(0, 0.2, 0.8), (0, 0.25, 0.75)], "Network", None, "between racks, at 100 Mbit/s"),
        ([(0.02, 0.9, 0.08), (0.02, 0.95, 0.03)], "Compute", None, "Computation takes most"),
    ],
)
def test_diagnosis_reports_bottleneck_and_rank(timings, bottleneck, rank, evidence):
    diagnosis = compute_decision(build_snapshot(build_ranks(*timings))).status.progress.diagnosis
    assert (diagnosis.bottleneck, diagnosis.rank) == (bottleneck, rank)
    assert evidence in diagnosis.message


def test_wait_for_slow_data_loader_is_not_reported_as_network_wait():
    progress = compute_decision(
        build_snapshot(build_ranks((0, 0.01, 0.99), (0.98, 0.01, 0.01)))
    ).status.progress
    assert (progress.network_wait, progress.display.network_wait) == (0.01, "1%")
    assert [timing.straggler_seconds for timing in progress.diagnosis.ranks] == [0.98, 0]


def test_stall_diagnosis_reports_stack_of_blocking_rank():
    waiting, stalled = build_ranks((0, 1, 0), (0, 1, 0))
    ranks = [
        replace(waiting, waiting=True, step_age=40, stack=("train.py:9 in main",)),
        replace(stalled, step_age=41, stack=("train.py:4 in load_batch",)),
    ]
    diagnosis = compute_decision(build_snapshot(ranks)).status.progress.diagnosis
    assert (diagnosis.bottleneck, diagnosis.rank, diagnosis.stack) == ("Stall", 1, ranks[1].stack)


def test_diagnosis_of_large_job_lists_only_slowest_ranks():
    ranks = build_ranks(*[(0, 0.5, 0.5)] * 99, (0, 1, 0))
    listed = compute_decision(build_snapshot(ranks)).status.progress.diagnosis.ranks
    assert (len(listed), listed[-1].rank) == (32, 99)


@pytest.mark.parametrize(("is_measured", "source"), [(True, "measured"), (False, "predicted")])
def test_diagnose_prints_measurements_and_speedup_source(is_measured, source):
    snapshot = build_snapshot(
        build_ranks((0, 0.2, 0.8)), replace(DEFAULT_MEASUREMENTS, native_step_measured=is_measured)
    )
    text = " ".join(
        " ".join(
            format_diagnosis(snapshot.job.model_copy(update={"status": compute_decision(snapshot).status}))
        ).split()
    )
    for expected in (
        "Bottleneck: Network",
        "0 n0 0 ms 200 ms 0 ms 800 ms",
        "2 Gbit/s",
        "3.4",
        "18.0%",
        f"4.0x as fast, {source}",
    ):
        assert expected in text


def test_untrusted_stack_and_bandwidths_are_bounded():
    rank = RankProgress(0, stack=("x" * 5000,) * 500)
    measurements = Measurements({f"level{index}": 1 for index in range(1000)})
    progress = read_progress(Progress(ranks=(rank,), measurements=measurements).to_json())
    assert sum(map(len, progress.ranks[0].stack)) <= 4000
    assert len(progress.measurements.bandwidths) <= 16
