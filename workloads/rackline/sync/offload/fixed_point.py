"""Block fixed point: how an aggregator adds uncompressed values with integer shifts and sums.

A payload holds the int32 mantissas of whole blocks, then one exponent byte for each block. That byte is the
biased float32 exponent of the block's largest magnitude, so Inf and NaN arrive as 255 and dominate every
maximum. Integer sums do not depend on their order.
"""

from functools import cache

import torch
from torch import Tensor

from rackline.codecs.base import PAYLOAD_ALIGNMENT, round_up
from rackline.sync.offload.summation import ACCUMULATOR_BITS, Summation

BLOCK_NUMEL = 256
_NON_FINITE_EXPONENT = 255
_MIN_EXPONENT = 64
"""The minimum biased exponent, for 2**-63. It keeps every scale a normal float32, also for an all-zero
block."""
_EXPONENT_BIAS = 126
"""The magnitudes of a block with exponent e are below 2**(e - _EXPONENT_BIAS)."""


class FixedPointSummation(Summation):
    """Fixed-point summation whose mantissas have headroom in an int32 for `sender_count` payloads."""

    def __init__(self, numel: int, sender_count: int) -> None:
        self._numel, self._block_count = numel, round_up(numel, BLOCK_NUMEL) // BLOCK_NUMEL
        self._mantissa_bytes = self._block_count * BLOCK_NUMEL * torch.int32.itemsize
        self.payload_bytes = self._mantissa_bytes + round_up(self._block_count)
        self._scales, self._units = _build_scale_tables(ACCUMULATOR_BITS - (sender_count - 1).bit_length())

    def encode(self, values: Tensor) -> Tensor:
        payload = values.new_empty(self.payload_bytes, dtype=torch.uint8)
        payload[-PAYLOAD_ALIGNMENT:] = 0
        mantissas, exponents = self._split_payloads(payload)
        if padding_numel := -len(values) % BLOCK_NUMEL:
            values = torch.nn.functional.pad(values, (0, padding_numel))
        blocks = values.float().view(-1, BLOCK_NUMEL)
        magnitudes = blocks.abs()
        # The mask clears the sign bit, which a NaN may have set.
        biased_exponents = magnitudes.amax(1, keepdim=True).view(torch.int32) >> 23 & 0xFF
        exponents.copy_(biased_exponents.clamp_(min=_MIN_EXPONENT))
        mantissas.copy_(torch.mul(blocks, self._scales[biased_exponents], out=magnitudes).round_())
        return payload

    def sum_payloads(self, payloads: Tensor) -> Tensor:
        mantissas, exponents = self._split_payloads(payloads)
        common_exponents = exponents.amax(0).int()
        shifts = (common_exponents - exponents).clamp_(max=31)
        # A shift without this offset would turn every tiny negative value into -1.
        rounding_offsets = (1 << shifts.long() >> 1).int()
        total = torch.zeros(mantissas.shape[1:], dtype=torch.int32)
        term = torch.empty_like(total)
        for sender_mantissas, offset, shift in zip(mantissas, rounding_offsets, shifts, strict=True):
            total += torch.add(sender_mantissas, offset, out=term).bitwise_right_shift_(shift)
        return total.float().mul_(self._units[common_exponents]).view(-1)[: self._numel]

    def _split_payloads(self, payloads: Tensor) -> tuple[Tensor, Tensor]:
        """Return views of the mantissas [..., blocks, BLOCK_NUMEL] and the exponents [..., blocks, 1]."""
        mantissas, exponents = payloads.tensor_split([self._mantissa_bytes], dim=-1)
        mantissas = mantissas.view(torch.int32).unflatten(-1, (self._block_count, BLOCK_NUMEL))
        return mantissas, exponents[..., : self._block_count].unsqueeze(-1)


@cache
def _build_scale_tables(mantissa_bits: int) -> tuple[Tensor, Tensor]:
    """Return, by exponent, the factor from a value to its mantissa, and the inverse."""
    exponents = torch.arange(256, dtype=torch.float64, device="cpu")
    units = 2.0 ** (exponents - _EXPONENT_BIAS - mantissa_bits)
    scales, units = units.reciprocal().float(), units.float()
    scales[_NON_FINITE_EXPONENT], units[_NON_FINITE_EXPONENT] = 0.0, torch.nan
    return scales, units
