"""StepTimer on a GPU that lags behind the host, with fake CUDA events."""

from types import SimpleNamespace

import pytest
import torch

from rackline.adapters.steps import StepTimer, Timestamp
from rackline.adapters.waits import InputTimer
from rackline.sync.route_policy import StepTimes

CUDA_DEVICE = torch.device("cuda", 0)


@pytest.fixture
def stream(monkeypatch):
    """A fake stream whose events are one second apart, and complete only when one is synchronized."""
    stream = SimpleNamespace(event_count=0, completed_count=0, is_capturing=False)

    class FakeEvent:
        def __init__(self, enable_timing):
            self.number = None

        def record(self, _):
            self.number = stream.event_count = stream.event_count + 1

        def query(self):
            assert not stream.is_capturing, "CUDA forbids a query during a capture"
            return self.number <= stream.completed_count

        def synchronize(self):
            stream.completed_count = self.number

        def elapsed_time(self, later):
            return 1000 * (later.number - self.number)

    monkeypatch.setattr(torch.cuda, "Event", FakeEvent)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: stream.is_capturing)
    return stream


def record_step(timer):
    timer.record_step(Timestamp(CUDA_DEVICE), Timestamp(CUDA_DEVICE))


def test_wait_for_device_updates_latest_step_times(stream):
    timer = StepTimer(CUDA_DEVICE)
    record_step(timer)
    record_step(timer)
    assert timer.latest is None
    timer.wait_for_device()
    assert timer.latest == StepTimes(step=3, wait=1, backward=1)


def test_timers_query_no_event_during_graph_capture(stream):
    timer, inputs = StepTimer(CUDA_DEVICE), InputTimer()
    for is_capturing in (False, False, True):
        stream.is_capturing = is_capturing
        inputs.end_wait(CUDA_DEVICE)
        record_step(timer)
        inputs.begin_wait()
    assert (timer.latest, inputs.pop_seconds()) == (None, 0)
