"""Formats a loop's schedule, or the dependence that prevents one, for the user."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rackline.loops.analysis.analysis_result import Access
from rackline.loops.analysis.dependences import ZERO_DISTANCE, Dependence
from rackline.loops.analysis.integers import Box
from rackline.loops.analysis.program import get_display_name
from rackline.loops.schedule import generate_legal_schedules

if TYPE_CHECKING:
    from rackline.loops.specialization import LoopSpecialization

_SCHEDULE_DESCRIPTIONS = {
    "1d": "{space} is divided among the workers, which never wait for each other's iterations",
    "2d": "{space} is divided among the workers, and each takes the parts of {time} in rotation",
    "wavefront": "{space} is divided among the workers, and each follows the one before it through {time}",
    "skewed": "{space} is divided among the workers, and each follows the one before it through "
    "{time} + {skew} * {space}",
}
_PLACEMENT_DESCRIPTIONS = {
    "local": "each worker keeps the block for its part of {space}",
    "rotating": "the block for each part of {time} passes between neighboring workers",
    "replicated": "only read; every worker has a copy",
    "exchanged": "every worker has a copy, and changed elements are shared after each tile",
    "buffered": "exempt from the analysis; every worker has a copy, and changes are merged after each tile",
    "prefetched": "the rows that a tile uses are fetched from their owners before it, and changes sent back",
}


def describe_loop(specialization: "LoopSpecialization", name: str) -> str:
    """Return the text of `Loop.explain`: the dependences, schedule and array placements."""
    schedule, indices = specialization.schedule, specialization.indices
    fields = {"space": indices[schedule.space], "time": indices[schedule.time or 0], "skew": schedule.skew}
    width = max((len(get_display_name(array)) for array in specialization.arrays), default=0)
    source_lines: dict[str, set[int]] = {}
    for dependence in specialization.dependences:
        for vector in dependence.vectors if specialization.ordered else [dependence.distance]:
            distance = _format_vector(vector, specialization.space.ranges)
            line = f"{get_display_name(dependence.first.array):{width}}  {distance}"
            source_lines.setdefault(line, set()).update(
                (dependence.first.location.line, dependence.second.location.line)
            )
    order = "in order" if specialization.ordered else "in any order"
    lines = [
        f"{name}: {specialization.space.size:,} iterations, {order}",
        f"Dependences, as distances in ({', '.join(indices)}):",
        *(
            [
                f"  {line}  from line {', '.join(map(str, sorted(line_numbers)))}"
                for line, line_numbers in source_lines.items()
            ]
            or ["  none"]
        ),
        "Schedule:",
        f"  {schedule.kind}: {_SCHEDULE_DESCRIPTIONS[schedule.kind].format(**fields)}",
        "Arrays:",
    ]
    for array, placement in schedule.placements.items():
        description = _PLACEMENT_DESCRIPTIONS[placement.kind].format(**fields)
        lines.append(f"  {get_display_name(array):{width}}  {placement.kind}: {description}")
    return "\n".join(lines)


def _format_vector(vector: Box, ranges: Sequence[range]) -> str:
    def format_distance(low: int, high: int, length: int) -> str:
        if low == high:
            return str(low)
        if high - low < length - 2 or high - low < 1:
            return f"{low}..{high}"
        if low > 0:
            return "+"
        return "-" if high < 0 else "*"

    distances = [
        format_distance(*interval, len(index_range))
        for interval, index_range in zip(vector, ranges, strict=True)
    ]
    return f"({', '.join(distances)})"


def describe_conflict(specialization: "LoopSpecialization") -> str:
    """Return the DependenceError message: the conflicting accesses and a suggested fix."""
    dependence, is_sole_conflict = _find_blocking_dependence(specialization)
    first, second = sorted((dependence.first, dependence.second), key=lambda access: not access.is_write)
    array, indices = get_display_name(first.array), specialization.indices
    differing = [
        index
        for index, interval in zip(indices, dependence.distance, strict=True)
        if interval != ZERO_DISTANCE
    ]
    lines = [
        f"this loop cannot run in parallel: iterations with different {' and '.join(differing)} "
        f"may use the same element of `{array}`.",
        f"  One {first.mode} it at {first.location}",
        f"  Another {second.mode} it at {second.location}",
    ]
    if not is_sole_conflict:
        other_arrays = sorted({get_display_name(other.first.array) for other in specialization.dependences})
        lines.append(
            f"This dependence is schedulable alone, but not with those on {', '.join(other_arrays)}."
        )
    return "\n".join(
        [*lines, _suggest_fix(first, second, array, specialization.analysis_result.get_accesses(first.array))]
    )


def _find_blocking_dependence(specialization: "LoopSpecialization") -> tuple[Dependence, bool]:
    """Return a dependence that prevents every schedule, and whether it does so without the others."""

    def is_unschedulable(dependences: Sequence[Dependence]) -> bool:
        return not any(
            generate_legal_schedules(dependences, specialization.space.ranges, specialization.ordered)
        )

    # Prefer dependences between two different lines, which are more informative, and those without a negative
    # index, which is usually a mistake.
    ranked = sorted(
        specialization.dependences,
        key=lambda dependence: (
            dependence.first.has_negative_index or dependence.second.has_negative_index,
            dependence.first.location == dependence.second.location,
        ),
    )
    for dependence in ranked:
        if is_unschedulable([dependence]):
            return dependence, True
    return next(
        dependence for index, dependence in enumerate(ranked) if is_unschedulable(ranked[: index + 1])
    ), False


def _suggest_fix(first: Access, second: Access, array: str, accesses: list[Access]) -> str:
    if first.has_negative_index or second.has_negative_index:
        return (
            "A subscript is negative in some iterations, so it wraps to the end of the array. "
            "Guard it with an `if`, or start the loop later with a range in `over`."
        )
    if all(access.mode == "adds to" for access in accesses):
        return f"If the order of the additions does not matter, pass WriteBuffer({array}) or an Accumulator."
    return (
        f"Subscript `{array}` with a loop index, or write to a second array. If stale reads are acceptable, "
        f"change it only with += or -= and pass WriteBuffer({array})."
    )
