"""One leadership term, run by Kopf: it handles signals, startup, cleanup and the TrainingJob watch.

Kopf exits on any watch error other than 410, and then cancels every task created since it started. So one
run of Kopf is one term, and no task of a term outlives it. Pods and nodes have plain reflectors, because
Kopf's cost per event is too high for them.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from typing import Any, cast

import kopf

from rackline.kube.client import KubernetesClient, KubernetesError
from rackline.operator.controller import Controller
from rackline.operator.leader_election import LeaderElector
from rackline.operator.settings import OperatorSettings
from rackline.spec.base import GROUP, PLURAL, VERSION

logger = logging.getLogger(__name__)

_RELIST_INTERVAL_SECONDS = 120
_RETRY_INTERVAL_SECONDS = 1


class LeaderTerm:
    """Waits for `delay_seconds` and the Lease, then leads until a signal, a lost Lease or a failed watch."""

    def __init__(
        self,
        kube: KubernetesClient,
        settings: OperatorSettings,
        elector: LeaderElector,
        delay_seconds: float = 0,
    ) -> None:
        self._kube, self._settings, self._elector = kube, settings, elector
        self._delay_seconds = delay_seconds
        self.controller: Controller | None = None
        """The Controller while this replica is the leader, otherwise None."""
        self._leader_task: asyncio.Task[None] | None = None
        self._has_synced = asyncio.Event()
        self._needs_relist = asyncio.Event()
        self._stop_flag = asyncio.Event()
        self._has_received_event = False

    async def run(self) -> bool:
        """Run the term. Return True if another should follow, and False after SIGTERM or SIGINT."""
        registry, namespace = kopf.OperatorRegistry(), self._settings.namespace
        kopf.on.login(registry=registry)(self._create_kopf_session)
        kopf.on.startup(registry=registry)(self._start_leader_task)
        kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)(self._handle_job_event)
        kopf.on.cleanup(registry=registry)(self._stop_leader_task)
        try:
            await kopf.operator(
                registry=registry,
                settings=_build_kopf_settings(),
                identity=cast(Any, self._settings.identity),
                standalone=True,
                clusterwide=not namespace,
                namespaces=[namespace] if namespace else [],
                stop_flag=self._stop_flag,
            )
        except Exception as error:
            logger.warning("Restarting the controller, because the TrainingJob watch failed: %r", error)
            return True
        if self._leader_task is None or self._leader_task.cancelled():
            return False
        self._leader_task.result()  # An exception in the controller ends the process.
        return True

    async def _create_kopf_session(self, **_: Any) -> kopf.AiohttpSession:
        server = self._kube.credentials.server
        return kopf.AiohttpSession(server=server, aiohttp_session=self._kube.create_session())

    async def _start_leader_task(self, **_: Any) -> None:
        """Start the leader task and wait for the initial list, after which Kopf starts its watch."""
        self._leader_task = asyncio.create_task(self._run_as_leader())
        try:
            await self._has_synced.wait()
        except asyncio.CancelledError:
            await self._stop_leader_task()  # Kopf skips cleanup if it stops during startup.
            raise

    async def _stop_leader_task(self, **_: Any) -> None:
        self._stop_flag.set()  # Otherwise Kopf waits 5 s for its own task that watches the flag.
        if self._leader_task:
            self._leader_task.cancel()
            await asyncio.wait([self._leader_task])
        await self._elector.release_lease()

    async def _handle_job_event(self, event: kopf.RawEvent, **_: Any) -> None:
        self._has_received_event = True
        if event["type"] is None:  # Kopf's marker for an object from a list, which follows a watch gap.
            self._needs_relist.set()
        if self.controller:
            self.controller.job_reflector.apply_event(dict(event))

    async def _run_as_leader(self) -> None:
        identity = self._settings.identity
        logger.info("%s is waiting for the Lease", identity)
        try:
            await asyncio.sleep(self._delay_seconds)
            await self._elector.acquire_lease()
            logger.info("%s is the leader", identity)
            controller = self.controller = Controller(self._kube, self._settings, self._has_synced)
            async with asyncio.TaskGroup() as task_group:
                coroutines = (controller.run(), self._renew_lease(), self._relist_jobs(controller))
                tasks = [task_group.create_task(coroutine) for coroutine in coroutines]
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
        finally:
            self.controller = None
            self._stop_flag.set()

    async def _renew_lease(self) -> None:
        await self._elector.renew_until_lost()
        logger.warning("%s could not renew the Lease, and is no longer the leader", self._settings.identity)

    async def _relist_jobs(self, controller: Controller) -> None:
        """Relist the jobs periodically, because Kopf does not deliver deletions from a watch gap.

        Returns if jobs exist and Kopf has delivered no event. Kopf silently starts no watch if API discovery
        lacked the CRD at startup.
        """
        await self._has_synced.wait()
        start_time = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._needs_relist.wait(), _RELIST_INTERVAL_SECONDS)
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
            self._needs_relist.clear()
            try:
                await controller.job_reflector.relist()
            except KubernetesError as error:
                logger.warning("Cannot list TrainingJobs: %s", error)
                self._needs_relist.set()
            is_overdue = time.monotonic() - start_time > _RELIST_INTERVAL_SECONDS
            if is_overdue and len(controller.job_reflector) and not self._has_received_event:
                logger.warning("Restarting the controller, because the TrainingJob watch delivers no events")
                return


def _build_kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # It needs permission to watch CRDs and namespaces.
    settings.process.ultimate_exiting_timeout = None  # It would kill the process during a later term.
    settings.watching.server_timeout = 240
    settings.watching.client_timeout = 255
    settings.watching.chunk_size = 250
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 60
    # The leader elector decides when an outage of the API server ends the term.
    settings.networking.error_backoffs = itertools.repeat(_RETRY_INTERVAL_SECONDS)
    settings.queueing.idle_timeout = 0.5
    return settings
