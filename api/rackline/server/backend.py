"""The interfaces between the routes and a backend (a cluster, or one local run)."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from fastapi import Request

from rackline.client.models import EventSummary, Identity, PodSummary
from rackline.client.preview import PreviewSource
from rackline.kube.client import Resource
from rackline.lifecycle.history import History
from rackline.plan import Plan
from rackline.server.cluster_state import ClusterState
from rackline.server.job_index import JobIndex
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob


class ResourceAttributes(NamedTuple):
    """The permission that kubectl would need for the same request. `namespace=None` is cluster-wide."""

    verb: str
    resource: Resource
    namespace: str | None = None
    name: str | None = None
    subresource: str | None = None


class Operations(PreviewSource, Protocol):
    """Uncached requests. `ClusterJobs` documents them, and sends them with the caller's credentials."""

    async def create(self, job: TrainingJob, namespace: str) -> Object: ...

    async def upload_code(self, job: TrainingJob, archive: bytes) -> None: ...

    async def set_suspended(self, namespace: str, name: str, suspended: bool) -> Object: ...

    async def delete(self, namespace: str, name: str) -> None: ...

    async def list_events(self, job: TrainingJob) -> list[EventSummary]: ...

    async def get_plan(self, job: TrainingJob) -> Plan | None: ...

    async def get_history(self, job: TrainingJob) -> History: ...

    def open_log(
        self, namespace: str, pod: str, container: str, *, follow: bool, tail: int | None
    ) -> AbstractAsyncContextManager[AsyncIterator[bytes]]: ...


class Session(Protocol):
    """A backend bound to one authenticated caller. Reads are unchecked: routes call `authorize` first."""

    @property
    def identity(self) -> Identity: ...

    @property
    def operations(self) -> Operations: ...

    async def authorize(self, attributes: ResourceAttributes) -> None:
        """Raise 403 if the caller lacks the permission, or 401 if its token has been revoked."""

    async def is_allowed(self, attributes: ResourceAttributes) -> bool:
        """Return whether the caller has the permission."""

    async def get_job_index(self, namespace: str | None, *, watch: bool = False) -> JobIndex:
        """Return an index that covers `namespace`. With `watch`, the index receives later changes."""

    async def get_job(self, namespace: str, name: str) -> Object:
        """Return the stored job, or raise 404."""

    async def list_pods(self, job: TrainingJob) -> list[PodSummary]:
        """Return the job's pods, ordered by `PodSummary.sort_key`."""

    async def get_cluster_state(self, *, include_pods: bool) -> ClusterState:
        """Return the nodes. Without `include_pods`, they appear empty."""

    def follow_job_log(self, job: TrainingJob) -> AsyncGenerator[bytes]:
        """Yield the first worker's log across restarts, until the job finishes."""


class Authenticator(Protocol):
    """Maps a request to its caller's session."""

    async def authenticate(self, request: Request, token: str | None) -> Session:
        """Return the caller's session, or raise 401."""

    async def check_ready(self) -> None:
        """Raise 503 until requests can be served."""
