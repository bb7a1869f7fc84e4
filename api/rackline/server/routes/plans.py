"""The route that previews a job's placement."""

from fastapi import APIRouter, Request

from rackline.client.cluster import check_namespace
from rackline.client.models import PlanPreview
from rackline.client.preview import preview_placement
from rackline.kube.client import JOB_RESOURCE
from rackline.planner import Unschedulable
from rackline.server.backend import ResourceAttributes
from rackline.server.routes.cluster import USAGE_UNKNOWN_WARNING, get_visible_cluster_state
from rackline.server.routes.dependencies import MANIFEST_BODY, Caller, Namespace, read_manifest

router = APIRouter(tags=["Cluster"])


@router.post("/namespaces/{namespace}/plans", openapi_extra=MANIFEST_BODY)
async def preview_plan(caller: Caller, namespace: Namespace, request: Request) -> PlanPreview:
    """Return the placement that a job would get now, ignoring the queue and quotas. Nothing is created."""
    await caller.authorize(ResourceAttributes("create", JOB_RESOURCE, namespace))
    state, includes_pods = await get_visible_cluster_state(caller)
    job = await read_manifest(request)
    check_namespace(job, namespace)
    name = job.name or f"{job.metadata.generate_name}xxxxx"
    metadata = job.metadata.model_copy(update={"namespace": namespace, "name": name})
    job = job.model_copy(update={"metadata": metadata})
    result, warnings = await preview_placement(job, state.inventory, caller.operations)
    if not includes_pods:
        warnings = (USAGE_UNKNOWN_WARNING, *warnings)
    if isinstance(result, Unschedulable):
        return PlanPreview(plan=None, message=result.message, warnings=warnings)
    return PlanPreview(plan=result, warnings=warnings)
