"""Abstract evaluation of calls to library functions and array methods."""

import ast
from abc import abstractmethod

from rackline.loops.analysis import library, values
from rackline.loops.analysis.expressions import AbstractState, ExpressionAnalyzer
from rackline.loops.analysis.integers import ANY_INTEGER, AffineInteger, make_constant
from rackline.loops.analysis.library import Effect
from rackline.loops.analysis.program import get_library_name
from rackline.loops.analysis.values import (
    NUMBER_VALUE,
    OPAQUE_VALUE,
    TupleValue,
    Value,
    ValueKind,
    ViewSet,
    get_shape,
)


class CallAnalyzer(ExpressionAnalyzer):
    """Adds call evaluation to the expression analyzer, using the effects listed in `library`."""

    @abstractmethod
    def evaluate_helper_call(self, name: str, node: ast.Call, state: AbstractState) -> Value: ...

    def evaluate_call(self, node: ast.Call, state: AbstractState) -> Value:
        """Record the accesses made by a call and return its abstract result."""
        name, operands = get_library_name(node.func), node.args
        if name is None and isinstance(node.func, ast.Attribute):
            name, operands = f".{node.func.attr}", [node.func.value, *node.args]
        if name is None:
            return self.evaluate_helper_call(ast.unparse(node.func), node, state)
        callee = library.FUNCTION_SPECS.get(name) or library.METHOD_SPECS.get(name)
        if callee is None:
            raise self.build_error(
                node, f"the method `{name[1:]}` is not supported: implement it in the body"
            )
        if len(operands) > callee.arity or any(
            keyword.arg not in library.ALLOWED_KEYWORDS for keyword in node.keywords
        ):
            raise self.build_error(
                node,
                f"`{name}` does not support these arguments; instead of `out`, write `x[:] = ...`",
            )
        arguments = [self.evaluate_expression(operand, state) for operand in operands]
        if name == ".add":
            return self.evaluate_accumulator_add(arguments, node, state)
        if name != "builtins.len":
            for argument in arguments + [
                self.evaluate_expression(keyword.value, state) for keyword in node.keywords
            ]:
                self.record_access(argument, "reads", node, state)
        if not arguments:
            return OPAQUE_VALUE
        if callee.effect is Effect.SPECIAL:
            return self.evaluate_special_call(name, arguments, node, state)
        if callee.effect is Effect.MUTATES:
            self.record_access(arguments[0], "writes", node, state)
        return self.infer_result(
            callee.effect, arguments, has_one_argument=len(arguments) == 1 and not node.keywords
        )

    def evaluate_accumulator_add(self, arguments: list[Value], node: ast.Call, state: AbstractState) -> Value:
        if len(arguments) != 2 or arguments[0] is not ValueKind.ACCUMULATOR:
            raise self.build_error(node, "add() requires an Accumulator receiver and exactly one argument")
        self.record_access(arguments[1], "reads", node, state)
        return OPAQUE_VALUE

    def infer_result(self, effect: Effect, arguments: list[Value], has_one_argument: bool) -> Value:
        """Return the abstract result of a library function with the given `effect`."""
        first = arguments[0]
        match effect:
            case Effect.ELEMENTWISE:
                return self.evaluate_elementwise(arguments)
            case Effect.REDUCES if has_one_argument:
                return NUMBER_VALUE
            case Effect.RETURNS_INDEX if has_one_argument:
                return ANY_INTEGER
            case Effect.COPIES:
                return values.make_local_value(
                    get_shape(first) or None, values.get_float_kind(first) if has_one_argument else ""
                )
            case Effect.ALLOCATES if isinstance(first, AffineInteger | TupleValue):
                lengths = first.items if isinstance(first, TupleValue) else (first,)
                shape = tuple(
                    length.constant if isinstance(length, AffineInteger) else None for length in lengths
                )
                return values.make_local_value(shape or None)
            case Effect.ALIASES:
                return (
                    NUMBER_VALUE
                    if has_one_argument and get_shape(first) == ()
                    else values.make_unknown_shape_alias(first)
                )
        return OPAQUE_VALUE

    def evaluate_special_call(
        self, name: str, arguments: list[Value], node: ast.Call, state: AbstractState
    ) -> Value:
        """Return the abstract result of a function whose effect is `Effect.SPECIAL`."""
        first, shape = arguments[0], get_shape(arguments[0])
        match name.partition(".")[2], arguments:
            case "int" | "int64", [AffineInteger()]:
                return first
            case ("int" | "round", [_]) | ("abs", [AffineInteger()]):
                return ANY_INTEGER
            case "len", [TupleValue(items=items)]:
                return make_constant(len(items))
            case "len", _:
                return make_constant(shape[0]) if shape and shape[0] is not None else ANY_INTEGER
            case "abs" | "round", _:
                return self.evaluate_elementwise(arguments)
            case "dot", [left, right]:
                return self.evaluate_binary_op(ast.MatMult(), left, right, node, state)
            case "array", [TupleValue(items=items), *_] if items and all(
                get_shape(item) == () for item in items
            ):
                return values.make_local_value((len(items),))
            case "array", _:
                return OPAQUE_VALUE
            case "searchsorted", [_, search_values]:
                return ANY_INTEGER if get_shape(search_values) == () else OPAQUE_VALUE
            case ("min" | "max" | "sum") as function_name, _:
                return self.evaluate_builtin_reduction(function_name, arguments, state)
            case "range" | "zip" | "enumerate", _:
                raise self.build_error(
                    node, f"`{name}` is supported only as the iterable of a `for` statement"
                )
        if name in library.INTEGER_CASTS and shape == ():
            return ANY_INTEGER
        return values.make_unknown_shape_alias(first)

    def evaluate_builtin_reduction(
        self, function_name: str, arguments: list[Value], state: AbstractState
    ) -> Value:
        """Return the abstract result of the built-in `min`, `max` or `sum`."""
        intervals = [
            argument.get_interval(state.box) for argument in arguments if isinstance(argument, AffineInteger)
        ]
        if len(intervals) == len(arguments) > 1:
            select_bound = min if function_name == "min" else max
            return AffineInteger(
                select_bound(low for low, _ in intervals), select_bound(high for _, high in intervals)
            )
        shapes = [get_shape(argument) for argument in arguments]
        if all(shape == () for shape in shapes):
            return NUMBER_VALUE
        if len(arguments) == 1 and isinstance(arguments[0], ViewSet) and len(shapes[0] or ()) == 1:
            return NUMBER_VALUE
        return values.make_unknown_shape_alias(TupleValue(tuple(arguments)))
