"""The routes that stream logs. Every log requires the caller's own permission to get pods/log."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.exceptions import HTTPException

from rackline.client.failure_log import open_failure_log
from rackline.client.models import NAME_PATTERN
from rackline.kube.client import POD_RESOURCE, KubernetesError
from rackline.server.backend import ResourceAttributes
from rackline.server.errors import PROBLEM_RESPONSES
from rackline.server.routes.dependencies import JOB_PATH, Caller, Job
from rackline.server.streams import StreamInterruptedError, authorize_stream

router = APIRouter(prefix=JOB_PATH, tags=["Logs"], responses=PROBLEM_RESPONSES)

OptionalName = Annotated[str | None, Query(pattern=NAME_PATTERN, max_length=253)]
Tail = Annotated[int | None, Query(ge=0, le=10**9, description="Only this many lines from the end.")]
Chunks = AsyncIterator[bytes]

# These dependencies open a log before the response starts, so a failure to open it is an error response.


async def _open_pod_log(
    request: Request,
    caller: Caller,
    job: Job,
    pod: OptionalName = None,
    container: OptionalName = None,
    follow: bool = False,
    tail: Tail = None,
) -> AsyncIterator[Chunks]:
    await caller.authorize(ResourceAttributes("list", POD_RESOURCE, job.namespace))
    summary = next((summary for summary in await caller.list_pods(job) if pod in (None, summary.name)), None)
    pod_name = summary.name if summary else pod
    await authorize_stream(
        request, caller, ResourceAttributes("get", POD_RESOURCE, job.namespace, pod_name, "log")
    )
    if summary is None:
        raise HTTPException(404, f"The job has no pod named {pod}." if pod else "The job has no pods.")
    async with caller.operations.open_log(
        job.namespace, summary.name, container or summary.container, follow=follow, tail=tail
    ) as chunks:
        yield chunks


async def _open_failure_log(
    request: Request, caller: Caller, job: Job, tail: Tail = None
) -> AsyncIterator[Chunks]:
    await caller.authorize(ResourceAttributes("list", POD_RESOURCE, job.namespace))
    pod_name = job.status.last_failure.pod if job.status.last_failure else None
    await authorize_stream(
        request, caller, ResourceAttributes("get", POD_RESOURCE, job.namespace, pod_name, "log")
    )
    async with open_failure_log(job, await caller.list_pods(job), caller.operations.open_log, tail) as chunks:
        yield chunks


async def _open_job_log(request: Request, caller: Caller, job: Job) -> AsyncIterator[Chunks]:
    await caller.authorize(ResourceAttributes("list", POD_RESOURCE, job.namespace))
    await authorize_stream(
        request, caller, ResourceAttributes("get", POD_RESOURCE, job.namespace, None, "log")
    )
    async with aclosing(caller.follow_job_log(job)) as chunks:
        yield chunks


@router.get("/logs", response_class=PlainTextResponse)
async def get_logs(chunks: Annotated[Chunks, Depends(_open_pod_log)]) -> Response:
    """Return one container's log. The default is the trainer of the latest attempt's first worker."""
    return _build_log_response(chunks)


@router.get("/logs/last-failure", response_class=PlainTextResponse)
async def get_failure_log(chunks: Annotated[Chunks, Depends(_open_failure_log)]) -> Response:
    """Return the log of the pod that `status.lastFailure.pod` names."""
    return _build_log_response(chunks)


@router.get("/logs/follow", response_class=PlainTextResponse)
async def follow_job_log(chunks: Annotated[Chunks, Depends(_open_job_log)]) -> Response:
    """Stream the first worker's log across restarts, until the job finishes."""
    return _build_log_response(chunks)


def _build_log_response(chunks: Chunks) -> Response:
    async def relay_chunks() -> Chunks:
        try:
            async for chunk in chunks:
                yield chunk
        except KubernetesError as error:
            raise StreamInterruptedError(error.message) from error

    # Without this header, ingress-nginx delays lines until its buffer is full.
    return StreamingResponse(relay_chunks(), media_type="text/plain", headers={"X-Accel-Buffering": "no"})
