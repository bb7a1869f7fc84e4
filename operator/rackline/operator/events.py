"""Kubernetes Events for status changes."""

import asyncio
import contextlib
import logging
import time

from rackline.kube.client import EVENT_RESOURCE, KubernetesClient, KubernetesError
from rackline.lifecycle import children
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob
from rackline.spec.status import Status

logger = logging.getLogger(__name__)

_MAX_PENDING_EVENTS = 2000


class EventRecorder:
    """Posts Events asynchronously, one at a time. Unlike the status, they are best-effort."""

    def __init__(self, kube: KubernetesClient) -> None:
        self._kube = kube
        self._pending_events: asyncio.Queue[Object] = asyncio.Queue(_MAX_PENDING_EVENTS)

    def record_event(self, job: TrainingJob, status: Status) -> None:
        """Enqueue an Event for the new `status` of `job`, or drop it if the queue is full."""
        with contextlib.suppress(asyncio.QueueFull):
            self._pending_events.put_nowait(children.build_event(job, status, time.time()))

    async def run(self) -> None:
        """Post queued Events until canceled."""
        while True:
            event = await self._pending_events.get()
            try:
                await self._kube.create(EVENT_RESOURCE.build_path(event["metadata"]["namespace"]), event)
            except KubernetesError as error:
                logger.info("Dropping Event %s: %s", event["metadata"]["name"], error)
