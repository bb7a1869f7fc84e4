"""The backend for a Kubernetes cluster."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

import orjson
from fastapi import Request
from starlette.exceptions import HTTPException

from rackline.client import follow
from rackline.client.cluster import ClusterJobs
from rackline.client.models import Identity, PodSummary
from rackline.kube.client import KubernetesClient, Resource
from rackline.planner import TopologySettings
from rackline.server.access_reviews import AccessReviewer
from rackline.server.backend import ResourceAttributes
from rackline.server.caches import CAPACITY_CACHE, JOB_CACHE, NODE_CACHE, POD_CACHE, CacheManager
from rackline.server.cluster_state import ClusterState
from rackline.server.job_index import JobIndex
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob

_SELF_SUBJECT_REVIEW_RESOURCE = Resource("authentication.k8s.io/v1", "selfsubjectreviews")


@dataclass(frozen=True)
class ClusterSession:
    """The `Session` of one cluster user."""

    identity: Identity
    operations: ClusterJobs
    reviewer: AccessReviewer
    caches: CacheManager
    token: str | None = None
    """The caller's bearer token, or None if the server runs with the caller's own kubeconfig."""

    async def is_allowed(self, attributes: ResourceAttributes) -> bool:
        subject = await _authenticate_token(self.reviewer, self.token) if self.token else None
        return await self.reviewer.is_allowed(subject, attributes)

    async def authorize(self, attributes: ResourceAttributes) -> None:
        if not await self.is_allowed(attributes):
            resource = "/".join(filter(None, [attributes.resource.plural, attributes.subresource]))
            scope = (
                f"in the namespace {attributes.namespace}" if attributes.namespace else "across the cluster"
            )
            raise HTTPException(403, f"{self.identity.user} may not {attributes.verb} {resource} {scope}.")

    async def get_job_index(self, namespace: str | None, *, watch: bool = False) -> JobIndex:
        if not watch:
            return await self.caches.get_or_list_store(JOB_CACHE, namespace, self.operations.kube)
        if index := await self.caches.get_store(JOB_CACHE, namespace):
            return index
        raise HTTPException(404, f"This server does not watch {namespace or 'all namespaces'}.")

    async def get_job(self, namespace: str, name: str) -> Object:
        index = await self.caches.get_store(JOB_CACHE, namespace)
        if index and (job := index.get_job(namespace, name)):
            return job
        # A newly created job may not have reached the cache yet.
        return await self.operations.get(namespace, name)

    async def list_pods(self, job: TrainingJob) -> list[PodSummary]:
        index = await self.caches.get_store(POD_CACHE, job.namespace)
        return index.list_pods(job) if index else await self.operations.list_pods(job)

    async def get_cluster_state(self, *, include_pods: bool) -> ClusterState:
        spec = CAPACITY_CACHE if include_pods else NODE_CACHE
        return await self.caches.get_or_list_store(spec, None, self.operations.kube)

    def follow_job_log(self, job: TrainingJob) -> AsyncGenerator[bytes]:
        return follow.follow_job_log(self.operations, job)


async def _authenticate_token(reviewer: AccessReviewer, token: str) -> bytes:
    if re.fullmatch("[!-~]+", token) and (subject := await reviewer.get_subject(token)):
        return subject
    raise HTTPException(401, "Kubernetes does not accept this token. It may have expired.")


@dataclass(frozen=True)
class TokenAuthenticator:
    """The `Authenticator` of `rackline serve`: it accepts Kubernetes bearer tokens."""

    kube: KubernetesClient
    reviewer: AccessReviewer
    caches: CacheManager
    namespace: str | None

    async def authenticate(self, request: Request, token: str | None) -> ClusterSession:
        if not token:
            raise HTTPException(401, "Send a Kubernetes token in the header Authorization: Bearer TOKEN.")
        user = orjson.loads(await _authenticate_token(self.reviewer, token))["user"]
        account = re.match("system:serviceaccount:([^:]+):", user)
        identity = Identity(user=user, namespace=self.namespace or (account[1] if account else None))
        operations = ClusterJobs(self.kube.with_bearer_token(token))
        return ClusterSession(identity, operations, self.reviewer, self.caches, token)

    async def check_ready(self) -> None:
        if await self.caches.get_store(JOB_CACHE, self.namespace) is None:
            raise HTTPException(503, "This server may not list and watch trainingjobs.")

    async def create_server_session(self, namespace: str) -> ClusterSession:
        """Return a session that uses the server's own credentials and starts in `namespace`."""
        review = await self.kube.create(_SELF_SUBJECT_REVIEW_RESOURCE.build_path(), {})
        identity = Identity(user=review["status"]["userInfo"]["username"], namespace=namespace)
        return ClusterSession(identity, ClusterJobs(self.kube), self.reviewer, self.caches)


@asynccontextmanager
async def open_cluster_backend(
    kube: KubernetesClient, settings: TopologySettings, namespace: str | None = None
) -> AsyncIterator[TokenAuthenticator]:
    """Yield the backend's authenticator, and stop its caches on exit."""
    async with (
        aclosing(AccessReviewer(kube)) as reviewer,
        aclosing(CacheManager(kube, reviewer, settings, namespace)) as caches,
    ):
        yield TokenAuthenticator(kube, reviewer, caches, namespace)
