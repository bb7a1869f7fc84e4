"""Counts training steps, and times their backward pass and their wait for gradients."""

import time
from collections import deque
from typing import NamedTuple

import torch

from rackline.sync.route_policy import StepTimes


class StepCounter:
    """Detects step boundaries. With several models or optimizers, a step begins when one is trained again."""

    def __init__(self) -> None:
        self._trained_ids: set[int] = set()

    def begins_step(self, trained_id: int) -> bool:
        """Record that the object with `trained_id` is trained, and return whether that begins a step."""
        is_new_step = trained_id in self._trained_ids or not self._trained_ids
        if is_new_step:
            self._trained_ids.clear()
        self._trained_ids.add(trained_id)
        return is_new_step

    def reset(self) -> None:
        """Clear the ids that were recorded in the current step."""
        self._trained_ids.clear()


def is_capturing(device: torch.device) -> bool:
    """Return whether the work for `device` is being recorded in a CUDA graph, and not run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Timestamp:
    """A point in the device's stream of work. On a GPU the host runs ahead, so it is a CUDA event."""

    def __init__(self, device: torch.device) -> None:
        self._host_seconds = time.perf_counter()
        self._event = None
        if device.type == "cuda" and not is_capturing(device):
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def is_reached(self) -> bool:
        """Return whether the device has reached this point, without blocking."""
        if self._event is None:
            return True
        # A query would invalidate the capture of a CUDA graph.
        return not torch.cuda.is_current_stream_capturing() and bool(self._event.query())

    def wait_until_reached(self) -> None:
        """Block until the device has reached this point."""
        if self._event:
            self._event.synchronize()

    def get_seconds_since(self, earlier: "Timestamp") -> float:
        """Return the seconds from `earlier` to this point. Both must have been reached."""
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._host_seconds - earlier._host_seconds


class _StepTimestamps(NamedTuple):
    previous_step_end: Timestamp
    backward_start: Timestamp
    backward_end: Timestamp
    step_end: Timestamp


class StepTimer:
    """Times the backward passes of one model. Only `wait_for_device` blocks the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._step_end: Timestamp | None = None
        self._unfinished: deque[_StepTimestamps] = deque()
        self.latest: StepTimes | None = None
        """Of the last step that the device has finished."""

    def record_step(self, backward_start: Timestamp, backward_end: Timestamp) -> None:
        """Record that the gradients of the backward pass between these two points have just been reduced."""
        previous_step_end, self._step_end = self._step_end or backward_start, Timestamp(self._device)
        if not is_capturing(self._device):
            self._unfinished.append(
                _StepTimestamps(previous_step_end, backward_start, backward_end, self._step_end)
            )
            self._read_finished_steps()

    def wait_for_device(self) -> None:
        """Block until `latest` is of the last recorded step."""
        if self._unfinished:
            self._unfinished[-1].step_end.wait_until_reached()
            self._read_finished_steps()

    def _read_finished_steps(self) -> None:
        while self._unfinished and self._unfinished[0].step_end.is_reached():
            previous_step_end, backward_start, backward_end, step_end = self._unfinished.popleft()
            self.latest = StepTimes(
                step=step_end.get_seconds_since(previous_step_end),
                wait=step_end.get_seconds_since(backward_end),
                backward=backward_end.get_seconds_since(backward_start),
            )
