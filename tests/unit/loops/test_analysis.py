"""Dependence analysis of bodies with indirect dependences, and of bodies with only apparent ones."""

import runpy
import textwrap

import numpy as np
import pytest
import scipy.sparse

from rackline.loops import (
    Accumulator,
    DependenceError,
    DistArray,
    LoopError,
    UnsupportedError,
    WriteBuffer,
    parallel_for,
)

BODY_PRELUDE_SOURCE = """\
import functools, math, random
import numpy as np
from numpy import exp as renamed, copyto

shared, table, generator = np.zeros((9, 9)), {1: 2}, np.random.default_rng()
def clear_row(row): row[:] = 0
def get_first_row(array): return array[0]
def write_global(x): shared[0, 0] = x
def write_default_argument(x, target=shared): target[0, 0] = x
def recurse(n): return recurse(n - 1)
@functools.wraps(clear_row)
def wrapped(*args): return clear_row(*args)
"""


@pytest.fixture
def build_loop(tmp_path):
    def build_from_source(source, over=(8, 8), **options):
        path = tmp_path / "body.py"
        path.write_text(f"{BODY_PRELUDE_SOURCE}def body(i, j, a, b):\n{textwrap.indent(source, '    ')}\n")
        return parallel_for(over=over, **options)(runpy.run_path(str(path))["body"])

    return build_from_source


def make_arrays():
    return np.ones((9, 9)), np.ones((9, 9))


@pytest.mark.parametrize(
    ("source", "ordered", "kind"),
    [
        ("a[i, j] = b[j, i]", True, "1d"),
        ("a[i] += b[j]", True, "1d"),
        ("a[i] += b[j]; b[j] *= 2", False, "2d"),
        ("a[i] += b[j]; b[j] *= 2", True, "wavefront"),
        ("u, v = a[i], b.T[j]\nu += v\nclear_row(v)", False, "2d"),
        ("if i and j:\n    a[i, j] = a[i - 1, j] + a[i, j - 1] + a[i - 1, j - 1]", True, "wavefront"),
        ("if i == 0 or j == 0:\n    return\na[i, j] = a[i - 1, j + 1] + a[i, j - 1]", True, "skewed"),
        ("a[i, j] = a[i - 1, j - 1] if 0 < i < 9 and j > 0 else 0", True, "wavefront"),
        ("a[i, int(b[i, j]) % 9] += 1", False, "1d"),
        ("a[i, j] = a[-1, j] + a[8, 0]", True, "1d"),
        ("row = a[0].copy()\nrow += 1\nb[i, j] = row.sum() + renamed(a[1, 1]) + math.pi", True, "1d"),
        ("picked = a[np.array([0, 1])]\npicked *= 2\nb[i, j] = picked.max()", True, "1d"),
        ("for k, x in enumerate(a[i]):\n    if x > 1:\n        break\nb[i, k] = x", True, "1d"),
    ],
)
def test_analysis_selects_expected_schedule_kind(build_loop, source, ordered, kind):
    loop = build_loop(source, ordered=ordered)
    loop(*make_arrays())
    assert loop.schedule.kind == kind


@pytest.mark.parametrize(
    "source",
    [
        "a[0, 0] += 1",
        "a[i, 0] = a[j, 0]",
        "a[i, j] = a[j, i]",
        "a[i, j] = a.sum()",
        "a += 1",
        "row = a[0]\nrow += 1",
        "x = y = a[0]\ny[0] = i",
        "row = a[i] if j else a[0]\nrow[0] = 1",
        "row = a[i]\nfor k in range(2):\n    row[0] = 1\n    row = a[0]",
        "index = i\nwhile a[index, 0] > 5:\n    index += 1\na[index, 0] = 1",
        "i = 0\na[i, 0] = j",
        "for i in range(2):\n    a[i, 0] = j",
        "for row in a:\n    row[0] = i",
        "pair = (a[i], a[0])\npair[j % 2][0] = 1",
        "clear_row(a[0])",
        "get_first_row(a)[0] = i",
        "write_global(i)",
        "write_default_argument(i)",
        "a[0].fill(i)",
        "a[0].sort()",
        "a.ravel()[i] = j; a.reshape(3, 27)[i % 3] = 0",
        "np.asarray(a[0])[0] = i",
        "a.flat[0] = i",
        "a[0].real[0] = i",
        "a[1:][i, 0] = a[i, 0]",
        "a[::-1][i, 0] = a[i, 0]",
        "a[None][0, 0, 0] = i",
        "a[..., 0][0] = i",
        "a[int(b[i, j]), 0] += 1",
        "a[i // 2, j // 2] += 1",
        "a[(i * 2**62 * 4) % 9, 0] = j",
        "a[i - 4, 0] = a[i, 0] + a[i + 1, 0]; a[j, 1] = a[i, 1]",
        "row = a[i] or a[0]\nrow[0] = 1",
        "if a[3, 7] > 0:\n    a[i, j] = 0",
    ],
)
def test_indirect_dependence_raises_dependence_error(build_loop, source):
    with pytest.raises(DependenceError):
        build_loop(source, ordered=True)(*make_arrays())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("np.add(a[i], 1, a[0])", "instead of `out`"),
        ("np.dot(a, b[i], out=a[0])", "instead of `out`"),
        ("a[i].sum(0, None, b[0])", "instead of `out`"),
        ("copyto(a[0], b[i])", "the function `copyto`"),
        ("np.add.at(a, 0, 1)", "the function `np.add.at`"),
        ("a.put(0, 1)", "the method `put`"),
        ("a.base[0] = 1", "attribute `base`"),
        ("a.shape = (81,)", "assign to an attribute"),
        ("rows = [a[0]]\nrows[0][0] = i", "`List` syntax"),
        ("(row := a[0])[0] = i", "`NamedExpr` syntax"),
        ("global total\ntotal = i", "Accumulator"),
        ("a[i, j] = np.random.rand()", "rackline.loops.uniform"),
        ("a[i, j] = random.random()", "rackline.loops.uniform"),
        ("a[i, j] = generator.normal()", "rackline.loops.uniform"),
        ("a[i, j] = table[1]", "`table` is or holds a dict"),
        ("f = clear_row\nf(a[0])", "`clear_row` is or holds a function"),
        ("wrapped(a[0])", r"\*args"),
        ("recurse(i)", "recursive"),
        ("if j:\n    index = i\na[index, 0] = 1", "`index` may be unassigned"),
        ("return a[i, j]", "cannot return a value"),
        ("a[i] += b[i, :4]", r"shape \(4,\) cannot update"),
    ],
)
def test_unsupported_construct_raises_without_modifying_arrays(build_loop, source, message):
    a, b = make_arrays()
    with pytest.raises(LoopError, match=message):
        build_loop(source)(a, b)
    assert (a == 1).all() and (b == 1).all()


def test_dependence_error_reports_both_source_lines_and_a_fix(build_loop):
    with pytest.raises(DependenceError) as raised:
        build_loop("x = a[j, 0]\nb[i, j] = x\na[i, 0] = 2 * x")(*make_arrays())
    line = BODY_PRELUDE_SOURCE.count("\n") + 2
    _, writer, reader, advice = str(raised.value).splitlines()
    assert writer.endswith(f"body.py:{line + 2}: a[i, 0] = 2 * x")
    assert reader.endswith(f"body.py:{line}: x = a[j, 0]")
    assert "WriteBuffer(a)" in advice


def test_dependence_error_reports_negative_subscript(build_loop):
    with pytest.raises(DependenceError, match="negative in some iterations"):
        build_loop("a[i, j] = a[i - 1, j - 1]", (9, 9), ordered=True)(*make_arrays())


def test_analysis_detects_aliased_and_overlapping_arguments(build_loop):
    loop, (a, b) = build_loop("a[i] += b[j]"), make_arrays()
    loop(a, b)
    for alias in (a, a[:], a.view()):
        with pytest.raises(DependenceError):
            loop(a, alias)
    for overlapping in (a.T, a[::-1], a[1:]):
        with pytest.raises(LoopError, match="overlap in memory"):
            loop(a, overlapping)
    with pytest.raises(LoopError, match="overlap in memory"):
        loop(WriteBuffer(a), a)
    interleaved = np.ones((9, 18))
    loop(interleaved[:, ::2], interleaved[:, 1::2])
    assert interleaved[0, :2].tolist() == [9, 1]


def test_integer_argument_that_affects_dependences_is_not_generalized():
    @parallel_for(over=(range(4, 8),), ordered=True)
    def shift_elements(i, a, offset):
        a[i] = a[i - offset] + 1

    for offset in (0, 4, 0):
        shift_elements(np.zeros(8), offset)
    with pytest.raises(DependenceError):
        shift_elements(np.zeros(8), 1)


@pytest.mark.parametrize(
    ("a", "message"),
    [
        (np.broadcast_to(1.0, (9, 9)), "read-only"),
        (np.lib.stride_tricks.as_strided(np.ones(18), (9, 9), (8, 8)), "overlapping strides"),
        (np.ma.ones((9, 9)), "MaskedArray"),
        (np.ones((9, 9), object), "must be numeric"),
        ([[1.0]], "list"),
    ],
)
def test_invalid_array_argument_raises_loop_error(build_loop, a, message):
    with pytest.raises(LoopError, match=message):
        build_loop("a[i, j] = 2")(a, None)


def test_write_buffer_and_accumulator_reject_non_additive_updates(build_loop):
    with pytest.raises(UnsupportedError, match=r"only with \+= or -="):
        build_loop("a[0, 0] *= 2")(WriteBuffer(np.ones((9, 9))), None)
    with pytest.raises(UnsupportedError, match=r"supports only add\(\)"):
        build_loop("a += 1")(Accumulator(), None)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("clear_row(a)", "must index one row"),
        ("b[i, j] = a[:, j].sum()", "must index one row"),
        ("b[i, j] = a[int(a[i, 0]), 0]", "cannot be prefetched"),
        ("index = 0\nif a[i, 0] > 0:\n    index = j\nb[i, j] = a[index, 0]", "cannot be prefetched"),
        (
            "for k in range(9):\n    if a[i, k] > 0:\n        break\nb[i, j] = a[k, 0]",
            "cannot be prefetched",
        ),
    ],
)
def test_single_worker_rejects_unsupported_distarray_access(build_loop, source, message):
    with pytest.raises(LoopError, match=message):
        build_loop(source, over=(1, 1) if "clear_row" in source else (8, 8))(
            DistArray((9, 9)), np.ones((9, 9))
        )


def test_explain_reports_dependences_schedule_and_placements(capsys):
    @parallel_for(over=scipy.sparse.eye_array(9, 5))
    def update_factors(i, j, value, users, items, total):
        users[i] += value * items[j]
        items[j] *= 0.5
        total.add(value)

    assert update_factors.schedule.kind == "2d"
    update_factors(np.ones((9, 2)), np.ones((5, 2)), Accumulator())
    assert update_factors.explain() + "\n" == capsys.readouterr().out
    for part in ("users  (0, *)", "items  (*, 0)", "2d: i is divided", "users  local", "items  rotating"):
        assert part in update_factors.explain()
