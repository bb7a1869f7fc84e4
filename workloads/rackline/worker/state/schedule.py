"""Decides when the ranks take a snapshot.

Each rank derives the same schedule from the same reduced values.
"""

import math
from typing import NamedTuple

COST_BUDGET = 0.022
"""The fraction of the training time that snapshots may take. With the launcher's own work, it is under 3%."""
MAX_ROUND_SECONDS = 0.25
"""The maximum time between rounds of short steps, which bounds the latency of a stop."""
ROUNDS_PER_INTERVAL = 3
"""A snapshot becomes durable in two rounds, which must fit in the interval."""
MAX_RETRY_SECONDS = 60


class RoundValues(NamedTuple):
    """The values that the ranks reduce in a round. The result is each field's maximum."""

    negated_copied_step: float
    """The step of the last snapshot that was copied to another pod, negated to obtain the minimum."""
    failed_rank: float
    """A rank that could not keep a snapshot since its last round, or -1."""
    cost_seconds: float
    """The cost of one snapshot; infinite until it has been measured."""
    step_seconds: float
    is_stopping: float
    persist_delay_seconds: float
    """The time until the next write to the directory is due."""


class SnapshotSchedule:
    """Tracks the snapshot interval and the pending snapshots.

    A snapshot is durable once every rank has written and copied it. Until then it is pending.
    """

    def __init__(self, fixed_interval: int | None) -> None:
        self._fixed_interval = fixed_interval
        self.interval = fixed_interval or 2
        """The number of steps between two snapshots."""
        self.step_seconds = 0.0
        self.durable_step: int | None = None
        self._pending_steps: list[int] = []
        self._snapshot_step = self._round_step = self._retry_step = -math.inf
        self._failure_count = 0

    @property
    def retained_steps(self) -> list[int]:
        """The steps of the snapshots that must not be overwritten."""
        return self._pending_steps if self.durable_step is None else [self.durable_step, *self._pending_steps]

    def is_round_due(self, step: int) -> bool:
        """Return whether the ranks exchange RoundValues at `step`."""
        round_interval = min(
            self.interval // ROUNDS_PER_INTERVAL, MAX_ROUND_SECONDS / (self.step_seconds or math.inf)
        )
        return step - self._round_step >= max(1, int(round_interval))

    def is_snapshot_due(self, step: int) -> bool:
        """Return whether the ranks take a snapshot at `step`."""
        # A snapshot may still be pending when the interval becomes 1. A large state never needs a third slot.
        max_pending_count = 1 if self.interval == 1 else 0
        return (
            step >= max(self._snapshot_step + self.interval, self._retry_step)
            and len(self._pending_steps) <= max_pending_count
        )

    def record_snapshot(self, step: int) -> None:
        """Record that the ranks have attempted a snapshot at `step`."""
        self._snapshot_step = step
        self._pending_steps.append(step)

    def record_round_start(self, step: int) -> None:
        """Record that a round has started at `step`."""
        self._round_step = step

    def apply_round(self, step: int, values: RoundValues) -> None:
        """Update the schedule from the result of a round."""
        self.step_seconds = values.step_seconds
        if not self._fixed_interval and math.isfinite(values.cost_seconds) and values.step_seconds:
            self.interval = max(1, math.ceil(values.cost_seconds / (COST_BUDGET * values.step_seconds)))
        if values.failed_rank >= 0:
            retry_seconds = min(2 ** min(self._failure_count, 10), MAX_RETRY_SECONDS)
            self._retry_step = step + retry_seconds / (values.step_seconds or math.inf)
            self._pending_steps = []
            self._failure_count += 1
        while self._pending_steps and self._pending_steps[0] <= -values.negated_copied_step:
            self.durable_step, self._failure_count = self._pending_steps.pop(0), 0
