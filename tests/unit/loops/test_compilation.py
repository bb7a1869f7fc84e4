import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import scipy.sparse

from rackline.loops import DependenceError, DistArray, LoopError, parallel_for, uniform

GLOBAL_SCALE_FACTOR = 2.0


def double_value(x):
    return 2 * x


def triple_value(x):
    return 3 * x


def test_globals_closures_and_helpers_are_read_at_each_call(jit_enabled, monkeypatch, tmp_path):
    offset, options, weights = 1.0, SimpleNamespace(rate=0.0), np.zeros(4)

    def scale_value(x, extra=0.0):
        return double_value(x) * GLOBAL_SCALE_FACTOR + extra

    @parallel_for(over=4)
    def fill_array(i, out):
        out[i] = scale_value(i) + offset + options.rate + weights[i]

    def check_and_count_cache_files():
        out, expected = np.zeros((2, 4))
        fill_array(out)
        for i in range(4):
            fill_array.body(i, expected)
        assert out.tolist() == expected.tolist()
        return len(list(tmp_path.rglob("*.nbc")))

    assert check_and_count_cache_files() == 1
    monkeypatch.setitem(globals(), "GLOBAL_SCALE_FACTOR", 5.0)
    offset, options.rate, weights, scale_value.__defaults__ = 7.0, 0.5, np.arange(4.0), (100.0,)
    assert check_and_count_cache_files() == 1, "new values need no new compilation"
    monkeypatch.setitem(globals(), "double_value", numba.njit(triple_value))
    assert check_and_count_cache_files() == 2


def test_replaced_helper_code_triggers_reanalysis():
    def write_element(a, i):
        a[i] = 1

    def write_first_element(a, i):
        a[0] = i

    @parallel_for(over=4)
    def fill_array(i, a):
        write_element(a, i)

    fill_array(np.zeros(4))
    write_element.__code__ = write_first_element.__code__
    with pytest.raises(DependenceError):
        fill_array(np.zeros(4))


def test_source_file_modified_after_import_raises_loop_error(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def body(i, a):\n    a[i] += 1\n")
    body = runpy.run_path(str(path))["body"]
    path.write_text("def body(i, a):\n    a[i] -= 1\n")
    with pytest.raises(LoopError, match="has changed since"):
        parallel_for(over=3)(body)


CACHE_TEST_SCRIPT = """
import sys, numpy as np
from helper import change
from rackline.loops import parallel_for

@parallel_for(over=2)
def fill(i, a):
    a[i] = change(i)

a = np.zeros(2)
fill(a)
print(a[1], "torch" in sys.modules)
"""


@pytest.mark.slow
def test_disk_cache_hits_across_processes_until_helper_source_changes(tmp_path):
    def run_script(amount):
        (tmp_path / "helper.py").write_text(f"def change(x):\n    return x + {amount}\n")
        env = os.environ | {"NUMBA_DEBUG_CACHE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        output = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=env, text=True)
        return output.splitlines()[-1], "data loaded" in output

    (tmp_path / "script.py").write_text(CACHE_TEST_SCRIPT)
    assert [run_script(1), run_script(1), run_script(2)] == [
        ("2.0 False", False),
        ("2.0 False", True),
        ("3.0 False", False),
    ]


def test_out_of_bounds_subscript_raises_without_corrupting_memory(jit_enabled):
    @parallel_for(over=8)
    def fill_array(i, a):
        a[i] = 1

    memory = np.zeros(8)
    fill_array(np.zeros(8))
    for short_array in (memory[:5], DistArray(5)):
        with pytest.raises(IndexError):
            fill_array(short_array)
    assert memory.tolist() == [1] * 5 + [0] * 3


def test_row_updates_match_numpy_when_operands_overlap(jit_enabled):
    @parallel_for(over=3)
    def update_rows(i, a, b):
        a[i] += 0.5 * (b[i] - a[i]) + a[i, 0]
        a[i, 1:] += a[i, :-1]

    (a, b), expected = np.random.default_rng(0).random((2, 3, 5)), np.random.default_rng(0).random((2, 3, 5))
    update_rows(a, b)
    for i in range(3):
        update_rows.body(i, *expected)
    assert np.array_equal(a, expected[0])


def test_numba_typing_error_raises_loop_error(jit_enabled):
    @parallel_for(over=3)
    def assign_string(i, a):
        a[i] = "text"

    with pytest.raises(LoopError, match="Numba cannot compile"):
        assign_string(np.zeros(3))


def test_numba_error_summary_includes_statement_and_reason(jit_enabled):
    @parallel_for(over=3)
    def multiply_mixed_dtypes(i, a, b):
        a[i, 0] = a[i] @ b

    with pytest.raises(LoopError, match=r"(?s)a\[i\] @ b.*same dtype") as raised:
        multiply_mixed_dtypes(np.zeros((3, 2), np.float32), np.zeros(2))
    assert len(str(raised.value).splitlines()) <= 4


def test_numba_internal_error_raises_loop_error(jit_enabled):
    @parallel_for(over=3)
    def halve_counts(i, counts):
        counts[i] *= 0.5

    with pytest.raises(LoopError, match="Numba cannot compile"):
        halve_counts(np.ones((3, 2), int))


def test_negative_integer_exponent_returns_float_or_raises(jit_enabled):
    @parallel_for(over=4)
    def compute_powers(i, out, p):
        rate = i + 2
        rate **= -p
        out[i] = (i + 1) ** -p + 2**-i + pow(3, -i) + rate + (i + 1) ** p + i**2 + 0.5**i

    out, expected = np.zeros((2, 4))
    compute_powers(out, 2)
    for i in range(4):
        compute_powers.body(i, expected, 2)
    assert np.allclose(out, expected, rtol=1e-12)
    with pytest.raises(ValueError, match="make the base a float"):
        compute_powers(out, -2)


def test_uniform_is_uniformly_distributed_and_identical_when_compiled(jit_enabled):
    @parallel_for(over=(200, 100))
    def sample_uniform(i, j, out, seed):
        out[i, j] = uniform(seed, i, j)

    out = np.empty((200, 100))
    sample_uniform(out, -(2**40))
    assert out[7, 9] == uniform(-(2**40), 7, 9) != uniform(-(2**40), 9, 7)
    assert np.abs(np.histogram(out, 10, (0, 1))[0] - 2000).max() < 170
    for left, right in ((out[1:], out[:-1]), (out[:, 1:], out[:, :-1])):
        assert abs(np.corrcoef(left.ravel(), right.ravel())[0, 1]) < 0.03


@pytest.mark.parametrize("sparse_format", ["coo", "csr", "csc", "lil", "dok"])
def test_ordered_loop_runs_in_index_order_for_each_sparse_format(sparse_format):
    matrix = scipy.sparse.coo_matrix(([3, 1, 2], ([1, 0, 0], [0, 2, 1])), (2, 3)).asformat(sparse_format)

    @parallel_for(over=matrix, ordered=True)
    def append_digit(i, j, value, rows):
        rows[i] = 10 * rows[i] + value

    rows = np.zeros(2, int)
    append_digit(rows)
    assert rows.tolist() == [21, 3]


@pytest.mark.parametrize("over", [(0, 3), scipy.sparse.csr_array((4, 4))])
def test_empty_iteration_space_does_not_modify_arrays(over):
    def body(i, j, value=0, a=np.zeros(4)):  # noqa: B008
        a[i] = 1

    parallel_for(over=over)(body)()
    assert not body.__defaults__[1].any()


@pytest.mark.parametrize("over", [np.ones((3, 3)), (2.5,), (-1, 2), (range(0, 9, 2),), (), None])
def test_parallel_for_rejects_invalid_over_argument(over):
    with pytest.raises((TypeError, ValueError), match="`over`"):
        parallel_for(over=over)
