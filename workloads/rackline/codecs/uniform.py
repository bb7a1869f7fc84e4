"""The quantizing codecs: each value is sent as `level * row scale * column scale`.

A weight's gradient is a sum of outer products, so its magnitude varies by row and by column. With scales
for both, each value gets an error in proportion to its own typical magnitude, which is how Adam weighs it.
The scales come from the current input alone, so they also bound the residual of an earlier outlier.
"""

from abc import abstractmethod
from collections.abc import Container
from functools import cached_property

import torch
from torch import Tensor

from rackline.codecs.base import Compressor, FeedbackState
from rackline.codecs.dispatch import create_fused_quantizer
from rackline.codecs.eager import EagerQuantizer
from rackline.codecs.layout import Block, Layout
from rackline.codecs.precision import MAX_PRECISION
from rackline.codecs.segments import PayloadFormat


class UniformCompressor(Compressor):
    """The base class of the quantizing codecs.

    It neither reads nor writes the blocks at `skipped_indices`, which another compressor can handle.
    """

    def __init__(self, layout: Layout, device: torch.device, skipped_indices: Container[int] = ()) -> None:
        super().__init__(layout, device)
        precisions = {
            index: MAX_PRECISION if block.requires_high_precision else self.get_precision(block)
            for index, block in enumerate(layout.blocks)
            if index not in skipped_indices
        }
        self.format = PayloadFormat(layout, precisions)
        self.payload_bytes = self.format.payload_bytes
        self._fused = create_fused_quantizer(self.format, device)

    @cached_property
    def _eager(self) -> EagerQuantizer:
        return EagerQuantizer(self.format, self.device)

    @abstractmethod
    def get_precision(self, block: Block) -> int:
        """Return the number of quantization levels for `block`."""

    def get_error_statistics(self, state: FeedbackState | None) -> Tensor:
        totals = super().get_error_statistics(state)
        if state and state.statistics is not None:
            totals.index_add_(0, (self._fused or self._eager).statistics_block_indices, state.statistics)
        return totals

    def _compress(self, values: Tensor, payload: Tensor, weight: float, state: FeedbackState | None) -> None:
        (self._fused or self._eager).compress(values, payload, weight, state)

    def _decompress_reduce(self, payloads: Tensor, out: Tensor, accumulate: bool) -> None:
        if self._fused:
            self._fused.decompress_reduce(payloads, out, accumulate)
        else:
            super()._decompress_reduce(payloads, out, accumulate)

    def _decompress_sum(self, payloads: Tensor, total: Tensor, accumulate: bool) -> None:
        self._eager.decompress_sum(payloads, total, accumulate)


class AdaptiveCompressor(UniformCompressor):
    def get_precision(self, block: Block) -> int:
        return block.precision


class Int8Compressor(UniformCompressor):
    def get_precision(self, block: Block) -> int:
        return 255


class Int4Compressor(UniformCompressor):
    def get_precision(self, block: Block) -> int:
        return 15


class TernaryCompressor(UniformCompressor):
    def get_precision(self, block: Block) -> int:
        return 3
