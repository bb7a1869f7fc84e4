"""Links a loop body and its helper functions into a self-contained program.

Each global, closure variable or attribute of one becomes a parameter that is read on every call of the loop.
The program's source therefore determines its behavior completely, and is a safe cache key.
"""

import ast
import builtins
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType

import numpy as np
from numba.core.dispatcher import Dispatcher

from rackline.loops.analysis import library
from rackline.loops.analysis.library import GENERATED_PREFIX
from rackline.loops.analysis.source import Source, get_source
from rackline.loops.errors import LoopError, UnsupportedError

Lookup = Callable[[], object]

_SUPPORTED_STATEMENTS = (
    ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.If, ast.For, ast.While, ast.Return, ast.Break,
    ast.Continue, ast.Pass, ast.Assert, ast.Raise,
)  # fmt: skip
_SUPPORTED_EXPRESSIONS = (
    ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.BinOp, ast.UnaryOp,
    ast.BoolOp, ast.Compare, ast.IfExp, ast.Call,
)  # fmt: skip
_ACCUMULATOR_HINT = "to reduce a value over iterations, pass an Accumulator and call its add()"
_ERROR_HINTS = {
    ast.Global: _ACCUMULATOR_HINT,
    ast.Nonlocal: _ACCUMULATOR_HINT,
    ast.FunctionDef: "define the function outside the body",
}
_RANDOM_HINT = (
    "a generator's state is shared by all iterations, so their order would matter: "
    "use rackline.loops.uniform, or pass an array of random numbers"
)


@dataclass(frozen=True)
class Capture:
    """A nonlocal value that is passed to the body as an extra parameter."""

    label: str
    lookup: Lookup


@dataclass
class Function:
    source: Source
    captures: list[str] = field(default_factory=list)
    """The names of the trailing parameters that hold captured values."""

    @property
    def definition(self) -> ast.FunctionDef:
        return self.source.definition

    @property
    def parameters(self) -> list[str]:
        return [argument.arg for argument in self.definition.args.args]


class Program:
    """A loop body and every helper function that it calls, directly or indirectly."""

    def __init__(self, body: FunctionType) -> None:
        self.functions: dict[str, Function] = {}
        self.captures: dict[str, Capture] = {}
        self._bindings: list[tuple[Lookup, object]] = []
        self._linked: dict[FunctionType, Function | None] = {}
        self.body = self.link_function(body)

    def is_current(self) -> bool:
        """Return whether every function reference still resolves to the object that was linked."""
        try:
            return all(lookup() is resolved for lookup, resolved in self._bindings)
        except (NameError, AttributeError):
            return False

    def record_binding(self, lookup: Lookup) -> None:
        self._bindings.append((lookup, lookup()))

    def link_function(self, function: FunctionType) -> Function:
        """Add `function` and its callees to the program. Raises LoopError for unsupported code."""
        if function in self._linked:
            if (existing := self._linked[function]) is None:
                raise LoopError(f"`{function.__name__}` is recursive, which is not supported: use iteration")
            return existing
        self._linked[function] = None
        self.record_binding(lambda: function.__code__)
        linked = Function(get_source(function))
        definition = linked.definition
        if definition.args.vararg or definition.args.kwarg:
            raise UnsupportedError(
                linked.source.get_location(definition), "a loop cannot use *args or **kwargs"
            )
        linker = _Linker(self, function, linked)
        definition.body = [linker.visit(statement) for statement in definition.body]
        declared = [*definition.args.posonlyargs, *definition.args.args, *definition.args.kwonlyargs]
        names = [argument.arg for argument in declared] + linked.captures
        definition.args = ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])
        definition.name = f"{GENERATED_PREFIX}{len(self.functions)}_{definition.name}"
        definition.decorator_list, definition.returns = [], None
        self.functions[definition.name] = self._linked[function] = linked
        return linked


def get_display_name(name: str) -> str:
    """Return the user's name for a parameter, without the prefix generated for captures."""
    return re.sub(rf"{GENERATED_PREFIX}c\d+_", "", name)


def get_dotted_path(node: ast.expr) -> list[str] | None:
    """Return the components of an expression such as `a.b.c`, or None for any other expression."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Attribute) and (start := get_dotted_path(node.value)):
        return [*start, node.attr]
    return None


def get_library_name(node: ast.expr) -> str | None:
    """Return the library function that a linked expression refers to, such as `np.exp`, or None."""
    name = ".".join(get_dotted_path(node) or [])
    return (
        name[len(GENERATED_PREFIX) :]
        if name.startswith(GENERATED_PREFIX) and name[len(GENERATED_PREFIX) :] in library.FUNCTION_SPECS
        else None
    )


def _resolve_path(function: FunctionType, path: list[str]) -> object:
    name, *attributes = path
    free_variables = function.__code__.co_freevars
    try:
        if function.__closure__ and name in free_variables:
            resolved = function.__closure__[free_variables.index(name)].cell_contents
        else:
            resolved = function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]
    except (KeyError, ValueError):
        raise NameError(f"name '{name}' is not defined", name=name) from None
    for attribute in attributes:
        resolved = getattr(resolved, attribute)
    return resolved


def _get_parameter_default(function: FunctionType, name: str) -> object:
    return inspect.signature(function, follow_wrapped=False).parameters[name].default


def _is_array_argument(resolved: object) -> bool:
    """Return whether attribute accesses on `resolved` are evaluated in the body, not captured."""
    return isinstance(resolved, np.ndarray | np.generic) or getattr(type(resolved), "is_loop_argument", False)


class _Linker(ast.NodeTransformer):
    """Rewrites the nonlocal references in one function as parameters or linked functions."""

    def __init__(self, program: Program, function: FunctionType, linked: Function) -> None:
        self.program, self.function, self.linked = program, function, linked
        self.locals = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        self.captured: dict[tuple[object, ...], str] = {}

    def build_error(self, node: ast.stmt | ast.expr, reason: str) -> UnsupportedError:
        return UnsupportedError(self.linked.source.get_location(node), reason)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.stmt | ast.expr) and not isinstance(
            node, _SUPPORTED_STATEMENTS + _SUPPORTED_EXPRESSIONS
        ):
            hint = _ERROR_HINTS.get(type(node), "use numbers, tuples and arrays")
            raise self.build_error(
                node, f"`{type(node).__name__}` syntax is not supported in a loop body: {hint}"
            )
        return super().generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        statement = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return self.generic_visit(ast.copy_location(statement, node))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id.startswith(GENERATED_PREFIX):
            raise self.build_error(node, f"names that start with {GENERATED_PREFIX} are reserved")
        return node if node.id in self.locals else self.link_nonlocal(node, [node.id])

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            raise self.build_error(node, f"a loop cannot assign to an attribute: {_ACCUMULATOR_HINT}")
        path = self.get_nonlocal_path(node)
        return self.link_nonlocal(node, path) if path else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if any(keyword.arg is None for keyword in node.keywords):
            raise self.build_error(node, "a loop cannot use **kwargs")
        path = self.get_nonlocal_path(node.func)
        callee = _resolve_path(self.function, path) if path else None
        if (
            library.get_function_name(callee) == "np.array"
            and node.args
            and isinstance(node.args[0], ast.List)
        ):
            node.args[0] = ast.copy_location(ast.Tuple(node.args[0].elts, ast.Load()), node)
        if not path or library.get_function_name(callee):
            return self.generic_visit(node)
        self.program.record_binding(partial(_resolve_path, self.function, path))
        return self.link_helper_call(node, self.resolve_helper(node, callee, ".".join(path)))

    def resolve_helper(self, node: ast.Call, callee: object, name: str) -> FunctionType:
        if isinstance(callee, Dispatcher):
            if callee.locals or not callee._can_compile:  # type: ignore[attr-defined]
                raise self.build_error(
                    node, f"`{name}` has fixed Numba types, which would be lost: remove them"
                )
            callee = callee.py_func
        owner = type(callee.__self__) if hasattr(callee, "__self__") else callee
        modules = [str(getattr(candidate, "__module__", "")) for candidate in (owner, callee)]
        if any(module.startswith(("numpy.random", "random", "_random")) for module in modules):
            raise self.build_error(node, f"`{name}` cannot be used in a loop: {_RANDOM_HINT}")
        if not isinstance(callee, FunctionType) or modules[1].startswith(("numpy", "scipy", "torch")):
            raise self.build_error(
                node, f"the function `{name}` is not supported: implement it as a plain Python function"
            )
        return callee

    def link_helper_call(self, node: ast.Call, callee: FunctionType) -> ast.Call:
        helper = self.program.link_function(callee)
        signature = inspect.signature(callee, follow_wrapped=False)
        if any(isinstance(child, ast.Call) for keyword in node.keywords for child in ast.walk(keyword)):
            names = [keyword.arg for keyword in node.keywords]
            if names != [name for name in signature.parameters if name in names]:
                raise self.build_error(node, "keyword arguments with calls must be in parameter order")
        try:
            bound = signature.bind(
                *node.args, **{str(keyword.arg): keyword.value for keyword in node.keywords}
            )
        except TypeError as error:
            raise self.build_error(node, f"`{callee.__name__}`: {error}") from None
        arguments = [
            self.visit(bound.arguments[name])
            if name in bound.arguments
            else self.add_capture(
                node, (callee, name), Capture(name, partial(_get_parameter_default, callee, name))
            )
            for name in signature.parameters
        ]
        self.linked.captures += [name for name in helper.captures if name not in self.linked.captures]
        arguments += [self.parse_reference(name, node) for name in helper.captures]
        return ast.copy_location(
            ast.Call(self.parse_reference(helper.definition.name, node), arguments, []), node
        )

    def get_nonlocal_path(self, node: ast.expr) -> list[str] | None:
        """Return the dotted path of `node` if all of it resolves outside the function, or None."""
        path = get_dotted_path(node)
        if not path or path[0] in self.locals:
            return None
        prefixes = (_resolve_path(self.function, path[:length]) for length in range(1, len(path)))
        return None if any(map(_is_array_argument, prefixes)) else path

    def link_nonlocal(self, node: ast.expr, path: list[str]) -> ast.expr:
        lookup = partial(_resolve_path, self.function, path)
        if name := library.get_function_name(lookup()):
            self.program.record_binding(lookup)
            return self.parse_reference(GENERATED_PREFIX + name, node)
        return self.add_capture(node, tuple(path), Capture(".".join(path), lookup))

    def add_capture(self, node: ast.expr, key: tuple[object, ...], capture: Capture) -> ast.expr:
        if key not in self.captured:
            name = f"{GENERATED_PREFIX}c{len(self.program.captures)}_{capture.label.replace('.', '_')}"
            self.captured[key] = name
            self.program.captures[name] = capture
            self.linked.captures.append(name)
        return self.parse_reference(self.captured[key], node)

    @staticmethod
    def parse_reference(text: str, location_node: ast.expr) -> ast.expr:
        parsed = ast.parse(text, mode="eval").body
        for child in ast.walk(parsed):
            ast.copy_location(child, location_node)
        return parsed
