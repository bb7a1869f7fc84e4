"""Derives the inspector: a program slice of the body that records the DistArray rows to prefetch.

The slice keeps the statements that can run before the rows are fetched. Recording extra rows is safe. A
missed row would make the kernel raise IndexError.
"""

import ast
from collections.abc import Collection

from rackline.loops.analysis.library import GENERATED_PREFIX
from rackline.loops.analysis.program import Function, get_display_name
from rackline.loops.analysis.values import collect_views
from rackline.loops.codegen.syntax import (
    ValueMap,
    get_row_index,
    get_shape_query_target,
    make_generated_name,
    parse_statements,
)
from rackline.loops.errors import UnsupportedError

_JUMP_TYPES = (ast.Return, ast.Break, ast.Continue, ast.Raise)


def build_inspector(
    body: Function, value_map: ValueMap, prefetched: Collection[str], unknown_names: set[str]
) -> list[ast.stmt]:
    """Return the inspector's statements. Raises UnsupportedError if a row index is not computable.

    `unknown_names` are the parameters whose contents are unavailable before the tile runs.
    """
    slicer = _ProgramSlicer(body, value_map, prefetched)
    retained = slicer.slice_block(body.definition.body, set(unknown_names))
    return (
        retained if slicer.can_follow_jumps else slicer.slice_block(body.definition.body, set(unknown_names))
    )


def _get_assigned_names(node: ast.AST) -> set[str]:
    return {
        child.id
        for child in ast.walk(node)
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)
    }


def _has_jump(node: ast.AST) -> bool:
    return any(isinstance(child, _JUMP_TYPES) for child in ast.walk(node))


class _ProgramSlicer:
    def __init__(self, body: Function, value_map: ValueMap, prefetched: Collection[str]) -> None:
        self.body, self.value_map, self.prefetched = body, value_map, prefetched
        self.constant_parameters = set(body.parameters) - _get_assigned_names(body.definition)
        self.can_follow_jumps = True
        """False once any jump depends on an unknown value. All jumps are then dropped."""

    def is_known(self, node: ast.AST, unknown_names: set[str]) -> bool:
        if (name := get_shape_query_target(node)) and name.id in self.constant_parameters:
            return True
        if isinstance(node, ast.Name):
            return node.id not in unknown_names
        return all(self.is_known(child, unknown_names) for child in ast.iter_child_nodes(node))

    def build_row_records(self, node: ast.AST, unknown_names: set[str]) -> list[ast.stmt]:
        records = []
        for child in ast.walk(node):
            if (
                isinstance(child, ast.Subscript)
                and isinstance(child.value, ast.Name)
                and child.value.id in self.prefetched
            ):
                name, row = child.value.id, get_row_index(child)
                if not self.is_known(row, unknown_names):
                    raise UnsupportedError(
                        self.body.source.get_location(child),
                        f"the rows of DistArray `{get_display_name(name)}` cannot be prefetched because this "
                        "row index depends on values computed by the loop: derive it from the loop indices "
                        "and read-only arrays, or pass a NumPy array",
                    )
                row_log = make_generated_name("row_log", name)
                records += parse_statements(f"{GENERATED_PREFIX}record_row({row_log}, {ast.unparse(row)})")
        return records

    def slice_block(self, nodes: list[ast.stmt], unknown_names: set[str]) -> list[ast.stmt]:
        """Return the slice of `nodes`, updating `unknown_names` in place."""
        retained = [statement for node in nodes for statement in self.slice_statement(node, unknown_names)]
        return retained or [ast.Pass()]

    def slice_statement(self, node: ast.stmt, unknown_names: set[str]) -> list[ast.stmt]:
        if isinstance(node, ast.If | ast.For | ast.While):
            return self.slice_compound_statement(node, unknown_names)
        retained = self.build_row_records(node, unknown_names)
        if isinstance(node, _JUMP_TYPES):
            return retained + (
                [ast.Return() if isinstance(node, ast.Raise) else node] if self.can_follow_jumps else []
            )
        if self.is_replayable(node, unknown_names):
            unknown_names -= _get_assigned_names(node)
            return [*retained, node]
        unknown_names |= _get_assigned_names(node)
        return retained

    def is_replayable(self, node: ast.stmt, unknown_names: set[str]) -> bool:
        if not isinstance(node, ast.Assign | ast.AugAssign) or not self.is_known(node.value, unknown_names):
            return False
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if any(isinstance(child, ast.Subscript) for target in targets for child in ast.walk(target)):
            return False
        # An iteration-local array may be modified by statements that the slice omits.
        is_local_array = any(
            view.array is None
            for value in self.value_map.get(node.value, [])
            for view in collect_views(value)
        )
        return not is_local_array and (
            isinstance(node, ast.Assign) or self.is_known(node.target, unknown_names)
        )

    def slice_compound_statement(
        self, node: ast.If | ast.For | ast.While, unknown_names: set[str]
    ) -> list[ast.stmt]:
        header = node.iter if isinstance(node, ast.For) else node.test
        targets = _get_assigned_names(node.target) if isinstance(node, ast.For) else set()
        if not isinstance(node, ast.If):
            self.propagate_unknown_names(node, header, targets, unknown_names)
        retained = self.build_row_records(header, unknown_names)
        may_not_terminate = isinstance(node, ast.While) and _has_jump(node) and not self.can_follow_jumps
        if may_not_terminate or not self.is_known(header, unknown_names):
            self.can_follow_jumps &= not _has_jump(node)
            unknown_names |= targets | (set() if isinstance(node, ast.If) else _get_assigned_names(node))
            for branch in (node.body, node.orelse):
                retained += self.slice_block(branch, set(unknown_names))
                unknown_names |= _get_assigned_names(node)
            return retained
        body_unknown, else_unknown = unknown_names - targets, set(unknown_names)
        body, orelse = self.slice_block(node.body, body_unknown), self.slice_block(node.orelse, else_unknown)
        unknown_names |= body_unknown | else_unknown
        if isinstance(node, ast.For):
            return [*retained, ast.For(node.target, header, body, orelse, lineno=node.lineno)]
        if isinstance(node, ast.While):
            return [*retained, ast.While(header, body + retained, orelse)]
        return [*retained, ast.If(header, body, orelse)]

    def propagate_unknown_names(
        self, node: ast.For | ast.While, header: ast.expr, targets: set[str], unknown_names: set[str]
    ) -> None:
        """Add to `unknown_names` every name that is unknown at the start of any inner-loop iteration."""
        if _has_jump(node) and not self.can_follow_jumps:
            unknown_names |= _get_assigned_names(node)
        while True:
            next_unknown = (
                unknown_names - targets if self.is_known(header, unknown_names) else unknown_names | targets
            )
            self.slice_block(node.body, next_unknown)
            if next_unknown <= unknown_names:
                return
            unknown_names |= next_unknown
