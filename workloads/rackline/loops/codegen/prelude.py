# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The prelude of every generated module. It is included as text, so editing it invalidates the cache."""

import builtins as _rl_builtins  # noqa: F401
import math as _rl_math  # noqa: F401

import numba as _rl_numba
import numba.extending as _rl_extending
import numpy as _rl_np

_rl_options = {"nogil": True, "error_model": "numpy"}


def _rl_jit_unchecked(function):
    return _rl_numba.njit(function, forceinline=True, boundscheck=False, **_rl_options)


def _rl_jit_checked(function):
    return _rl_numba.njit(function, forceinline=True, boundscheck=True, **_rl_options)


def _rl_borrow_array(argument):
    """Return `argument` without reference counting.

    The caller keeps its arrays alive, so their views need no atomic reference count updates.
    """
    return argument


@_rl_extending.intrinsic
def _rl_clear_meminfo(_, array):
    def generate_code(context, builder, _, arguments):
        fields = context.make_array(array)(context, builder, arguments[0])
        fields.meminfo = fields.meminfo.type(None)
        return fields._getvalue()

    return array(array), generate_code


@_rl_extending.overload(_rl_borrow_array)
def _rl_overload_borrow_array(argument):
    if isinstance(argument, _rl_numba.types.Array):
        return lambda argument: _rl_clear_meminfo(argument)
    return lambda argument: argument


def _rl_convert_exponent(base, exponent, negated):
    return exponent


@_rl_extending.overload(_rl_convert_exponent)
def _rl_overload_convert_exponent(base, exponent, negated):
    types = _rl_numba.types
    if not isinstance(getattr(base, "dtype", base), types.Integer) or not isinstance(exponent, types.Integer):
        return lambda base, exponent, negated: exponent
    if not isinstance(negated, types.NoneType):
        return lambda base, exponent, negated: _rl_np.float64(exponent)

    def check_exponent(base, exponent, negated):
        if exponent < 0:
            raise ValueError("an integer base has a negative exponent: make the base a float")
        return exponent

    return check_exponent


@_rl_jit_unchecked
def _rl_compute_power(base, exponent, negated):
    return base ** _rl_convert_exponent(base, exponent, negated)


@_rl_jit_unchecked
def _rl_accumulate(state, value):
    """Add `value` to an Accumulator's `state`: its current value, then 0 (sum), 1 (max) or 2 (min)."""
    if state[1] == 0:
        state[0] += value
    elif value != value or (value > state[0] if state[1] == 1 else value < state[0]):
        state[0] = value


@_rl_numba.njit(forceinline=True, fastmath={"reassoc", "contract"})
def _rl_dot(left, right):
    total = _rl_np.float32(0)
    for index in range(len(left)):
        total += left[index] * right[index]
    return total


@_rl_jit_unchecked
def _rl_check_bounds(index, length):
    if index < -length or index >= length:
        raise IndexError("index is out of bounds")
    return index


@_rl_jit_unchecked
def _rl_get_block_index(row, first_row, row_count):
    """Return the index of `row` in a block. It is unsigned, so a row before the block cannot wrap around."""
    return _rl_np.uint64(_rl_np.int64(row) + (row_count if row < 0 else 0) - first_row)


@_rl_jit_unchecked
def _rl_find_fetched_index(row, rows, row_count):
    """Return the index of `row` in the sorted, prefetched `rows` by binary search."""
    target_row = _rl_np.int64(row) + (row_count if row < 0 else 0)
    index, remaining = 0, len(rows)
    while remaining > 1:
        half = remaining >> 1
        index += half if rows[index + half] <= target_row else 0
        remaining -= half
    if remaining == 0 or rows[index] != target_row:
        raise IndexError("index is out of bounds")
    return index


@_rl_jit_unchecked
def _rl_record_row(row_log, row):
    """Append `row` to `row_log`. Element 0 is the count, which keeps increasing when the log is full."""
    row_log[0] += 1
    if row_log[0] < len(row_log):
        row_log[row_log[0]] = row
