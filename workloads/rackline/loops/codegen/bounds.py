"""Inserts bounds checks only where the analysis has no proof, because a check prevents vectorization."""

import ast
from collections.abc import Iterable

from rackline.loops.analysis.integers import AffineInteger
from rackline.loops.analysis.library import GENERATED_PREFIX
from rackline.loops.analysis.values import get_shape
from rackline.loops.codegen.syntax import ValueMap, parse_expression


def insert_bounds_checks(unproven_subscripts: Iterable[ast.Subscript], value_map: ValueMap) -> bool:
    """Wrap the indices of `unproven_subscripts` in bounds checks.

    Returns False if any subscript cannot be wrapped. Numba must then check the whole function.
    """
    inserted = [_insert_bounds_check(node, value_map) for node in unproven_subscripts]
    return all(inserted)


def _insert_bounds_check(node: ast.Subscript, value_map: ValueMap) -> bool:
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    if not isinstance(node.value, ast.Name) or any(
        len(get_shape(value) or ()) < len(parts) for value in value_map[node.value]
    ):
        return False
    scalar_indices = [(axis, part) for axis, part in enumerate(parts) if not isinstance(part, ast.Slice)]
    if not all(isinstance(value, AffineInteger) for _, part in scalar_indices for value in value_map[part]):
        return False
    for axis, part in scalar_indices:
        parts[axis] = ast.Call(
            parse_expression(f"{GENERATED_PREFIX}check_bounds"),
            [part, parse_expression(f"{node.value.id}.shape[{axis}]")],
            [],
        )
        value_map[parts[axis]] = value_map[part]
    node.slice = node.slice if isinstance(node.slice, ast.Tuple) else parts[0]
    return True
