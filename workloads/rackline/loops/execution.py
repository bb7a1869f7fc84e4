"""Executes one pass of a loop on one worker."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rackline.loops import transfers
from rackline.loops.arguments import Arguments, ArrayType, unwrap_buffer
from rackline.loops.codegen.compiler import compile_kernel
from rackline.loops.relaxed import REDUCTIONS_BY_NAME, Accumulator, WriteBuffer
from rackline.loops.specialization import LoopSpecialization
from rackline.loops.tiling import Tile, TileData
from rackline.loops.transfers import ArrayTransfer, PrefetchedTransfer
from rackline.loops.transport import Array, WorkerGroup

_INITIAL_ROW_LOG_SIZE = 1 << 20


class PassExecutor:
    """Runs this worker's tiles clock by clock, and transfers array data between clocks."""

    def __init__(
        self,
        specialization: LoopSpecialization,
        arguments: Arguments,
        tile_data: TileData,
        workers: WorkerGroup,
    ) -> None:
        self.specialization, self.arguments = specialization, arguments
        self.tile_data, self.workers = tile_data, workers
        roots = enumerate(arguments.roots.items())
        self.transfers = {
            name: self._create_transfer(name, tag) for tag, (name, root) in roots if name == root
        }
        self.row_logs = {
            name: np.empty(_INITIAL_ROW_LOG_SIZE, np.int64)
            for name, root in arguments.roots.items()
            if isinstance(self.transfers[root], PrefetchedTransfer)
        }
        self.error: Exception | None = None

    def _create_transfer(self, name: str, tag: int) -> ArrayTransfer:
        argument, tiling, workers = self.arguments.values[name], self.tile_data.tiling, self.workers
        if isinstance(argument, Accumulator):
            return ArrayTransfer(
                np.array(
                    [
                        REDUCTIONS_BY_NAME[argument.combine][0],
                        list(REDUCTIONS_BY_NAME).index(argument.combine),
                    ]
                )
            )
        array = unwrap_buffer(argument)
        if not isinstance(self.specialization.types[name], ArrayType) or workers.count == 1:
            return ArrayTransfer(array)
        placement = self.specialization.schedule.placements[name]
        match placement.kind:
            case "local" if placement.partition:
                return transfers.LocalTransfer(array, placement.partition, tiling.space_boundaries, workers)
            case "rotating" if placement.partition:
                return transfers.RotatingTransfer(array, placement.partition, tiling, workers, tag)
            case "exchanged":
                return transfers.ExchangedTransfer(
                    array, self.specialization.analysis_result.get_accesses(name), tiling, workers
                )
            case "buffered":
                return transfers.BufferedTransfer(argument, workers)
            case "prefetched":
                buffer = argument if isinstance(argument, WriteBuffer) else None
                return PrefetchedTransfer(
                    array, buffer, name in self.specialization.analysis_result.written_arrays, workers
                )
        return ArrayTransfer(array)

    def _get_kernel_inputs(self, tile: Tile) -> list[Any]:
        array_inputs = [
            value for root in self.arguments.roots.values() for value in self.transfers[root].inputs
        ]
        return self.tile_data.get_kernel_inputs(tile) + array_inputs

    def run(self, kernel_source: str, inspector_source: str) -> None:
        """Compile the sources and run the pass. An error on any worker is raised on all of them."""
        kernel = compile_kernel(kernel_source, self._get_kernel_inputs((0, 0)))
        if self.row_logs:
            self.inspector = compile_kernel(
                inspector_source, [*self._get_kernel_inputs((0, 0)), *self.row_logs.values()]
            )
        for transfer in self.transfers.values():
            transfer.start_pass()
        for clock in range(self.tile_data.tiling.clock_count):
            tile = self.tile_data.tiling.get_tile(clock, self.workers.rank)
            for transfer in self.transfers.values():
                transfer.begin_clock(clock)
            self._prefetch_rows(tile)
            self._run_tile(kernel, tile)
            for transfer in self.transfers.values():
                transfer.end_clock(clock)
        for transfer in self.transfers.values():
            transfer.finish_pass()
        with self.workers.propagate_errors():
            if self.error:
                raise self.error
        self._reduce_accumulators()

    def _run_tile(self, function: Callable[..., None], tile: Tile | None, *extra_arguments: Array) -> None:
        """Run `function` on `tile`, deferring any error to the end of the pass.

        After an error the worker skips its remaining tiles, but still takes part in transfers so that its
        peers do not block.
        """
        if tile and not self.error:
            try:
                function(*self._get_kernel_inputs(tile), *extra_arguments)
            except Exception as error:
                self.error = error

    def _prefetch_rows(self, tile: Tile | None) -> None:
        while self.row_logs:
            for row_log in self.row_logs.values():
                row_log[0] = 0
            self._run_tile(self.inspector, tile, *self.row_logs.values())
            overflowed = {
                name: row_log[0] for name, row_log in self.row_logs.items() if row_log[0] >= len(row_log)
            }
            if not overflowed:
                break
            self.row_logs |= {
                name: np.empty(2 * row_count, np.int64) for name, row_count in overflowed.items()
            }
        for root, transfer in self.transfers.items():
            if isinstance(transfer, PrefetchedTransfer):
                logged_rows = [
                    row_log[1 : row_log[0] + 1]
                    for name, row_log in self.row_logs.items()
                    if self.arguments.roots[name] == root
                ]
                transfer.fetch_rows(_get_unique_rows(np.concatenate(logged_rows), len(transfer.array)))

    def _reduce_accumulators(self) -> None:
        accumulators = {
            name: argument
            for name in self.transfers
            if isinstance(argument := self.arguments.values[name], Accumulator)
        }
        if accumulators:
            for worker_values in self.workers.all_gather_json(
                [float(self.transfers[name].inputs[0][0]) for name in accumulators]
            ):
                for accumulator, value in zip(accumulators.values(), worker_values, strict=True):
                    accumulator.add(value)


def _get_unique_rows(rows: Array, length: int) -> Array:
    """Return the unique in-range `rows`, sorted. The kernel raises if it uses an out-of-range row."""
    rows = np.sort(np.where(rows < 0, rows + length, rows))
    unique_rows: Array = rows[(np.diff(rows, prepend=-1) != 0) & (rows >= 0) & (rows < length)]
    return unique_rows
