"""The abstract domain for integers: a multiple of one loop index plus a bounded offset."""

import ast
from dataclasses import dataclass

Interval = tuple[int, int]
"""Inclusive lower and upper bounds."""
Box = tuple[Interval, ...]
"""A set of iterations, as one interval per loop index."""

INT64_LIMIT = 2**63


@dataclass(frozen=True)
class AffineInteger:
    """`scale * index[dimension] + offset`, for some offset from `low` to `high`."""

    low: int
    high: int
    dimension: int | None = None
    scale: int = 0

    @property
    def constant(self) -> int | None:
        return self.low if self.dimension is None and self.low == self.high else None

    def get_interval(self, box: Box) -> Interval:
        """Return the bounds of this value over the iterations in `box`."""
        if self.dimension is None:
            return self.low, self.high
        endpoints = [self.scale * endpoint for endpoint in box[self.dimension]]
        return min(endpoints) + self.low, max(endpoints) + self.high

    def add_offset(self, offset: int) -> "AffineInteger":
        return AffineInteger(self.low + offset, self.high + offset, self.dimension, self.scale)

    def multiply_by_constant(self, factor: int) -> "AffineInteger":
        endpoints = self.low * factor, self.high * factor
        return AffineInteger(
            min(endpoints), max(endpoints), self.dimension if factor else None, self.scale * factor
        )

    def has_same_linear_term(self, other: "AffineInteger") -> bool:
        return (self.dimension, self.scale) == (other.dimension, other.scale)


ANY_INTEGER = AffineInteger(-INT64_LIMIT, INT64_LIMIT - 1)


def make_constant(value: int) -> AffineInteger:
    """Return the abstract constant `value`, or `ANY_INTEGER` if it does not fit in 64 bits."""
    return AffineInteger(value, value) if -INT64_LIMIT <= value < INT64_LIMIT else ANY_INTEGER


def make_range(first: AffineInteger, last: AffineInteger, box: Box) -> AffineInteger:
    """Return an abstract integer that covers all values from `first` to `last`."""
    if first.has_same_linear_term(last):
        return AffineInteger(first.low, last.high, first.dimension, first.scale)
    return AffineInteger(first.get_interval(box)[0], last.get_interval(box)[1])


def join_integers(left: AffineInteger, left_box: Box, right: AffineInteger, right_box: Box) -> AffineInteger:
    """Return an abstract integer that covers both `left` and `right`."""
    if left.has_same_linear_term(right):
        return AffineInteger(min(left.low, right.low), max(left.high, right.high), left.dimension, left.scale)
    return AffineInteger(*join_intervals(left.get_interval(left_box), right.get_interval(right_box)))


def join_intervals(left: Interval, right: Interval) -> Interval:
    return min(left[0], right[0]), max(left[1], right[1])


def intersect_intervals(left: Interval, right: Interval) -> Interval | None:
    low, high = max(left[0], right[0]), min(left[1], right[1])
    return (low, high) if low <= high else None


def divide_interval(interval: Interval, scale: int) -> Interval:
    """Return the interval of x for which `scale * x` is in `interval`. The result may be empty."""
    low, high = interval if scale > 0 else (-interval[1], -interval[0])
    return -(-low // abs(scale)), high // abs(scale)


def narrow_box(box: Box, value: AffineInteger, interval: Interval) -> Box | None:
    """Return the iterations of `box` in which `value` can be in `interval`, or None if there are none."""
    if value.dimension is None:
        return box if intersect_intervals((value.low, value.high), interval) else None
    allowed = intersect_intervals(
        box[value.dimension],
        divide_interval((interval[0] - value.high, interval[1] - value.low), value.scale),
    )
    return (*box[: value.dimension], allowed, *box[value.dimension + 1 :]) if allowed else None


def apply_operator(
    operator: ast.operator, left: AffineInteger, right: AffineInteger, box: Box
) -> AffineInteger | None:
    """Return the abstract result of a binary operator, or None if it may not be an integer."""
    result = _apply_unbounded_operator(operator, left, right, box)
    if result is None:
        return None
    low, high = result.get_interval(box)
    # Compiled integers wrap on overflow, so the result can then be any value.
    return result if low >= -INT64_LIMIT and high < INT64_LIMIT else ANY_INTEGER


def _apply_unbounded_operator(
    operator: ast.operator, left: AffineInteger, right: AffineInteger, box: Box
) -> AffineInteger | None:
    (low, high), (right_low, right_high) = left.get_interval(box), right.get_interval(box)
    match operator:
        case ast.Add():
            return _add_integers(left, right, box)
        case ast.Sub():
            return _add_integers(left, right.multiply_by_constant(-1), box)
        case ast.Mult() if right.constant is not None:
            return left.multiply_by_constant(right.constant)
        case ast.Mult() if left.constant is not None:
            return right.multiply_by_constant(left.constant)
        case ast.Mult():
            products = low * right_low, low * right_high, high * right_low, high * right_high
            return AffineInteger(min(products), max(products))
        case ast.FloorDiv() if right_low > 0:
            return AffineInteger(
                min(low // right_low, low // right_high), max(high // right_low, high // right_high)
            )
        case ast.Mod() if right_low > 0:
            return left if low >= 0 and high < right_low else AffineInteger(0, right_high - 1)
        case ast.BitAnd() if right_low >= 0:
            return AffineInteger(0, right_high)
        case ast.Div() | ast.MatMult():
            return None
        case ast.Pow() if right_low < 0:
            return None
    return ANY_INTEGER


def _add_integers(left: AffineInteger, right: AffineInteger, box: Box) -> AffineInteger:
    if left.dimension == right.dimension:
        scale = left.scale + right.scale
        return AffineInteger(
            left.low + right.low, left.high + right.high, left.dimension if scale else None, scale
        )
    # Keep the term with the larger scale: in `i * width + j`, `i` distinguishes the iterations.
    dominant, secondary = (left, right) if abs(left.scale) >= abs(right.scale) else (right, left)
    low, high = secondary.get_interval(box)
    return AffineInteger(dominant.low + low, dominant.high + high, dominant.dimension, dominant.scale)


def split_by_comparison(
    operator: ast.cmpop, left: AffineInteger, right: AffineInteger, box: Box
) -> tuple[Box | None, Box | None]:
    """Return the iterations in which the comparison can be true, and those in which it can be false."""
    if ANY_INTEGER in (left, right):
        return box, box
    difference = _add_integers(left, right.multiply_by_constant(-1), box)
    unbounded = 4 * INT64_LIMIT
    below, above = narrow_box(box, difference, (-unbounded, -1)), narrow_box(box, difference, (1, unbounded))
    equal = narrow_box(box, difference, (0, 0))
    outcomes: dict[type[ast.cmpop], tuple[Box | None, Box | None]] = {
        ast.Lt: (below, join_boxes(equal, above)),
        ast.LtE: (join_boxes(below, equal), above),
        ast.Gt: (above, join_boxes(below, equal)),
        ast.GtE: (join_boxes(equal, above), below),
        ast.Eq: (equal, join_boxes(below, above)),
        ast.NotEq: (join_boxes(below, above), equal),
    }
    return outcomes.get(type(operator), (box, box))


def join_boxes(left: Box | None, right: Box | None) -> Box | None:
    """Return the bounding box of `left` and `right`. None is the empty box."""
    if left is None or right is None:
        return right if left is None else left
    return tuple(map(join_intervals, left, right))
