"""The `parallel_for` decorator, which turns a serial loop body into a distributed loop."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from rackline.loops.analysis.program import Program
from rackline.loops.analysis.source import get_source
from rackline.loops.arguments import Arguments, ArgumentType
from rackline.loops.errors import LoopError
from rackline.loops.execution import PassExecutor
from rackline.loops.explain import describe_loop
from rackline.loops.schedule import Schedule
from rackline.loops.space import IterationSpace, SparseEntries, make_iteration_space
from rackline.loops.specialization import LoopSpecialization, infer_default_types
from rackline.loops.tiling import TileData, Tiling, TilingConfig
from rackline.loops.transport import workers

Iteration = tuple[Any, ...]


def parallel_for(over: Any, *, ordered: bool = False, fastmath: bool = False) -> Callable[[Any], "Loop"]:
    """Return a decorator that makes a function the body of a parallel loop.

    `over` is a SciPy sparse matrix, the result of `DistArray.sparse`, or a shape. The body takes the indices,
    then the entry's value for sparse data, then the arguments of the loop call. `ordered` runs dependent
    iterations in lexicographic index order. `fastmath` lets the compiler reorder floating-point arithmetic
    within an iteration.

    Raises TypeError or ValueError if `over` is invalid.
    """
    space = make_iteration_space(over)
    return lambda body: Loop(body, space, ordered, fastmath)


class Loop:
    """A parallel loop created by `parallel_for`. Calling it runs one pass."""

    def __init__(self, body: FunctionType, space: IterationSpace, ordered: bool, fastmath: bool) -> None:
        if not isinstance(body, FunctionType):
            raise TypeError(f"parallel_for requires a plain, uncompiled function, got {body!r}")
        get_source(body)  # Cache the source now, before the file can be edited.
        functools.update_wrapper(self, body)
        self.body = body
        """The original function, which can be called to run an iteration serially."""
        self._space, self._ordered, self._fastmath = space, ordered, fastmath
        self._iteration_parameter_count = len(space.ranges) + (1 if isinstance(space, SparseEntries) else 0)
        if body.__code__.co_argcount < self._iteration_parameter_count:
            value_suffix = " and the entry's value" if isinstance(space, SparseEntries) else ""
            raise TypeError(f"`{body.__name__}` must take {len(space.ranges)} indices{value_suffix} first")
        self._program: Program | None = None
        self._specialization: LoopSpecialization | None = None
        self._tile_data: tuple[TilingConfig, TileData] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Run one pass, updating the arrays in place. Every worker must call it.

        Afterward every worker has an up-to-date copy of each NumPy array. Raises LoopError if the body or its
        arguments cannot be run in parallel.
        """
        arguments, specialization = self._specialize_loop(args, kwargs)
        group, written_arrays = workers(), specialization.analysis_result.written_arrays
        sources = specialization.generate_sources(self._fastmath, is_single_worker=group.count == 1)
        if group.count > 1:
            identity = repr((sources, specialization.schedule, self._ordered))
            arguments.verify_consistency(
                group, written_arrays, {"the loop": identity, "`over`": self._space.fingerprint}
            )
        if not self._space.size:
            return
        tiling_config = specialization.get_tiling_config(group.count)
        if self._tile_data is None or self._tile_data[0] != tiling_config:
            tiling = Tiling.from_space(self._space, tiling_config, group.count)
            self._tile_data = tiling_config, TileData(self._space, tiling, group, self._ordered)
        PassExecutor(specialization, arguments, self._tile_data[1], group).run(*sources)

    @property
    def schedule(self) -> Schedule:
        """The schedule of the latest call. Before the first call, parameters are assumed not to alias."""
        return self._get_specialization().schedule

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """Print and return the dependences, schedule and placements for these arguments or the last call."""
        text = describe_loop(
            self._specialize_loop(args, kwargs)[1] if args or kwargs else self._get_specialization(),
            self.body.__name__,
        )
        if workers().rank == 0:
            print(text)
        return text

    def tiles(self, worker_count: int | None = None) -> list[list[list[Iteration]]]:
        """Return the iterations indexed by clock and worker. Running them in that order replays a pass.

        `worker_count` defaults to the job's. Raises LoopError if `over` is sharded.
        """
        if isinstance(self._space, SparseEntries) and self._space.is_sharded:
            raise LoopError("tiles() is unavailable because the entries of DistArray.sparse() are sharded")
        worker_count = worker_count or workers().count
        tiling = Tiling.from_space(
            self._space, self._get_specialization().get_tiling_config(worker_count), worker_count
        )
        return [
            [
                list(tiling.iterate_tile(self._space, tile, self._ordered))
                if (tile := tiling.get_tile(clock, worker))
                else []
                for worker in range(worker_count)
            ]
            for clock in range(tiling.clock_count)
        ]

    def _get_program(self) -> Program:
        if self._program is None or not self._program.is_current():
            self._program, self._specialization = Program(self.body), None
        return self._program

    def _specialize_loop(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Arguments, LoopSpecialization]:
        program = self._get_program()
        bound = inspect.signature(self.body, follow_wrapped=False).bind(
            *[0] * self._iteration_parameter_count, *args, **kwargs
        )
        bound.apply_defaults()
        arguments = Arguments(
            dict(list(bound.arguments.items())[self._iteration_parameter_count :]) | _read_captures(program)
        )
        specialization = self._specialization
        if specialization is None or not specialization.can_accept(arguments.types):
            specialized = LoopSpecialization(program, self._space, arguments.types, self._ordered)
            specialization = (
                specialized.generalize_integers(specialization) if specialization else specialized
            )
        arguments.check_writes(specialization.analysis_result.written_arrays)
        self._specialization = specialization
        return arguments, specialization

    def _get_specialization(self) -> LoopSpecialization:
        program = self._get_program()
        if self._specialization:
            return self._specialization
        captured: Mapping[str, ArgumentType] = Arguments(_read_captures(program)).types
        names = [
            name
            for name in program.body.parameters[self._iteration_parameter_count :]
            if name not in captured
        ]
        return LoopSpecialization(
            program, self._space, {**infer_default_types(program, names), **captured}, self._ordered
        )


def _read_captures(program: Program) -> dict[str, Any]:
    return {name: program.captures[name].lookup() for name in program.body.captures}
