"""The backend for one `rackline run`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from starlette.exceptions import HTTPException

from rackline.client.models import EventSummary, Identity, PodSummary
from rackline.lifecycle.history import History
from rackline.local import LocalRun
from rackline.plan import Plan
from rackline.planner import ObjectKind
from rackline.server.backend import ResourceAttributes
from rackline.server.cluster_state import ClusterState
from rackline.server.job_index import JobIndex
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob

_CREATE_FORBIDDEN_MESSAGE = "A local run cannot create other jobs. Use `rackline run` or `rackline plan`."


class LocalSession:
    """Implements `Session` and `Operations`. The caller owns the run, so only creation is forbidden."""

    def __init__(self, run: LocalRun) -> None:
        self._run = run
        self._index = JobIndex()
        self._index.set_job(run.job.to_object())
        self.identity = Identity(user="Local run", namespace=run.job.namespace, local=True)
        self.operations = self

    async def sync_index(self) -> None:
        """Copy each new version of the run's job to the index, until canceled."""
        indexed_job = None
        while True:
            if self._run.job is not indexed_job:
                indexed_job = self._run.job
                self._index.set_job(indexed_job.to_object())
            await self._run.changed.wait()

    async def authorize(self, attributes: ResourceAttributes) -> None:
        if not await self.is_allowed(attributes):
            raise HTTPException(403, _CREATE_FORBIDDEN_MESSAGE)

    async def is_allowed(self, attributes: ResourceAttributes) -> bool:
        return attributes.verb != "create"

    async def get_job_index(self, namespace: str | None, *, watch: bool = False) -> JobIndex:
        return self._index

    async def get_job(self, namespace: str, name: str) -> Object:
        if f"{namespace}/{name}" != self._run.job.key:
            raise HTTPException(404, f"The local job is {self._run.job.key}, not {namespace}/{name}.")
        return self._run.job.to_object()

    async def list_pods(self, job: TrainingJob) -> list[PodSummary]:
        return sorted(map(PodSummary.from_pod, self._run.list_pods()), key=lambda pod: pod.sort_key)

    async def get_cluster_state(self, *, include_pods: bool) -> ClusterState:
        return ClusterState(self._run.inventory)

    async def follow_job_log(self, job: TrainingJob) -> AsyncGenerator[bytes]:
        completed_pods = set()
        while True:
            for pod in reversed(await self.list_pods(job)):
                if (pod.role, pod.index) == ("worker", 0) and pod.name not in completed_pods:
                    completed_pods.add(pod.name)
                    async for line in self._run.read_log(pod.name, True, None):
                        yield f"{line}\n".encode()
                    break  # The list of pods is stale by now.
            else:
                if self._run.job.status.finished:
                    return
                await self._run.changed.wait()

    async def create(self, job: TrainingJob, namespace: str) -> Object:
        raise HTTPException(403, _CREATE_FORBIDDEN_MESSAGE)

    async def upload_code(self, job: TrainingJob, archive: bytes) -> None:
        raise HTTPException(403, _CREATE_FORBIDDEN_MESSAGE)

    async def get_admitted_pod_spec(self, job: TrainingJob) -> Object | None:
        spec: Object = job.spec.template["spec"]  # A local run has no admission.
        return spec

    async def list_objects(self, kind: ObjectKind, namespace: str | None = None) -> list[Object] | None:
        return []

    async def set_suspended(self, namespace: str, name: str, suspended: bool) -> Object:
        await self.get_job(namespace, name)
        if suspended:
            self._run.suspend()
        else:
            self._run.resume()
        return self._run.job.to_object()

    async def delete(self, namespace: str, name: str) -> None:
        await self.get_job(namespace, name)
        self._run.delete()

    async def list_events(self, job: TrainingJob) -> list[EventSummary]:
        return [EventSummary.from_event(event) for event in self._run.events]

    async def get_plan(self, job: TrainingJob) -> Plan | None:
        return self._run.plan

    async def get_history(self, job: TrainingJob) -> History:
        return self._run.history

    @asynccontextmanager
    async def open_log(
        self, namespace: str, pod: str, container: str, *, follow: bool, tail: int | None
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        try:
            lines = self._run.read_log(pod, follow, tail)
        except KeyError:
            raise HTTPException(404, f"The job has no pod named {pod}.") from None
        yield (f"{line}\n".encode() async for line in lines)


@asynccontextmanager
async def open_local_session(run: LocalRun) -> AsyncIterator[LocalSession]:
    """Yield a session whose job index tracks `run`."""
    session = LocalSession(run)
    sync_task = asyncio.create_task(session.sync_index())
    try:
        yield session
    finally:
        sync_task.cancel()
