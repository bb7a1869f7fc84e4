"""Overlaps FSDP2's gradient reductions with the backward pass on CPUs.

FSDP overlaps only through CUDA streams, and uses a reduction's output as soon as the call returns. So it is
given zeros, and the real result is added to the sharded gradients before the backward pass ends.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.futures import Future

MAX_DEFERRED_REDUCTIONS = 3
"""The limit on reductions in flight. Each holds one unit's unsharded gradients."""


class _GradientDestination(NamedTuple):
    gradient: Tensor
    padded_shape: torch.Size


class DeferredReductions:
    """The reductions of one model that are still in flight."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Future[Tensor], list[_GradientDestination]]] = deque()

    def add_reduction(self, future: Future[Tensor], fsdp_params: Sequence[Any]) -> None:
        """Add the result of `future`, the padded shards of `fsdp_params`, to their current gradients."""
        destinations = [
            _GradientDestination(param.sharded_param.grad._local_tensor, param.padded_sharded_param_size)
            for param in fsdp_params
        ]
        self._pending.append((future, destinations))
        while len(self._pending) > MAX_DEFERRED_REDUCTIONS:
            self._finish_oldest_reduction()

    def finish_reductions(self) -> None:
        """Wait for all reductions and accumulate their results.

        Raises SyncError if a reduction has failed.
        """
        while self._pending:
            self._finish_oldest_reduction()

    @torch.no_grad()
    def _finish_oldest_reduction(self) -> None:
        future, destinations = self._pending.popleft()
        shards = future.wait().split_with_sizes([shape.numel() for _, shape in destinations])
        for shard, (gradient, padded_shape) in zip(shards, destinations, strict=True):
            if gradient.numel():
                unpadded = shard.view(padded_shape)[tuple(map(slice, gradient.shape))]
                gradient.add_(unpadded.to(gradient.dtype))
