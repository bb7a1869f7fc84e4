"""Detects weights that change outside an optimizer's step, as they do when a checkpoint is loaded.

It compares values, not versions or calls. Replicas hold the same weights, so all ranks agree without a
message, even if one of them swaps other weights in and out for an evaluation.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightChangeDetector:
    """Keeps a checksum of each watched parameter, on its device."""

    def __init__(self) -> None:
        self._checksums = WeakIdKeyDictionary()
        self._differences = WeakIdKeyDictionary()
        """Nonzero for a parameter that had changed when an optimizer began its step."""

    def watch_parameters(self, parameters: Iterable[Tensor]) -> None:
        """Record the current weights of `parameters` as the baseline for change detection."""
        for parameter in parameters:
            self._checksums[parameter] = checksum = _compute_checksum(parameter)
            self._differences[parameter] = torch.zeros_like(checksum)

    def begin_update(self, parameters: Iterable[Tensor]) -> None:
        """Record any change of `parameters` so far, before an optimizer updates them."""
        for parameter in parameters:
            if parameter in self._checksums:
                self._differences[parameter] |= self._checksums[parameter] ^ _compute_checksum(parameter)

    def end_update(self, parameters: Iterable[Tensor]) -> None:
        """Record the weights that an optimizer has written to `parameters` as the new baseline."""
        for parameter in parameters:
            if parameter in self._checksums:
                self._checksums[parameter] = _compute_checksum(parameter)

    def pop_change(self, parameters: Iterable[Tensor]) -> bool:
        """Return whether any tracked tensor in `parameters` has changed since the last call."""
        watched = [parameter for parameter in parameters if parameter in self._checksums]
        self.begin_update(watched)
        if not watched or not torch.stack([self._differences[parameter] for parameter in watched]).any():
            return False
        self.watch_parameters(watched)
        return True


def _compute_checksum(parameter: Tensor) -> Tensor:
    """Return the wrapping sum of the bits of `parameter`. It is order-independent, and also covers NaN."""
    weights = torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter.detach()
    dtype = _INTEGER_DTYPES[weights.element_size()]
    return weights.view(dtype).sum(dtype=dtype).long()
