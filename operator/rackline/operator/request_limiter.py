"""Limits the concurrent requests of large gangs, and shares them fairly."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rackline.operator.fair_queue import FairQueue


class RequestLimiter:
    """A semaphore whose waiters are served in round-robin order by namespace and job.

    The API server queues the operator's requests in arrival order. Queuing bulk requests here instead keeps
    that queue short, and with it the latency of every other request.
    """

    def __init__(self, max_in_flight: int) -> None:
        self._free_slot_count = max_in_flight
        self._waiters = FairQueue[asyncio.Future[None]]()

    @asynccontextmanager
    async def acquire_slot(self, job_key: str) -> AsyncIterator[None]:
        """Wait for a slot on behalf of the job `job_key`, and hold it until the context exits."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.push(job_key, waiter)
        self._grant_slots()
        try:
            await waiter
            yield
        finally:
            if not waiter.cancelled():
                self._free_slot_count += 1
                self._grant_slots()

    def _grant_slots(self) -> None:
        while self._free_slot_count and self._waiters:
            waiter = self._waiters.pop()
            if not waiter.cancelled():
                self._free_slot_count -= 1
                waiter.set_result(None)
