"""Abstract evaluation of expressions over all iterations at once, recording each array access."""

import ast
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from rackline.loops.analysis import integers, values
from rackline.loops.analysis.analysis_result import AccessMode, AnalysisResult
from rackline.loops.analysis.integers import ANY_INTEGER, AffineInteger, Box, join_boxes, make_constant
from rackline.loops.analysis.program import Function, get_library_name
from rackline.loops.analysis.values import (
    NUMBER_VALUE,
    OPAQUE_VALUE,
    Slice,
    TupleValue,
    Value,
    ValueKind,
    View,
    ViewSet,
    get_shape,
)
from rackline.loops.errors import UnsupportedError

Node = ast.stmt | ast.expr


@dataclass(frozen=True)
class AbstractState:
    """The abstract values of the local variables at one program point."""

    variables: dict[str, Value]
    box: Box
    """The iterations that can reach this program point."""

    def restrict_to_box(self, box: Box | None) -> "AbstractState | None":
        return None if box is None else AbstractState(self.variables, box)


class ExpressionAnalyzer(ABC):
    """Evaluates the expressions of `function` and records their accesses in `analysis_result`."""

    def __init__(self, function: Function, analysis_result: AnalysisResult) -> None:
        self.function, self.analysis_result = function, analysis_result

    @abstractmethod
    def evaluate_call(self, node: ast.Call, state: AbstractState) -> Value: ...

    def build_error(self, node: Node, reason: str) -> UnsupportedError:
        return UnsupportedError(self.function.source.get_location(node), reason)

    def record_access(self, value: Value, mode: AccessMode, node: Node, state: AbstractState) -> None:
        """Record an access of kind `mode` to every array region that `value` may refer to."""
        if value is ValueKind.ACCUMULATOR:
            raise self.build_error(node, "an Accumulator supports only add() inside a loop body")
        for view in values.collect_views(value):
            self.analysis_result.record_view(view, mode, state.box, self.function.source.get_location(node))

    def evaluate_rvalue(self, node: ast.expr, state: AbstractState) -> Value:
        """Evaluate `node` and record a read of its elements. Evaluating a view alone records no access."""
        value = self.evaluate_expression(node, state)
        self.record_access(value, "reads", node, state)
        return value

    def evaluate_expression(self, node: ast.expr, state: AbstractState) -> Value:
        """Return the abstract value of `node`. Raises UnsupportedError if it may be undefined."""
        value = self._evaluate_node(node, state)
        if value is ValueKind.UNDEFINED:
            reason = "may be unassigned here, or has different types across branches: initialize it first"
            raise self.build_error(node, f"`{ast.unparse(node)}` {reason}")
        self.analysis_result.values.setdefault(node, []).append(value)
        return value

    def _evaluate_node(self, node: ast.expr, state: AbstractState) -> Value:
        match node:
            case ast.Constant(value=bool() | float() | complex()):
                return NUMBER_VALUE
            case ast.Constant(value=int(number)):
                return make_constant(number)
            case ast.Name():
                return state.variables.get(node.id, ValueKind.UNDEFINED)
            case ast.Tuple():
                return TupleValue(tuple(self.evaluate_expression(element, state) for element in node.elts))
            case ast.Attribute() if not get_library_name(node):
                return self.evaluate_attribute(node, state)
            case ast.Subscript():
                return self.evaluate_subscript(
                    self.evaluate_expression(node.value, state),
                    self.evaluate_indices(node, state),
                    node,
                    state,
                )
            case ast.BinOp():
                return self.evaluate_binary_op(
                    node.op,
                    self.evaluate_rvalue(node.left, state),
                    self.evaluate_rvalue(node.right, state),
                    node,
                    state,
                )
            case ast.UnaryOp():
                return self.evaluate_unary_op(node, state)
            case ast.Compare():
                return self.evaluate_elementwise(
                    [self.evaluate_rvalue(operand, state) for operand in (node.left, *node.comparators)]
                )
            case ast.BoolOp() | ast.IfExp():
                return self.evaluate_conditional(node, state)
            case ast.Call():
                return self.evaluate_call(node, state)
        return OPAQUE_VALUE

    def evaluate_elementwise(self, operands: list[Value]) -> Value:
        return values.make_local_value(values.broadcast_shapes(operands))

    def evaluate_binary_op(
        self, operator: ast.operator, left: Value, right: Value, node: Node, state: AbstractState
    ) -> Value:
        if isinstance(left, TupleValue) or isinstance(right, TupleValue):
            raise self.build_error(node, "arithmetic on tuples is not supported in a loop body")
        if isinstance(left, AffineInteger) and isinstance(right, AffineInteger):
            return integers.apply_operator(operator, left, right, state.box) or NUMBER_VALUE
        if isinstance(operator, ast.MatMult):
            shapes = get_shape(left), get_shape(right)
            return NUMBER_VALUE if all(shape and len(shape) == 1 for shape in shapes) else OPAQUE_VALUE
        return values.make_local_value(
            values.broadcast_shapes([left, right]), values.get_float_kind(left, right)
        )

    def evaluate_unary_op(self, node: ast.UnaryOp, state: AbstractState) -> Value:
        operand = self.evaluate_rvalue(node.operand, state)
        if isinstance(node.op, ast.Not):
            return NUMBER_VALUE
        if not isinstance(operand, AffineInteger):
            return self.evaluate_elementwise([operand])
        if isinstance(node.op, ast.UAdd):
            return operand
        minuend = -1 if isinstance(node.op, ast.Invert) else 0  # ~x equals -1 - x.
        return self.evaluate_binary_op(ast.Sub(), make_constant(minuend), operand, node, state)

    def evaluate_conditional(self, node: ast.BoolOp | ast.IfExp, state: AbstractState) -> Value:
        outcomes: list[tuple[Value, Box]] = []
        if isinstance(node, ast.IfExp):
            for branch, box in zip(
                (node.body, node.orelse), self.split_by_condition(node.test, state), strict=True
            ):
                if box is not None:
                    outcomes.append(
                        (self.evaluate_expression(branch, AbstractState(state.variables, box)), box)
                    )
        else:
            remaining_state: AbstractState | None = state
            for operand in node.values:
                if remaining_state:
                    outcomes.append((self.evaluate_rvalue(operand, remaining_state), remaining_state.box))
                    true_box, false_box = self.split_by_condition(operand, remaining_state)
                    remaining_state = remaining_state.restrict_to_box(
                        false_box if isinstance(node.op, ast.Or) else true_box
                    )
        return merge_values(outcomes)

    def split_by_condition(self, test: ast.expr, state: AbstractState) -> tuple[Box | None, Box | None]:
        """Return the iterations in which `test` can be true, and those in which it can be false."""
        match test:
            case ast.UnaryOp(op=ast.Not()):
                return self.split_by_condition(test.operand, state)[::-1]
            case ast.BoolOp():
                is_or = isinstance(test.op, ast.Or)
                continuing_box: Box | None = state.box
                short_circuit_box = None
                for operand in test.values:
                    if continuing_box is not None:
                        outcomes = self.split_by_condition(
                            operand, AbstractState(state.variables, continuing_box)
                        )
                        continuing_box, exit_box = outcomes[::-1] if is_or else outcomes
                        short_circuit_box = join_boxes(short_circuit_box, exit_box)
                return (short_circuit_box, continuing_box) if is_or else (continuing_box, short_circuit_box)
            case ast.Compare():
                operands = [
                    self.evaluate_rvalue(operand, state) for operand in (test.left, *test.comparators)
                ]
                true_box: Box | None = state.box
                false_box = None
                for left, operator, right in zip(operands, test.ops, operands[1:], strict=False):
                    failed_box = true_box
                    if (
                        true_box is not None
                        and isinstance(left, AffineInteger)
                        and isinstance(right, AffineInteger)
                    ):
                        true_box, failed_box = integers.split_by_comparison(operator, left, right, true_box)
                    false_box = join_boxes(false_box, failed_box)
                return true_box, false_box
            case ast.Constant(value=True):
                return state.box, None
        value = self.evaluate_rvalue(test, state)
        if isinstance(value, AffineInteger):
            return integers.split_by_comparison(ast.NotEq(), value, make_constant(0), state.box)
        return state.box, state.box

    def evaluate_attribute(self, node: ast.Attribute, state: AbstractState) -> Value:
        base = self.evaluate_expression(node.value, state)
        shape = get_shape(base)
        match node.attr:
            case "shape" if shape is not None:
                return TupleValue(
                    tuple(ANY_INTEGER if length is None else make_constant(length) for length in shape)
                )
            case "size" if shape and len(shape) == 1 and shape[0] is not None:
                return make_constant(shape[0])
            case "size" | "ndim":
                return ANY_INTEGER
            case "shape" | "dtype":
                return OPAQUE_VALUE
            case "T" if isinstance(base, ViewSet):
                return ViewSet(
                    tuple(replace(view, axes=view.axes and view.axes[::-1]) for view in base.views)
                )
            case "real" | "imag" | "flat":
                return NUMBER_VALUE if shape == () else values.make_unknown_shape_alias(base)
        raise self.build_error(node, f"the attribute `{node.attr}` is not supported in a loop body")

    def evaluate_indices(self, node: ast.Subscript, state: AbstractState) -> list[Value | Slice]:
        def evaluate_index(part: ast.expr) -> Value | Slice:
            if isinstance(part, ast.Slice):
                bounds = part.lower, part.upper, part.step
                return Slice(*(self.evaluate_rvalue(bound, state) if bound else None for bound in bounds))
            return self.evaluate_rvalue(part, state)

        if isinstance(node.slice, ast.Tuple):
            return [evaluate_index(part) for part in node.slice.elts]
        index_value = evaluate_index(node.slice)
        return list(index_value.items) if isinstance(index_value, TupleValue) else [index_value]

    def select_views(
        self, base: Value, subscripts: list[Value | Slice], node: ast.expr, state: AbstractState
    ) -> list[View]:
        """Return the views that `subscripts` select, and record `node` if it may be out of bounds."""
        if not isinstance(base, ViewSet):
            raise self.build_error(node, "the subscripted value must be an array")
        selected = [values.select_region(view, subscripts, state.box) for view in base.views]
        if not all(is_in_bounds for _, is_in_bounds in selected):
            self.analysis_result.unproven_subscripts.add(node)
        return [view for view, _ in selected]

    def evaluate_subscript(
        self, base: Value, subscripts: list[Value | Slice], node: ast.expr, state: AbstractState
    ) -> Value:
        if isinstance(base, TupleValue):
            match subscripts:
                case [AffineInteger(constant=int(index))] if -len(base.items) <= index < len(base.items):
                    return base.items[index]
                case [AffineInteger()]:
                    return merge_values([(item, state.box) for item in base.items])
            raise self.build_error(node, "a tuple can only be subscripted with an integer")
        selected = self.select_views(base, subscripts, node, state)
        if any(isinstance(subscript, ViewSet) and get_shape(subscript) for subscript in subscripts):
            self.record_access(
                ViewSet(tuple(selected)), "reads", node, state
            )  # Indexing with an array copies.
            return OPAQUE_VALUE
        return self.load_views(selected, node, state)

    def load_views(self, selected: list[View], node: Node, state: AbstractState) -> Value:
        """Return the value of the `selected` views, recording a read of each scalar element.

        An array view is read where it is used. A view with unknown axes may be either, so both reads are
        recorded.
        """
        self.record_access(ViewSet(tuple(view for view in selected if not view.axes)), "reads", node, state)
        loaded = [
            (ANY_INTEGER if view.kind == "i" else NUMBER_VALUE) if view.axes == () else ViewSet((view,))
            for view in selected
        ]
        return merge_values([(value, state.box) for value in loaded])


def merge_values(outcomes: list[tuple[Value, Box]]) -> Value:
    """Return the join of the values produced by several control-flow paths."""
    if not outcomes:
        return OPAQUE_VALUE
    merged, merged_box = outcomes[0]
    for value, box in outcomes[1:]:
        merged, merged_box = (
            values.join_values(merged, merged_box, value, box),
            tuple(map(integers.join_intervals, merged_box, box)),
        )
    return merged
