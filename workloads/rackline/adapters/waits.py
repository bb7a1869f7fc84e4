"""Sums the time that a process spends waiting, for collectives or for its input."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rackline.adapters.steps import Timestamp


class WaitTimer:
    """Accumulates wait time. It never synchronizes the host with a GPU, so there the total lags the host."""

    def __init__(self) -> None:
        self.total_seconds = 0.0
        self._pending_intervals: deque[tuple[Timestamp, Timestamp]] = deque()

    @contextmanager
    def measure_interval(self, device: torch.device) -> Iterator[None]:
        """Add to `total_seconds` the time that the current stream of `device` spends in this context."""
        start = Timestamp(device)
        yield
        self.add_interval(start, device)

    def add_interval(self, start: Timestamp, device: torch.device) -> None:
        """Add to `total_seconds` the time from `start` to the current point of the stream of `device`."""
        self._pending_intervals.append((start, Timestamp(device)))
        while self._pending_intervals and self._pending_intervals[0][1].is_reached():
            start, end = self._pending_intervals.popleft()
            self.total_seconds += end.get_seconds_since(start)


class InputTimer:
    """Times the intervals before forward passes as input wait, independently of the data loader."""

    def __init__(self) -> None:
        self._wait_timer = WaitTimer()
        self._device: torch.device | None = None
        self._wait_start: Timestamp | None = None

    def begin_wait(self) -> None:
        """Start timing the input wait.

        Call it after an optimizer step or an accumulation-only backward pass.
        """
        if self._device:
            self._wait_start = Timestamp(self._device)

    def end_wait(self, device: torch.device) -> None:
        """Stop timing the input wait. Call it before a forward pass on `device`."""
        if self._wait_start and device == self._device:
            self._wait_timer.add_interval(self._wait_start, device)
        self._device, self._wait_start = device, None

    def pop_seconds(self) -> float:
        """Return and reset the input wait, in seconds, of the intervals that the device has completed."""
        seconds, self._wait_timer.total_seconds = self._wait_timer.total_seconds, 0.0
        return seconds
