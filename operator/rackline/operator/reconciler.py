"""Executes the lifecycle's decisions against the API server, a bounded amount in each reconcile."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

from rackline.kube.rejections import RejectedError
from rackline.lifecycle import JobSnapshot, Pod, PodSlot, Rejection, children, kueue, names
from rackline.lifecycle.executor import RejectionError, reconcile_job
from rackline.lifecycle.phases import build_invalid_job_status
from rackline.lifecycle.pod import STOP_DEADLINE_SECONDS
from rackline.lifecycle.snapshot import Clock
from rackline.operator import metrics
from rackline.operator.admission import AdmissionController
from rackline.operator.cache import ClusterCache, JobState
from rackline.operator.events import EventRecorder
from rackline.operator.job_writer import JobWriter
from rackline.operator.poller import ProgressPoller
from rackline.operator.result import compute_spec_digest
from rackline.operator.work_queue import WorkQueue
from rackline.operator.writer import ChildWriter
from rackline.plan import Plan
from rackline.planner import Unschedulable
from rackline.spec.job import TrainingJob
from rackline.spec.status import Phase, Status

logger = logging.getLogger(__name__)

_RATE_LIMITED_STATUS_FIELDS = frozendict(message="", progress=None, recovery=None)
_TIME_SLICE_SECONDS = 2.0
_CONTENDED_TIME_SLICE_SECONDS = 0.25
"""The time slice while the work queue has a backlog."""


@dataclass(frozen=True, kw_only=True)
class Reconciler:
    """The components that all reconciles share."""

    cache: ClusterCache
    queue: WorkQueue
    admission: AdmissionController
    job_writer: JobWriter
    child_writer: ChildWriter
    poller: ProgressPoller
    event_recorder: EventRecorder

    async def reconcile_job(self, key: str) -> float | None:
        """Reconcile the job `key`, and return the time at which to requeue it, if any."""
        if key in self.cache.invalid_jobs:
            metadata, message = self.cache.invalid_jobs[key]
            await self.job_writer.replace_status(metadata, build_invalid_job_status(message, time.time()))
            self.cache.invalid_jobs.pop(key, None)
        if not (state := self.cache.jobs.get(key)):
            self.poller.stop_polling(key)
            self.admission.release_job(key)
            return await self._release_kueue_pods(key, job=None)
        if restored_status := self.cache.get_restored_status(state.job):
            await self.job_writer.replace_status(state.job.metadata.to_object(), restored_status)
        executor = _ClusterExecutor(self, state)
        result = await reconcile_job(executor)
        await self._delete_stale_plans(state, result.snapshot)
        is_being_deleted = result.decision.should_delete_job or state.job.metadata.deletion_timestamp
        if state.job.status.finished and not is_being_deleted:
            await self._store_result(state)
        requeue_times = [result.requeue_at, *executor.requeue_times]
        requeue_times.append(await self._release_kueue_pods(key, state.job))
        if result.decision.should_request_plan and isinstance(state.scheduling_result, Unschedulable):
            requeue_times.append(state.dry_run.expiry_time)
        return min(filter(None, requeue_times), default=None)

    async def _delete_stale_plans(self, state: JobState, snapshot: JobSnapshot) -> None:
        """Delete the earlier Plans, except those that surviving pods still mount."""
        if state.stale_plan_revisions:
            for revision in state.stale_plan_revisions - {pod.generation for pod in snapshot.current_pods}:
                await self.child_writer.delete_plan(state.job, revision)
                state.stale_plan_revisions -= {revision}

    async def _release_kueue_pods(self, key: str, job: TrainingJob | None) -> float | None:
        """Release the Kueue Workloads that `job` no longer uses, and replace the pods on lost nodes.

        Returns a requeue time if pods remain.
        """
        pods, clock = self.cache.get_pods_by_job_key(key), Clock(time.time())
        released_pods = kueue.select_pods_to_release(job, pods)
        lost_pods = kueue.select_lost_pods(pods, self.cache.node_loss_times, clock)
        deadline = clock.now + _CONTENDED_TIME_SLICE_SECONDS
        for selected_pods, patch, subresource in (
            (released_pods, kueue.RELEASE_PATCH, ""),
            (lost_pods, kueue.LOST_POD_STATUS_PATCH, "status"),
        ):
            if selected_pods and not await self.child_writer.patch_pods(
                key, selected_pods, dict(patch), lambda: time.time() > deadline, subresource
            ):
                return deadline
        return clock.next_deadline

    async def _store_result(self, state: JobState) -> None:
        """Store the result, also after a spec edit, so that the edited job is restored as finished."""
        if (digest := compute_spec_digest(state.job.spec)) == state.result_digest:
            return
        try:
            await self.child_writer.store_result(state.job)
        except RejectedError as error:  # Such as by a quota on ConfigMaps. The next leader retries.
            logger.warning("Cannot store the result of %s: %s", state.job.key, error)
        state.result_digest = digest


class _ClusterExecutor:
    """The lifecycle's `Executor` for one reconcile of one job."""

    def __init__(self, reconciler: Reconciler, state: JobState) -> None:
        self._reconciler = reconciler
        self._cache, self._admission = reconciler.cache, reconciler.admission
        self._child_writer, self._poller = reconciler.child_writer, reconciler.poller
        self._state = state
        self._start_time = time.monotonic()
        self._initial_generation = state.job.metadata.generation
        self.requeue_times: list[float] = []
        """The times at which to resume the work that this reconcile deferred."""

    def get_snapshot(self) -> JobSnapshot:
        state = self._state
        # Only Kueue needs the label, and looking it up may rebuild the topology.
        within = state.job.spec.placement.within if state.job.delegate == "kueue" else None
        return JobSnapshot(
            job=state.job,
            now=time.time(),
            pods=self._cache.get_pods(state),
            plan=state.plan,
            scheduling_result=state.scheduling_result,
            progress_reports=state.progress_reports,
            node_loss_times=self._cache.node_loss_times,
            quota_statuses=self._cache.quota_statuses.get(state.job.namespace, {}),
            preempted_by=state.preempted_by,
            is_dry_run_gated=state.dry_run.is_gated_by_kueue,
            within_label=within and self._cache.inventory.get_level_label(within),
        )

    async def request_plan(self, snapshot: JobSnapshot) -> None:
        # Admission may add what the template lacks, such as default requests or a GPU toleration.
        if snapshot.now >= self._state.dry_run.expiry_time:
            # A rejection must not stop a running job that only requests a scale-up.
            with suppress(RejectionError) if snapshot.job.status.phase == Phase.RUNNING else nullcontext():
                await self._refresh_dry_run(snapshot)
        if self._state.dry_run.is_gated_by_kueue and not snapshot.job.is_delegated:
            return  # The lifecycle now delegates the job, so it must neither queue nor preempt.
        if not isinstance(self._state.scheduling_result, Plan) and not self._is_job_deleted():
            self._admission.request_plan(self._state, snapshot.current_pods)

    async def store_plan(self, snapshot: JobSnapshot, plan: Plan) -> bool:
        state = self._state
        with _raise_lifecycle_rejections():
            stored_plan = await self._child_writer.store_plan(snapshot.job, plan)
        if state.plan:
            state.stale_plan_revisions |= {names.get_plan_revision(state.plan)}
        state.plan, state.scheduling_result = stored_plan, None
        if stored_plan is not plan:
            self._admission.reserve_nodes(state, stored_plan)
        return stored_plan is plan

    async def create_pods(self, snapshot: JobSnapshot, slots: Sequence[PodSlot], plan: Plan | None) -> bool:
        job, state = snapshot.job, self._state
        # Interrupt a large batch after its first pod, so that the status reports the launch immediately.
        is_first_slice = not snapshot.current_pods and job.status.phase != Phase.RESTARTING

        def should_stop() -> bool:
            return is_first_slice or state.preempted_by is not None or self._should_yield()

        with _raise_lifecycle_rejections():
            if state.shared_children_digest != (
                digest := f"{job.spec.compute_gang_digest()}/{job.spec.workers}"
            ):
                await self._child_writer.ensure_shared_children(job)
                state.shared_children_digest = digest
            is_complete = await self._child_writer.create_pods(job, slots, plan, should_stop)
        state.scheduling_result = None
        return is_complete

    async def store_status(self, snapshot: JobSnapshot, status: Status) -> None:
        job, old_status, state = snapshot.job, snapshot.job.status, self._state
        self._poller.sync_job(state, snapshot)
        if status == old_status:
            return
        next_write_time = state.status_write_time + self._poller.write_interval_seconds
        if snapshot.now < next_write_time and _is_rate_limited_change(old_status, status):
            self.requeue_times.append(next_write_time)
            return
        await self._reconciler.job_writer.replace_status(job.metadata.to_object(), status)
        state.status_write_time = time.time()
        metrics.record_status_change(job, status, state.status_write_time)
        if children.should_emit_event(old_status, status):
            logger.info("%s is %s: %r", job.key, status.phase, status.message)
            self._reconciler.event_recorder.record_event(job, status)
        if status.phase == Phase.RUNNING != old_status.phase and job.spec.min_workers:
            self._admission.trigger_cycle()  # A queued job may be waiting for this one to shrink.
        if status.attempt != old_status.attempt or status.finished:
            self._poller.finish_attempt(snapshot, status)

    def release_reservation(self) -> None:
        self._admission.release_job(self._state.job.key)
        self._state.scheduling_result = self._state.preempted_by = None

    async def delete_pods(self, snapshot: JobSnapshot, pods: Sequence[Pod]) -> None:
        if not await self._child_writer.delete_pods(snapshot.job, pods, self._should_yield):
            self.requeue_times.append(snapshot.now)

    async def stop_pods(self, snapshot: JobSnapshot, pods: Sequence[Pod]) -> None:
        patch = {"spec": {"activeDeadlineSeconds": STOP_DEADLINE_SECONDS}}
        if not await self._child_writer.patch_pods(snapshot.job.key, pods, patch, self._should_yield):
            self.requeue_times.append(snapshot.now)

    async def delete_job(self, snapshot: JobSnapshot) -> None:
        await self._reconciler.job_writer.delete_job(snapshot.job)

    async def _refresh_dry_run(self, snapshot: JobSnapshot) -> None:
        dry_run = self._state.dry_run  # An edit during the request replaces it, which discards the response.
        with _raise_lifecycle_rejections():
            try:
                pod_spec, rejection_message = await self._child_writer.dry_run_pod(snapshot.job), ""
            except RejectedError as error:
                if error.permanent:
                    raise
                pod_spec, rejection_message = None, error.message
        if dry_run.record_response(pod_spec, rejection_message, snapshot.now):
            self._admission.trigger_cycle()

    def _is_job_deleted(self) -> bool:
        return self._cache.jobs.get(self._state.job.key) is not self._state

    def _should_yield(self) -> bool:
        """Return whether to interrupt a batch: the job was edited or deleted, or its time slice expired."""
        # The generation also increases when a foreground deletion starts.
        if self._state.job.metadata.generation != self._initial_generation or self._is_job_deleted():
            return True
        time_slice = (
            _CONTENDED_TIME_SLICE_SECONDS if self._reconciler.queue.has_backlog else _TIME_SLICE_SECONDS
        )
        return time.monotonic() - self._start_time > time_slice


@contextmanager
def _raise_lifecycle_rejections() -> Iterator[None]:
    try:
        yield
    except RejectedError as error:
        raise RejectionError(Rejection(error.message, error.permanent)) from error


def _is_rate_limited_change(old_status: Status, new_status: Status) -> bool:
    mask = _RATE_LIMITED_STATUS_FIELDS
    return new_status.model_copy(update=mask) == old_status.model_copy(update=mask)
