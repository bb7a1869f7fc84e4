"""Dependence vectors: the distances between iterations that access one element, at least one writing."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from rackline.loops.analysis.analysis_result import Access, AnalysisResult
from rackline.loops.analysis.integers import Box, divide_interval, intersect_intervals, narrow_box

ZERO_DISTANCE = (0, 0)


@dataclass(frozen=True)
class Dependence:
    """Two accesses that may conflict in different iterations."""

    first: Access
    second: Access
    distance: Box
    """The interval of `second`'s loop index minus `first`'s, in each dimension."""

    @property
    def vectors(self) -> Iterator[Box]:
        """The lexicographically positive distances, from the earlier iteration to the later."""
        reversed_distance = tuple((-high, -low) for low, high in self.distance)
        for distance in dict.fromkeys((self.distance, reversed_distance)):
            for level, (low, high) in enumerate(distance):
                if high > 0:
                    yield (*[ZERO_DISTANCE] * level, (max(low, 1), high), *distance[level + 1 :])
                if not low <= 0 <= high:
                    break


def find_dependences(analysis_result: AnalysisResult, exempt: Collection[str]) -> list[Dependence]:
    """Return the loop-carried dependences on all arrays that are not named in `exempt`."""
    dependences = []
    for array in analysis_result.shapes:
        if array not in exempt:
            for first, second in itertools.combinations_with_replacement(
                analysis_result.get_accesses(array), 2
            ):
                distance = _compute_distance(first, second) if first.is_write or second.is_write else None
                if distance and any(interval != ZERO_DISTANCE for interval in distance):
                    dependences.append(Dependence(first, second, distance))
    return dependences


def _compute_distance(first: Access, second: Access) -> Box | None:
    """Return the distance intervals between two accesses, or None if they never overlap."""
    first_box: Box | None = first.box
    second_box: Box | None = second.box
    pairs = list(zip(first.region, second.region, strict=True))
    for first_index, second_index in pairs:
        first_box = (
            first_box
            and second_box
            and narrow_box(first_box, first_index, second_index.get_interval(second_box))
        )
        second_box = (
            first_box
            and second_box
            and narrow_box(second_box, second_index, first_index.get_interval(first_box))
        )
    if first_box is None or second_box is None:
        return None
    distance = [
        (b_low - a_high, b_high - a_low)
        for (a_low, a_high), (b_low, b_high) in zip(first_box, second_box, strict=True)
    ]
    for first_index, second_index in pairs:
        if first_index.dimension is not None and first_index.has_same_linear_term(second_index):
            offset_range = divide_interval(
                (first_index.low - second_index.high, first_index.high - second_index.low), first_index.scale
            )
            if (interval := intersect_intervals(distance[first_index.dimension], offset_range)) is None:
                return None
            distance[first_index.dimension] = interval
    return tuple(distance)
