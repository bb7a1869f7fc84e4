"""The mapping from a flat tensor of gradients to ranges of parameters."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from operator import attrgetter
from typing import NamedTuple

MAX_EXACT_TENSOR_NUMEL = 1024
MAX_EXACT_VECTOR_NUMEL = 16384
"""The largest vector that is sent exactly. Each value of a bias or normalization gain affects a channel."""
EXACT_BUDGET_FRACTION = 1 / 64
MIN_EXACT_BUDGET_NUMEL = 2048
"""A bucket's exact tensors hold at most `EXACT_BUDGET_FRACTION` of its values, or this many if more."""
HIGH_PRECISION_BUDGET_FRACTION = 1 / 16
MIN_HIGH_PRECISION_BUDGET_NUMEL = 8192
MIN_UNSHARED_NUMEL = 512
"""The block size below which adjacent blocks are quantized together, with shared scales."""
MIN_MATRIX_NUMEL = 4096
"""The smallest block with column scales. Below it, the overhead of separate torch calls dominates."""
MIN_MATRIX_ROWS = 32
MIN_MATRIX_COLUMNS = 16
"""The smallest matrix shape with column scales. Below it, the scales are as large as the quantized values."""
DEFAULT_PRECISION = 9


class Parameter(NamedTuple):
    key: int
    """The parameter's id: identical on every rank, and independent of its bucket."""
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Block:
    """A range of `length` values of the flattened parameter `key`, from offset `start`."""

    key: int
    shape: tuple[int, ...]
    start: int
    length: int
    is_exact: bool = False
    """Codecs with error feedback send the block as float32."""
    requires_high_precision: bool = False
    """Quantizing codecs use 8 bits for the block, whatever its `precision`."""
    precision: int = DEFAULT_PRECISION
    """The number of quantization levels of the `adaptive` codec. Other codecs ignore it."""


@dataclass(frozen=True)
class Layout:
    """The consecutive blocks of a flat tensor. Sender and receiver each derive it, so it is never sent."""

    blocks: tuple[Block, ...]

    @classmethod
    def from_parameters(cls, parameters: Iterable[Parameter]) -> "Layout":
        """Return the layout of a bucket. Slice it for chunks, so that they agree on the exact blocks."""
        blocks = [Block(key, tuple(shape), 0, math.prod(shape)) for key, shape in parameters if all(shape)]
        numel = sum(block.length for block in blocks)
        # The budgets ensure that a model made only of tiny tensors is still compressed.
        exact = _select_smallest_blocks(
            filter(_can_be_exact, blocks), max(numel * EXACT_BUDGET_FRACTION, MIN_EXACT_BUDGET_NUMEL)
        )
        high_precision = _select_smallest_blocks(
            (block for block in blocks if block not in exact and _is_small_or_thin(block)),
            max(numel * HIGH_PRECISION_BUDGET_FRACTION, MIN_HIGH_PRECISION_BUDGET_NUMEL),
        )
        return cls(
            tuple(
                replace(block, is_exact=block in exact, requires_high_precision=block in high_precision)
                for block in blocks
            )
        )

    @classmethod
    def flat(cls, numel: int) -> "Layout":
        """Return the layout of `numel` unstructured values: one inexact block with key 0."""
        return cls((Block(0, (numel,), 0, numel),) if numel else ())

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """The offset of each block, followed by `numel`."""
        return tuple(accumulate((block.length for block in self.blocks), initial=0))

    @property
    def numel(self) -> int:
        return self.offsets[-1]

    def slice(self, start: int, stop: int) -> "Layout":
        """Return the layout of `values[start:stop]`. Raises ValueError if the range is out of bounds."""
        if not 0 <= start <= stop <= self.numel:
            raise ValueError(f"[{start}:{stop}] is not within a layout of {self.numel} values")
        if start == stop:
            return Layout(())
        blocks = []
        for index in range(bisect_right(self.offsets, start) - 1, bisect_left(self.offsets, stop)):
            block, offset = self.blocks[index], self.offsets[index]
            first, last = max(start - offset, 0), min(stop - offset, block.length)
            blocks.append(replace(block, start=block.start + first, length=last - first))
        return Layout(tuple(blocks))

    def with_precisions(self, precisions: Mapping[int, int]) -> "Layout":
        """Return a copy with `precisions`, by parameter key. Blocks of other keys are unchanged."""
        return Layout(
            tuple(
                replace(block, precision=precisions.get(block.key, block.precision)) for block in self.blocks
            )
        )


def _can_be_exact(block: Block) -> bool:
    is_vector = block.length in block.shape
    return block.length <= (MAX_EXACT_VECTOR_NUMEL if is_vector else MAX_EXACT_TENSOR_NUMEL)


def _is_small_or_thin(block: Block) -> bool:
    """Return whether `block` is from a small or thin parameter, such as a classifier's last layer.

    The loss is sensitive to each value of such a parameter.
    """
    shape = block.shape
    is_thin = len(shape) > 1 and (shape[0] < MIN_MATRIX_ROWS or math.prod(shape[1:]) < MIN_MATRIX_COLUMNS)
    return block.length >= MIN_UNSHARED_NUMEL and (is_thin or block.length < MIN_MATRIX_NUMEL)


def _select_smallest_blocks(blocks: Iterable[Block], budget_numel: float) -> set[Block]:
    """Return the smallest `blocks` that fit in `budget_numel`. Ties are all selected or all omitted."""
    selected: set[Block] = set()
    for length, group in groupby(sorted(blocks, key=attrgetter("length")), key=attrgetter("length")):
        candidates = list(group)
        budget_numel -= length * len(candidates)
        if budget_numel < 0:
            break
        selected.update(candidates)
    return selected
