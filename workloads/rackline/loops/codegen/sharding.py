"""Rewrites global DistArray row indices as indices into the rows that the worker holds."""

import ast
from collections.abc import Mapping

from rackline.loops.analysis.integers import AffineInteger
from rackline.loops.analysis.library import GENERATED_PREFIX
from rackline.loops.analysis.program import Function, get_display_name
from rackline.loops.codegen.syntax import (
    ValueMap,
    get_row_index,
    get_shape_query_target,
    make_generated_name,
    parse_expression,
)
from rackline.loops.errors import UnsupportedError


class ShardIndexRewriter(ast.NodeTransformer):
    def __init__(self, body: Function, value_map: ValueMap, prefetched: Mapping[str, bool]) -> None:
        """Rewrite indices in `body`.

        `prefetched` maps each DistArray parameter to whether it is prefetched.
        """
        self.body, self.value_map, self.prefetched = body, value_map, prefetched

    def visit(self, node: ast.AST) -> ast.AST:
        name = get_shape_query_target(node)
        if name is None or name.id not in self.prefetched:
            rewritten: ast.AST = super().visit(node)
            return rewritten
        if isinstance(node, ast.Attribute):
            return node if node.attr == "dtype" else parse_expression(make_generated_name("shape", name.id))
        return parse_expression(f"{make_generated_name('shape', name.id)}[0]")

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self.prefetched:
            raise self.build_error(node, node.id)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if not isinstance(node.value, ast.Name) or node.value.id not in self.prefetched:
            return self.generic_visit(node)
        name, row = node.value.id, get_row_index(node)
        if isinstance(row, ast.Slice) or not all(
            isinstance(value, AffineInteger) for value in self.value_map.get(row, [])
        ):
            raise self.build_error(node, name)
        other_indices = node.slice.elts[1:] if isinstance(node.slice, ast.Tuple) else []
        index_function = GENERATED_PREFIX + (
            "find_fetched_index" if self.prefetched[name] else "get_block_index"
        )
        lookup_arguments = map(
            parse_expression, (make_generated_name("rows", name), f"{make_generated_name('shape', name)}[0]")
        )
        local_index = ast.Call(parse_expression(index_function), [self.visit(row), *lookup_arguments], [])  # type: ignore[list-item]
        indices = [local_index, *map(self.visit, other_indices)]
        node.slice = ast.Tuple(indices, ast.Load()) if other_indices else local_index  # type: ignore[arg-type]
        return node

    def build_error(self, node: ast.expr, name: str) -> UnsupportedError:
        reason = (
            f"`{get_display_name(name)}` is a DistArray, so the loop body must index one row with an "
            f"integer, as in `{get_display_name(name)}[row]`; the row can then be passed to a helper function"
        )
        return UnsupportedError(self.body.source.get_location(node), reason)
