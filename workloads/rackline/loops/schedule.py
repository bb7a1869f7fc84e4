"""Selects a schedule that preserves all dependences, and a placement for each array."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from rackline.loops.analysis.analysis_result import Access, AnalysisResult
from rackline.loops.analysis.dependences import ZERO_DISTANCE, Dependence
from rackline.loops.analysis.integers import Box
from rackline.loops.arguments import ArrayType

ScheduleKind = Literal["1d", "2d", "wavefront", "skewed"]
_KINDS_BY_COST = ("1d", "2d", "wavefront", "skewed")
_SUFFICIENT_DIMENSION_LENGTH = 1024


@dataclass(frozen=True)
class Partition:
    """Loop index x accesses only the `scale` indices starting at `scale * x + offset` on `axis`."""

    axis: int
    scale: int
    offset: int

    def get_block_boundaries(self, boundaries: Sequence[int], shape: Sequence[int]) -> list[int]:
        """Convert `boundaries` of the loop index to block boundaries in an array of `shape`."""
        length = shape[self.axis]
        return [
            0,
            *(min(max(self.scale * boundary + self.offset, 0), length) for boundary in boundaries[1:-1]),
            length,
        ]


@dataclass(frozen=True)
class Placement:
    """How an array is distributed and transferred during a pass."""

    kind: Literal["local", "rotating", "replicated", "exchanged", "buffered", "prefetched"]
    partition: Partition | None = None


@dataclass(frozen=True)
class Schedule:
    """How iterations are assigned to workers and clocks."""

    kind: ScheduleKind
    space: int
    """The dimension that is partitioned across workers."""
    time: int | None = None
    """The dimension whose parts each worker processes sequentially."""
    skew: int = 0
    """The time coordinate is `index[time] + skew * index[space]`."""
    placements: Mapping[str, Placement] = field(default_factory=dict)


def generate_legal_schedules(
    dependences: Sequence[Dependence], ranges: Sequence[range], ordered: bool
) -> Iterator[Schedule]:
    """Yield every schedule over `ranges` that preserves `dependences`, without placements."""
    vectors = {vector for dependence in dependences for vector in dependence.vectors}
    for space in range(len(ranges)):
        if all(vector[space] == ZERO_DISTANCE for vector in vectors):
            yield Schedule("1d", space)
    for space, time in itertools.permutations(range(len(ranges)), 2):
        # Concurrent tiles differ in both dimensions. Rotation also runs tiles out of order.
        quantifier = all if ordered else any
        if all(
            quantifier(vector[dimension] == ZERO_DISTANCE for dimension in (space, time))
            for vector in vectors
        ):
            yield Schedule("2d", space, time)
        skew = _find_min_skew(vectors, space, time)
        if skew == 0:
            yield Schedule("wavefront", space, time)
        # A skew of a full row length would serialize the rows.
        elif skew and space < time and (skew == 1 or skew < len(ranges[time]) - 1):
            yield Schedule("skewed", space, time, skew)


def _find_min_skew(vectors: set[Box], space: int, time: int) -> int | None:
    """Return the minimum f that makes all vectors non-negative in `space` and `time + f * space`.

    Returns None if there is no such f.
    """
    skew = 0
    for vector in vectors:
        space_distance, time_distance = vector[space][0], vector[time][0]
        if space_distance < 0 or (space_distance == 0 and time_distance < 0):
            return None
        if time_distance < 0:
            skew = max(skew, -(time_distance // space_distance))
    return skew


def select_schedule(
    candidates: Sequence[Schedule],
    ranges: Sequence[range],
    analysis_result: AnalysisResult,
    arrays: Mapping[str, ArrayType],
) -> Schedule:
    """Return the candidate with the lowest estimated cost, with its array placements."""

    def estimate_cost(schedule: Schedule) -> tuple[int, ...]:
        def count_elements(*kinds: str) -> int:
            return sum(
                math.prod(arrays[name].shape)
                for name, placement in schedule.placements.items()
                if placement.kind in kinds
            )

        min_length = min(
            len(ranges[dimension]) for dimension in (schedule.space, schedule.time) if dimension is not None
        )
        return (
            min_length < 2,
            count_elements("prefetched"),
            _KINDS_BY_COST.index(schedule.kind),
            count_elements("exchanged"),
            count_elements("rotating"),
            -min(min_length, _SUFFICIENT_DIMENSION_LENGTH),
        )

    schedules = [
        replace(
            candidate,
            placements={
                name: _select_placement(candidate, array, analysis_result.get_accesses(name))
                for name, array in arrays.items()
            },
        )
        for candidate in candidates
    ]
    return min(schedules, key=estimate_cost)


def _select_placement(schedule: Schedule, array: ArrayType, accesses: list[Access]) -> Placement:
    is_written = any(access.is_write for access in accesses)
    if not array.is_sharded and not is_written:
        return Placement("replicated")
    if not accesses:
        return Placement("local")
    if array.merges and is_written:
        return Placement("prefetched" if array.is_sharded else "buffered")
    axes = range(1 if array.is_sharded else len(array.shape))
    if partition := _find_partition(accesses, schedule.space, axes):
        return Placement("local", partition)
    if (
        schedule.time is not None
        and not schedule.skew
        and (partition := _find_partition(accesses, schedule.time, axes))
    ):
        return Placement("rotating", partition)
    return Placement("prefetched" if array.is_sharded else "exchanged")


def _find_partition(accesses: list[Access], dimension: int, axes: range) -> Partition | None:
    for axis in axes:
        indices = [access.region[axis] for access in accesses]
        first = indices[0]
        low, high = min(index.low for index in indices), max(index.high for index in indices)
        if (
            first.dimension == dimension
            and all(map(first.has_same_linear_term, indices))
            and high - low < first.scale
        ):
            return Partition(axis, first.scale, low)
    return None
