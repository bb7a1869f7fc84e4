"""Polls the workers of running jobs, sends them directives, and stores each job's history."""

import asyncio
import functools
import itertools
import logging
import math
import random
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rackline.kube.client import CONFIG_MAP_RESOURCE, KubernetesClient, KubernetesError, ignore_status_codes
from rackline.kube.launcher_client import GangConnection, LauncherClient
from rackline.lifecycle import JobSnapshot, Pod, ProgressReport, names
from rackline.lifecycle.diagnosis import get_network_wait
from rackline.lifecycle.history import History, build_history_config_map, read_history
from rackline.lifecycle.in_place import build_directive, list_surviving_pods
from rackline.lifecycle.progress import sort_workers_by_rank
from rackline.lifecycle.stall import is_stall_suspected
from rackline.lifecycle.untrusted import MAX_PROGRESS_BYTES, read_progress
from rackline.operator import metrics
from rackline.operator.cache import JobState
from rackline.plan import Progress, Sample, Traffic
from rackline.plan.progress import Measurements, get_progress_port
from rackline.spec.job import TrainingJob
from rackline.spec.status import Phase, Status

logger = logging.getLogger(__name__)

_MAX_REQUESTS_PER_JOB = 16
_SAMPLED_WORKERS_PER_SECOND = 100
"""The poll rate across all jobs. Rounds after the first poll a job's first worker and a rotating sample."""
_STATUS_WRITES_PER_SECOND = 20
_STATUS_WRITES_PER_HISTORY_WRITE = 3


@dataclass(eq=False)
class _PolledAttempt:
    """The polling state of one running attempt."""

    state: JobState
    job: TrainingJob
    token: str
    connection: GangConnection
    started_under_previous_leader: bool
    """Whether the attempt started under a previous leader, which has counted its traffic so far."""
    workers: list[Pod] = field(default_factory=list)
    level_names: tuple[str, ...] = ()
    task: asyncio.Task[None] | None = None
    unsaved_response: bytes = b""
    """The first worker's latest response, stored unparsed to reduce memory use."""


class ProgressPoller:
    """Polls each running job every `interval_seconds`, and then calls `enqueue` with its key."""

    def __init__(
        self, kube: KubernetesClient, interval_seconds: float, enqueue: Callable[[str], None]
    ) -> None:
        self._kube = kube
        self._interval_seconds = interval_seconds
        self._enqueue = enqueue
        self._attempts: dict[str, _PolledAttempt] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._client = LauncherClient()

    @property
    def write_interval_seconds(self) -> float:
        """The minimum time between two writes of one job's progress, which bounds the total write rate."""
        return max(self._interval_seconds, len(self._attempts) / _STATUS_WRITES_PER_SECOND)

    async def close(self) -> None:
        """Cancel all polling and close the connections."""
        for task in self._tasks:
            task.cancel()
        for attempt in self._attempts.values():
            attempt.connection.close()
        await self._client.close()

    def sync_job(self, state: JobState, snapshot: JobSnapshot) -> None:
        """Start, update or stop the polling of a job to match its stored status in `snapshot`."""
        job, attempt = snapshot.job, self._attempts.get(snapshot.job.key)
        if attempt and (attempt.state is not state or attempt.job.status.attempt != job.status.attempt):
            self.stop_polling(job.key)
            attempt = None
        if attempt and job.status.finished:  # The response to the final status write was lost.
            self.finish_attempt(snapshot, job.status)
        is_polled = job.status.phase == Phase.RUNNING or job.status.can_restart_in_place
        if not is_polled or job.status.finished or not job.has_launcher:
            return
        plan = snapshot.plan
        if attempt is None:
            attempt = self._attempts[job.key] = _PolledAttempt(
                state,
                job,
                plan.token if plan and plan.attempt == job.status.attempt else names.get_attempt_token(job),
                GangConnection(self._client),
                started_under_previous_leader=not state.status_write_time,
            )
            attempt.task = self._create_task(self._poll_attempt(attempt))
        if job.status.generation != attempt.job.status.generation:
            # The next generation's samples will replace the unsaved ones.
            self._create_task(self._save_history(job, _parse_samples(attempt.unsaved_response)))
        attempt.job = job
        attempt.workers = [pod for pod in sort_workers_by_rank(snapshot) if pod.has_started]
        attempt.level_names = tuple(level.name for level in plan.levels) if plan else ()
        for name in state.progress_reports.keys() - {pod.name for pod in attempt.workers}:
            del state.progress_reports[name]
        _update_connection(attempt, snapshot)

    def stop_polling(self, key: str) -> _PolledAttempt | None:
        """Stop polling the job `key`, and return its polling state if it had one."""
        attempt = self._attempts.pop(key, None)
        if attempt and attempt.task:
            attempt.task.cancel()
            attempt.connection.close()
        return attempt

    def finish_attempt(self, snapshot: JobSnapshot, status: Status) -> None:
        """Stop polling, and record the traffic and history in the workers' termination messages."""
        attempt, workers = self.stop_polling(snapshot.job.key), sort_workers_by_rank(snapshot)
        final_reports = [pod.container_exit.progress if pod.container_exit else None for pod in workers]
        polled_samples: Sequence[Sample] = ()
        if attempt:
            polled_samples = _parse_samples(attempt.unsaved_response)
            for pod, final_progress in zip(workers, final_reports, strict=True):
                if final_progress:
                    last_report = snapshot.progress_reports.get(pod.name, ProgressReport())
                    _record_traffic(attempt, last_report.progress, final_progress)
        final_samples = final_reports[0].history if final_reports and final_reports[0] else ()
        job = snapshot.job.model_copy(update={"status": status})
        self._create_task(self._save_history(job, polled_samples, final_samples))

    def _create_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _poll_attempt(self, attempt: _PolledAttempt) -> None:
        offset, save_time, delay_seconds = 0, -math.inf, random.uniform(0, self._interval_seconds)
        while True:
            is_notified = await attempt.connection.wait_for_notification(delay_seconds)
            other_workers = list(filter(_has_running_launcher, attempt.workers[1:]))
            sample_size = max(
                1, int(_SAMPLED_WORKERS_PER_SECOND * self._interval_seconds / len(self._attempts))
            )
            is_steady = attempt.job.status.phase == Phase.RUNNING and not is_notified
            can_sample = (
                is_steady and attempt.state.progress_reports and not _is_attempt_stall_suspected(attempt)
            )
            if can_sample and sample_size < len(other_workers):
                offset = (offset + sample_size) % len(other_workers)
                other_workers = list(
                    itertools.islice(itertools.cycle(other_workers), offset, offset + sample_size)
                )
            pods = iter([*filter(_has_running_launcher, attempt.workers[:1]), *other_workers])
            concurrency = min(len(other_workers) + 1, _MAX_REQUESTS_PER_JOB)
            old_progress = _get_first_worker_progress(attempt)
            await asyncio.gather(*(self._poll_workers(attempt, pods) for _ in range(concurrency)))
            if (progress := _get_first_worker_progress(attempt)) and _has_progressed(old_progress, progress):
                _record_step_timing(progress, attempt.state.progress_reports.values())
            self._enqueue(attempt.job.key)
            save_interval = _STATUS_WRITES_PER_HISTORY_WRITE * self.write_interval_seconds
            if attempt.unsaved_response and time.monotonic() - save_time >= save_interval:
                # In a task, so that a notification never waits for the API server.
                self._create_task(self._save_history(attempt.job, _parse_samples(attempt.unsaved_response)))
                save_time, attempt.unsaved_response = time.monotonic(), b""
            delay_seconds = self._interval_seconds

    async def _poll_workers(self, attempt: _PolledAttempt, pods: Iterator[Pod]) -> None:
        for pod in pods:
            port = get_progress_port(attempt.job.spec.port)
            body = await self._client.fetch_progress((pod.ip, port), MAX_PROGRESS_BYTES) if pod.ip else b""
            progress, reports = read_progress(body, with_history=False), attempt.state.progress_reports
            last_report = reports.get(pod.name, ProgressReport())
            # A different token means that the IP address now belongs to another job's pod.
            if progress is None or progress.token != attempt.token:
                reports[pod.name] = last_report.mark_unreachable(time.time())
                continue
            reports[pod.name] = ProgressReport(progress)
            _record_traffic(attempt, last_report.progress, progress)
            if pod in attempt.workers[:1] and _has_progressed(last_report.progress, progress):
                attempt.unsaved_response = body
                _record_measurements(attempt, progress.measurements or Measurements())

    async def _save_history(self, job: TrainingJob, *sample_batches: Sequence[Sample]) -> None:
        if not any(sample_batches) and not job.status.recovery:
            return
        path = CONFIG_MAP_RESOURCE.build_path(job.namespace, names.get_history_config_map_name(job))
        stored_history = None
        try:
            with ignore_status_codes(404):
                stored_history = read_history(await self._kube.get(path))
            history = functools.reduce(History.merge_samples, sample_batches, stored_history or History())
            history = history.merge_recovery(job.status.recovery)
            config_map = build_history_config_map(job, history)
            if stored_history is None:
                await self._kube.create(CONFIG_MAP_RESOURCE.build_path(job.namespace), config_map)
            elif history != stored_history:
                await self._kube.patch(path, {"data": config_map["data"]})
        except KubernetesError as error:
            logger.warning("Cannot save the history of %s: %s", job.key, error)


def _has_running_launcher(pod: Pod) -> bool:
    return not pod.container_exit or pod.container_exit.is_launcher_running


def _update_connection(attempt: _PolledAttempt, snapshot: JobSnapshot) -> None:
    port, plan = get_progress_port(attempt.job.spec.port), snapshot.plan
    addresses = {pod.name: (pod.ip, port) for pod in attempt.workers if pod.ip and _has_running_launcher(pod)}
    recipients = {
        pod.name: addresses[pod.name] for pod in list_surviving_pods(snapshot) if pod.name in addresses
    }
    first_worker = addresses.get(plan.workers[0].pod) if plan and plan.can_restart_in_place else None
    attempt.connection.update_targets(first_worker, build_directive(snapshot), recipients)


def _parse_samples(body: bytes) -> Sequence[Sample]:
    return progress.history if (progress := read_progress(body)) else ()


def _is_attempt_stall_suspected(attempt: _PolledAttempt) -> bool:
    timeout = attempt.state.job.spec.stall_timeout_seconds
    reports = attempt.state.progress_reports.values()
    return any(report.progress and is_stall_suspected(report.progress, timeout) for report in reports)


def _has_progressed(old_progress: Progress | None, progress: Progress) -> bool:
    return old_progress is None or (old_progress.step, old_progress.loss) != (progress.step, progress.loss)


def _get_first_worker_progress(attempt: _PolledAttempt) -> Progress | None:
    report = attempt.state.progress_reports.get(attempt.workers[0].name) if attempt.workers else None
    return report.progress if report else None


def _record_step_timing(progress: Progress, reports: Iterable[ProgressReport]) -> None:
    """Record metrics for the step time in the first worker's `progress` and the network wait in `reports`."""
    if progress.step_seconds is not None:
        metrics.STEP_DURATION.observe(progress.step_seconds)
    ranks = [(rank, None) for report in reports if report.progress for rank in report.progress.ranks]
    if (network_wait := get_network_wait(progress, ranks)) is not None:
        metrics.NETWORK_WAIT_RATIO.observe(network_wait)


def _record_measurements(attempt: _PolledAttempt, measurements: Measurements) -> None:
    for level in measurements.bandwidths.keys() & attempt.level_names:
        metrics.MEASURED_BANDWIDTH.labels(level).observe(measurements.bandwidths[level] / 8)
    if measurements.bits_per_value is not None:
        metrics.VALUE_SIZE.observe(measurements.bits_per_value / 8)
    if measurements.relative_error is not None:
        metrics.COMPRESSION_ERROR_RATIO.observe(measurements.relative_error)


def _record_traffic(attempt: _PolledAttempt, old_progress: Progress | None, progress: Progress) -> None:
    if old_progress is None and attempt.started_under_previous_leader:
        return
    old_totals = {traffic.level: traffic for traffic in old_progress.traffic} if old_progress else {}
    for total in progress.traffic:
        if total.level in attempt.level_names:
            old_total = old_totals.get(total.level, Traffic(total.level, 0, 0))
            metrics.RAW_BYTES.labels(total.level).inc(max(total.raw_bytes - old_total.raw_bytes, 0))
            metrics.SENT_BYTES.labels(total.level).inc(max(total.sent_bytes - old_total.sent_bytes, 0))
