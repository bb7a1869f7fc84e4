"""A job's lifecycle as a pure function, `compute_decision(JobSnapshot) -> Decision`.

This package does no I/O. `reconcile_job` applies a Decision through the caller's `Executor`.
"""

lazy from rackline.lifecycle.decide import compute_decision
lazy from rackline.lifecycle.executor import Executor, ReconcileResult, RejectionError, reconcile_job
lazy from rackline.lifecycle.pod import ContainerExit, Pod
lazy from rackline.lifecycle.snapshot import Decision, JobSnapshot, PodSlot, ProgressReport, Rejection

__all__ = [
    "ContainerExit",
    "Decision",
    "Executor",
    "JobSnapshot",
    "Pod",
    "PodSlot",
    "ProgressReport",
    "ReconcileResult",
    "Rejection",
    "RejectionError",
    "compute_decision",
    "reconcile_job",
]
