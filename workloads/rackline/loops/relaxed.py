"""Argument types that relax dependences by declaring updates commutative."""

import math
from typing import Literal

import numpy as np

from rackline.loops.distarray import DistArray
from rackline.loops.transport import Array

REDUCTIONS_BY_NAME = {"sum": (0.0, np.sum), "max": (-math.inf, np.max), "min": (math.inf, np.min)}


class Accumulator:
    """A float reduction (`combine` is sum, max or min) that a loop body can `add` to but not read.

    `value` covers all workers and all loop calls since the last `reset`.
    """

    is_loop_argument = True

    def __init__(self, combine: Literal["sum", "max", "min"] = "sum") -> None:
        if combine not in REDUCTIONS_BY_NAME:
            raise ValueError(f"combine must be one of {', '.join(REDUCTIONS_BY_NAME)}, not {combine!r}")
        self.combine = combine
        self.reset()

    def reset(self) -> None:
        """Set `value` to the identity of the reduction."""
        self.value = REDUCTIONS_BY_NAME[self.combine][0]

    def add(self, value: float) -> None:
        """Combine `value` into the result."""
        self.value = float(REDUCTIONS_BY_NAME[self.combine][1]([self.value, value]))  # type: ignore[operator]


class WriteBuffer:
    """Exempts `array` from dependence analysis. The body may read it and update it with `+=` and `-=`.

    A worker sees its own updates immediately and other workers' updates after a merge, which happens at least
    `merges` times per pass. `combine="mean"` averages the workers' deltas, as data-parallel training does.
    """

    is_loop_argument = True

    def __init__(
        self, array: Array | DistArray, *, merges: int = 1, combine: Literal["sum", "mean"] = "sum"
    ) -> None:
        if not isinstance(array, np.ndarray | DistArray):
            raise TypeError(f"a WriteBuffer wraps a NumPy array or a DistArray, not {type(array).__name__}")
        if not isinstance(merges, int) or merges < 1:
            raise ValueError(f"merges must be an integer of at least 1, not {merges!r}")
        if combine not in ("sum", "mean"):
            raise ValueError(f"combine must be sum or mean, not {combine!r}")
        if array.dtype.kind not in ("fc" if combine == "mean" else "iufc"):
            raise TypeError(f"combine={combine!r} does not support arrays of dtype {array.dtype}")
        self.array, self.merges, self.combine = array, merges, combine
