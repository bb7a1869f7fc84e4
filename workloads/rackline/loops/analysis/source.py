"""Retrieves the syntax tree of a function object from its source file."""

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType

from rackline.loops.errors import LoopError, SourceLocation


@dataclass(frozen=True)
class Source:
    file: str
    lines: tuple[str, ...]
    definition: ast.FunctionDef

    def get_location(self, node: ast.stmt | ast.expr) -> SourceLocation:
        return SourceLocation(self.file, node.lineno, self.lines[node.lineno - 1].strip())


def get_source(function: FunctionType) -> Source:
    """Return a mutable copy of the source of `function`. Raises LoopError if it is missing or stale."""
    code = function.__code__
    source = _read_source(code, code.co_filename)
    return Source(source.file, source.lines, copy.deepcopy(source.definition))


@functools.lru_cache(maxsize=1024)
def _read_source(code: CodeType, file: str) -> Source:
    if code.co_name == "<lambda>":
        raise LoopError(f"a loop cannot use a lambda ({file}:{code.co_firstlineno}): define it with `def`")
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    if not lines:
        raise LoopError(
            f"the source of `{code.co_name}` cannot be read from {file}: define it in a file or a notebook"
        )
    stale_source_error = LoopError(
        f"{file} has changed since `{code.co_name}` was imported from it: restart or reload"
    )
    try:
        tree, code_objects = _parse_module("".join(lines), file)
    except SyntaxError:
        raise stale_source_error from None
    # The source text is analyzed and compiled, so it must match the function's bytecode. Skip the check for
    # notebook cells, which cannot change, and for code rewritten by an import hook, which has "@" names.
    is_comparable = Path(file).is_file() and not any(name.startswith("@") for name in code.co_names)
    if is_comparable and code not in code_objects:
        raise stale_source_error
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = min(
                header_node.lineno
                for header_node in (node, *node.decorator_list)
                if hasattr(header_node, "lineno")
            )
            if first_line == code.co_firstlineno:
                return Source(file, tuple(lines), node)
    raise LoopError(f"`{code.co_name}` ({file}:{code.co_firstlineno}) is not a plain `def`")


@functools.lru_cache(maxsize=16)
def _parse_module(text: str, file: str) -> tuple[ast.Module, tuple[CodeType, ...]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The import already emitted these warnings.
        module = compile(text, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return ast.parse(text, file), tuple(_walk_code_objects(module))


def _walk_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code_objects(constant)
