"""The phases, reasons and failure causes in a job's status. Their values are stored, so never change one."""

from enum import StrEnum


class Phase(StrEnum):
    """The lifecycle state of a job."""

    QUEUED = "Queued"
    STARTING = "Starting"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Reason(StrEnum):
    """Why a job is in its phase. After a failure that is retried, the reason is the `FailureCause`."""

    WAITING_FOR_CAPACITY = "WaitingForRoom"
    WAITING_FOR_PODS = "WaitingForPods"
    DELEGATED = "Delegated"
    DEACTIVATED = "Deactivated"
    ADMITTED = "Admitted"
    STARTED = "Started"
    SUSPENDED = "Suspended"
    RESUMED = "Resumed"
    RESIZED = "Resized"
    ROLLING_RESTART = "RollingRestart"
    COMPLETED = "Completed"
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    FAILURE_POLICY = "FailurePolicy"
    INVALID_COMMAND = "InvalidCommand"
    INVALID_SPEC = "InvalidSpec"
    RESTART_LIMIT_EXCEEDED = "RestartLimitExceeded"


class FailureCause(StrEnum):
    """The root cause that ended a generation."""

    ERROR = "Error"
    OOM_KILLED = "OOMKilled"
    LIMIT_EXCEEDED = "LimitExceeded"
    STALLED = "Stalled"
    WORLD_MISMATCH = "WorldMismatch"
    DELETED = "Deleted"
    EVICTED = "Evicted"
    PREEMPTED = "Preempted"
    NODE_LOST = "NodeLost"
    NODE_REFUSED = "NodeRefused"
    HELPER_FAILED = "HelperFailed"
    RESTART_FAILED = "RestartFailed"
    REJECTED = "Rejected"
    QUOTA_EXCEEDED = "QuotaExceeded"
    UNSCHEDULABLE = "Unschedulable"
    MISPLACED = "Misplaced"
    STARTUP_DEADLINE_EXCEEDED = "StartupDeadlineExceeded"
