"""The format shared by `rackline probe` and its measurement program. The command must not import torch."""

from collections.abc import Sequence
from typing import NamedTuple

NODE_VARIABLE = "RACKLINE_NODE"
RESULT_PREFIX = "rackline-probe-v1 "

STREAM_COUNTS = (2, 4)
"""Connections per flow, forward and in reverse. A per-connection limit makes the two results differ."""

Flow = Sequence[int]
"""The indices of the sending and the receiving node."""


class FlowMeasurement(NamedTuple):
    throughput: float
    """Bit/s of payload."""
    cpu_demand: float
    """The fraction of the time for which the busiest thread at either end was running or runnable."""
