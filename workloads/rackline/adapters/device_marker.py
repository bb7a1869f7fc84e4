"""Lets another thread observe whether a GPU has passed a collective, so that a hang in NCCL is detected."""

from functools import cache

import torch
from torch import Tensor


class DeviceMarker:
    """A flag in pinned memory that the current stream of a GPU sets when it reaches this point.

    A CUDA event would not do: querying one invalidates a graph capture on any other thread.
    """

    def __init__(self, device: torch.device) -> None:
        self._flag = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
        self._flag.copy_(_get_true_tensor(device), non_blocking=True)

    def is_pending(self) -> bool:
        """Return whether the stream has yet to reach this point. It makes no CUDA call."""
        return not self._flag.item()


@cache
def _get_true_tensor(device: torch.device) -> Tensor:
    # The copy is blocking, so that the result is valid on every stream.
    return torch.ones((), dtype=torch.bool, device="cpu").to(device)
