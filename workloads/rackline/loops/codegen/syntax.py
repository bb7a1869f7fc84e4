"""Utilities for rewriting the syntax tree of an analyzed function."""

import ast
import copy
from dataclasses import replace

from rackline.loops.analysis.analysis_result import AnalysisResult
from rackline.loops.analysis.library import GENERATED_PREFIX
from rackline.loops.analysis.program import Function, get_library_name
from rackline.loops.analysis.values import Value

ValueMap = dict[ast.expr, list[Value]]


class FunctionCopy:
    """A mutable copy of a function, with the analysis results mapped onto its nodes."""

    def __init__(self, function: Function, analysis_result: AnalysisResult) -> None:
        self.definition = copy.deepcopy(function.definition)
        self.function = replace(function, source=replace(function.source, definition=self.definition))
        self.value_map: ValueMap = {}
        self.unproven_subscripts: list[ast.Subscript] = []
        for original, copied in zip(ast.walk(function.definition), ast.walk(self.definition), strict=True):
            if (
                isinstance(original, ast.expr)
                and isinstance(copied, ast.expr)
                and original in analysis_result.values
            ):
                self.value_map[copied] = analysis_result.values[original]
                if isinstance(copied, ast.Subscript) and original in analysis_result.unproven_subscripts:
                    self.unproven_subscripts.append(copied)


def parse_statements(text: str) -> list[ast.stmt]:
    return ast.parse(text).body


def parse_expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def make_generated_name(role: str, name: str) -> str:
    return f"{GENERATED_PREFIX}{role}_{name}"


def get_row_index(node: ast.Subscript) -> ast.expr:
    return node.slice.elts[0] if isinstance(node.slice, ast.Tuple) and node.slice.elts else node.slice


def get_shape_query_target(node: ast.AST) -> ast.Name | None:
    """Return the variable whose shape, length or dtype `node` queries, or None for other nodes."""
    match node:
        case ast.Attribute(value=ast.Name() as name, attr="shape" | "dtype"):
            return name
        case ast.Call(args=[ast.Name() as name]) if get_library_name(node.func) == "builtins.len":
            return name
    return None
