"""The allowlist of library calls in a loop body, with the effect of each on its arguments."""

import builtins
import math
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

GENERATED_PREFIX = "_rl_"
"""The prefix of every identifier that is generated in user code."""


class Effect(Enum):
    ELEMENTWISE = auto()
    REDUCES = auto()
    RETURNS_INDEX = auto()
    """Reduces an array to an integer index or count."""
    COPIES = auto()
    """Returns a new array shaped like its first argument."""
    ALLOCATES = auto()
    """Returns a new array whose shape is its first argument."""
    COMPUTES = auto()
    """Returns a new value that aliases no argument."""
    ALIASES = auto()
    """May return its argument, or part of it."""
    MUTATES = auto()
    SPECIAL = auto()
    """Has its own rule in `CallAnalyzer`."""


@dataclass(frozen=True)
class FunctionSpec:
    effect: Effect
    arity: int
    """The maximum number of positional arguments. The next is usually `out`, which would be written."""


ALLOWED_KEYWORDS = frozenset({"axis", "dtype", "side", "shape", "fill_value", "decimals"})
ALLOWED_MODULES = {"np": np, "math": math, "builtins": builtins}
_VARIADIC_ARITY = 64


def _build_specs(module: str, effect: Effect, arity: int, names: str) -> dict[str, FunctionSpec]:
    return {f"{module}.{name}": FunctionSpec(effect, arity) for name in names.split()}


_UFUNC_SPECS = {
    f"np.{name}": FunctionSpec(Effect.ELEMENTWISE, ufunc.nin)
    for name, ufunc in vars(np).items()
    if isinstance(ufunc, np.ufunc) and ufunc.nout == 1 and ufunc.signature is None
}
_MATH_FUNCTION_NAMES = """acos acosh asin asinh atan atan2 atanh copysign cos cosh degrees erf erfc exp
    expm1 fabs gamma hypot isfinite isinf isnan lgamma log log10 log1p log2 pow radians sin sinh sqrt
    tan tanh"""
INTEGER_CASTS = _build_specs(
    "np", Effect.SPECIAL, 1, "int8 int16 int32 int64 uint8 uint16 uint32 uint64"
) | _build_specs("math", Effect.SPECIAL, 1, "floor ceil trunc")

FUNCTION_SPECS = (
    _UFUNC_SPECS
    | INTEGER_CASTS
    | _build_specs("math", Effect.ELEMENTWISE, 2, _MATH_FUNCTION_NAMES)
    | _build_specs("np", Effect.ELEMENTWISE, 3, "clip")
    | _build_specs("np", Effect.ELEMENTWISE, 2, "round")
    | _build_specs(
        "np", Effect.REDUCES, 2, "sum prod mean std var min max amin amax median any all linalg.norm"
    )
    | _build_specs("np", Effect.RETURNS_INDEX, 2, "argmin argmax count_nonzero")
    | _build_specs("np", Effect.COPIES, 1, "copy sort")
    | _build_specs("np", Effect.COPIES, 2, "zeros_like ones_like empty_like")
    | _build_specs("np", Effect.ALLOCATES, 2, "zeros ones empty")
    | _build_specs("np", Effect.ALLOCATES, 3, "full")
    | _build_specs(
        "np", Effect.COMPUTES, 1, "cumsum cumprod argsort nonzero diff eye linalg.inv linalg.cholesky"
    )
    | _build_specs("np", Effect.COMPUTES, 2, "outer concatenate linalg.solve")
    | _build_specs("np", Effect.COMPUTES, 3, "arange where")
    | _build_specs("np", Effect.ALIASES, 2, "asarray ascontiguousarray ravel reshape transpose")
    | _build_specs("np", Effect.ALIASES, 1, "float32 float64 complex64 complex128 bool_")
    | _build_specs("np", Effect.SPECIAL, 2, "array dot searchsorted")
    | _build_specs("builtins", Effect.REDUCES, 1, "float bool")
    | _build_specs("builtins", Effect.ELEMENTWISE, 2, "pow complex")
    | _build_specs("builtins", Effect.SPECIAL, 1, "int len abs enumerate sum")
    | _build_specs("builtins", Effect.SPECIAL, _VARIADIC_ARITY, "min max range zip round")
    | _build_specs(
        "builtins",
        Effect.COMPUTES,
        _VARIADIC_ARITY,
        "print ValueError IndexError RuntimeError AssertionError",
    )
    | _build_specs(
        "builtins", Effect.COMPUTES, _VARIADIC_ARITY, "ArithmeticError FloatingPointError ZeroDivisionError"
    )
)

METHOD_SPECS = (
    _build_specs("", Effect.REDUCES, 2, "sum prod mean std var min max any all item")
    | _build_specs("", Effect.RETURNS_INDEX, 2, "argmin argmax")
    | _build_specs("", Effect.COPIES, 2, "copy astype")
    | _build_specs("", Effect.COMPUTES, 1, "cumsum cumprod argsort nonzero flatten")
    | _build_specs("", Effect.ELEMENTWISE, 3, "clip")
    | _build_specs("", Effect.ALIASES, _VARIADIC_ARITY, "reshape ravel transpose")
    | _build_specs("", Effect.MUTATES, 2, "fill sort")
    | _build_specs("", Effect.SPECIAL, 2, "dot add")
)
"""Keyed by `.name`. The receiver counts as the first argument."""


def _resolve_function(name: str) -> object:
    module, *attributes = name.split(".")
    resolved: object = ALLOWED_MODULES[module]
    for attribute in attributes:
        resolved = getattr(resolved, attribute)
    return resolved


_FUNCTION_NAMES_BY_ID = {id(_resolve_function(name)): name for name in FUNCTION_SPECS}


def get_function_name(candidate: object) -> str | None:
    """Return the allowlist name of `candidate`, or None.

    Matching by identity makes it independent of import aliases and shadowing.
    """
    return _FUNCTION_NAMES_BY_ID.get(id(candidate))
