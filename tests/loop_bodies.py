"""Seeded random loop bodies, and an access-tracing oracle that is independent of the static analysis."""

import itertools
import operator
import random
import runpy
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from rackline.loops import parallel_for

ARRAY_LENGTH = 18
IRREGULAR_SUBSCRIPTS = [
    "{x} - 1", "{x} + 1", "{x} - 2", "0", "-1", "2 * {x}", "2 * {x} + 1", "order[{x}]", "{x} + {y}",
    "8 - {x}", "-{x}", "{x} // 2", "{x} % 3", "max({x} - 1, 0)", "{y}", "{x} - {y}", "{x} - 17",
    "int(b[{x}, 0]) % 5",
]  # fmt: skip
HELPER_SOURCE = """\
import numpy as np

def update_row(row, amount=1.0):
    row *= 0.5
    row += amount

def get_row(array, index):
    return array[index]

"""
ELEMENT_TEMPLATES = [
    "{A}[{p}, {q}] = 0.5 * {A}[{P}, {Q}] + 0.25 * {B}[{r}, {s}] + 1",
    "{A}[{p}, {q}] = 0.5 * {A}[{P}, {Q}] + 0.25 * {A}[{p}, {Q}] + {x}",
    "{A}[{p}][{q}] -= 0.125 * {B}[{r}][{s}]",
    "{A}[{p}, {q}], {B}[{r}, {s}] = {B}[{r}, {s}] + 1, {A}[{P}, {Q}]",
    "{A}.T[{q}, {p}] *= 0.75",
    "row = {A}[{p}]\nrow[{q}] = 0.5 * row[{Q}] + {B}[{r}, {s}]",
    "if {B}[{r}, {s}] > 2:\n    {A}[{p}, {q}] -= 1\nelse:\n    {A}[{P}, {Q}] *= 1.5",
    "for k in range(-1, 1):\n    {A}[{p}, {q}] += 0.25 * {B}[{r} + k, {s}]",
    "index = {p}\nif {y} % 2:\n    index = {P}\n{A}[index, {q}] = 0.5 * {A}[index, {q}] + 1",
    "get_row({A}, {p})[{q}] = 0.5 * get_row({B}, {r})[{s}]",
]
ROW_TEMPLATES = [
    "{A}[{p}] += 0.125 * ({B}[{r}] - {A}[{P}])",
    "{A}[{p}] = 0.5 * {A}[{P}][::-1] + {x}",
    "{A}[{p}, 1:] -= 0.25 * {A}[{P}, :-1]",
    "update_row({A}[{p}], amount={B}[{r}, 1])",
    "row = {A}[{p}] if {y} % 2 else {B}[{r}]\nrow *= 0.75\nrow[0] += {x}",
    "old = {A}[{p}].copy()\n{A}[{p}] = 0.5 * {B}[{r}]\n{B}[{r}] += 0.25 * old",
    "for k in range({A}.shape[1]):\n    {A}[{p}, k] = 0.5 * {A}[{P}, k] + 0.25 * {B}[{r}, k]",
    "{A}[{p} : {p} + 2, 0] *= 0.5",
    "{A}[:, {p}] *= 0.5",
    "np.asarray({A}[{p}])[2:5] += 0.01 * np.sum({B}[{r}])",
]


@dataclass
class GeneratedLoop:
    text: str
    body: object
    over: object
    ordered: bool
    is_aliased: bool

    def build_loop(self):
        return parallel_for(over=self.over, ordered=self.ordered)(self.body)

    def make_arguments(self):
        a, b = np.random.default_rng(0).uniform(0, 4, (2, ARRAY_LENGTH, ARRAY_LENGTH))
        return (
            a,
            a if self.is_aliased else b,
            np.random.default_rng(1).integers(-3, ARRAY_LENGTH, ARRAY_LENGTH),
        )

    def get_serial_order(self):
        if isinstance(self.over, tuple):
            return list(itertools.product(*self.over))
        entries = zip(self.over.row.tolist(), self.over.col.tolist(), self.over.data, strict=True)
        return sorted(entries, key=lambda entry: entry[:2])

    def run_serially(self, iterations):
        arguments = self.make_arguments()
        for iteration in iterations:
            self.body(*iteration, *arguments)
        return arguments[:2]


def generate_case(seed, directory):
    rng = random.Random(seed)
    indices = "ijh"[: rng.choice([1, 2, 2, 2, 2, 2, 3])]
    is_sparse = len(indices) == 2 and rng.random() < 0.4
    style = rng.choice(["rows", "rows", "stencil", "stencil", "irregular"])
    first, second = indices[0], indices[:2][-1]

    def generate_subscript(x, y, is_write):
        if style == "stencil" and not is_write and rng.random() < 0.6:
            return f"{x} {rng.choice('--+')} 1"
        probability = 0.35 if style == "irregular" else 0.04
        return rng.choice(IRREGULAR_SUBSCRIPTS).format(x=x, y=y) if rng.random() < probability else x

    lines = []
    for _ in range(rng.randint(1, 3)):
        target_array, other = rng.sample("ab", 2) if rng.random() < 0.8 else "aa"
        x, y = (second, first) if style == "rows" and target_array == "b" else (first, second)
        z = (first if other == "a" else second) if style == "rows" else x
        templates = (
            ROW_TEMPLATES
            if rng.random() < {"rows": 0.8, "stencil": 0.05, "irregular": 0.3}[style]
            else ELEMENT_TEMPLATES
        )
        text = rng.choice(templates).format(
            A=target_array,
            B=other,
            x=x,
            y=y,
            p=generate_subscript(x, y, True),
            q=generate_subscript(y, x, True),
            P=generate_subscript(x, y, False),
            Q=generate_subscript(y, x, False),
            r=generate_subscript(z, y, False),
            s=generate_subscript(y, x, False),
        )
        guard = rng.choice([None] * 5 + [f"{x} > 0 and {y} >= 1", f"{x} != 0", f"not 1 <= {y} < 4"])
        lines += (
            [f"if {guard}:", *(f"    {line}" for line in text.split("\n"))] if guard else text.split("\n")
        )
    if rng.random() < 0.3:
        lines = [f"if {first} == 0 or {second} < 1:", "    return", *lines]
    if is_sparse:
        lines = [line.replace("0.5 *", "value *") for line in lines]
    header = f"def body({', '.join(indices)}, {'value, ' if is_sparse else ''}a, b, order):"
    text = "\n    ".join([header, *lines]) + "\n"
    path = directory / f"body{seed}.py"
    path.write_text(HELPER_SOURCE + text)

    lengths = [rng.randint(2, 8 if len(indices) < 3 else 4) for _ in indices]
    over = tuple(range(rng.choice([0, 1]), length) for length in lengths)
    if is_sparse:
        array_rng = np.random.default_rng(seed)
        positions = tuple(array_rng.integers(length, size=40) for length in lengths)
        over = scipy.sparse.coo_array((array_rng.uniform(0, 1, 40), positions), lengths)
    return GeneratedLoop(
        text, runpy.run_path(str(path))["body"], over, rng.random() < 0.5, rng.random() < 0.12
    )


class TracedElement:
    """An array element that adds its index to `reads` when its value is used."""

    def __init__(self, index, value, reads):
        self.index, self.value, self.reads = index, value, reads

    def __float__(self):
        self.reads.add(self.index)
        return self.value

    def __int__(self):
        return int(float(self))


def _wrap_operator(function):
    return lambda element, other: function(
        float(element), float(other) if isinstance(other, TracedElement) else other
    )


for _name in ("add", "sub", "mul", "gt"):
    _function = getattr(operator, _name)
    setattr(TracedElement, f"__{_name}__", _wrap_operator(_function))
    setattr(
        TracedElement,
        f"__r{_name}__",
        _wrap_operator(lambda left, right, function=_function: function(right, left)),
    )


def trace_accesses(case):
    """Return the sets of element indices read and written, keyed by iteration."""
    a, b, order = case.make_arguments()
    reads, accesses = set(), {}
    initial = np.array(
        [TracedElement(index, float(value), reads) for index, value in enumerate(np.ravel([a, b]))]
    )
    for iteration in case.get_serial_order():
        reads.clear()
        elements = initial.copy()
        first, second = elements.reshape(2, ARRAY_LENGTH, ARRAY_LENGTH)
        case.body(*iteration, first, first if case.is_aliased else second, order)
        writes = {
            index
            for index, (current, previous) in enumerate(zip(elements, initial, strict=True))
            if current is not previous
        }
        copied = {elements[index].index for index in writes if isinstance(elements[index], TracedElement)}
        accesses[iteration] = reads | copied, writes
    return accesses
