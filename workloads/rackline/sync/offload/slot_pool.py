"""An aggregator's fixed memory, from which each chunk in flight takes a slot."""

import threading
from bisect import insort
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rackline.codecs.base import round_up

SLOT_ALIGNMENT = 64


class SlotPool:
    """A pool of slots, each the size of its chunk's messages, so more chunks fit at a lower precision."""

    def __init__(self, capacity_bytes: int) -> None:
        self._memory = torch.empty(capacity_bytes, dtype=torch.uint8)
        self._used_ranges: list[tuple[int, int]] = []
        self._released = threading.Condition()

    @contextmanager
    def acquire_slot(self, byte_count: int) -> Iterator[Tensor]:
        """Yield `byte_count` bytes, waiting until they are free. Raises ValueError if they can never be."""
        slot_bytes = round_up(byte_count, SLOT_ALIGNMENT)
        if slot_bytes > len(self._memory):
            raise ValueError(f"a slot of {slot_bytes} bytes exceeds the pool's {len(self._memory)} bytes")
        with self._released:
            while (start := self._find_free_offset(slot_bytes)) is None:
                self._released.wait()
            insort(self._used_ranges, (start, start + slot_bytes))
        try:
            yield self._memory[start : start + byte_count]
        finally:
            with self._released:
                self._used_ranges.remove((start, start + slot_bytes))
                self._released.notify_all()

    def _find_free_offset(self, slot_bytes: int) -> int | None:
        offset = 0
        for start, stop in self._used_ranges:
            if start - offset >= slot_bytes:
                return offset
            offset = stop
        return offset if len(self._memory) - offset >= slot_bytes else None
