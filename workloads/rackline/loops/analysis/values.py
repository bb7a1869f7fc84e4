"""The abstract values of the analysis, and the array regions that they refer to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from rackline.loops.analysis import integers
from rackline.loops.analysis.integers import ANY_INTEGER, AffineInteger, Box


class ValueKind(Enum):
    NUMBER = auto()
    """A scalar that is not known to be an integer."""
    ACCUMULATOR = auto()
    UNDEFINED = auto()
    """A variable that is unassigned on some paths, or holds tuples of different structure."""


@dataclass(frozen=True)
class Axis:
    source: int | None
    """The underlying array axis if this axis covers all of it, or None. A subscript narrows only such an
    axis."""
    length: int | None


@dataclass(frozen=True)
class View:
    """A region of an array."""

    array: str | None = None
    """The array's name, or None for an iteration-local array."""
    region: tuple[AffineInteger, ...] = ()
    """The indices that may be covered on each array axis. Negative indices count from the end."""
    axes: tuple[Axis, ...] | None = None
    """The view's own axes, or None if their number is unknown. The view may then also be a scalar."""
    kind: str = ""
    """`i` for integers and `f` for floats, where that is known."""

    def discard_axes(self) -> "View":
        return View(self.array, self.region)


@dataclass(frozen=True)
class ViewSet:
    """A value that may be any one of `views`."""

    views: tuple[View, ...]


@dataclass(frozen=True)
class TupleValue:
    """A tuple of abstract values."""

    items: tuple["Value", ...]


@dataclass(frozen=True)
class Slice:
    start: "Value | None"
    stop: "Value | None"
    step: "Value | None"


Value = AffineInteger | ValueKind | ViewSet | TupleValue
Shape = tuple[int | None, ...]

NUMBER_VALUE = ValueKind.NUMBER
OPAQUE_VALUE = ViewSet((View(),))
"""A value of unknown shape that shares no memory with the loop's arrays."""


def make_array_view(array: str, shape: Sequence[int], kind: str) -> ViewSet:
    region = tuple(AffineInteger(0, length - 1) for length in shape)
    axes = tuple(Axis(source, length) for source, length in enumerate(shape))
    return ViewSet((View(array, region, axes, kind),))


def make_local_value(shape: Shape | None, kind: str = "") -> Value:
    """Return an iteration-local value with the given `shape` and dtype `kind`."""
    if shape is None:
        return OPAQUE_VALUE
    return (
        ViewSet((View(axes=tuple(Axis(None, length) for length in shape), kind=kind),))
        if shape
        else NUMBER_VALUE
    )


def make_view_set(views: Iterable[View]) -> ViewSet:
    return ViewSet(tuple(dict.fromkeys(views)))


def collect_views(value: Value) -> list[View]:
    if isinstance(value, TupleValue):
        return [view for item in value.items for view in collect_views(item)]
    return list(value.views) if isinstance(value, ViewSet) else []


def make_unknown_shape_alias(value: Value) -> ViewSet:
    """Return a value of unknown shape that may alias any view in `value`."""
    return make_view_set([View(), *(view.discard_axes() for view in collect_views(value))])


def get_float_kind(*operands: Value) -> str:
    """Return `f` if every array in `operands` is known to hold floats, and an empty string otherwise."""
    return "f" if all(view.kind == "f" for operand in operands for view in collect_views(operand)) else ""


def get_shape(value: Value) -> Shape | None:
    """Return the shape of `value`: () for a scalar, or None if the number of axes is unknown."""
    if isinstance(value, AffineInteger) or value is NUMBER_VALUE:
        return ()
    if not isinstance(value, ViewSet):
        return None
    shapes = [[axis.length for axis in view.axes] for view in value.views if view.axes is not None]
    if len(shapes) < len(value.views) or len(set(map(len, shapes))) > 1:
        return None
    return tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*shapes, strict=True))


def broadcast_shapes(values: Iterable[Value]) -> Shape | None:
    """Return the broadcast shape of `values`, or None if it is unknown."""
    result: list[int | None] = []
    for shape in map(get_shape, values):
        if shape is None:
            return None
        result = [1] * (len(shape) - len(result)) + result
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1 or (result[axis] is None and length != 1):
                result[axis] = length
    return tuple(result)


def join_values(left: Value, left_box: Box, right: Value, right_box: Box) -> Value:
    """Return an abstract value that covers both `left` and `right`."""
    if left == right:
        return left
    if isinstance(left, AffineInteger) and isinstance(right, AffineInteger):
        return integers.join_integers(left, left_box, right, right_box)
    if isinstance(left, TupleValue) and isinstance(right, TupleValue) and len(left.items) == len(right.items):
        pairs = zip(left.items, right.items, strict=True)
        items = tuple(join_values(first, left_box, second, right_box) for first, second in pairs)
        return ValueKind.UNDEFINED if ValueKind.UNDEFINED in items else TupleValue(items)
    if get_shape(left) == get_shape(right) == ():
        return NUMBER_VALUE
    if any(
        isinstance(value, TupleValue) or value in (ValueKind.ACCUMULATOR, ValueKind.UNDEFINED)
        for value in (left, right)
    ):
        return ValueKind.UNDEFINED
    return make_view_set(view for value in (left, right) for view in collect_views(value) or [View()])


def widen_value(before: Value, after: Value) -> Value:
    """Widen changing integers to `ANY_INTEGER`, so that the analysis of an inner loop terminates."""
    if (
        isinstance(before, TupleValue)
        and isinstance(after, TupleValue)
        and len(before.items) == len(after.items)
    ):
        return TupleValue(tuple(map(widen_value, before.items, after.items)))
    return ANY_INTEGER if isinstance(after, AffineInteger) and before != after else after


def select_region(view: View, subscripts: Sequence[Value | Slice], box: Box) -> tuple[View, bool]:
    """Return the region of `view` that `subscripts` select, and whether they are provably in bounds."""
    if view.axes is None or len(subscripts) > len(view.axes):
        return view.discard_axes(), False
    region, axes, is_in_bounds = list(view.region), [], True
    for axis, subscript in zip(view.axes, subscripts, strict=False):
        if isinstance(subscript, AffineInteger):
            low, high = subscript.get_interval(box)
            is_in_bounds &= axis.length is not None and -axis.length <= low and high < axis.length
            index: AffineInteger | None = subscript
        elif subscript == Slice(None, None, None):
            axes.append(axis)
            continue
        elif isinstance(subscript, Slice):
            index, length = _resolve_slice(subscript, axis.length, box)
            axes.append(Axis(None, length))
        else:
            # A mask, an index array, None or `...` changes which axes the later subscripts apply to.
            return View(view.array, tuple(region)), False
        if axis.source is not None and index is not None:
            region[axis.source] = index
    return replace(view, region=tuple(region), axes=(*axes, *view.axes[len(subscripts) :])), is_in_bounds


def _resolve_slice(subscript: Slice, length: int | None, box: Box) -> tuple[AffineInteger | None, int | None]:
    """Return the indices and the length of a slice. Each is None if it is unknown."""
    start, stop, step = (
        subscript.start or AffineInteger(0, 0),
        subscript.stop,
        subscript.step or AffineInteger(1, 1),
    )
    if length is None or not isinstance(step, AffineInteger) or step.get_interval(box)[0] < 1:
        return None, None
    stop = stop or AffineInteger(length, length)
    if not isinstance(start, AffineInteger) or not isinstance(stop, AffineInteger):
        return None, None
    if None not in (start.constant, stop.constant, step.constant):
        indices = range(length)[start.constant : stop.constant : step.constant]
        return (AffineInteger(indices[0], indices[-1]) if indices else None), len(indices)
    if start.get_interval(box)[0] < 0 or stop.get_interval(box)[0] < 0:
        return None, None
    index = integers.make_range(start, stop.add_offset(-1), box)
    return (index if index.low <= index.high else None), None
