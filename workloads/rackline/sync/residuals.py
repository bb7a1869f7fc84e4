"""Residuals whose chunks no longer exist, after a bucket rebuild, a route change or a restore.

A residual is a part of the sum that has not been sent, and any route can send it. So each rank adds its
residuals to the next values of the same parameter.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rackline.codecs import Layout, add_bounded_residual
from rackline.sync.chunk import Chunk


class Residual(NamedTuple):
    """The residual of the range of the flattened parameter `key` that begins at `offset`."""

    key: int
    offset: int
    values: Tensor


def list_residuals(chunks: Iterable[Chunk]) -> Iterator[Residual]:
    """Yield views of the residuals of `chunks`."""
    for chunk in chunks:
        for feedback in chunk.list_feedbacks():
            for (key, offset), values in feedback.state_dict().items():
                yield Residual(key, offset, values)


def add_residuals(layout: Layout, parts: Sequence[tuple[int, Tensor]], values: Tensor) -> None:
    """Add the (offset, residual) `parts` to `values`, whose norm in each block of `layout` bounds them."""
    if not parts:
        return
    residual = torch.zeros_like(values, dtype=torch.float32)
    for offset, part in parts:
        residual[offset : offset + len(part)].add_(part.to(values.device))
    add_bounded_residual(layout, residual, values)


class DeferredResiduals:
    """Holds residuals, by parameter key, until a chunk with that parameter is created."""

    def __init__(self) -> None:
        self._by_key: defaultdict[int, list[Residual]] = defaultdict(list)

    def __iter__(self) -> Iterator[Residual]:
        return (residual for residuals in self._by_key.values() for residual in residuals)

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def extend(self, residuals: Iterable[Residual]) -> None:
        """Add `residuals`. Those that overlap are summed when they are applied."""
        for residual in residuals:
            self._by_key[residual.key].append(residual)

    def pop_overlaps(self, layouts: list[Layout]) -> list[list[tuple[int, Tensor]]]:
        """Remove the residuals of the parameters in `layouts`, and return (offset, values) pairs for each."""
        overlaps = [list(self._list_overlaps(layout)) for layout in layouts]
        for layout in layouts:
            for block in layout.blocks:
                self._by_key.pop(block.key, None)
        return overlaps

    def _list_overlaps(self, layout: Layout) -> Iterator[tuple[int, Tensor]]:
        for block_offset, block in zip(layout.offsets, layout.blocks, strict=False):
            for _, offset, values in self._by_key.get(block.key, ()):
                start, stop = max(offset, block.start), min(offset + len(values), block.start + block.length)
                if start < stop:
                    yield block_offset + start - block.start, values[start - offset : stop - offset]
