"""Abstract interpretation of statements: finds every access that an iteration may perform on any path."""

import ast
from dataclasses import dataclass, field, replace

from rackline.loops.analysis import integers, values
from rackline.loops.analysis.analysis_result import AccessMode, AnalysisResult
from rackline.loops.analysis.calls import CallAnalyzer
from rackline.loops.analysis.expressions import AbstractState, merge_values
from rackline.loops.analysis.integers import ANY_INTEGER, AffineInteger, Box, make_constant
from rackline.loops.analysis.program import Function, Program, get_library_name
from rackline.loops.analysis.values import (
    NUMBER_VALUE,
    OPAQUE_VALUE,
    TupleValue,
    Value,
    ValueKind,
    ViewSet,
    get_shape,
)

_MAX_FIXED_POINT_ITERATIONS = 32


def analyze_program(
    program: Program, box: Box, inputs: list[Value], shapes: dict[str, tuple[int, ...]]
) -> AnalysisResult:
    """Return the accesses of `program` over the iterations in `box`.

    `inputs` are the abstract values of the body's parameters after the loop indices, and `shapes` are the
    array shapes by name. Raises UnsupportedError for code that cannot be analyzed.
    """
    analysis_result = AnalysisResult(shapes)
    indices: list[Value] = [AffineInteger(0, 0, dimension, 1) for dimension in range(len(box))]
    body = _StatementAnalyzer(program, program.body, analysis_result)
    for node in ast.walk(program.body.definition):
        if isinstance(node, ast.Return) and node.value and ast.unparse(node.value) != "None":
            raise body.build_error(
                node, "a loop body cannot return a value: write it to an array or an Accumulator"
            )
    body.analyze_function(indices + inputs, box)
    return analysis_result


def _merge_states(*states: AbstractState | None) -> AbstractState | None:
    reachable = [state for state in states if state]
    if len(reachable) < 2:
        return reachable[0] if reachable else None
    variables = dict.fromkeys(name for state in reachable for name in state.variables)
    box = reachable[0].box
    for state in reachable[1:]:
        box = tuple(map(integers.join_intervals, box, state.box))
    return AbstractState(
        {
            name: merge_values(
                [(path.variables.get(name, ValueKind.UNDEFINED), path.box) for path in reachable]
            )
            for name in variables
        },
        box,
    )


@dataclass
class _LoopExits:
    breaks: list[AbstractState] = field(default_factory=list)
    continues: list[AbstractState] = field(default_factory=list)


class _StatementAnalyzer(CallAnalyzer):
    def __init__(self, program: Program, function: Function, analysis_result: AnalysisResult) -> None:
        super().__init__(function, analysis_result)
        self.program = program
        self.returns: list[tuple[Value, Box]] = []
        self.loops: list[_LoopExits] = []

    def analyze_function(self, arguments: list[Value], box: Box) -> Value:
        variables = dict(zip(self.function.parameters, arguments, strict=True))
        if end := self.analyze_block(self.function.definition.body, AbstractState(variables, box)):
            self.returns.append((OPAQUE_VALUE, end.box))
        return merge_values(self.returns)

    def evaluate_helper_call(self, name: str, node: ast.Call, state: AbstractState) -> Value:
        if name not in self.program.functions:
            raise self.build_error(node, "a loop body cannot call a function through a local variable")
        arguments = [self.evaluate_expression(argument, state) for argument in node.args]
        return _StatementAnalyzer(
            self.program, self.program.functions[name], self.analysis_result
        ).analyze_function(arguments, state.box)

    def analyze_block(self, statements: list[ast.stmt], state: AbstractState | None) -> AbstractState | None:
        """Return the state after `statements`, or None if their end is unreachable."""
        for statement in statements:
            state = state and self.analyze_statement(statement, state)
        return state

    def analyze_statement(self, node: ast.stmt, state: AbstractState) -> AbstractState | None:
        match node:
            case ast.Assign():
                value = self.evaluate_expression(node.value, state)
                for target in node.targets:
                    state = self.analyze_assignment(target, value, state)
            case ast.AugAssign():
                return self.analyze_augmented_assignment(node, state)
            case ast.Expr():
                self.evaluate_expression(node.value, state)
            case ast.If():
                true_state, false_state = map(
                    state.restrict_to_box, self.split_by_condition(node.test, state)
                )
                return _merge_states(
                    self.analyze_block(node.body, true_state), self.analyze_block(node.orelse, false_state)
                )
            case ast.For() | ast.While():
                return self.analyze_loop(node, state)
            case ast.Assert():
                # `python -O` removes assertions, so the condition cannot narrow the state.
                self.split_by_condition(node.test, state)
                if node.msg:
                    self.evaluate_rvalue(node.msg, state)
            case ast.Return() | ast.Raise() | ast.Break() | ast.Continue():
                self.analyze_jump(node, state)
                return None
        return state

    def analyze_jump(self, node: ast.stmt, state: AbstractState) -> None:
        match node:
            case ast.Return():
                self.returns.append(
                    (self.evaluate_expression(node.value, state) if node.value else OPAQUE_VALUE, state.box)
                )
            case ast.Raise(exc=ast.expr() as error):
                self.evaluate_rvalue(error, state)
            case ast.Break():
                self.loops[-1].breaks.append(state)
            case ast.Continue():
                self.loops[-1].continues.append(state)

    def analyze_assignment(self, target: ast.expr, value: Value, state: AbstractState) -> AbstractState:
        match target:
            case ast.Name():
                return AbstractState({**state.variables, target.id: value}, state.box)
            case ast.Tuple():
                parts = value.items if isinstance(value, TupleValue) else None
                if parts is None:
                    parts = (self.load_element(value, target, state),) * len(target.elts)
                if len(parts) != len(target.elts):
                    raise self.build_error(
                        target, f"cannot unpack {len(parts)} values into {len(target.elts)} targets"
                    )
                for element_target, part in zip(target.elts, parts, strict=True):
                    state = self.analyze_assignment(element_target, part, state)
            case ast.Subscript():
                self.record_access(value, "reads", target, state)
                self.record_access(self.evaluate_target(target, state), "writes", target, state)
        return state

    def evaluate_target(self, target: ast.Subscript, state: AbstractState) -> ViewSet:
        base = self.evaluate_expression(target.value, state)
        target_views = ViewSet(
            tuple(self.select_views(base, self.evaluate_indices(target, state), target, state))
        )
        self.analysis_result.values.setdefault(target, []).append(target_views)
        return target_views

    def analyze_augmented_assignment(self, node: ast.AugAssign, state: AbstractState) -> AbstractState:
        target = node.target
        target_value = (
            self.evaluate_target(target, state)
            if isinstance(target, ast.Subscript)
            else self.evaluate_expression(target, state)
        )
        operand = self.evaluate_rvalue(node.value, state)
        mode: AccessMode = "adds to" if isinstance(node.op, ast.Add | ast.Sub) else "writes"
        self.record_access(target_value, mode, node, state)
        if not isinstance(target_value, ViewSet):
            return self.analyze_assignment(
                target, self.evaluate_binary_op(node.op, target_value, operand, node, state), state
            )
        # Numba does not check shapes in an in-place operation.
        target_shape, operand_shape = get_shape(target_value) or (), get_shape(operand) or ()
        lengths = zip(target_shape[::-1], operand_shape[::-1], strict=False)
        if any(
            target_length is not None and operand_length not in (None, 1, target_length)
            for target_length, operand_length in lengths
        ):
            raise self.build_error(
                node, f"an array of shape {operand_shape} cannot update one of shape {target_shape}"
            )
        return state

    def analyze_loop(self, node: ast.For | ast.While, state: AbstractState) -> AbstractState | None:
        """Iterate an inner loop to a fixed point, and return the state after it."""
        item, is_nonempty = (
            self.evaluate_iterable(node.iter, state) if isinstance(node, ast.For) else (None, False)
        )
        head = state
        for iteration in range(_MAX_FIXED_POINT_ITERATIONS):
            entry_state: AbstractState | None
            if isinstance(node, ast.While):
                entry_state, exit_state = map(head.restrict_to_box, self.split_by_condition(node.test, head))
            else:
                entry_state, exit_state = (
                    None if item is None else self.analyze_assignment(node.target, item, head),
                    head,
                )
            self.loops.append(_LoopExits())
            end = self.analyze_block(node.body, entry_state)
            exits = self.loops.pop()
            back_edge = _merge_states(end, *exits.continues)
            variables = (_merge_states(head, back_edge) or head).variables
            if iteration > 0:
                variables = {
                    name: values.widen_value(head.variables.get(name, value), value)
                    for name, value in variables.items()
                }
            if variables == head.variables:
                return _merge_states(
                    self.analyze_block(node.orelse, back_edge if is_nonempty else exit_state), *exits.breaks
                )
            head = AbstractState(variables, head.box)
        raise self.build_error(
            node, f"analysis of this inner loop did not converge in {_MAX_FIXED_POINT_ITERATIONS} iterations"
        )

    def evaluate_iterable(self, node: ast.expr, state: AbstractState) -> tuple[Value | None, bool]:
        """Return the abstract item of an iterable (None if it is empty), and whether it is never empty."""
        if isinstance(node, ast.Call) and not node.keywords and node.args:
            match get_library_name(node.func):
                case "builtins.range":
                    return _evaluate_range(
                        [self.evaluate_rvalue(argument, state) for argument in node.args], state.box
                    )
                case "builtins.enumerate":
                    item, is_nonempty = self.evaluate_iterable(node.args[0], state)
                    for start in node.args[1:]:
                        self.evaluate_rvalue(start, state)
                    return item and TupleValue((ANY_INTEGER, item)), is_nonempty
                case "builtins.zip":
                    parts = [self.evaluate_iterable(argument, state) for argument in node.args]
                    return TupleValue(tuple(item or ANY_INTEGER for item, _ in parts)), all(
                        is_nonempty for _, is_nonempty in parts
                    )
        sequence = self.evaluate_expression(node, state)
        if isinstance(sequence, TupleValue):
            return merge_values([(item, state.box) for item in sequence.items]), bool(sequence.items)
        return self.load_element(sequence, node, state), bool((get_shape(sequence) or [0])[0])

    def load_element(self, sequence: Value, node: ast.expr, state: AbstractState) -> Value:
        if not isinstance(sequence, ViewSet):
            return NUMBER_VALUE
        return self.load_views(
            [replace(view, axes=view.axes and view.axes[1:]) for view in sequence.views], node, state
        )


def _evaluate_range(arguments: list[Value], box: Box) -> tuple[Value | None, bool]:
    bounds = [argument if isinstance(argument, AffineInteger) else ANY_INTEGER for argument in arguments]
    if len(bounds) == 1:
        bounds.insert(0, make_constant(0))
    start, stop = bounds[:2]
    step = bounds[2] if len(bounds) > 2 else make_constant(1)
    min_step, max_step = step.get_interval(box)
    if min_step <= 0 <= max_step:
        return integers.join_integers(start, box, stop, box), False
    first, last = (start, stop.add_offset(-1)) if min_step > 0 else (stop.add_offset(1), start)
    item = integers.make_range(first, last, box)
    is_nonempty = integers.split_by_comparison(ast.LtE(), first, last, box)[1] is None
    return (item if item.low <= item.high else None), is_nonempty
