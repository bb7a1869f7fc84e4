"""Moves array data between workers during a pass, with one class per placement."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from rackline.loops.analysis import integers
from rackline.loops.analysis.analysis_result import Access
from rackline.loops.distarray import DistArray
from rackline.loops.relaxed import WriteBuffer
from rackline.loops.schedule import Partition
from rackline.loops.tiling import Tiling
from rackline.loops.transport import Array, WaitCallback, WorkerGroup


class ArrayTransfer:
    """The base transfer, which moves no data. Every worker calls each method, even when it has no tile."""

    def __init__(self, argument: Any) -> None:
        self.inputs: tuple[Any, ...] = (argument,)
        """The kernel arguments. For a DistArray: its available rows, their indices and its shape."""
        if isinstance(argument, DistArray):
            self.inputs = argument.local, argument.rows.start, argument.shape

    def start_pass(self) -> None:
        pass

    def begin_clock(self, clock: int) -> None:
        pass

    def end_clock(self, clock: int) -> None:
        pass

    def finish_pass(self) -> None:
        pass


class LocalTransfer(ArrayTransfer):
    """A transfer in which each worker uses one block.

    A NumPy array's blocks are all-gathered after the pass.
    """

    def __init__(
        self, array: Array | DistArray, partition: Partition, boundaries: list[int], workers: WorkerGroup
    ) -> None:
        self.array, self.axis, self.workers = array, partition.axis, workers
        self.block_boundaries = partition.get_block_boundaries(boundaries, array.shape)
        self.owner_boundaries = self.block_boundaries[:: (len(boundaries) - 1) // workers.count]
        if isinstance(array, DistArray):
            array.reshard(self.owner_boundaries)
        super().__init__(array)

    def finish_pass(self) -> None:
        if isinstance(self.array, np.ndarray):
            self.workers.all_gather(np.split(self.array, self.owner_boundaries[1:-1], self.axis))


@dataclass(frozen=True)
class BlockMove:
    """The transfer of one time part's block from worker `source` to worker `target`."""

    part: int
    source: int
    target: int
    send_clock: int
    """The block is sent at the end of this clock."""
    arrival_clock: int
    """The block must arrive before this clock starts."""


def plan_block_moves(tiling: Tiling, starts_at_owner: bool) -> list[BlockMove]:
    """Return the transfers of each block from its owner through every worker that uses it, and back."""
    part_users: list[list[tuple[int, int]]] = [[] for _ in range(tiling.time_part_count)]
    for clock, worker in itertools.product(range(tiling.clock_count), range(tiling.worker_count)):
        if tile := tiling.get_tile(clock, worker):
            part_users[tile[1]].append((clock, worker))
    moves = []
    for part, route in enumerate(part_users):
        owner = part * tiling.worker_count // tiling.time_part_count
        initial_hop = [(max(route[0][0] - 2, -1), owner)] if starts_at_owner else []
        hops = [*initial_hop, *route, (min(route[-1][0] + 2, tiling.clock_count), owner)]
        for (send_clock, source), (arrival_clock, target) in itertools.pairwise(hops):
            if source != target:
                moves.append(BlockMove(part, source, target, send_clock, arrival_clock))
    return moves


class RotatingTransfer(LocalTransfer):
    """Passes blocks between workers, overlapping each transfer with the previous tile's computation."""

    def __init__(
        self, array: Array | DistArray, partition: Partition, tiling: Tiling, workers: WorkerGroup, tag: int
    ) -> None:
        super().__init__(array, partition, tiling.time_boundaries, workers)
        self.tiling, self.first_tag = tiling, 1 + tag * tiling.time_part_count
        all_moves = plan_block_moves(tiling, starts_at_owner=isinstance(array, DistArray))
        self.incoming = [move for move in all_moves if move.target == workers.rank]
        self.outgoing = [move for move in all_moves if move.source == workers.rank]
        self.remote_blocks: dict[int, Array] = {}
        self.pending: dict[BlockMove, WaitCallback] = {}

    def get_block(self, part: int) -> Array:
        start, stop = self.block_boundaries[part : part + 2]
        if isinstance(self.array, np.ndarray):
            return self.array[(*[slice(None)] * self.axis, slice(start, stop))]
        rows = self.array.rows
        if rows.start <= start and stop <= rows.stop:
            return self.array.local[start - rows.start : stop - rows.start]
        if part not in self.remote_blocks:
            self.remote_blocks[part] = np.empty((stop - start, *self.array.shape[1:]), self.array.dtype)
        return self.remote_blocks[part]

    def start_pass(self) -> None:
        self.begin_clock(-1)
        self.end_clock(-1)

    def begin_clock(self, clock: int) -> None:
        for move in self.incoming:
            if move.arrival_clock == clock + 1:
                self.pending[move] = self.workers.receive(
                    self.get_block(move.part), move.source, self.first_tag + move.part
                )
        for move in self.incoming:
            if move.arrival_clock == clock:
                self.pending.pop(move)()
        tile = (
            self.tiling.get_tile(clock, self.workers.rank) if 0 <= clock < self.tiling.clock_count else None
        )
        if tile and isinstance(self.array, DistArray):
            self.inputs = self.get_block(tile[1]), self.block_boundaries[tile[1]], self.array.shape

    def end_clock(self, clock: int) -> None:
        for move in self.outgoing:
            if move.send_clock == clock:
                self.pending[move] = self.workers.send(
                    self.get_block(move.part), move.target, self.first_tag + move.part
                )
                self.remote_blocks.pop(move.part, None)
        for move in self.outgoing:
            if move.arrival_clock == clock + 1:
                self.pending.pop(move)()

    def finish_pass(self) -> None:
        self.begin_clock(self.tiling.clock_count)
        super().finish_pass()


def _compute_change_mask(current: Array, previous: Array) -> Array:
    """Return a mask of changed elements. The comparison is bitwise, so NaN equals NaN and -0 is not 0."""
    bits = f"u{current.itemsize}" if current.itemsize <= 8 else f"V{current.itemsize}"
    mask: Array = current.view(bits) != previous.view(bits)
    return mask


class ExchangedTransfer(ArrayTransfer):
    """Sends changed elements to all workers after each clock. Concurrent writes are disjoint."""

    def __init__(self, array: Array, accesses: list[Access], tiling: Tiling, workers: WorkerGroup) -> None:
        super().__init__(array)
        self.array, self.tiling, self.workers = array, tiling, workers
        self.write_accesses = [access for access in accesses if access.is_write]

    def get_write_region(self, clock: int, worker: int) -> Array:
        """Return a view of the region that `worker` may write at `clock`."""
        tile = self.tiling.get_tile(clock, worker)
        intervals = None
        for access in self.write_accesses if tile else []:
            box = tuple(
                filter(
                    None, map(integers.intersect_intervals, access.box, self.tiling.get_box(tile or (0, 0)))
                )
            )
            if len(box) == len(access.box):
                intervals = integers.join_boxes(
                    intervals, tuple(index.get_interval(box) for index in access.region)
                )
        return self.array[tuple(slice(max(low, 0), max(high + 1, 0)) for low, high in intervals or [(0, -1)])]

    def begin_clock(self, clock: int) -> None:
        self.snapshot = self.get_write_region(clock, self.workers.rank).copy()

    def end_clock(self, clock: int) -> None:
        local_region = self.get_write_region(clock, self.workers.rank)
        changed = _compute_change_mask(local_region, self.snapshot)
        message = np.concatenate([np.packbits(changed), local_region[changed].view(np.uint8)])
        for worker, received in enumerate(self.workers.all_to_all_variable([message] * self.workers.count)):
            if worker != self.workers.rank:
                region = self.get_write_region(clock, worker)
                bits, values = np.split(received, [-(-region.size // 8)])
                mask = np.unpackbits(bits, count=region.size).view(bool).reshape(region.shape)
                region[mask] = values.view(region.dtype)


class BufferedTransfer(ArrayTransfer):
    """Adds the sum of all workers' deltas to the array's snapshot after each clock."""

    def __init__(self, buffer: WriteBuffer, workers: WorkerGroup) -> None:
        super().__init__(buffer.array)
        self.buffer, self.workers = buffer, workers

    def begin_clock(self, clock: int) -> None:
        self.snapshot = self.inputs[0].copy()

    def end_clock(self, clock: int) -> None:
        array = self.inputs[0]
        array[...] = self.snapshot + self.workers.all_reduce(
            _compute_delta(array, self.snapshot, self.buffer, self.workers)
        )


def _compute_delta(current: Array, previous: Array, buffer: WriteBuffer, workers: WorkerGroup) -> Array:
    # An unchanged infinity must have a delta of 0, not NaN.
    change: Array = np.subtract(current, previous, out=np.zeros_like(current), where=current != previous)
    return change / workers.count if buffer.combine == "mean" else change


class PrefetchedTransfer(ArrayTransfer):
    """Fetches a tile's DistArray rows in one request, and writes its changes back in one batch."""

    def __init__(
        self, array: DistArray, buffer: WriteBuffer | None, is_written: bool, workers: WorkerGroup
    ) -> None:
        self.array, self.buffer, self.is_written, self.workers = array, buffer, is_written, workers
        self.inputs = array.local[:0], np.empty(0, np.int64), array.shape

    def fetch_rows(self, rows: Array) -> None:
        fetched = self.array.fetch_rows(rows)
        self.inputs = fetched, rows, self.array.shape
        self.snapshot = fetched.copy() if self.is_written else fetched

    def end_clock(self, clock: int) -> None:
        if not self.is_written:
            return
        fetched, rows, _ = self.inputs
        changed = _compute_change_mask(fetched, self.snapshot)
        changed_rows = changed.any(axis=tuple(range(1, changed.ndim)))

        def send_to_owners(data: Array) -> list[Array]:
            return self.workers.all_to_all_variable(
                self.array.split_by_owner(rows[changed_rows], data[changed_rows])
            )

        local = self.array.local
        local_indices = [owner_rows - self.array.rows.start for owner_rows in send_to_owners(rows)]
        if self.buffer:
            changes = send_to_owners(_compute_delta(fetched, self.snapshot, self.buffer, self.workers))
            for index, change in zip(local_indices, changes, strict=True):
                local[index] += change
        else:
            # Workers may have changed different elements of one row.
            for index, values, mask in zip(
                local_indices, send_to_owners(fetched), send_to_owners(changed), strict=True
            ):
                local[index] = np.where(mask, values, local[index])
