from dataclasses import replace

import pytest
from prometheus_client import REGISTRY

from rackline.operator.cache import JobState
from rackline.operator.poller import ProgressPoller, _record_step_timing
from tests.unit.lifecycle.builders import build_running_snapshot, with_status
from tests.unit.lifecycle.test_diagnosis import build_ranks, build_snapshot


async def test_poller_stops_polling_finished_job():
    """Check that polling stops for a finished job, as after a lost response to its final status write."""
    poller, snapshot = ProgressPoller(None, 0.01, print), build_running_snapshot()
    state = JobState(snapshot.job)
    poller.sync_job(state, snapshot)
    assert poller.write_interval_seconds > 0.01
    poller.sync_job(state, replace(snapshot, job=with_status(snapshot.job, phase="Succeeded")))
    assert poller.write_interval_seconds == 0.01
    await poller.close()


def test_network_wait_metric_excludes_waiting_for_slower_ranks():
    reports = list(build_snapshot(build_ranks((0, 0.01, 0.99), (0.98, 0.01, 0.01))).progress_reports.values())
    previous_sum = REGISTRY.get_sample_value("rackline_network_wait_ratio_sum")
    _record_step_timing(reports[0].progress, reports)
    assert REGISTRY.get_sample_value("rackline_network_wait_ratio_sum") - previous_sum == pytest.approx(0.01)
