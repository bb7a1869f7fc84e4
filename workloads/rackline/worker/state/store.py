"""The launcher's buffers, limited by a budget that reserves memory for the script."""

import itertools
import math
import os
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rackline.plan.reasons import format_bytes
from rackline.worker.cgroup import get_memory_headroom
from rackline.worker.state.records import SHARED_MEMORY_DIRECTORY, RecordHeader, SharedBuffer, StateError

MEMORY_LIMIT_VARIABLE = "RACKLINE_STATE_MEMORY_BYTES"
MAX_MEMORY_FRACTION = 0.5
"""The budget as a fraction of the pod's otherwise unused memory. The script's usage may still increase."""
EVICTION_HEADROOM_FRACTION = 0.25
"""Everything is evicted when the pod's free memory falls below this fraction of the stored bytes."""
MIN_PRESSURE_CHECK_SECONDS, MAX_PRESSURE_CHECK_SECONDS = 0.1, 2.0
MAX_ALLOCATION_BYTES_PER_SECOND = 50e9
"""The next check comes before a script that allocates at this rate could use up the headroom."""


@dataclass
class StoredBuffer:
    """A buffer of the training run `run`."""

    buffer_id: int
    run: str
    buffer: SharedBuffer
    owner: object | None
    """The session that may overwrite it; None once that has ended."""


class BufferStore:
    """A store of shared buffers within a memory budget.

    Thread-safe. `get_headroom` returns the bytes that the pod may still allocate.
    """

    def __init__(self, get_headroom: Callable[[], float] = get_memory_headroom) -> None:
        self._get_headroom = get_headroom
        self._lock = threading.RLock()
        self._entries: dict[int, StoredBuffer] = {}
        self._buffer_ids = itertools.count()
        self._pressure_monitor: threading.Thread | None = None

    def allocate_buffer(self, run: str, capacity: int, owner: object) -> StoredBuffer:
        """Return a new buffer. Raises StateError if it exceeds the budget."""
        with self._lock:
            try:
                self._check_budget(capacity)
                entry = StoredBuffer(next(self._buffer_ids), run, SharedBuffer.allocate(capacity), owner)
            except OSError as error:
                raise StateError(f"shared memory cannot be allocated ({error})") from error
            self._entries[entry.buffer_id] = entry
            if not self._pressure_monitor and math.isfinite(self._get_headroom()):
                self._pressure_monitor = threading.Thread(target=self._monitor_pressure, daemon=True)
                self._pressure_monitor.start()
            return entry

    def get_buffer(self, buffer_id: int) -> SharedBuffer:
        """Return the buffer with `buffer_id`. Raises StateError if it has been evicted."""
        if entry := self._entries.get(buffer_id):
            return entry.buffer
        raise StateError("it was evicted, because the pod was close to its memory limit; raise the limit")

    def list_entries(self) -> list[StoredBuffer]:
        """Return all buffers."""
        with self._lock:
            return list(self._entries.values())

    def list_records(self) -> list[tuple[StoredBuffer, RecordHeader]]:
        """Return the buffers that hold a complete record, with their headers."""
        return [(entry, header) for entry in self.list_entries() if (header := entry.buffer.read_header())]

    def delete_buffers(self, predicate: Callable[[StoredBuffer], bool]) -> None:
        """Delete the buffers for which `predicate` is true."""
        with self._lock:
            for entry in filter(predicate, self.list_entries()):
                self._entries.pop(entry.buffer_id).buffer.close()

    def evict_under_pressure(self) -> float:
        """Free all buffers if the memory headroom is below the threshold. Return the margin in bytes."""
        headroom = self._get_headroom()
        with self._lock:
            margin_bytes = headroom - EVICTION_HEADROOM_FRACTION * self._get_stored_bytes()
            if margin_bytes < 0:
                for entry in self._entries.values():
                    entry.buffer.evict()
                self.delete_buffers(lambda _: True)
        return margin_bytes

    def _monitor_pressure(self) -> None:
        while True:
            margin_bytes = self.evict_under_pressure()
            safe_seconds = margin_bytes / MAX_ALLOCATION_BYTES_PER_SECOND
            time.sleep(min(max(safe_seconds, MIN_PRESSURE_CHECK_SECONDS), MAX_PRESSURE_CHECK_SECONDS))

    def _get_stored_bytes(self) -> int:
        return sum(entry.buffer.capacity for entry in self._entries.values())

    def _check_budget(self, capacity: int) -> None:
        stored_bytes = self._get_stored_bytes()
        free_bytes_by_limit = {
            "the pod's memory limit": self._get_headroom(),
            "the node's free memory": _read_available_memory(),
            f"the size of {SHARED_MEMORY_DIRECTORY}": shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free,
        }
        budgets = {
            limit: MAX_MEMORY_FRACTION * (free_bytes + stored_bytes)
            for limit, free_bytes in free_bytes_by_limit.items()
        }
        if configured := os.environ.get(MEMORY_LIMIT_VARIABLE):
            if not configured.isdecimal():
                raise StateError(
                    f"{MEMORY_LIMIT_VARIABLE} must be a non-negative integer, not {configured!r:.40}"
                )
            budgets[MEMORY_LIMIT_VARIABLE] = int(configured)
        limit = min(budgets, key=budgets.__getitem__)
        if stored_bytes + capacity > budgets[limit]:
            raise StateError(
                f"its snapshots need at least {format_bytes(stored_bytes + capacity)} in a pod, and {limit} "
                f"leaves {format_bytes(max(0, int(budgets[limit])))} for them"
            )


def _read_available_memory() -> int:
    lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    return next(int(fields[1]) * 1024 for fields in lines if fields[0] == "MemAvailable:")
