"""Compressors that only convert the dtype. Their error is too small to need error feedback."""

import torch
from torch import Tensor

from rackline.codecs.base import Compressor, FeedbackState, round_up
from rackline.codecs.layout import Layout


class CastCompressor(Compressor):
    dtype: torch.dtype
    needs_error_feedback = False

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        self._used_bytes = layout.numel * self.dtype.itemsize
        self.payload_bytes = round_up(self._used_bytes)

    def _compress(self, values: Tensor, payload: Tensor, weight: float, state: FeedbackState | None) -> None:
        converted = payload[: self._used_bytes].view(self.dtype)
        if weight == 1:
            converted.copy_(values)
        else:
            torch.mul(values.float(), weight, out=converted)
        if self._used_bytes < self.payload_bytes:
            payload[self._used_bytes :].zero_()

    def _decompress_sum(self, payloads: Tensor, total: Tensor, accumulate: bool) -> None:
        for index, values in enumerate(payloads[:, : self._used_bytes].view(self.dtype).unbind()):
            if accumulate or index > 0:
                total.add_(values)
            else:
                total.copy_(values)


class Float32Compressor(CastCompressor):
    dtype = torch.float32


class Bfloat16Compressor(CastCompressor):
    dtype = torch.bfloat16
