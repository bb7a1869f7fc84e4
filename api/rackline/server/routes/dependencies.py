"""Parameters, dependencies and request body readers that several routes share."""

import asyncio
from typing import Annotated, Any

from fastapi import Depends, Path, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rackline.client.cluster import parse_stored_job
from rackline.client.models import NAME_PATTERN
from rackline.kube.client import JOB_RESOURCE
from rackline.server.backend import Authenticator, ResourceAttributes, Session
from rackline.spec.job import TrainingJob
from rackline.spec.loading import MAX_MANIFEST_BYTES, parse_job

JOB_PATH = "/namespaces/{namespace}/trainingjobs/{name}"
MANIFEST_BODY: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {
            media_type: {"schema": {"$ref": "#/components/schemas/TrainingJob"}}
            for media_type in ("application/json", "application/yaml")
        },
    }
}
"""The OpenAPI body of `read_manifest`. FastAPI's parser accepts no YAML, and runs before authentication."""

_bearer_scheme = HTTPBearer(auto_error=False, description="Any token that the cluster's API server accepts.")


async def _authenticate_caller(
    request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer_scheme)]
) -> Session:
    authenticator: Authenticator = request.app.state.authenticator
    return await authenticator.authenticate(request, bearer.credentials if bearer else None)


Caller = Annotated[Session, Depends(_authenticate_caller)]
Namespace = Annotated[str, Path(pattern=NAME_PATTERN, max_length=63)]
Name = Annotated[str, Path(pattern=NAME_PATTERN, max_length=253)]


async def _get_authorized_job(caller: Caller, namespace: Namespace, name: Name) -> TrainingJob:
    await caller.authorize(ResourceAttributes("get", JOB_RESOURCE, namespace, name))
    return parse_stored_job(await caller.get_job(namespace, name))


Job = Annotated[TrainingJob, Depends(_get_authorized_job)]


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Return the request body. Raise 413 as soon as it exceeds `max_bytes`, or 400 if it is truncated."""
    too_large_error = HTTPException(413, f"The request body exceeds the limit of {max_bytes:,} bytes.")
    if int(request.headers.get("Content-Length", 0)) > max_bytes:
        raise too_large_error
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise too_large_error
    except ClientDisconnect:
        raise HTTPException(400, f"The request body was truncated after {len(body):,} bytes.") from None
    return bytes(body)


async def read_manifest(request: Request) -> TrainingJob:
    """Return the TrainingJob in the YAML or JSON request body, or raise `InputError`."""
    return await asyncio.to_thread(parse_job, await read_body(request, MAX_MANIFEST_BYTES), "manifest")
