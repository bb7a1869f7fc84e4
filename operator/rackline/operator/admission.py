"""Calls the planner for jobs that need a Plan, and applies its reservations and preemptions."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from rackline.lifecycle import Pod
from rackline.lifecycle.elastic import get_shrunk_job, get_sized_job
from rackline.lifecycle.launch import get_planner_hints, is_repeatedly_rejected
from rackline.operator.cache import ClusterCache, JobState
from rackline.plan import Plan
from rackline.planner import Hints, QueueEntry, Unschedulable, admit_jobs, plan_bound_pods, plan_job
from rackline.spec.job import TrainingJob
from rackline.spec.status import Phase

logger = logging.getLogger(__name__)

_MAX_ADMISSIONS_PER_CYCLE = 16
"""The admission limit, which bounds the time for which a cycle blocks the event loop."""
_MIN_CYCLE_INTERVAL_SECONDS = 0.005
_IDLE_INTERVAL_SECONDS = 0.015


class AdmissionController:
    """Holds the pending jobs, and runs an admission cycle whenever `needs_cycle` is set."""

    def __init__(
        self, cache: ClusterCache, enqueue: Callable[[str], None], needs_cycle: asyncio.Event
    ) -> None:
        self._cache = cache
        self._enqueue = enqueue
        self._needs_cycle = needs_cycle
        self._pending_jobs: dict[str, JobState] = {}
        self._scale_up_requests: dict[str, tuple[str, int]] = {}
        """The UID and generation of each running job's scale-up request, by job key."""
        self._has_new_job = asyncio.Event()

    def restore_reservations(self) -> None:
        """Rebuild the previous leader's reservations from the stored Plans."""
        for state in self._cache.jobs.values():
            status, plan = state.job.status, state.plan
            if not plan or status.finished:
                continue
            if plan.attempt == status.attempt or status.phase == Phase.RESTARTING:
                try:
                    self.reserve_nodes(state, plan)
                except Exception:
                    logger.exception("Cannot reserve the nodes of %s", state.job.key)

    def reserve_nodes(self, state: JobState, plan: Plan) -> None:
        """Reserve the capacity that `plan` uses, replacing the job's previous reservation."""
        priority, _ = self._cache.get_priority(state.job)
        self._cache.inventory.reserve(state.job, plan.without_holder(), priority, state.dry_run.pod_spec)

    def release_job(self, key: str) -> None:
        """Remove the job from the pending jobs, and release its reservation."""
        pending_state = self._pending_jobs.pop(key, None)
        if self._cache.inventory.release(key) or pending_state:
            self._needs_cycle.set()

    def trigger_cycle(self) -> None:
        """Schedule an admission cycle."""
        self._needs_cycle.set()

    def request_plan(self, state: JobState, pods: Sequence[Pod]) -> None:
        """Set `state.scheduling_result`: immediately, or in a later cycle if the job must queue.

        `pods` are those of the current attempt. A complete or delegated gang is planned on its bound nodes.
        """
        job, inventory = state.job, self._cache.inventory
        if job.status.phase == Phase.RUNNING:
            request = (state.uid, job.status.generation)
            if (
                self._scale_up_requests.get(job.key) != request
                or job.metadata.generation != job.status.observed_generation
            ):
                self._scale_up_requests[job.key] = request
                self._needs_cycle.set()
        elif job.status.pod_count or job.is_delegated:
            workers, servers = (
                {pod.index: pod.node or "" for pod in pods if pod.role == role}
                for role in ("worker", "server")
            )
            state.scheduling_result = plan_bound_pods(
                job, inventory.take_snapshot(), workers, servers, _build_hints(state)
            )
        elif job.status.phase == Phase.RESTARTING and state.scheduling_result is None:
            # Plan synchronously, so that no pending job is admitted to the released capacity.
            self.release_job(job.key)
            state.scheduling_result = plan_job(
                get_sized_job(job), inventory.take_snapshot(), _build_hints(state)
            )
        elif self._pending_jobs.get(job.key) is not state or state.scheduling_result is None:
            inventory.release(job.key)
            self._pending_jobs[job.key] = state
            self._has_new_job.set()
            self._needs_cycle.set()
        if isinstance(state.scheduling_result, Plan):
            self.reserve_nodes(state, state.scheduling_result)

    async def run(self) -> None:
        """Run admission cycles until canceled."""
        while True:
            await self._needs_cycle.wait()
            self._needs_cycle.clear()
            self._has_new_job.clear()
            start_cpu_seconds = time.thread_time()
            try:
                admitted_count = self._run_cycle()
            except Exception:
                logger.exception("An admission cycle failed")
                self._needs_cycle.set()
                await asyncio.sleep(1)
            else:
                await self._throttle_cycles(0 if admitted_count else time.thread_time() - start_cpu_seconds)

    async def _throttle_cycles(self, wasted_cpu_seconds: float) -> None:
        """Sleep to limit cycles that admit no job to 20% of the time, or to 50% while new jobs arrive."""
        await asyncio.sleep(_MIN_CYCLE_INTERVAL_SECONDS + wasted_cpu_seconds)
        if wasted_cpu_seconds:
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._has_new_job.wait(), _IDLE_INTERVAL_SECONDS + 3 * wasted_cpu_seconds
                )

    def _run_cycle(self) -> int:
        jobs = self._cache.jobs
        self._pending_jobs = {
            key: state for key, state in self._pending_jobs.items() if jobs.get(key) is state
        }
        entries = [self._build_queue_entry(state) for state in self._pending_jobs.values()]
        scale_up_entries = self._list_scale_up_entries()
        if not (entries or scale_up_entries):
            return 0
        snapshot, now = self._cache.inventory.take_snapshot(), time.time()
        unsaved_seconds = {key: _get_unsaved_seconds(jobs[key], now) for key in snapshot.jobs if key in jobs}
        shrinkable = {
            key: self._build_resize_entry(jobs[key], shrunk_job)
            for key in snapshot.jobs
            if key in jobs and (shrunk_job := get_shrunk_job(jobs[key].job))
        }
        results = admit_jobs(
            entries, snapshot, _MAX_ADMISSIONS_PER_CYCLE, unsaved_seconds, scale_up_entries, shrinkable
        )
        for entry in scale_up_entries:
            if isinstance(plan := results.pop(entry.job.key, None), Plan):
                self._resize_job(jobs[entry.job.key], plan)
        for key, result in results.items():
            state = self._pending_jobs[key]
            if isinstance(result, Unschedulable):
                result = _explain_disabled_preemption(result, state)
                for victim in filter(None, map(jobs.get, result.victims)):
                    victim.preempted_by = key
                    self._enqueue(victim.job.key)
                for victim_key, plan in result.shrunk_plans.items():
                    self._resize_job(jobs[victim_key], plan)
            else:
                self.reserve_nodes(state, result)
                del self._pending_jobs[key]
            if result != state.scheduling_result:
                state.scheduling_result = result
                self._enqueue(key)
        if len(results) < len(entries):
            self._needs_cycle.set()
        return len(entries) - len(self._pending_jobs)

    def _list_scale_up_entries(self) -> list[QueueEntry]:
        """Return an entry for each valid scale-up request, and discard the stale requests."""
        entries = []
        for key, request in list(self._scale_up_requests.items()):
            state = self._cache.jobs.get(key)
            if state and (state.uid, state.job.status.generation) == request and _can_scale_up(state):
                entries.append(self._build_resize_entry(state, get_sized_job(state.job)))
            else:
                del self._scale_up_requests[key]
        return entries

    def _build_resize_entry(self, state: JobState, sized_job: TrainingJob) -> QueueEntry:
        priority, _ = self._cache.get_priority(state.job)
        return QueueEntry(sized_job, priority, may_preempt=False, hints=_build_hints(state))

    def _resize_job(self, state: JobState, plan: Plan) -> None:
        """Reserve `plan` and pass it to the lifecycle. A restart in progress completes first."""
        status = state.job.status
        if status.phase == Phase.RUNNING and state.scheduling_result is None and not state.preempted_by:
            self.reserve_nodes(state, plan)
            state.scheduling_result = plan
            self._enqueue(state.job.key)

    def _build_queue_entry(self, state: JobState) -> QueueEntry:
        """Return the job's queue entry.

        Preemption is enabled only if the API server would accept the job's pods and the scheduler would bind
        them.
        """
        priority, can_preempt = self._cache.get_priority(state.job)
        is_accepted = bool(state.dry_run.pod_spec) and not state.dry_run.rejection_message
        can_preempt = can_preempt and is_accepted and not is_repeatedly_rejected(state.job)
        return QueueEntry(state.job, priority, can_preempt, _build_hints(state))


def _can_scale_up(state: JobState) -> bool:
    job = state.job
    is_training = job.status.phase == Phase.RUNNING and not job.status.finished_workers
    return is_training and job.worker_count < job.spec.workers and state.scheduling_result is None


def _get_unsaved_seconds(state: JobState, now: float) -> float:
    """Return the run time of the current attempt, which bounds the work that a preemption would lose."""
    start_time = state.job.status.attempt_start_time
    return now - start_time.timestamp() if start_time else 0.0


def _build_hints(state: JobState) -> Hints:
    return replace(get_planner_hints(state.job, state.plan), pod_spec=state.dry_run.pod_spec)


def _explain_disabled_preemption(result: Unschedulable, state: JobState) -> Unschedulable:
    if state.dry_run.rejection_message:
        cause = f"while its pod is rejected: {state.dry_run.rejection_message}"
    elif is_repeatedly_rejected(state.job):
        cause = "because its pods were repeatedly rejected; fix the cause, then suspend and resume it"
    else:
        return result
    return replace(result, message=f"{result.message}; it does not preempt {cause}")
