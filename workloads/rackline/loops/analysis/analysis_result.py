"""The result of analyzing a loop body."""

import ast
import itertools
from dataclasses import dataclass, field
from typing import Literal

from rackline.loops.analysis.integers import AffineInteger, Box, narrow_box
from rackline.loops.analysis.values import Value, View
from rackline.loops.errors import SourceLocation

AccessMode = Literal["reads", "writes", "adds to"]


@dataclass(frozen=True)
class Access:
    """A read or write of one array region by a set of iterations."""

    array: str
    mode: AccessMode
    region: tuple[AffineInteger, ...]
    """The non-negative indices accessed on each axis."""
    box: Box
    """The iterations that may perform the access."""
    location: SourceLocation
    has_negative_index: bool
    """Whether the subscript depends on a loop index and is negative in these iterations."""

    @property
    def is_write(self) -> bool:
        return self.mode != "reads"


@dataclass
class AnalysisResult:
    """The array accesses of a loop body and the abstract values of its expressions."""

    shapes: dict[str, tuple[int, ...]]
    accesses: dict[Access, None] = field(default_factory=dict)
    """An ordered set, so that all workers derive the same schedule."""
    unproven_subscripts: set[ast.expr] = field(default_factory=set)
    """Subscripts that may be out of bounds."""
    values: dict[ast.expr, list[Value]] = field(default_factory=dict)
    """All abstract values that each expression may take."""

    def get_accesses(self, array: str) -> list[Access]:
        """Return the accesses to `array`."""
        return [access for access in self.accesses if access.array == array]

    @property
    def written_arrays(self) -> set[str]:
        return {access.array for access in self.accesses if access.is_write}

    def record_view(self, view: View, mode: AccessMode, box: Box, location: SourceLocation) -> None:
        """Record an access to `view` by the iterations in `box`. Iteration-local views are ignored."""
        if view.array is None:
            return
        shape = self.shapes[view.array]
        # A negative index wraps to the end of the axis, so it is recorded as a second access.
        axis_offsets = [
            [(0, length)]
            if index.dimension is None or index.get_interval(box)[0] >= 0
            else [(0, length), (length, length)]
            for index, length in zip(view.region, shape, strict=True)
        ]
        for offsets in itertools.product(*axis_offsets):
            region, access_box = [], box
            for index, (shift, length) in zip(view.region, offsets, strict=True):
                normalized = (
                    _normalize_index(index, length) if index.dimension is None else index.add_offset(shift)
                )
                narrowed = narrow_box(access_box, normalized, (0, length - 1))
                if narrowed and shift:
                    narrowed = narrow_box(narrowed, index, (-length, -1))
                if narrowed is None:
                    break
                region.append(normalized)
                access_box = narrowed
            else:
                has_negative_index = any(shift for shift, _ in offsets)
                self.accesses[
                    Access(view.array, mode, tuple(region), access_box, location, has_negative_index)
                ] = None


def _normalize_index(index: AffineInteger, length: int) -> AffineInteger:
    if index.high < 0:
        return index.add_offset(length)
    return index if index.low >= 0 else AffineInteger(0, length - 1)
