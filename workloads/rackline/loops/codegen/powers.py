"""Rewrites powers, because Numba returns 0 for a negative integer power where Python returns a float."""

import ast

from rackline.loops.analysis.library import GENERATED_PREFIX
from rackline.loops.analysis.program import get_library_name
from rackline.loops.codegen.syntax import parse_expression


class PowerRewriter(ast.NodeTransformer):
    """Makes a syntactically negated exponent produce a float, and checks other exponents at run time."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return _build_power(node.left, node.right) if isinstance(node.op, ast.Pow) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        is_power = get_library_name(node.func) == "builtins.pow" and len(node.args) == 2
        return _build_power(*node.args) if is_power else node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Pow) and isinstance(node.target, ast.Name):
            node.value = _build_helper_call(
                "convert_exponent",
                parse_expression(node.target.id),
                node.value,
                _build_negation_flag(node.value),
            )
        return node


def _build_power(base: ast.expr, exponent: ast.expr) -> ast.expr:
    if isinstance(exponent, ast.Constant):  # Never negative, and Numba unrolls it.
        return ast.BinOp(base, ast.Pow(), exponent)
    return _build_helper_call("compute_power", base, exponent, _build_negation_flag(exponent))


def _build_negation_flag(node: ast.expr) -> ast.expr:
    """Return the constant True or None. Their types differ, so Numba can infer the result type."""
    return ast.Constant((isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)) or None)


def _build_helper_call(helper: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(parse_expression(GENERATED_PREFIX + helper), list(arguments), [])
