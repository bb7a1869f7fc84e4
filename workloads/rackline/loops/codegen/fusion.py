"""Fuses row updates such as `row += a * x - b * y` into one loop, avoiding Numba's temporary arrays."""

import ast
from collections.abc import Collection

from rackline.loops.analysis.library import GENERATED_PREFIX
from rackline.loops.analysis.values import View, collect_views, get_float_kind, get_shape
from rackline.loops.codegen.syntax import ValueMap, parse_expression, parse_statements

_FUSIBLE_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div)


class RowUpdateFuser(ast.NodeTransformer):
    def __init__(self, value_map: ValueMap, helpers: Collection[str], fastmath: bool) -> None:
        self.value_map, self.helpers, self.fastmath = value_map, helpers, fastmath

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        length = self.get_vector_length(node.left)
        # BLAS matches NumPy's rounding, but for one row its call overhead exceeds the arithmetic.
        should_inline = (
            self.fastmath
            and isinstance(node.op, ast.MatMult)
            and length
            and length == self.get_vector_length(node.right)
        )
        self.generic_visit(node)
        if not should_inline:
            return node
        product = ast.Call(parse_expression(f"{GENERATED_PREFIX}dot"), [node.left, node.right], [])
        self.value_map[product] = self.value_map[node]
        return product

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt | list[ast.stmt]:
        self.generic_visit(node)
        if isinstance(node.op, _FUSIBLE_OPERATORS) and (fused := self.fuse_update(node, node.target)):
            return fused
        shapes = {get_shape(value) for value in self.value_map.get(node.value, [])} - {()}
        if (
            shapes
            and not isinstance(node.value, ast.BinOp)
            and not self.is_alias_safe(node.target, node.value)
        ):
            # NumPy copies an operand that overlaps the target, but Numba does not. Unary `+` copies arrays
            # and also accepts scalars.
            copy_operator = "+" if None in shapes else f"{GENERATED_PREFIX}np.copy"
            node.value = parse_expression(f"{copy_operator}({ast.unparse(node.value)})")
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.stmt | list[ast.stmt]:
        self.generic_visit(node)
        match node.targets:
            case [ast.Subscript() as target]:
                return self.fuse_update(node, target) or node
        return node

    def get_vector_length(self, node: ast.expr) -> int | None:
        """Return the length of `node` if it is always a float vector of one length, or None."""
        values = self.value_map.get(node, [])
        match list({get_shape(value) for value in values}):
            case [(int(length),)] if get_float_kind(*values) == "f":
                return length
        return None

    def is_alias_safe(self, target: ast.expr, operand: ast.expr) -> bool:
        written, read = (
            [view for value in self.value_map[node] for view in collect_views(value)]
            for node in (target, operand)
        )
        return all(
            _is_disjoint_or_identical(written_view, read_view)
            for written_view in written
            for read_view in read
        )

    def fuse_update(self, node: ast.Assign | ast.AugAssign, target: ast.expr) -> list[ast.stmt] | None:
        """Return an elementwise loop equivalent to the assignment `node`, or None if fusion is unsafe."""
        length = self.get_vector_length(target)
        names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
        if length is None or not names.isdisjoint(self.helpers):
            return None  # A helper could modify an operand during evaluation.
        hoisted = [f"{GENERATED_PREFIX}row = {ast.unparse(target)}"]

        def scalarize_expression(operand: ast.expr) -> ast.expr | None:
            name = f"{GENERATED_PREFIX}term{len(hoisted)}"
            if {get_shape(value) for value in self.value_map.get(operand, [])} == {()}:
                hoisted.append(f"{name} = {ast.unparse(operand)}")
                return parse_expression(name)
            if self.get_vector_length(operand) != length:
                return None
            if isinstance(operand, ast.BinOp) and isinstance(operand.op, _FUSIBLE_OPERATORS):
                left, right = scalarize_expression(operand.left), scalarize_expression(operand.right)
                return ast.BinOp(left, operand.op, right) if left and right else None
            if not self.is_alias_safe(target, operand):
                return None
            hoisted.append(f"{name} = {ast.unparse(operand)}")
            return parse_expression(f"{name}[{GENERATED_PREFIX}index]")

        if (value := scalarize_expression(node.value)) is None:
            return None
        element = ast.Name(f"{GENERATED_PREFIX}row[{GENERATED_PREFIX}index]")
        update = (
            ast.AugAssign(element, node.op, value)
            if isinstance(node, ast.AugAssign)
            else ast.Assign([element], value, lineno=0)
        )
        indices = f"{GENERATED_PREFIX}builtins.range({GENERATED_PREFIX}row.shape[0])"
        loop = f"for {GENERATED_PREFIX}index in {indices}: {ast.unparse(update)}"
        return parse_statements("\n".join([*hoisted, loop]))


def _is_disjoint_or_identical(written: View, read: View) -> bool:
    """Return whether two views are either disjoint or cover the same elements in the same order."""
    if written.array != read.array or written.axes == ():
        return True
    return (
        written.axes is not None
        and written.axes == read.axes
        and all(axis.source is not None for axis in written.axes)
    )
