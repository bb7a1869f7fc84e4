"""Lists the cluster, then reconciles jobs until canceled."""

import asyncio
import logging
import time
from functools import partial

from rackline.kube.backoff import ExponentialBackoff
from rackline.kube.client import (
    CONFIG_MAP_RESOURCE,
    JOB_RESOURCE,
    NODE_RESOURCE,
    POD_RESOURCE,
    PRIORITY_CLASS_RESOURCE,
    QUOTA_RESOURCE,
    KubernetesClient,
    KubernetesError,
    Resource,
)
from rackline.kube.reflector import Reflector
from rackline.operator import metrics
from rackline.operator.admission import AdmissionController
from rackline.operator.cache import ClusterCache
from rackline.operator.events import EventRecorder
from rackline.operator.job_writer import JobWriter
from rackline.operator.orphans import OrphanCollector
from rackline.operator.poller import ProgressPoller
from rackline.operator.reconciler import Reconciler
from rackline.operator.result import RESULT_CONTENT
from rackline.operator.settings import OperatorSettings
from rackline.operator.work_queue import WorkQueue
from rackline.operator.writer import ChildWriter
from rackline.planner import OBJECT_KINDS, ObjectKind
from rackline.planner.objects import QUOTA_KIND
from rackline.spec import labels
from rackline.spec.status import Phase

logger = logging.getLogger(__name__)

_RESULT_SELECTOR = frozendict(labelSelector=f"{labels.CONTENT}={RESULT_CONTENT}")
_WORKER_COUNT = 16
_ERROR_BACKOFF = ExponentialBackoff(initial_seconds=0.1, max_seconds=15)
_TIMER_MARGIN_SECONDS = 0.002
"""The delay added to a requeue, since the event loop rounds timers to milliseconds and could fire early."""


class Controller:
    """The cache, work queue and workers of one leadership term. It sets `has_synced` after listing."""

    def __init__(self, kube: KubernetesClient, settings: OperatorSettings, has_synced: asyncio.Event) -> None:
        self._kube, self._settings = kube, settings
        self.has_synced = has_synced
        self.queue = WorkQueue()
        needs_admission, namespace = asyncio.Event(), settings.namespace
        cache = self._cache = ClusterCache(settings, self.queue, needs_admission.set)
        self.job_reflector = Reflector(
            kube, JOB_RESOURCE.build_path(namespace), cache.set_job, cache.remove_job
        )
        pod_reflector = Reflector(kube, POD_RESOURCE.build_path(namespace), cache.set_pod, cache.remove_pod)
        self._reflectors = [
            pod_reflector,
            Reflector(
                kube,
                CONFIG_MAP_RESOURCE.build_path(namespace),
                cache.set_result,
                cache.remove_result,
                _RESULT_SELECTOR,
            ),
            Reflector(kube, NODE_RESOURCE.build_path(), cache.set_node, cache.remove_node),
            Reflector(
                kube,
                QUOTA_RESOURCE.build_path(namespace),
                cache.set_quota,
                cache.remove_quota,
                on_list=partial(cache.mark_synced, QUOTA_KIND),
            ),
            *(self._create_planner_reflector(kind) for kind in OBJECT_KINDS if kind is not QUOTA_KIND),
            Reflector(
                kube,
                PRIORITY_CLASS_RESOURCE.build_path(),
                cache.set_priority_class,
                cache.remove_priority_class,
            ),
        ]
        self._admission = AdmissionController(cache, self.queue.add, needs_admission)
        self._poller = ProgressPoller(kube, settings.progress_seconds, self.queue.add)
        self._event_recorder = EventRecorder(kube)
        self._reconciler = Reconciler(
            cache=cache,
            queue=self.queue,
            admission=self._admission,
            job_writer=JobWriter(kube, self.job_reflector),
            child_writer=ChildWriter(kube, settings, pod_reflector),
            poller=self._poller,
            event_recorder=self._event_recorder,
        )
        self._error_counts: dict[str, int] = {}
        self._unreconciled_keys: set[str] = set()
        self._has_reconciled_all = asyncio.Event()

    def count_jobs(self, phase: Phase) -> int:
        """Return the number of jobs in `phase`. A job with no phase counts as Queued."""
        phases = [state.job.status.phase or Phase.QUEUED for state in self._cache.jobs.values()]
        return phases.count(phase)

    async def run(self) -> None:
        """Run until canceled. The caller feeds watch events to `job_reflector`."""
        try:
            async with asyncio.TaskGroup() as tasks:
                await self._list_jobs_and_plans()
                for reflector in self._reflectors:
                    tasks.create_task(reflector.run())
                for reflector in self._reflectors:
                    await reflector.has_synced.wait()
                self._admission.restore_reservations()
                self._unreconciled_keys = set(self._cache.jobs)
                self.has_synced.set()
                node_count = len(self._cache.inventory.nodes)
                logger.info("Synced %d jobs and %d nodes", len(self._cache.jobs), node_count)
                tasks.create_task(self._event_recorder.run())
                tasks.create_task(OrphanCollector(self._kube, self._cache, self._settings.namespace).run())
                for _ in range(_WORKER_COUNT):
                    tasks.create_task(self._run_worker())
                # The admission order is correct only once every pending job has been submitted to it.
                if self._unreconciled_keys:
                    await self._has_reconciled_all.wait()
                await self._admission.run()
        finally:
            self.queue.close()
            await self._poller.close()

    def _create_planner_reflector(self, kind: ObjectKind) -> Reflector:
        """Return an optional reflector for `kind`.

        If `kind` cannot be listed, the constraints that depend on it are left to the scheduler.
        """
        namespace = self._settings.namespace if kind.is_namespaced else None
        return Reflector(
            self._kube,
            Resource(kind.api_version, kind.plural).build_path(namespace),
            partial(self._cache.set_object, kind),
            partial(self._cache.remove_object, kind),
            optional=True,
            on_list=partial(self._cache.mark_synced, kind),
        )

    async def _list_jobs_and_plans(self) -> None:
        """Load all jobs and their Plans into the cache, retrying on errors.

        This precedes the pod list: a status with a pod count must not be newer than the list of its pods.
        """
        config_maps_path = CONFIG_MAP_RESOURCE.build_path(self._settings.namespace)
        plan_selector = {"labelSelector": f"{labels.CONTENT}=plan"}
        while True:
            try:
                await self.job_reflector.relist()
                async for config_map in self._kube.list_items(config_maps_path, plan_selector):
                    self._cache.add_plan(config_map)
                return
            except KubernetesError as error:
                logger.warning("Cannot list TrainingJobs and their Plans: %s", error)
                if error.status == 404:
                    logger.warning("Is the CRD installed? Run: rackline crd | kubectl apply -f -")
                await asyncio.sleep(1)

    async def _run_worker(self) -> None:
        while True:
            async with self.queue.process_next() as key:
                with metrics.RECONCILE_DURATION.time():
                    self.queue.add_after(key, await self._reconcile_key(key))
            self._unreconciled_keys.discard(key)
            if not self._unreconciled_keys:
                self._has_reconciled_all.set()
            # A reconcile that sends no request never yields, which would starve the Lease renewal.
            await asyncio.sleep(0)

    async def _reconcile_key(self, key: str) -> float | None:
        """Reconcile one job, catching its errors, and return the seconds until its next reconcile."""
        try:
            requeue_at = await self._reconciler.reconcile_job(key)
        except Exception as error:
            is_api_error = isinstance(error, KubernetesError)
            # 404 and 409 only mean that the job has been deleted or changed.
            if not (isinstance(error, KubernetesError) and error.status in (404, 409)):
                metrics.RECONCILE_ERRORS.inc()
                logger.warning("Reconcile of %s failed: %s", key, error, exc_info=not is_api_error)
            error_count = self._error_counts.get(key, 0)
            self._error_counts[key] = error_count + 1
            return _ERROR_BACKOFF.get_delay(error_count)
        self._error_counts.pop(key, None)
        return None if requeue_at is None else max(requeue_at - time.time(), 0) + _TIMER_MARGIN_SECONDS
