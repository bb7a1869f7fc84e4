"""Dense arrays that are sharded by row across workers."""

import itertools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rackline.loops.space import SparseEntries
from rackline.loops.transport import Array, workers

Part = TypeVar("Part")

_RANDOM_BLOCK_SIZE = 1 << 16


class DistArray:
    """A dense array sharded by row across workers. A loop body indexes it like a NumPy array.

    Every worker must make the same calls in the same order. A loop may reshard the array, so `rows` and
    `local` are valid only until the next loop call.
    """

    is_loop_argument = True

    def __init__(self, shape: int | Sequence[int], dtype: DTypeLike = np.float64, fill: complex = 0) -> None:
        self.shape = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        self.dtype = np.dtype(dtype)
        if not self.shape or min(self.shape) < 0 or self.dtype.kind not in "biufc":
            raise ValueError(
                f"a DistArray must be numeric with at least one axis, got {self.dtype} {self.shape}"
            )
        count = workers().count
        self.boundaries = [self.shape[0] * worker // count for worker in range(count + 1)]
        """Worker w holds the rows from `boundaries[w]` up to, but excluding, `boundaries[w + 1]`."""
        self.local: Array = np.zeros((len(self.rows), *self.shape[1:]), self.dtype)
        """This worker's rows."""
        if fill:
            self.local.fill(fill)

    @classmethod
    def from_rows(
        cls, shape: Sequence[int], read: Callable[[int, int], ArrayLike], dtype: DTypeLike = np.float64
    ) -> "DistArray":
        """Create an array for which each worker loads its own rows with `read(start, stop)`.

        Raises ValueError if `read` returns the wrong shape.
        """
        array = cls(shape, dtype)
        with workers().propagate_errors():
            rows = np.asarray(read(array.rows.start, array.rows.stop))
            if rows.shape != array.local.shape:
                raise ValueError(
                    f"read() returned shape {rows.shape} for {array.rows}, expected {array.local.shape}"
                )
            np.copyto(array.local, rows)
        return array

    @classmethod
    def from_npy(cls, path: str | os.PathLike[str]) -> "DistArray":
        """Create an array from the .npy file at `path`. Each worker reads only its own rows."""
        with workers().propagate_errors():
            mapped_array = np.load(path, mmap_mode="r")
        return cls.from_rows(
            mapped_array.shape,
            lambda start, stop: mapped_array[start:stop],
            mapped_array.dtype.newbyteorder("="),
        )

    @classmethod
    def normal(
        cls, shape: Sequence[int], scale: float = 1, seed: int = 0, dtype: DTypeLike = np.float64
    ) -> "DistArray":
        """Create an array of N(0, `scale`) samples that depend on `seed` but not on the worker count."""
        array = cls(shape, dtype)
        flat_view = array.local.reshape(-1)
        offset = array.rows.start * int(np.prod(array.shape[1:]))
        for start in range(offset - offset % _RANDOM_BLOCK_SIZE, offset + len(flat_view), _RANDOM_BLOCK_SIZE):
            samples = np.random.default_rng([seed, start]).normal(0, scale, _RANDOM_BLOCK_SIZE)
            local_samples = samples[max(offset - start, 0) : offset + len(flat_view) - start]
            flat_view[max(start - offset, 0) :][: len(local_samples)] = local_samples
        return array

    @staticmethod
    def sparse(
        shape: Sequence[int], parts: Sequence[Part], read: Callable[[Part], Sequence[ArrayLike]]
    ) -> SparseEntries:
        """Load sharded sparse data for the `over` argument of `parallel_for`.

        One worker calls `read(part)` for each item of `parts`. It returns (rows, columns, values).
        """
        return SparseEntries.from_parts(tuple(shape), parts, read)

    @property
    def rows(self) -> range:
        """The global indices of this worker's rows."""
        rank = workers().rank
        return range(self.boundaries[rank], self.boundaries[rank + 1])

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DistArray({self.shape}, {self.dtype}, rows {self.rows.start}:{self.rows.stop} here)"

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError(
            "a DistArray is sharded and cannot be converted implicitly: use gather(), take() or local"
        )

    def gather(self) -> Array:
        """Return a copy of the whole array on every worker."""
        workers().all_gather_json(None, "gather()")
        result = np.empty(self.shape, self.dtype)
        result[self.rows.start : self.rows.stop] = self.local
        workers().all_gather(np.split(result, self.boundaries[1:-1]))
        return result

    def take(self, rows: ArrayLike) -> Array:
        """Return a copy of `rows`, which may differ by worker. Raises IndexError if one is out of range."""
        requested = np.asarray(rows)
        with workers().propagate_errors("take()"):
            if requested.size and (
                requested.dtype.kind not in "iu"
                or requested.min() < -len(self)
                or requested.max() >= len(self)
            ):
                raise IndexError(f"rows must be integers in [{-len(self)}, {len(self)})")
        unique, inverse = np.unique(requested.astype(np.int64) % max(len(self), 1), return_inverse=True)
        result: Array = self.fetch_rows(unique)[inverse.reshape(requested.shape)]
        return result

    def fetch_rows(self, rows: Array) -> Array:
        """Return a copy of `rows`, which must be sorted and in range, with one request per owner."""
        requests = workers().all_to_all_variable(self.split_by_owner(rows, rows))
        fetched = np.empty((len(rows), *self.shape[1:]), self.dtype)
        workers().all_to_all(
            [self.local[request - self.rows.start] for request in requests],
            self.split_by_owner(rows, fetched),
        )
        return fetched

    def split_by_owner(self, rows: Array, data: Array) -> list[Array]:
        """Split `data`, which has one item per entry of the sorted `rows`, by owning worker."""
        return np.split(data, np.searchsorted(rows, self.boundaries[1:-1]))

    def reshard(self, boundaries: list[int]) -> None:
        """Redistribute the rows so that the shards have the given `boundaries`."""
        if boundaries == self.boundaries:
            return
        start, stop = boundaries[workers().rank : workers().rank + 2]
        new_block = np.empty((stop - start, *self.shape[1:]), self.dtype)
        workers().all_to_all(
            _split_block(self.local, self.rows.start, boundaries),
            _split_block(new_block, start, self.boundaries),
        )
        self.local, self.boundaries = new_block, boundaries


def _split_block(block: Array, offset: int, boundaries: list[int]) -> list[Array]:
    return [
        block[max(start - offset, 0) : max(stop - offset, 0)]
        for start, stop in itertools.pairwise(boundaries)
    ]
