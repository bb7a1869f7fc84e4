"""Follows the first worker's log across restarts and dropped connections."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import datetime

from rackline.client.cluster import ClusterJobs, parse_stored_job
from rackline.client.models import PodSummary
from rackline.kube.client import KubernetesError
from rackline.spec import labels
from rackline.spec.job import TrainingJob
from rackline.spec.status import Phase, Status

_POLL_INTERVAL_SECONDS = 1.0
_IDLE_TIMEOUT_SECONDS = 30.0
"""The idle time after which a stream is reopened, because the stream of a lost node never ends."""
_MAX_CONSECUTIVE_ERRORS = 300
_MAX_FINAL_READS = 3
"""The retry limit for a finished job, whose container may never have started."""
_WORKER_SELECTOR = f"{labels.ROLE}=worker"


@dataclass
class LogCursor:
    """A position in a timestamped log. `sinceTime` has a resolution of 1 s, so a reopened log overlaps."""

    since: datetime | None = None
    """The latest whole second that has been read."""
    _timestamps: set[bytes] = field(default_factory=set)
    """The timestamps of the lines read in that second."""
    _overlap: frozenset[bytes] = frozenset()

    def mark_reopened(self) -> None:
        """Mark the lines read since `since` as duplicates, which the reopened log repeats."""
        self._overlap = frozenset(self._timestamps)

    def consume_line(self, line: bytes) -> bytes:
        """Return `line` without its timestamp, or empty bytes if it is a duplicate."""
        timestamp, _, text = line.partition(b" ")
        try:
            second = datetime.fromisoformat(timestamp.decode()).replace(microsecond=0)
        except ValueError:  # The kubelet writes its own errors into the stream without a timestamp.
            return b""
        if timestamp in self._overlap:
            return b""
        if self.since is None or second > self.since:
            self.since, self._timestamps = second, set()
        self._timestamps.add(timestamp)
        return text


async def follow_job_log(
    cluster: ClusterJobs, job: TrainingJob, on_status: Callable[[TrainingJob], None] = lambda job: None
) -> AsyncGenerator[bytes]:
    """Yield the first worker's log of every attempt, each line once, until `job` finishes.

    `on_status` receives the job each time it is polled. Raises `KubernetesError` if the job is deleted,
    access is denied, or the API server stays unavailable for `_MAX_CONSECUTIVE_ERRORS` polls.
    """
    cursors: defaultdict[str, LogCursor] = defaultdict(LogCursor)
    completed_pods: set[PodSummary] = set()
    error_count = final_read_count = 0
    while True:
        try:
            current = parse_stored_job(await cluster.get(job.namespace, job.name))
            pods = await _list_first_workers(cluster, job, current.status)
        except KubernetesError as error:
            error_count += 1
            if 400 <= error.status < 500 or error_count >= _MAX_CONSECUTIVE_ERRORS:
                raise
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            continue
        error_count = 0
        if current.metadata.uid != job.metadata.uid:
            raise KubernetesError(404, "NotFound", f"The job {job.name} was deleted and created again.")
        on_status(current)
        should_retry = False
        # Pending pods are read too: the kubelet can report a container's exit before the pod's phase.
        for pod in reversed(pods):
            if pod in completed_pods or not pod.node:
                continue
            is_replaced = pod.attempt < current.status.attempt or pod is not pods[0]
            try:
                async with aclosing(
                    _read_new_lines(cluster, job.namespace, pod, cursors[pod.name])
                ) as chunks:
                    async for chunk in chunks:
                        yield chunk
            except (KubernetesError, TimeoutError) as error:
                if isinstance(error, KubernetesError) and error.status in (401, 403):
                    raise
                if not is_replaced:  # A replaced pod's node may be lost, so it is not retried.
                    should_retry = True
                    continue
            if is_replaced or pod.phase in ("Succeeded", "Failed"):
                completed_pods.add(pod)
        if current.status.finished:
            final_read_count += 1
            if not should_retry or final_read_count == _MAX_FINAL_READS:
                return
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


async def _list_first_workers(cluster: ClusterJobs, job: TrainingJob, status: Status) -> list[PodSummary]:
    """Return the pods that have run rank 0, the latest first."""
    pods = await cluster.list_pods(job, f"{_WORKER_SELECTOR},{labels.INDEX}=0")
    if (
        status.in_place_restarts
        and status.phase in (Phase.RUNNING, Phase.SUCCEEDED)
        and not _list_active_pods(pods)
    ):
        # The job has shrunk after losing worker 0, so the lowest remaining index has rank 0.
        return _list_active_pods(await cluster.list_pods(job, _WORKER_SELECTOR))[:1] + pods
    return pods


def _list_active_pods(pods: list[PodSummary]) -> list[PodSummary]:
    return [pod for pod in pods if pod.phase in ("Pending", "Running", "Succeeded")]


async def _read_new_lines(
    cluster: ClusterJobs, namespace: str, pod: PodSummary, cursor: LogCursor
) -> AsyncGenerator[bytes]:
    cursor.mark_reopened()
    partial_line = b""
    async with cluster.open_timestamped_log(namespace, pod, cursor.since) as chunks:
        while chunk := await asyncio.wait_for(anext(chunks, b""), _IDLE_TIMEOUT_SECONDS):
            *lines, partial_line = (partial_line + chunk).split(b"\n")
            if text := b"".join(cursor.consume_line(line + b"\n") for line in lines):
                yield text
    if text := cursor.consume_line(partial_line):
        yield text + b"\n"
