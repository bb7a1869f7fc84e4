"""The part of a job's status that accounts for restarts and resizes."""

from datetime import datetime

from rackline.spec.base import Model


class RecoveryRecord(Model):
    """One restart or resize, from the last step before it to the first step after it."""

    cause: str
    """The failure cause, or a reason such as Resized or Suspended."""
    time: datetime
    """When training continued."""
    step: int
    """The step from which training continued."""
    lost_steps: int
    """The number of steps that had to be repeated."""
    seconds: float
    """The time without a step. It is 0 for a suspension."""
    workers: int
    """The number of workers afterward."""
    previous_workers: int
    """The number of workers before."""


class ObservedStep(Model):
    """The latest step that the first worker has reported."""

    generation: int
    """The rendezvous generation that took the step."""
    step: int
    """The step number."""
    time: datetime
    """When the step ran, on the worker's clock."""
    step_seconds: float
    """The duration of a step at that time."""
    workers: int
    """The number of workers at that step."""


class Recovery(Model):
    """The cost of restarts and resizes since the job's first step. Suspended time is excluded."""

    count: int = 0
    """The number of times that training has continued after a restart or resize."""
    lost_steps: int = 0
    """The number of steps that had to be repeated."""
    lost_step_seconds: float = 0.0
    """The time that those steps took."""
    seconds: float = 0.0
    """The time spent recovering."""
    elapsed_seconds: float = 0.0
    """The time from the first step to the latest."""
    goodput: float | None = None
    """The fraction of elapsedSeconds, from 0 to 1, that is in neither seconds nor lostStepSeconds."""
    last: RecoveryRecord | None = None
    latest_step: ObservedStep
    furthest_step: int = 0
    """The highest step of earlier generations. Passing it resets the restart backoff."""
    pending_cause: str = ""
    """Why training is interrupted, until its next step."""
