"""Iteration spaces: every point of a grid, or the stored entries of a sparse matrix."""

import math
import operator
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from rackline.loops.transport import Array, workers

Part = TypeVar("Part")

_MAX_HISTOGRAM_BINS = 1 << 20
_CHECKSUM_WIDTH = 1021


def compute_checksum(array: Array) -> int:
    """Return a checksum at memory bandwidth. Summing words by row and column makes it order-sensitive."""
    raw_bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    aligned_length = len(raw_bytes) - len(raw_bytes) % (8 * _CHECKSUM_WIDTH)
    words = raw_bytes[:aligned_length].view(np.uint64).reshape(-1, _CHECKSUM_WIDTH)
    return zlib.crc32(
        b"".join(summary.tobytes() for summary in (words.sum(0), words.sum(1), raw_bytes[aligned_length:]))
    )


@dataclass(frozen=True)
class Grid:
    """A dense iteration space with one range per dimension."""

    ranges: tuple[range, ...]

    @property
    def size(self) -> int:
        return math.prod(map(len, self.ranges))

    @property
    def fingerprint(self) -> str:
        return repr(self.ranges)


@dataclass(frozen=True, eq=False)
class SparseEntries:
    """A sparse iteration space with one iteration per stored entry, including zeros and duplicates."""

    shape: tuple[int, ...]
    indices: tuple[Array, ...]
    values: Array
    size: int
    is_sharded: bool
    """Whether each worker holds only a subset of the entries."""

    @property
    def ranges(self) -> tuple[range, ...]:
        return tuple(map(range, self.shape))

    @cached_property
    def fingerprint(self) -> str:
        checksums = (
            [] if self.is_sharded else [compute_checksum(column) for column in (*self.indices, self.values)]
        )
        return repr((self.shape, self.size, checksums))

    @classmethod
    def from_parts(
        cls, shape: tuple[int, ...], parts: Sequence[Part], read: Callable[[Part], Sequence[ArrayLike]]
    ) -> "SparseEntries":
        """Load `parts` across the workers, calling `read` once for each part."""
        group = workers()
        # Assign consecutive parts to consecutive workers, so entry order is independent of worker count.
        local_indices = range(
            len(parts) * group.rank // group.count, len(parts) * (group.rank + 1) // group.count
        )
        with group.propagate_errors("DistArray.sparse()"):
            loaded = [
                _validate_columns(shape, read(parts[index]), f"part {parts[index]!r}")
                for index in local_indices
            ]
        loaded = [columns for columns in loaded if len(columns[-1])]
        part_metadata = group.all_gather_json(
            [(columns[-1].dtype.str, len(columns[-1])) for columns in loaded]
        )
        dtype = np.result_type(*[name for worker in part_metadata for name, _ in worker] or [float])
        empty = [*(np.empty(0, _select_index_dtype(length)) for length in shape), np.empty(0, dtype)]
        *indices, values = map(np.concatenate, zip(empty, *loaded, strict=True))
        return cls(
            shape, tuple(indices), values, sum(size for worker in part_metadata for _, size in worker), True
        )

    def compute_histogram(self, dimension: int) -> tuple[Array, int]:
        """Return the entry count of each bin along `dimension`, and the bin width."""
        length = max(self.shape[dimension], 1)
        bin_width = -(-length // _MAX_HISTOGRAM_BINS)
        counts = np.bincount(
            (self.indices[dimension] // bin_width).astype(np.intp), minlength=-(-length // bin_width)
        )
        return (workers().all_reduce(counts) if self.is_sharded else counts), bin_width


IterationSpace = Grid | SparseEntries


def _select_index_dtype(length: int) -> type[np.integer[Any]]:
    # An unsigned dtype lets the compiler omit negative-index handling.
    return np.uint32 if length < 2**32 else np.int64


def _validate_columns(shape: tuple[int, ...], columns: Sequence[ArrayLike], name: str) -> list[Array]:
    """Return validated copies of the index and value `columns`. `name` identifies them in errors."""
    *indices, values = arrays = [np.asarray(column) for column in columns]
    if len(indices) != len(shape) or any(column.shape != (values.size,) for column in arrays):
        raise ValueError(f"{name} must be {len(shape)} index arrays and a value array of equal length")
    if values.dtype.kind not in "biufc":
        raise TypeError(f"the values of {name} must be numbers, not {values.dtype}")
    for column, length in zip(indices, shape, strict=True):
        if column.size and (column.dtype.kind not in "iu" or column.min() < 0 or column.max() >= length):
            raise IndexError(f"the indices of {name} must be integers within the shape {shape}")
    copies = [
        column.astype(_select_index_dtype(length)) for column, length in zip(indices, shape, strict=True)
    ]
    return [*copies, values.astype(values.dtype.newbyteorder("="))]


def make_iteration_space(over: Any) -> IterationSpace:
    """Return the iteration space for `over`. A matrix is copied, so later changes do not affect the loop."""
    if isinstance(over, SparseEntries):
        return over
    if scipy.sparse.issparse(over):
        matrix = cast(Any, over).tocoo(copy=False)
        *indices, values = _validate_columns(matrix.shape, [*matrix.coords, matrix.data], "the matrix")
        return SparseEntries(matrix.shape, tuple(indices), values, len(values), False)
    lengths = over if isinstance(over, tuple | list) else [over]
    if not lengths or not all(isinstance(extent, int | np.integer | range) for extent in lengths):
        raise TypeError(
            f"`over` takes a SciPy sparse matrix, DistArray.sparse() or a shape, not {type(over).__name__}"
        )
    ranges = tuple(
        extent if isinstance(extent, range) else range(operator.index(extent)) for extent in lengths
    )
    if any(extent.step != 1 or extent.start < 0 or extent.stop < 0 for extent in ranges):
        raise ValueError(
            f"the lengths in `over` must not be negative, and its ranges must have step 1: {over}"
        )
    return Grid(ranges)
