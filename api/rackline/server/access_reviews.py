"""Authentication and authorization through TokenReviews and SubjectAccessReviews."""

import orjson
from async_lru import alru_cache
from starlette.exceptions import HTTPException

from rackline.client.cluster import SELF_ACCESS_REVIEW_RESOURCE
from rackline.kube.client import KubernetesClient, KubernetesError, Resource
from rackline.server.backend import ResourceAttributes
from rackline.spec.base import Object

REVIEW_TTL_SECONDS = 5.0
"""The cache lifetime of a review, which bounds how long a revoked permission remains effective."""

_TOKEN_REVIEW_RESOURCE = Resource("authentication.k8s.io/v1", "tokenreviews")
_ACCESS_REVIEW_RESOURCE = Resource("authorization.k8s.io/v1", "subjectaccessreviews")


class AccessReviewer:
    """Cached reviews. A subject is a user's name, UID, groups and extras as JSON, so that it is hashable."""

    def __init__(self, kube: KubernetesClient) -> None:
        self._kube = kube
        self.get_subject = alru_cache(maxsize=1024, ttl=REVIEW_TTL_SECONDS)(self._review_token)
        self.is_allowed = alru_cache(maxsize=8192, ttl=REVIEW_TTL_SECONDS)(self._review_access)

    async def aclose(self) -> None:
        """Cancel pending reviews."""
        await self.get_subject.cache_close()
        await self.is_allowed.cache_close()

    async def _review_token(self, token: str) -> bytes | None:
        status = await self._create_review(_TOKEN_REVIEW_RESOURCE, {"token": token})
        if not status.get("authenticated"):
            return None
        user = dict(status["user"])
        return orjson.dumps({"user": user.pop("username"), **user})

    async def _review_access(self, subject: bytes | None, attributes: ResourceAttributes) -> bool:
        """Return whether `subject` has the permission. None means the server's own credentials."""
        group, _, version = attributes.resource.api_version.rpartition("/")
        resource = {"group": group, "version": version, "resource": attributes.resource.plural}
        spec = {"resourceAttributes": attributes._asdict() | resource}
        if subject:
            status = await self._create_review(_ACCESS_REVIEW_RESOURCE, spec | orjson.loads(subject))
        else:
            status = await self._create_review(SELF_ACCESS_REVIEW_RESOURCE, spec)
        return bool(status["allowed"])

    async def _create_review(self, resource: Resource, spec: Object) -> Object:
        try:
            status: Object = (await self._kube.create(resource.build_path(), {"spec": spec}))["status"]
        except KubernetesError as error:  # Even a 401 or 403 concerns this server, not its caller.
            raise HTTPException(503, f"Cannot check access with Kubernetes: {error.message}") from error
        return status
