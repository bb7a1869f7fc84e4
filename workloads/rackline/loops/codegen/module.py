"""Generates the Python module that Numba compiles: the user's functions and a loop over one tile."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rackline.loops.analysis.analysis_result import AnalysisResult
from rackline.loops.analysis.library import GENERATED_PREFIX
from rackline.loops.analysis.program import Program
from rackline.loops.analysis.values import ValueKind
from rackline.loops.arguments import ArgumentType, ArrayType
from rackline.loops.codegen.bounds import insert_bounds_checks
from rackline.loops.codegen.fusion import RowUpdateFuser
from rackline.loops.codegen.inspector import build_inspector
from rackline.loops.codegen.powers import PowerRewriter
from rackline.loops.codegen.sharding import ShardIndexRewriter
from rackline.loops.codegen.syntax import FunctionCopy, make_generated_name, parse_expression
from rackline.loops.schedule import Schedule
from rackline.loops.space import Grid, IterationSpace

KERNEL_NAME = f"{GENERATED_PREFIX}run_tile"

PRELUDE_SOURCE = Path(__file__).with_name("prelude.py").read_text(encoding="utf-8")
# All of Numba's fastmath flags except the two that assume no NaN or infinity.
_FASTMATH_FLAGS = '{"reassoc", "contract", "arcp", "nsz", "afn"}'


class _AccumulatorRewriter(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "add" and len(node.args) == 1:
            return ast.Call(
                parse_expression(f"{GENERATED_PREFIX}accumulate"), [node.func.value, *node.args], []
            )
        return node


@dataclass(frozen=True)
class ModuleGenerator:
    """Generates the kernel and inspector source for one specialization of a loop."""

    program: Program
    analysis_result: AnalysisResult
    space: IterationSpace
    schedule: Schedule
    types: Mapping[str, ArgumentType]
    fastmath: bool

    def get_sharded_parameters(self, *kinds: str) -> list[str]:
        """Return the DistArray parameters whose placement is one of `kinds`."""
        return [
            name
            for name, argument_type in self.types.items()
            if isinstance(argument_type, ArrayType)
            and argument_type.is_sharded
            and self.schedule.placements[argument_type.root].kind in kinds
        ]

    @property
    def sharded_parameters(self) -> list[str]:
        return self.get_sharded_parameters("local", "rotating", "prefetched")

    def generate_kernel(self, is_single_worker: bool) -> str:
        """Return the kernel's source. A single worker holds every row, so it prefetches nothing."""
        prefetched = [] if is_single_worker else self.get_sharded_parameters("prefetched")
        body = FunctionCopy(self.program.body, self.analysis_result)
        return self._generate_module(
            body,
            self._optimize_function(body, {name: name in prefetched for name in self.sharded_parameters}),
            [],
        )

    def generate_inspector(self) -> str:
        """Return the inspector's source. It takes one extra row-log array per prefetched parameter."""
        body = FunctionCopy(self.program.body, self.analysis_result)
        prefetched = self.get_sharded_parameters("prefetched")
        written_arrays = self.analysis_result.written_arrays
        unknown_names = {
            name
            for name, argument_type in self.types.items()
            if argument_type is ValueKind.ACCUMULATOR
            or (isinstance(argument_type, ArrayType) and argument_type.root in written_arrays)
        }
        body.definition.body = build_inspector(
            body.function, body.value_map, prefetched, unknown_names | set(prefetched)
        )
        ShardIndexRewriter(
            body.function, body.value_map, dict.fromkeys(self.sharded_parameters, False)
        ).visit(body.definition)
        # The inspector can execute paths that the body does not, so its subscripts need bounds checks.
        return self._generate_module(
            body, "jit_checked", [make_generated_name("row_log", name) for name in prefetched]
        )

    def _optimize_function(self, function_copy: FunctionCopy, is_prefetched: Mapping[str, bool]) -> str:
        """Rewrite `function_copy` in place and return the name of the JIT decorator that it needs."""
        has_explicit_checks = insert_bounds_checks(function_copy.unproven_subscripts, function_copy.value_map)
        ShardIndexRewriter(function_copy.function, function_copy.value_map, is_prefetched).visit(
            function_copy.definition
        )
        RowUpdateFuser(function_copy.value_map, self.program.functions, self.fastmath).visit(
            function_copy.definition
        )
        _AccumulatorRewriter().visit(function_copy.definition)
        return "jit_unchecked" if has_explicit_checks else "jit_checked"

    def _generate_module(self, body: FunctionCopy, decorator: str, extra_parameters: list[str]) -> str:
        parameters = [
            parameter
            for name in self.types
            for parameter in (
                [name, make_generated_name("rows", name), make_generated_name("shape", name)]
                if name in self.sharded_parameters
                else [name]
            )
        ] + extra_parameters
        leading_parameters = self.program.body.parameters[
            : len(self.program.body.parameters) - len(self.types)
        ]
        body.definition.args.args = [ast.arg(name) for name in leading_parameters + parameters]
        helpers = [
            FunctionCopy(function, self.analysis_result)
            for function in self.program.functions.values()
            if function is not self.program.body
        ]
        functions = [
            *((self._optimize_function(helper, {}), helper) for helper in helpers),
            (decorator, body),
        ]
        definitions = []
        for decorator_name, function_copy in functions:
            source = ast.unparse(PowerRewriter().visit(function_copy.definition))
            definitions.append(f"@{GENERATED_PREFIX}{decorator_name}\n{source}\n")
        return "\n".join(
            [
                PRELUDE_SOURCE,
                f"{GENERATED_PREFIX}options['fastmath'] = {_FASTMATH_FLAGS if self.fastmath else False}",
                *definitions,
                self._generate_tile_loop(body.definition.name, len(parameters)),
            ]
        )

    def _generate_tile_loop(self, body: str, argument_count: int) -> str:
        arguments = [f"a{position}" for position in range(argument_count)]
        dimensions = range(len(self.space.ranges))
        if isinstance(self.space, Grid):
            leading_parameters = [
                f"{bound}{dimension}" for dimension in dimensions for bound in ("start", "stop")
            ]
            loops = [
                f"for i{dimension} in range({self._generate_range_bounds(dimension)}):"
                for dimension in dimensions
            ]
            indices = [f"i{dimension}" for dimension in dimensions]
        else:
            leading_parameters = [*(f"index{dimension}" for dimension in dimensions), "values"]
            loops = ["for entry in range(len(values)):"]
            indices = [
                *(f"{GENERATED_PREFIX}np.int64(index{dimension}[entry])" for dimension in dimensions),
                "values[entry]",
            ]
        header = f"def {KERNEL_NAME}({', '.join(leading_parameters + arguments)}):"
        borrowed = "".join(f"    b{name} = {GENERATED_PREFIX}borrow_array({name})\n" for name in arguments)
        loop_nest = [*loops, f"{body}({', '.join(indices + [f'b{name}' for name in arguments])})"]
        return f"{header}\n{borrowed}" + "".join(
            f"{'    ' * depth}{line}\n" for depth, line in enumerate(loop_nest, 1)
        )

    def _generate_range_bounds(self, dimension: int) -> str:
        if dimension != self.schedule.time or not self.schedule.skew:
            return f"start{dimension}, stop{dimension}"
        shift, full_range = f"{self.schedule.skew} * i{self.schedule.space}", self.space.ranges[dimension]
        start = f"max({full_range.start}, start{dimension} - {shift})"
        stop = f"min({full_range.stop}, stop{dimension} - {shift})"
        return f"{start}, {stop}"
