"""Defers the allocation of a DDP model's residuals on a GPU until they are known to fit."""

import torch
import torch.distributed as dist

from rackline.adapters.context import AdapterContext
from rackline.adapters.memory import MAX_MEMORY_FACTOR

MAX_WAIT_STEP_COUNT = 200
"""After this many steps the peak counts as known, since a script may use no torch optimizer."""


class ResidualMemoryCheck:
    """Decides whether the residuals fit beside the script's peak memory.

    The peak is known after an optimizer's second step, when its state exists. That can take many backward
    passes: a GradScaler skips the first steps, and a script may accumulate gradients.
    """

    def __init__(self, context: AdapterContext, device: torch.device, gradient_numel: float) -> None:
        self._context, self._device = context, device
        self._reservation = context.memory.create_reservation(device)
        self.required_bytes = MAX_MEMORY_FACTOR * torch.float32.itemsize * gradient_numel
        self._step_count = 0
        self.has_memory: bool | None = None
        """Whether the residuals fit on every rank. None until every rank knows its peak."""

    def update(self, group: dist.ProcessGroup) -> None:
        """Count a step, and try to set `has_memory`. All ranks of `group` must call it."""
        self._step_count += 1
        is_peak_known = self._reservation.is_peak_known or self._step_count >= MAX_WAIT_STEP_COUNT
        flags = torch.tensor(
            [is_peak_known, is_peak_known and self.try_reserve()], dtype=torch.int32, device=self._device
        )
        dist.all_reduce(flags, dist.ReduceOp.MIN, group)
        is_peak_known, has_memory = map(bool, flags.tolist())
        if is_peak_known:
            self.has_memory = has_memory
        if not has_memory:
            self._reservation.size_bytes = 0

    def try_reserve(self) -> bool:
        """Return whether the residuals fit on this rank now, and if so, reserve their memory."""
        memory, reservation = self._context.memory, self._reservation
        headroom = memory.get_device_headroom(self._device) - memory.sum_other_reservations(reservation)
        has_memory = headroom > self.required_bytes
        reservation.size_bytes = self.required_bytes if has_memory else 0
        return has_memory
