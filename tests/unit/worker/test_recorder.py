import pytest

from rackline.plan import Progress, Traffic
from rackline.plan.progress import MAX_SAMPLES
from rackline.worker.recorder import Recorder


def test_history_is_bounded_and_spans_all_steps():
    recorder = Recorder(0)
    for step in range(1, 5001):
        recorder.record_report(1 / step, step)
    steps = [sample.step for sample in recorder.get_progress().history]
    assert MAX_SAMPLES // 2 <= len(steps) <= MAX_SAMPLES
    assert (steps[0], steps[-1]) == (1, 5000)
    assert steps == sorted(set(steps))


def test_nan_loss_serializes_as_null():
    recorder = Recorder(0)
    recorder.record_report(float("nan"), None)
    assert '"loss":null' in recorder.get_progress().to_json()


def test_step_counts_exchanges_until_script_reports_step():
    recorder = Recorder(0)
    for _ in range(3):
        recorder.record_step_start()
        recorder.record_step_end(0.0)
    assert recorder.get_progress().step == 3
    recorder.record_report(None, 103)
    assert (recorder.get_progress().step, recorder.build_heartbeat()["step"]) == (103, 3)


def test_progress_sums_traffic_and_reports_route_of_largest_model():
    recorder = Recorder(1)
    for size, reason in ((100, "large"), (10, "small")):
        recorder.record_attach_status(True, reason, gradient_bytes=size)
        recorder.add_traffic_source(lambda size=size: [Traffic("rack", size, 1)])
    progress = recorder.get_progress()
    assert (progress.reason, progress.traffic) == ("large", (Traffic("rack", 110, 2),))


def test_heartbeat_does_not_report_waiting_in_first_exchange():
    recorder, waiting = Recorder(0), []
    for _ in range(2):
        recorder.record_step_start()
        waiting.append(recorder.build_heartbeat()["waiting"])
        recorder.record_step_end(0.0)
    assert waiting == [False, True]


def test_heartbeat_reports_waiting_while_device_wait_is_pending():
    recorder = Recorder(0)
    recorder.record_device_wait(iter([True, False]).__next__)
    assert [recorder.build_heartbeat()["waiting"] for _ in range(2)] == [True, False]


@pytest.mark.parametrize("value", [2**63, -(2**63), 1e30, float("inf"), float("nan")])
def test_progress_is_parsable_after_out_of_range_step_and_loss(value):
    recorder = Recorder(0)
    recorder.record_report(1.0, 7)
    recorder.record_report(float(value), value)
    progress = Progress.from_json(recorder.get_progress().to_json())
    assert (progress.step, progress.loss) == (7, None)
