"""Partitions a loop into balanced tiles and assigns them to workers and clocks."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rackline.loops.analysis.integers import Box
from rackline.loops.schedule import Schedule
from rackline.loops.space import Grid, IterationSpace, SparseEntries
from rackline.loops.transport import Array, WorkerGroup

Tile = tuple[int, int]
"""A pair of part indices: one in the space dimension, and one in the time dimension."""

# Two parts per worker overlap transfer with computation. A wavefront needs more to fill its pipeline.
_PARTS_PER_WORKER = {"2d": 2, "wavefront": 4, "skewed": 8}
_MAX_IMBALANCE = 1.15


@dataclass(frozen=True)
class TilingConfig:
    """The inputs to tiling other than the iteration space and the worker count."""

    schedule: Schedule
    min_clock_count: int
    sharded_dimensions: frozenset[int]
    """The dimensions whose tile boundaries are also the shard boundaries of a DistArray."""


@dataclass(frozen=True)
class Tiling:
    """The tile boundaries of a loop for a given worker count."""

    schedule: Schedule
    ranges: tuple[range, ...]
    worker_count: int
    space_boundaries: list[int]
    time_boundaries: list[int]

    @classmethod
    def from_space(cls, space: IterationSpace, tiling_config: TilingConfig, worker_count: int) -> "Tiling":
        """Partition `space` into balanced tiles for `worker_count` workers."""
        schedule = tiling_config.schedule
        round_count = tiling_config.min_clock_count if worker_count > 1 else 1
        time_boundaries = [0, 0]
        if schedule.time is not None:
            parts_per_worker = max(_PARTS_PER_WORKER[schedule.kind], -(-round_count // worker_count))
            time_part_count = parts_per_worker * worker_count if worker_count > 1 else 1
            time_boundaries = _compute_boundaries(space, tiling_config, schedule.time, time_part_count)
            round_count = 1
        return cls(
            schedule,
            space.ranges,
            worker_count,
            _compute_boundaries(space, tiling_config, schedule.space, worker_count * round_count),
            time_boundaries,
        )

    @property
    def round_count(self) -> int:
        """The number of space parts per worker."""
        return (len(self.space_boundaries) - 1) // self.worker_count

    @property
    def time_part_count(self) -> int:
        return len(self.time_boundaries) - 1

    @property
    def clock_count(self) -> int:
        if self.schedule.kind == "1d":
            return self.round_count
        return self.time_part_count + (0 if self.schedule.kind == "2d" else self.worker_count - 1)

    def get_tile(self, clock: int, worker: int) -> Tile | None:
        """Return the tile that `worker` runs at `clock`, or None if the worker is idle."""
        if self.schedule.kind == "1d":
            return worker * self.round_count + clock, 0
        if self.schedule.kind == "2d":
            # This offset sends each part from rank r to rank r - 1.
            return worker, (clock + worker * self.time_part_count // self.worker_count) % self.time_part_count
        return (worker, clock - worker) if 0 <= clock - worker < self.time_part_count else None

    def get_bounds(self, tile: Tile) -> list[tuple[int, int]]:
        """Return the tile's (start, stop) in each dimension. The time dimension uses the skewed index."""
        bounds = [(index_range.start, index_range.stop) for index_range in self.ranges]
        bounds[self.schedule.space] = self.space_boundaries[tile[0]], self.space_boundaries[tile[0] + 1]
        if self.schedule.time is not None:
            bounds[self.schedule.time] = self.time_boundaries[tile[1]], self.time_boundaries[tile[1] + 1]
        return bounds

    def get_box(self, tile: Tile) -> Box:
        """Return the bounding box of the tile's unskewed indices."""
        box = [(start, stop - 1) for start, stop in self.get_bounds(tile)]
        if (time := self.schedule.time) is not None:
            first, last = (self.schedule.skew * bound for bound in box[self.schedule.space])
            box[time] = box[time][0] - last, box[time][1] - first
        return tuple(box)

    def get_part_indices(self, indices: tuple[Array, ...]) -> tuple[Array, Array]:
        """Return the space part and the time part of each entry in `indices`."""
        space_indices = indices[self.schedule.space]
        time_indices = space_indices[:1] if self.schedule.time is None else indices[self.schedule.time]
        if self.schedule.skew:
            time_indices = time_indices + self.schedule.skew * space_indices.astype(np.int64)
        space_parts = _find_parts(self.space_boundaries, space_indices)
        return space_parts, _find_parts(self.time_boundaries, time_indices)

    def iterate_tile(self, space: IterationSpace, tile: Tile, ordered: bool) -> Iterator[tuple[Any, ...]]:
        """Yield the body's leading arguments for each iteration of `tile`, in execution order."""
        if isinstance(space, SparseEntries):
            space_parts, time_parts = self.get_part_indices(space.indices)
            selected = np.flatnonzero((space_parts == tile[0]) & (time_parts == tile[1]))
            indices = [column[selected].tolist() for column in space.indices]
            entries = zip(*indices, space.values[selected], strict=True)
            yield from sorted(entries, key=lambda entry: entry[:-1]) if ordered else entries
            return
        intervals = [
            range(max(low, index_range.start), min(high + 1, index_range.stop))
            for (low, high), index_range in zip(self.get_box(tile), self.ranges, strict=True)
        ]
        schedule, time_range = self.schedule, range(*self.time_boundaries[tile[1] : tile[1] + 2])
        for index in itertools.product(*intervals):
            if (
                schedule.time is None
                or index[schedule.time] + schedule.skew * index[schedule.space] in time_range
            ):
                yield index


def _find_parts(boundaries: list[int], indices: Array) -> Array:
    if len(boundaries) == 2:
        return np.zeros(len(indices), np.int32)
    if boundaries[-1] <= len(indices):
        return np.repeat(np.arange(len(boundaries) - 1, dtype=np.int32), np.diff(boundaries))[indices]
    return np.searchsorted(boundaries[1:-1], indices, side="right").astype(np.int32)


def _compute_boundaries(
    space: IterationSpace, tiling_config: TilingConfig, dimension: int, part_count: int
) -> list[int]:
    start, stop = space.ranges[dimension].start, space.ranges[dimension].stop
    skew = tiling_config.schedule.skew if dimension == tiling_config.schedule.time else 0
    space_range = space.ranges[tiling_config.schedule.space]
    start, stop = start + skew * space_range.start, stop + skew * (space_range.stop - 1)
    even_boundaries = [start + (stop - start) * part // part_count for part in range(part_count + 1)]
    if skew or part_count == 1 or isinstance(space, Grid):
        return even_boundaries
    weights, bin_width = space.compute_histogram(dimension)
    if dimension in tiling_config.sharded_dimensions:
        # A DistArray starts evenly sharded. Resharding needs memory, so tolerate a small imbalance.
        cumulative = np.concatenate([[0], np.cumsum(weights)])[-(-np.array(even_boundaries) // bin_width)]
        if np.diff(cumulative).max() <= _MAX_IMBALANCE * space.size / part_count:
            return even_boundaries
        # Weight rows and entries equally, so neither work nor memory exceeds twice the mean.
        weights = weights + space.size / len(weights)
    return [min(boundary * bin_width, stop) for boundary in compute_balanced_boundaries(weights, part_count)]


def compute_balanced_boundaries(weights: Array, part_count: int) -> list[int]:
    """Return boundaries for which no part's weight exceeds the mean by more than the maximum weight."""
    cumulative = np.concatenate([[0], np.cumsum(weights)])
    targets = cumulative[-1] * np.arange(1, part_count) / part_count
    upper = np.searchsorted(cumulative, targets).clip(1, len(weights))
    is_lower_closer = targets - cumulative[upper - 1] < cumulative[upper] - targets
    nearest = np.where(is_lower_closer, upper - 1, upper)
    return [0, *nearest.tolist(), len(weights)]


class TileData:
    """One worker's iterations, grouped by tile."""

    def __init__(self, space: IterationSpace, tiling: Tiling, workers: WorkerGroup, ordered: bool) -> None:
        self.tiling = tiling
        self._columns: list[Array] = []
        if isinstance(space, Grid):
            return
        columns = [*space.indices, space.values]
        if workers.count > 1:
            columns = _collect_local_entries(space, tiling, workers)
        keys = self._get_tile_key(*tiling.get_part_indices(tuple(columns[:-1])))
        if ordered or workers.count > 1:
            compact_keys = keys.astype(np.min_scalar_type(tiling.round_count * tiling.time_part_count))
            order = np.lexsort([*(columns[-2::-1] if ordered else []), compact_keys])
            columns = [column[order] for column in columns]
        self._columns = columns
        self._tile_offsets = [
            0,
            *np.bincount(keys, minlength=tiling.round_count * tiling.time_part_count).cumsum().tolist(),
        ]

    def _get_tile_key(self, space_part: Any, time_part: Any) -> Any:
        return space_part % self.tiling.round_count * self.tiling.time_part_count + time_part

    def get_kernel_inputs(self, tile: Tile) -> list[Any]:
        """Return the kernel's leading arguments for `tile`."""
        if not self._columns:
            return [bound for bounds in self.tiling.get_bounds(tile) for bound in bounds]
        start, stop = self._tile_offsets[self._get_tile_key(*tile) :][:2]
        return [column[start:stop] for column in self._columns]


def _collect_local_entries(entries: SparseEntries, tiling: Tiling, workers: WorkerGroup) -> list[Array]:
    columns = [*entries.indices, entries.values]
    owners = _find_parts(
        tiling.space_boundaries[:: tiling.round_count], entries.indices[tiling.schedule.space]
    )
    if not entries.is_sharded:
        local_indices = np.flatnonzero(owners == workers.rank)
        return [column[local_indices] for column in columns]
    peer_indices = [np.flatnonzero(owners == peer) for peer in range(workers.count)]
    return [
        np.concatenate(workers.all_to_all_variable([column[selection] for selection in peer_indices]))
        for column in columns
    ]
