"""Specializes a loop for the types of its arguments."""

import ast
from collections.abc import Mapping

from rackline.loops.analysis import values
from rackline.loops.analysis.dependences import find_dependences
from rackline.loops.analysis.integers import ANY_INTEGER, AffineInteger
from rackline.loops.analysis.program import Program, get_display_name
from rackline.loops.analysis.statements import analyze_program
from rackline.loops.analysis.values import NUMBER_VALUE, Value, ValueKind
from rackline.loops.arguments import ArgumentType, ArrayType, get_dtype_kind
from rackline.loops.codegen.module import ModuleGenerator
from rackline.loops.errors import DependenceError, UnsupportedError
from rackline.loops.explain import describe_conflict
from rackline.loops.schedule import generate_legal_schedules, select_schedule
from rackline.loops.space import IterationSpace, SparseEntries
from rackline.loops.tiling import TilingConfig

# Limits how many rows of a prefetched array a worker holds at once.
_ITERATIONS_PER_FETCH = 1 << 16
_ASSUMED_SHAPE = (1 << 40,) * 8


class LoopSpecialization:
    """The analysis, schedule and generated source of a loop for one set of argument types.

    Construction raises DependenceError if no schedule is legal, and UnsupportedError for unsupported code.
    """

    def __init__(
        self, program: Program, space: IterationSpace, types: Mapping[str, ArgumentType], ordered: bool
    ) -> None:
        self.program, self.space, self.types, self.ordered = program, space, types, ordered
        self.arrays = {
            array_type.root: array_type for array_type in types.values() if isinstance(array_type, ArrayType)
        }
        inputs = [_to_abstract_value(argument_type) for argument_type in types.values()]
        if isinstance(space, SparseEntries):
            inputs.insert(0, ANY_INTEGER if get_dtype_kind(space.values.dtype) == "i" else NUMBER_VALUE)
        box = tuple(
            (index_range.start, max(index_range.start, index_range.stop - 1)) for index_range in space.ranges
        )
        self.analysis_result = analyze_program(
            program, box, inputs, {name: array_type.shape for name, array_type in self.arrays.items()}
        )
        buffers = [name for name, array_type in self.arrays.items() if array_type.merges]
        for access in self.analysis_result.accesses:
            if access.array in buffers and access.mode == "writes":
                reason = "is a WriteBuffer, whose deltas are summed: modify it only with += or -="
                raise UnsupportedError(access.location, f"`{get_display_name(access.array)}` {reason}")
        self.dependences = find_dependences(self.analysis_result, exempt=buffers)
        candidates = list(generate_legal_schedules(self.dependences, space.ranges, ordered))
        if not candidates:
            raise DependenceError(describe_conflict(self))
        self.schedule = select_schedule(candidates, space.ranges, self.analysis_result, self.arrays)
        self._sources: dict[tuple[bool, bool], tuple[str, str]] = {}

    @property
    def indices(self) -> list[str]:
        return self.program.body.parameters[: len(self.space.ranges)]

    def can_accept(self, types: Mapping[str, ArgumentType]) -> bool:
        """Return whether this specialization is valid for arguments of the given `types`."""
        return all(
            expected_type == types[name]
            or (expected_type == ANY_INTEGER and isinstance(types[name], AffineInteger))
            for name, expected_type in self.types.items()
        )

    def generalize_integers(self, previous: "LoopSpecialization") -> "LoopSpecialization":
        """Return a specialization that accepts any value for the integers that differ from `previous`.

        This avoids reanalysis for an argument such as a pass number. Returns `self` if the schedule or the
        bounds checks depend on those values.
        """
        types = {
            name: ANY_INTEGER
            if isinstance(argument_type, AffineInteger) and argument_type != previous.types[name]
            else argument_type
            for name, argument_type in self.types.items()
        }
        if types == self.types:
            return self
        try:
            generalized = LoopSpecialization(self.program, self.space, types, self.ordered)
        except (DependenceError, UnsupportedError):
            return self
        is_equivalent = (
            generalized.schedule == self.schedule
            and generalized.analysis_result.unproven_subscripts == self.analysis_result.unproven_subscripts
        )
        return generalized if is_equivalent else self

    def get_tiling_config(self, worker_count: int) -> TilingConfig:
        """Return the tiling configuration for `worker_count` workers."""
        schedule = self.schedule
        clock_count = max((array_type.merges for array_type in self.arrays.values()), default=0)
        if any(placement.kind == "prefetched" for placement in schedule.placements.values()):
            clock_count = max(clock_count, -(-self.space.size // (worker_count * _ITERATIONS_PER_FETCH)))
        dimension_by_placement = {"local": schedule.space, "rotating": schedule.time}
        dimensions = [
            dimension_by_placement.get(schedule.placements[name].kind)
            for name, array_type in self.arrays.items()
            if array_type.is_sharded
        ]
        return TilingConfig(
            schedule,
            max(clock_count, 1),
            frozenset(dimension for dimension in dimensions if dimension is not None),
        )

    def generate_sources(self, fastmath: bool, is_single_worker: bool) -> tuple[str, str]:
        """Return the kernel's source and the inspector's, which is empty if no array is prefetched."""
        if (fastmath, is_single_worker) not in self._sources:
            generator = ModuleGenerator(
                self.program, self.analysis_result, self.space, self.schedule, self.types, fastmath
            )
            # A single worker also generates the inspector, so it rejects the same bodies as several.
            self._sources[fastmath, is_single_worker] = (
                generator.generate_kernel(is_single_worker),
                generator.generate_inspector() if generator.get_sharded_parameters("prefetched") else "",
            )
        return self._sources[fastmath, is_single_worker]


def _to_abstract_value(argument_type: ArgumentType) -> Value:
    return (
        values.make_array_view(argument_type.root, argument_type.shape, argument_type.kind)
        if isinstance(argument_type, ArrayType)
        else argument_type
    )


def infer_default_types(program: Program, names: list[str]) -> dict[str, ArgumentType]:
    """Return argument types for a loop not yet called: each parameter is a distinct array or Accumulator."""
    nodes = ast.walk(program.body.definition)
    accumulator_names = {
        ast.unparse(node.value) for node in nodes if isinstance(node, ast.Attribute) and node.attr == "add"
    }
    return {
        name: ValueKind.ACCUMULATOR if name in accumulator_names else ArrayType(name, _ASSUMED_SHAPE, "")
        for name in names
    }
