from dataclasses import replace

import pytest

from rackline.lifecycle import ProgressReport, compute_decision
from rackline.plan import Progress, RankProgress
from tests.unit.lifecycle.builders import NOW, build_running_snapshot

STALL_SECONDS = 700
WAITING_RANK_FIELDS = {"step": 9, "step_age": STALL_SECONDS, "waiting": True}
IDLE_RANK_FIELDS = {"step": 8, "step_age": STALL_SECONDS, "idle_seconds": STALL_SECONDS}


def get_stall_message(*ranks, **spec):
    """Return the stall message for `ranks`, or None. Each is RankProgress fields or a ProgressReport."""
    snapshot = build_running_snapshot(len(ranks), **spec)
    reports = {
        pod.name: rank
        if isinstance(rank, ProgressReport)
        else ProgressReport(Progress(ranks=(RankProgress(pod.index, **rank),)))
        for pod, rank in zip(snapshot.pods, ranks, strict=True)
    }
    failure = compute_decision(replace(snapshot, progress_reports=reports)).status.last_failure
    return failure and failure.message


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(
            [WAITING_RANK_FIELDS, IDLE_RANK_FIELDS | {"idle_seconds": 1}], id="evaluating or saving"
        ),
        pytest.param(
            [WAITING_RANK_FIELDS, IDLE_RANK_FIELDS | {"idle_seconds": 1, "silent_seconds": STALL_SECONDS}],
            id="compiling with the GIL",
        ),
        pytest.param(
            [IDLE_RANK_FIELDS, IDLE_RANK_FIELDS | {"idle_seconds": 1}], id="other ranks wait in a barrier"
        ),
        pytest.param([IDLE_RANK_FIELDS | {"step": 0}] * 2, id="waiting for data before the first step"),
        pytest.param([WAITING_RANK_FIELDS, ProgressReport()], id="not polled yet"),
        pytest.param(
            [ProgressReport(unreachable_since=NOW - STALL_SECONDS)] * 2, id="the operator is partitioned"
        ),
        pytest.param(
            [{"step": 9}, ProgressReport(unreachable_since=NOW - STALL_SECONDS)], id="one port is blocked"
        ),
        pytest.param(
            [WAITING_RANK_FIELDS, ProgressReport(unreachable_since=NOW - 5)], id="one poll was missed"
        ),
    ],
)
def test_healthy_job_is_not_reported_as_stalled(ranks):
    assert get_stall_message(*ranks) is None


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([WAITING_RANK_FIELDS, IDLE_RANK_FIELDS, WAITING_RANK_FIELDS], "rank 1 has done no work"),
        ([IDLE_RANK_FIELDS, IDLE_RANK_FIELDS | {"silent_seconds": STALL_SECONDS}], "rank 1 has been frozen"),
        (
            [WAITING_RANK_FIELDS, WAITING_RANK_FIELDS | {"step": 8}],
            "rank 1 has been in one gradient exchange",
        ),
        (
            [WAITING_RANK_FIELDS, ProgressReport(unreachable_since=NOW - STALL_SECONDS)],
            "on n1 has been unreachable",
        ),
    ],
)
def test_stall_message_names_blocking_rank(ranks, expected):
    assert expected in get_stall_message(*ranks)
    assert get_stall_message(*ranks, stallTimeoutSeconds=0) is None
