"""The top-k codec: sends the largest 1% of values, each as a bfloat16 and the low 16 bits of its index."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from rackline.codecs.base import Compressor, FeedbackState, zero_if_not_finite
from rackline.codecs.blockwise import expand_blocks, get_block_norms
from rackline.codecs.layout import Layout
from rackline.codecs.segments import slice_ranges
from rackline.codecs.uniform import Int8Compressor

TOP_K_DENSITY = 0.01
TILE_NUMEL = 2**20
"""The number of values that one selection covers. It bounds the scratch memory."""
PAGE_NUMEL = 2**16
CANDIDATE_GRID_ROW_COUNT = 8
SAMPLE_STRIDE = 61
"""The stride of the threshold sample. It is prime, so that the sample is not confined to a few columns of a
matrix."""
EPSILON = 1e-30


class _TileSelector:
    """Selects the top values of one tile.

    Indices are sent in ascending order, so that their high bits reduce to one count for each page.
    """

    def __init__(self, start: int, stop: int, count: int) -> None:
        self.chunk_slice = slice(start, stop)
        self._numel, self._count = stop - start, count
        self._field_bytes = [4 * math.ceil(self._numel / PAGE_NUMEL), 2 * count, 2 * count]
        self.payload_bytes = sum(self._field_bytes)

    def extract_top_values(self, inputs: Tensor, payload: Tensor) -> Tensor:
        """Write the largest `inputs` to `payload`, subtract them from `inputs`, and return them rounded."""
        page_starts, low_bits, values = self._split_payload(payload)
        indices = self._select_indices_by_threshold(inputs) if inputs.is_cpu else None
        if indices is None:
            indices = inputs.abs().topk(self._count, sorted=False).indices.sort().values
        selected = inputs.index_select(0, indices)
        if missing_count := self._count - len(indices):
            # Nearly every value is zero. The padding entries add zero to the last value.
            indices = torch.cat([indices, indices.new_full((missing_count,), self._numel - 1)])
            selected = torch.cat([selected, selected.new_zeros(missing_count)])
        page_offsets = torch.arange(0, self._numel, PAGE_NUMEL, device=inputs.device)
        page_starts.copy_(torch.searchsorted(indices, page_offsets))
        low_bits.copy_(indices.bitwise_and(PAGE_NUMEL - 1).sub_(PAGE_NUMEL // 2))
        sent = values.copy_(selected).float()
        inputs.index_add_(0, indices, sent, alpha=-1)
        return sent

    def accumulate_payload(self, payload: Tensor, total: Tensor) -> None:
        page_starts, low_bits, values = self._split_payload(payload)
        entries = torch.arange(self._count, dtype=torch.int32, device=payload.device)
        pages = torch.searchsorted(page_starts, entries, right=True).sub_(1)
        indices = pages.mul_(PAGE_NUMEL).add_(low_bits).add_(PAGE_NUMEL // 2)
        total.index_add_(0, indices, values.to(total.dtype))

    def _select_indices_by_threshold(self, inputs: Tensor) -> Tensor | None:
        """Return the exact top indices, from the few values above a sampled threshold.

        Return None if the threshold was too high, and fewer indices if too few values are nonzero. The
        number of candidates depends on the data, which would synchronize a GPU, where `topk` is used.
        """
        sample = inputs[::SAMPLE_STRIDE].abs()
        expected_count = len(sample) * self._count / self._numel
        sample_rank = min(math.ceil(expected_count + 3 * math.sqrt(expected_count)) + 1, len(sample))
        threshold = max(float(sample.topk(sample_rank).values[-1]), EPSILON)
        # `nonzero` is slow and `amax` is fast, so exclude whole columns first. `not a < b` keeps NaN.
        grid_numel = self._numel - self._numel % CANDIDATE_GRID_ROW_COUNT
        grid = inputs[:grid_numel].view(CANDIDATE_GRID_ROW_COUNT, grid_numel // CANDIDATE_GRID_ROW_COUNT)
        peaks = torch.maximum(grid.amax(0), grid.amin(0).neg_())
        columns = peaks.lt(threshold).logical_not_().nonzero().squeeze(1)
        candidates = grid.gather(1, columns.expand(CANDIDATE_GRID_ROW_COUNT, -1)).abs_()
        rows, candidate_columns = candidates.lt(threshold).logical_not_().nonzero(as_tuple=True)
        indices = columns.index_select(0, candidate_columns).add_(rows, alpha=grid.shape[1])
        if grid_numel < self._numel:
            tail = inputs[grid_numel:].abs().lt(threshold).logical_not_().nonzero().squeeze(1)
            indices = torch.cat([indices, tail.add_(grid_numel)])
        surplus_count = len(indices) - self._count
        if surplus_count < 0:
            return None if threshold > EPSILON else indices
        smallest = inputs.index_select(0, indices).abs_().topk(surplus_count, largest=False, sorted=False)
        return indices[torch.ones_like(indices, dtype=torch.bool).index_fill_(0, smallest.indices, False)]

    def _split_payload(self, payload: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        page_starts, low_bits, values = payload.split_with_sizes(self._field_bytes)
        return page_starts.view(torch.int32), low_bits.view(torch.int16), values.view(torch.bfloat16)


class TopKCompressor(Compressor):
    """The `topk` codec. Exact blocks are sent uncompressed and are excluded from the selection."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        inexact_indices = {index for index, block in enumerate(layout.blocks) if not block.is_exact}
        self._exact = Int8Compressor(layout, device, skipped_indices=inexact_indices)
        self._selectors = []
        for start in range(0, layout.numel, TILE_NUMEL):
            stop = min(start + TILE_NUMEL, layout.numel)
            if numel := sum(block.length for block in layout.slice(start, stop).blocks if not block.is_exact):
                self._selectors.append(_TileSelector(start, stop, math.ceil(numel * TOP_K_DENSITY)))
        self._part_bytes = [selector.payload_bytes for selector in self._selectors]
        self.payload_bytes = self._exact.payload_bytes + sum(self._part_bytes)

    def _compress(self, values: Tensor, payload: Tensor, weight: float, state: FeedbackState | None) -> None:
        exact_payload = self._exact.compress(values, payload[: self._exact.payload_bytes], weight=weight)
        if not self._selectors:
            return
        inputs = state.residual if state else torch.zeros_like(values, dtype=torch.float32)
        retained = self._remove_unused_blocks(values, inputs) if state else None
        inputs.add_(values, alpha=weight)
        if exact_ranges := self._exact.format.exact_ranges:
            torch._foreach_zero_(slice_ranges(inputs, exact_ranges))
        sent = [
            selector.extract_top_values(inputs[selector.chunk_slice], part)
            for selector, part in self._split_payload(payload)
        ]
        if retained is not None:
            inputs.add_(retained)
        zero_if_not_finite([inputs], torch.cat([*sent, exact_payload.view(torch.float32)]).sum())

    def _decompress_sum(self, payloads: Tensor, total: Tensor, accumulate: bool) -> None:
        if not accumulate:
            total.zero_()
        self._exact.decompress_reduce(payloads[:, : self._exact.payload_bytes], total)
        for payload in payloads:
            for selector, part in self._split_payload(payload):
                selector.accumulate_payload(part, total[selector.chunk_slice])

    def _remove_unused_blocks(self, values: Tensor, residual: Tensor) -> Tensor | None:
        """Zero `residual` in the blocks where `values` is all zero, and return what was removed."""
        is_unused = get_block_norms(self.layout, values) == 0
        if is_unused.is_cpu and not is_unused.any():
            return None
        removed = residual * expand_blocks(self.layout, is_unused)
        residual.sub_(removed)
        return removed

    def _split_payload(self, payload: Tensor) -> Iterator[tuple[_TileSelector, Tensor]]:
        _, *parts = payload.split_with_sizes([self._exact.payload_bytes, *self._part_bytes])
        return zip(self._selectors, parts, strict=True)
