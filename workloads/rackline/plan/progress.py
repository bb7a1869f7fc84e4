"""A worker pod's training progress: served as JSON, and written as its termination message.

JSON keys are derived from the field names, and pods outlive upgrades of the operator: never rename a field.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from rackline.plan.document import Document
from rackline.plan.model import LAUNCHER_PORT_OFFSET, Route

PROGRESS_PATH = "/progress"
MAX_SAMPLES = 256

_PEER_LOSS_ERROR = re.compile(
    r"connection (closed|reset|refused)|broken pipe|remote process exited|ncclRemoteError"
    r"|Dist(Network|Store)Error|collective operation timeout|timed out waiting|NIC engine has stopped",
    re.IGNORECASE,
)


def get_progress_port(rendezvous_port: int) -> int:
    """Return the port on which a launcher serves PROGRESS_PATH."""
    return rendezvous_port + LAUNCHER_PORT_OFFSET


def has_peer_loss_error(log: str) -> bool:
    """Return whether `log` contains an error that a rank reports when another rank has failed."""
    return _PEER_LOSS_ERROR.search(log) is not None


@dataclass(frozen=True)
class Traffic(Document):
    """Bytes that this pod has sent over one level's links in this attempt."""

    level: str
    raw_bytes: int
    """Bytes that the same route would have sent without compression."""
    sent_bytes: int


def sum_traffic(counters: Iterable[Traffic]) -> tuple[Traffic, ...]:
    """Return the sum of `counters` for each level."""
    totals: dict[str, Traffic] = {}
    for counter in counters:
        total = totals.get(counter.level, Traffic(counter.level, 0, 0))
        totals[counter.level] = Traffic(
            counter.level, total.raw_bytes + counter.raw_bytes, total.sent_bytes + counter.sent_bytes
        )
    return tuple(totals.values())


@dataclass(frozen=True)
class Sample(Document):
    """One point of the step time and loss history."""

    step: int
    time: float
    """Seconds since the epoch."""
    step_seconds: float | None = None
    loss: float | None = None


@dataclass(frozen=True)
class StepTiming(Document):
    """The medians of one rank's recent steps."""

    step_seconds: float
    wait_seconds: float
    """The gradient wait after the backward pass, caused by slower ranks or by the network."""
    data_seconds: float | None = None
    """The time from an optimizer step or backward pass to the next forward pass. None if not measured."""


@dataclass(frozen=True)
class Measurements(Document):
    """The ranks' measurements of their links and their codec."""

    bandwidths: dict[str, float] = field(default_factory=dict)
    """Bit/s of each level's slowest link."""
    bits_per_value: float | None = None
    """The bits per value of the route's lowest-ratio codec, including its scales."""
    relative_error: float | None = None
    """The norm of the compression error, relative to the gradients'."""
    native_step_seconds: float | None = None
    """The step time with DDP's native all-reduce."""
    native_step_measured: bool = False
    """Whether `native_step_seconds` was measured in this job, and not estimated from the bandwidths."""


@dataclass(frozen=True)
class RankProgress(Document):
    """Liveness of one training process. Durations are measured on the pod's own clock."""

    rank: int
    step: int = 0
    """Number of gradient exchanges that the rank has entered. A straggler has the lowest."""
    step_age: float = 0.0
    """Seconds since `step` changed."""
    waiting: bool = False
    """Whether the rank is inside a gradient exchange, and so may be blocked on its peers."""
    idle_seconds: float = 0.0
    """Seconds since the process or its children used CPU or I/O, as in compiling, evaluating or saving."""
    silent_seconds: float = 0.0
    """Seconds since its heartbeat thread ran. A stopped process is both silent and idle."""
    timing: StepTiming | None = None
    stack: tuple[str, ...] = ()
    """The main thread's Python stack, innermost call last, while a step is overdue."""


@dataclass(frozen=True)
class Progress(Document):
    """The metrics of the pod's lowest rank. None means unknown or not representable."""

    token: str = ""
    """`Plan.token` of the pod's attempt."""
    attached: bool | None = None
    """Whether Rackline reduces the gradients; None until DDP's first forward pass."""
    reason: str = ""
    """One sentence: the route that the ranks selected, or why the runtime is not attached."""
    route: Route | None = None
    gradient_bytes: int | None = None
    step: int = 0
    step_seconds: float | None = None
    network_wait: float | None = None
    """The fraction of a step, 0 to 1, spent waiting for gradients after the backward pass has ended."""
    loss: float | None = None
    traffic: tuple[Traffic, ...] = ()
    measurements: Measurements | None = None
    ranks: tuple[RankProgress, ...] = ()
    history: tuple[Sample, ...] = ()
    """At most MAX_SAMPLES, spread over the attempt. The termination message keeps only the last few."""
    world_error: str = ""
    """The cause and the fix, if the training processes do not form the planned world. The job then fails."""
    peer_lost: bool = False
    """Whether the command failed with an error that another rank's failure causes."""
    log_tail: str = ""
    """Set only by the 0.1.0 runtime, in place of `peer_lost`. Never copy it into a status."""
    failed_at: float | None = None
    """When the first process failed. Kubernetes timestamps are whole seconds."""
    generation: int | None = None
    """The generation that this report describes. None if the launcher cannot restart in place."""
    exit_code: int = 0
    """The exit code of the first process that failed. Until the pod exits, the launcher then waits for a
    Directive."""
    oom_killed: bool = False
    start_error: str = ""
    """Why the command cannot start, such as a missing script or module."""
    resumed_step: int | None = None
    """The step from which this generation continued. None if that is unknown."""
    first_step_at: float | None = None
    """When this generation took its first step, in seconds since the epoch."""
    last_step_at: float | None = None
    state_message: str = ""
    """One sentence: why the training state is not kept."""
    has_transferred_state: bool = False
    """The worker is in `Plan.departing_indexes`, and its transfer of snapshots has ended."""
    has_snapshot: bool = False
    """Whether the launcher holds training state in its memory."""

    @property
    def has_lost_peer(self) -> bool:
        """Whether the failure is a symptom of another rank's failure, for any release of the runtime."""
        return self.peer_lost or has_peer_loss_error(self.log_tail)
