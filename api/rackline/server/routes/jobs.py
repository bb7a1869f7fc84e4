"""Routes that list, watch, read and modify TrainingJobs."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

import orjson
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field

from rackline.client.failure_log import redact_failure_log
from rackline.client.models import NAME_PATTERN, JobChange, JobList, NamespaceList, remove_managed_fields
from rackline.kube.client import JOB_RESOURCE, POD_RESOURCE
from rackline.server.backend import ResourceAttributes, Session
from rackline.server.errors import PROBLEM_RESPONSES
from rackline.server.job_index import JobFilter, Subscription
from rackline.server.routes.dependencies import (
    JOB_PATH,
    MANIFEST_BODY,
    Caller,
    Name,
    Namespace,
    read_manifest,
)
from rackline.server.selector import parse_selector
from rackline.server.streams import authorize_stream
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob
from rackline.spec.status import Phase

router = APIRouter(tags=["Jobs"])

_BATCH_INTERVAL_SECONDS = 0.05
_WATCH_RESPONSES: dict[int | str, Object] = PROBLEM_RESPONSES | {
    200: {"model": JobChange, "description": "Server-sent events. The data of each is a JobChange."}
}


class ListOptions(BaseModel):
    phase: list[Phase] = Field(default_factory=list, description="Only these phases. May be repeated.")
    search: str = Field("", max_length=253, description="Only names that contain this.")
    selector: str = Field("", alias="labelSelector", max_length=1024, description="As for `kubectl -l`.")
    limit: int = Field(50, ge=1, le=500)
    continue_token: str = Field("", alias="continue", max_length=512, description="From the previous page.")


NameFilter = Annotated[str | None, Query(pattern=NAME_PATTERN, max_length=253, description="Only this job.")]


async def _subscribe_to_cluster(request: Request, caller: Caller) -> AsyncIterator[Subscription]:
    await authorize_stream(request, caller, ResourceAttributes("watch", JOB_RESOURCE), is_endless=True)
    with (await caller.get_job_index(None, watch=True)).subscribe(None, None) as subscription:
        yield subscription


async def _subscribe_to_namespace(
    request: Request, caller: Caller, namespace: Namespace, name: NameFilter = None
) -> AsyncIterator[Subscription]:
    await authorize_stream(
        request, caller, ResourceAttributes("watch", JOB_RESOURCE, namespace, name), is_endless=True
    )
    with (await caller.get_job_index(namespace, watch=True)).subscribe(namespace, name) as subscription:
        yield subscription


@router.get("/namespaces")
async def list_namespaces(caller: Caller) -> NamespaceList:
    """Return the namespaces that contain jobs."""
    await caller.authorize(ResourceAttributes("list", JOB_RESOURCE))
    return NamespaceList(job_counts=(await caller.get_job_index(None)).count_jobs_by_namespace())


@router.get("/trainingjobs", response_model=JobList)
async def list_all_jobs(caller: Caller, options: Annotated[ListOptions, Query()]) -> Response:
    return await _get_page(caller, None, options)


@router.get("/namespaces/{namespace}/trainingjobs", response_model=JobList)
async def list_jobs(
    caller: Caller, namespace: Namespace, options: Annotated[ListOptions, Query()]
) -> Response:
    return await _get_page(caller, namespace, options)


@router.get("/changes", response_class=EventSourceResponse, responses=_WATCH_RESPONSES)
async def watch_all_jobs(
    subscription: Annotated[Subscription, Depends(_subscribe_to_cluster)],
) -> AsyncIterator[ServerSentEvent]:
    async for event in _generate_events(subscription):
        yield event


@router.get("/namespaces/{namespace}/changes", response_class=EventSourceResponse, responses=_WATCH_RESPONSES)
async def watch_jobs(
    subscription: Annotated[Subscription, Depends(_subscribe_to_namespace)],
) -> AsyncIterator[ServerSentEvent]:
    async for event in _generate_events(subscription):
        yield event


@router.post(
    "/namespaces/{namespace}/trainingjobs",
    response_model=TrainingJob,
    status_code=201,
    openapi_extra=MANIFEST_BODY,
)
async def create_job(caller: Caller, namespace: Namespace, request: Request) -> Response:
    await caller.authorize(ResourceAttributes("create", JOB_RESOURCE, namespace))
    job = await caller.operations.create(await read_manifest(request), namespace)
    return await _build_job_response(caller, job, 201)


@router.get(JOB_PATH, response_model=TrainingJob)
async def get_job(caller: Caller, namespace: Namespace, name: Name) -> Response:
    await caller.authorize(ResourceAttributes("get", JOB_RESOURCE, namespace, name))
    return await _build_job_response(caller, await caller.get_job(namespace, name))


@router.post(f"{JOB_PATH}/suspend", response_model=TrainingJob)
async def suspend_job(caller: Caller, namespace: Namespace, name: Name) -> Response:
    await caller.authorize(ResourceAttributes("patch", JOB_RESOURCE, namespace, name))
    return await _build_job_response(caller, await caller.operations.set_suspended(namespace, name, True))


@router.post(f"{JOB_PATH}/resume", response_model=TrainingJob)
async def resume_job(caller: Caller, namespace: Namespace, name: Name) -> Response:
    await caller.authorize(ResourceAttributes("patch", JOB_RESOURCE, namespace, name))
    return await _build_job_response(caller, await caller.operations.set_suspended(namespace, name, False))


@router.delete(JOB_PATH, status_code=204)
async def delete_job(caller: Caller, namespace: Namespace, name: Name) -> Response:
    await caller.authorize(ResourceAttributes("delete", JOB_RESOURCE, namespace, name))
    await caller.operations.delete(namespace, name)
    return Response(status_code=204)


async def _get_page(caller: Session, namespace: str | None, options: ListOptions) -> Response:
    await caller.authorize(ResourceAttributes("list", JOB_RESOURCE, namespace))
    job_filter = JobFilter(options.phase, options.search, parse_selector(options.selector))
    index = await caller.get_job_index(namespace)
    page = index.get_page(namespace, job_filter, options.limit, options.continue_token)
    return Response(page, media_type="application/json")


async def _generate_events(subscription: Subscription) -> AsyncIterator[ServerSentEvent]:
    yield ServerSentEvent(raw_data='{"type":"CONNECTED"}')
    while True:
        for change in await subscription.receive_changes():
            yield ServerSentEvent(raw_data=change.decode())
        await asyncio.sleep(_BATCH_INTERVAL_SECONDS)


async def _build_job_response(caller: Session, job: Object, status_code: int = 200) -> Response:
    """Serialize `job` as Kubernetes stores it, because a model would drop the fields of a later release."""
    await redact_failure_log(
        job,
        lambda namespace, pod: caller.is_allowed(
            ResourceAttributes("get", POD_RESOURCE, namespace, pod, "log")
        ),
    )
    return Response(orjson.dumps(remove_managed_fields(job)), status_code, media_type="application/json")
