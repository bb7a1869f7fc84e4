"""The keys of jobs that need a reconcile."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rackline.operator.fair_queue import FairQueue


class WorkQueue:
    """A deduplicating queue of job keys, round-robin by namespace. One worker at a time processes a key."""

    def __init__(self) -> None:
        self._ready_keys = FairQueue[str]()
        self._ready_count = asyncio.Semaphore(0)
        self._dirty_keys: set[str] = set()
        self._processing_keys: set[str] = set()
        self._requeue_timers: dict[str, asyncio.TimerHandle] = {}
        self._debounce_timers: dict[str, asyncio.TimerHandle] = {}
        self._last_dequeue_time = time.monotonic()

    def __len__(self) -> int:
        return len(self._dirty_keys)

    @property
    def has_backlog(self) -> bool:
        """Whether a key is waiting for a worker."""
        return bool(self._ready_keys)

    @property
    def stalled_seconds(self) -> float:
        """The seconds since the last dequeue while there is a backlog, otherwise 0."""
        return time.monotonic() - self._last_dequeue_time if self.has_backlog else 0.0

    def add(self, key: str) -> None:
        """Enqueue `key`, unless it is already queued."""
        if key not in self._dirty_keys:
            self._dirty_keys.add(key)
            if key not in self._processing_keys:
                self._mark_ready(key)

    def add_after(self, key: str, delay_seconds: float | None) -> None:
        """Enqueue `key` after `delay_seconds`, replacing its previous timer. None only cancels that timer."""
        if timer := self._requeue_timers.pop(key, None):
            timer.cancel()
        if delay_seconds is not None:
            self._requeue_timers[key] = asyncio.get_running_loop().call_later(delay_seconds, self.add, key)

    def add_debounced(self, key: str, delay_seconds: float) -> None:
        """Enqueue `key` after `delay_seconds`, merging all calls until then into one."""
        if key not in self._debounce_timers:
            loop = asyncio.get_running_loop()
            self._debounce_timers[key] = loop.call_later(delay_seconds, self._flush_debounced, key)

    @asynccontextmanager
    async def process_next(self) -> AsyncIterator[str]:
        """Yield the next key. If it is added again meanwhile, it becomes ready when the context exits."""
        await self._ready_count.acquire()
        key = self._ready_keys.pop()
        self._last_dequeue_time = time.monotonic()
        self._dirty_keys.discard(key)
        self._processing_keys.add(key)
        try:
            yield key
        finally:
            self._processing_keys.discard(key)
            if key in self._dirty_keys:
                self._mark_ready(key)

    def close(self) -> None:
        """Cancel all timers."""
        for timer in (*self._requeue_timers.values(), *self._debounce_timers.values()):
            timer.cancel()

    def _flush_debounced(self, key: str) -> None:
        del self._debounce_timers[key]
        self.add(key)

    def _mark_ready(self, key: str) -> None:
        if not self._ready_keys:
            self._last_dequeue_time = time.monotonic()
        self._ready_keys.push(key, key)
        self._ready_count.release()
