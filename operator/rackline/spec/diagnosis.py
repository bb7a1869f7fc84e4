"""The part of a TrainingJob's status that explains its step time."""

from enum import StrEnum

from rackline.spec.base import Model


class Bottleneck(StrEnum):
    """The largest avoidable part of a step."""

    STALL = "Stall"
    DATA_LOADING = "DataLoading"
    SLOW_RANK = "SlowRank"
    NETWORK = "Network"
    COMPUTE = "Compute"


class RankTiming(Model):
    """The breakdown of one rank's step time, as medians of its recent steps, in seconds."""

    rank: int
    """The process's global rank."""
    node: str | None = None
    """The node on which the rank runs."""
    data_seconds: float | None = None
    """The time from one step to the next forward pass, mostly data loading. Absent if not measured."""
    compute_seconds: float
    """The time in the forward pass, the backward pass and the optimizer."""
    straggler_seconds: float
    """The time spent waiting for slower ranks."""
    network_seconds: float
    """The time spent waiting for gradients after all ranks have computed theirs."""


class Diagnosis(Model):
    """The likely cause of the job's step time."""

    bottleneck: str
    """Stall, DataLoading, SlowRank, Network or Compute."""
    message: str
    """The evidence, and what to check."""
    rank: int | None = None
    """The rank that delays the other ranks, if there is one."""
    ranks: tuple[RankTiming, ...] = ()
    """At most 32 ranks: the slowest, and the fastest for comparison."""
    stack: tuple[str, ...] = ()
    """The Python stack of a stalled rank, innermost call last."""


class LevelBandwidth(Model):
    """The bandwidth that the ranks measured on one level's slowest link."""

    level: str
    """The level's name, such as node, rack or zone."""
    bits_per_second: int
    """The bandwidth in each direction."""
