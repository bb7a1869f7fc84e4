"""Routes for a job's dependent objects. Each requires permission for both the job and those objects."""

from fastapi import APIRouter, Request, Response

from rackline.client.code_archive import MAX_ARCHIVE_BYTES
from rackline.client.models import EventList, JobPlan, PodList, ProgressHistory
from rackline.kube.client import CONFIG_MAP_RESOURCE, EVENT_RESOURCE, POD_RESOURCE
from rackline.lifecycle import names
from rackline.server.backend import ResourceAttributes
from rackline.server.routes.dependencies import JOB_PATH, Caller, Job, read_body

router = APIRouter(prefix=JOB_PATH, tags=["Job resources"])

_ARCHIVE_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}


@router.get("/pods")
async def list_pods(caller: Caller, job: Job) -> PodList:
    await caller.authorize(ResourceAttributes("list", POD_RESOURCE, job.namespace))
    return PodList(items=tuple(await caller.list_pods(job)))


@router.get("/events")
async def list_events(caller: Caller, job: Job) -> EventList:
    await caller.authorize(ResourceAttributes("list", EVENT_RESOURCE, job.namespace))
    return EventList(items=tuple(await caller.operations.list_events(job)))


@router.get("/plan")
async def get_plan(caller: Caller, job: Job) -> JobPlan:
    """Return the Plan of the latest attempt."""
    config_map_name = names.get_plan_config_map_name(job)
    await caller.authorize(ResourceAttributes("get", CONFIG_MAP_RESOURCE, job.namespace, config_map_name))
    return JobPlan(plan=await caller.operations.get_plan(job))


@router.get("/history")
async def get_history(caller: Caller, job: Job) -> ProgressHistory:
    config_map_name = names.get_history_config_map_name(job)
    await caller.authorize(ResourceAttributes("get", CONFIG_MAP_RESOURCE, job.namespace, config_map_name))
    history = await caller.operations.get_history(job)
    return ProgressHistory(samples=history.samples, recoveries=history.recoveries)


@router.post("/code", status_code=204, openapi_extra=_ARCHIVE_BODY)
async def upload_code(caller: Caller, job: Job, request: Request) -> Response:
    """Store the gzipped tar archive of a job that `Client.create` created with `code`."""
    await caller.authorize(ResourceAttributes("create", CONFIG_MAP_RESOURCE, job.namespace))
    await caller.operations.upload_code(job, await read_body(request, MAX_ARCHIVE_BYTES))
    return Response(status_code=204)
