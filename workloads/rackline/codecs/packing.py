"""Packing of signed quantization levels into int16 words, with whole-tensor float arithmetic.

A word is a number in an odd base, with digits from `-(base // 2)` to `base // 2`. The levels are split
into equal planes and a word takes one digit from each, so every pass runs over contiguous memory.
"""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor


class LevelPlanes:
    """Views of a float32 `buffer` of shape [..., values_per_word, word_count] that holds levels."""

    def __init__(self, buffer: Tensor, base: int) -> None:
        self._base = base
        self._planes = buffer.unbind(-2)
        self._lowest, self._higher = buffer.tensor_split([1], dim=-2)
        self._inverse_powers = _get_inverse_powers(base, len(self._planes), buffer.device)

    def pack(self, words: Tensor) -> None:
        """Fill the int16 `words` from the levels, which are overwritten."""
        total, *higher = self._planes
        for exponent, plane in enumerate(higher, start=1):
            total.add_(plane, alpha=self._base**exponent)
        words.copy_(total)

    def unpack(self, words: Tensor) -> None:
        """Fill the buffer with the levels in the int16 `words`."""
        self._planes[0].copy_(words)
        torch.mul(self._lowest, self._inverse_powers, out=self._higher).round_()
        for plane, quotient in pairwise(self._planes):
            plane.sub_(quotient, alpha=self._base)
        # This turns -0.0 into 0.0, as the subtraction has in the other planes.
        self._planes[-1].add_(0)


@cache
def _get_inverse_powers(base: int, values_per_word: int, device: torch.device) -> Tensor:
    powers = [[base**-exponent] for exponent in range(1, values_per_word)]
    return torch.tensor(powers, dtype=torch.float32, device="cpu").to(device)
