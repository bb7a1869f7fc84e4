"""Compresses each matrix to two low-rank int8 factors by one power iteration, based on PowerSGD.

PowerSGD needs two all-reduces a step. Here each sender factorizes its own matrix, so that a payload is
self-contained and any route can send it.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from rackline.codecs.base import Compressor, FeedbackState, round_up, zero_if_not_finite
from rackline.codecs.layout import Block, Layout
from rackline.codecs.uniform import TernaryCompressor

BYTES_PER_VALUE = 1 / 8
MAX_RANK = 32
MIN_FACTORIZED_NUMEL = 8192
EPSILON = 1e-30
WARM_START_NOISE = 0.01
"""The noise added to a warm start. Without it, a row that is zero in the warm start would stay zero."""


class _Factorizer:
    """Factorizes the rows that one block overlaps. The missing parts of the first and last are zero.

    The factors are integers with a scale for each row. Their product is then exact in any order of
    summation, so every BLAS library and GPU gives the same bits.
    """

    def __init__(self, block: Block, offset: int) -> None:
        self.offset = offset
        column_count = math.prod(block.shape[1:])
        start = block.start % column_count
        self._shape = (math.ceil((start + block.length) / column_count), column_count)
        self.chunk_slice = slice(offset, offset + block.length)
        self._matrix_slice = slice(start, start + block.length)
        self.rank = min(int(block.length * BYTES_PER_VALUE / sum(self._shape)), MAX_RANK)
        self._scale_bytes = torch.bfloat16.itemsize * sum(self._shape)
        self._used_bytes = self._scale_bytes + self.rank * sum(self._shape)
        self.payload_bytes = round_up(self._used_bytes)
        self._noise: Tensor | None = None

    def compress(self, values: Tensor, payload: Tensor, weight: float, state: FeedbackState | None) -> None:
        gradient = values[self.chunk_slice]
        matrix = values.new_zeros(self._shape, dtype=torch.float32)
        inputs = matrix.view(-1)[self._matrix_slice]
        if state is None:
            inputs.add_(gradient, alpha=weight)
            self._write_factors(matrix, self._get_noise(matrix), payload)
            return
        # A block that is all zero sends zeros and keeps its residual.
        residual = state.residual[self.chunk_slice].add_(gradient, alpha=weight)
        torch.mul(residual, gradient.amax().ne(0) | gradient.amin().ne(0), out=inputs)
        start = self._get_noise(matrix)
        if self.offset in state.warm_starts:
            start = state.warm_starts[self.offset].add_(start, alpha=WARM_START_NOISE)
        state.warm_starts[self.offset] = self._write_factors(matrix, start, payload)
        del matrix, inputs  # Freeing them first lowers the peak memory.
        residual.sub_(self.decompress(payload))

    def decompress(self, payload: Tensor) -> Tensor:
        scales, levels = self._split_payload(payload)
        left, right = levels.float().split_with_sizes(self._shape)
        row_scales, column_scales = scales.float().split_with_sizes(self._shape)
        # With `out`, autocast leaves the product in float32.
        product = torch.mm(left, right.T, out=left.new_empty(self._shape))
        return product.mul_(row_scales).mul_(column_scales.T).view(-1)[self._matrix_slice]

    def _write_factors(self, matrix: Tensor, start: Tensor, payload: Tensor) -> Tensor:
        """Iterate once from the left factor `start`, and return the warm start for the next step."""
        projection = torch.mm(matrix.T, start, out=matrix.new_empty(self._shape[1], self.rank))
        right = torch.linalg.qr(projection).Q
        # The left factor is computed last, so that it is zero in the rows where `matrix` is.
        left = torch.mm(matrix, right, out=torch.empty_like(start))
        weights = left.abs().amax(0).clamp_min_(EPSILON)
        warm_start = (left / weights).nan_to_num_(0, 0, 0)
        # Splitting the weights between the factors leaves more precision for the small singular components.
        weights.sqrt_()
        factors = torch.cat([left / weights, right * weights])
        scales, levels = self._split_payload(payload)
        scales.copy_(factors.abs().amax(1, keepdim=True).div_(127).clamp_min_(EPSILON))
        levels.copy_(factors.div_(scales).round_())
        payload[self._used_bytes :].zero_()
        return warm_start

    def _get_noise(self, matrix: Tensor) -> Tensor:
        if self._noise is None:
            generator = torch.Generator().manual_seed(0)
            noise = torch.rand(self._shape[0], self.rank, generator=generator, device="cpu") * 2 - 1
            self._noise = noise.to(matrix, non_blocking=True)
        return self._noise

    def _split_payload(self, payload: Tensor) -> tuple[Tensor, Tensor]:
        scales = payload[: self._scale_bytes].view(torch.bfloat16).unsqueeze(1)
        return scales, payload[self._scale_bytes : self._used_bytes].view(torch.int8).view(-1, self.rank)


class LowRankCompressor(Compressor):
    """The `lowrank` codec.

    Blocks that are not matrices, or are too small or thin to factorize, are sent as `ternary`.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        factorizers = {
            index: factorizer
            for index, block in enumerate(layout.blocks)
            if block.length >= MIN_FACTORIZED_NUMEL
            and (factorizer := _Factorizer(block, layout.offsets[index])).rank
        }
        self._factorizers = list(factorizers.values())
        self._remainder = TernaryCompressor(layout, device, skipped_indices=factorizers)
        self._part_bytes = [factorizer.payload_bytes for factorizer in self._factorizers]
        self.payload_bytes = self._remainder.payload_bytes + sum(self._part_bytes)

    def _compress(self, values: Tensor, payload: Tensor, weight: float, state: FeedbackState | None) -> None:
        self._remainder.compress(values, payload[: self._remainder.payload_bytes], weight=weight, state=state)
        for factorizer, part in self._split_payload(payload):
            factorizer.compress(values, part, weight, state)
        if state:
            zero_if_not_finite([state.residual], values.sum(dtype=torch.float32) + state.residual.sum())

    def _decompress_sum(self, payloads: Tensor, total: Tensor, accumulate: bool) -> None:
        if self._remainder.payload_bytes:
            self._remainder.decompress_reduce(payloads[:, : self._remainder.payload_bytes], total, accumulate)
        for index, payload in enumerate(payloads):
            store = Tensor.add_ if accumulate or index > 0 else Tensor.copy_
            for factorizer, part in self._split_payload(payload):
                store(total[factorizer.chunk_slice], factorizer.decompress(part))

    def _split_payload(self, payload: Tensor) -> Iterator[tuple[_Factorizer, Tensor]]:
        _, *parts = payload.split_with_sizes([self._remainder.payload_bytes, *self._part_bytes])
        return zip(self._factorizers, parts, strict=True)
