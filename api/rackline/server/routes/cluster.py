"""Routes for the caller's identity and the cluster's nodes."""

from fastapi import APIRouter

from rackline.client.models import Identity, NodeSummary, Topology
from rackline.kube.client import NODE_RESOURCE, POD_RESOURCE
from rackline.planner.amounts import Amounts
from rackline.server.backend import ResourceAttributes, Session
from rackline.server.cluster_state import ClusterState
from rackline.server.routes.dependencies import Caller

router = APIRouter(tags=["Cluster"])

USAGE_UNKNOWN_WARNING = "Pods' usage is not counted: that requires permission to list pods in all namespaces."


@router.get("/identity")
async def get_identity(caller: Caller) -> Identity:
    return caller.identity


@router.get("/topology")
async def get_topology(caller: Caller) -> Topology:
    state, includes_pods = await get_visible_cluster_state(caller)
    nodes = tuple(
        NodeSummary(
            name=node.name,
            domains=node.domains,
            bandwidths=node.bandwidths,
            allocatable=_convert_to_cores(node.allocatable),
            free=_convert_to_cores(node.free) if includes_pods else None,
            usable=node.usable,
            jobs=node.jobs,
            other_pods=state.list_largest_other_pods(node.name),
            other_pod_count=state.count_other_pods(node.name),
            warnings=node.warnings,
        )
        for node in state.inventory.describe_nodes()
    )
    return Topology(nodes=nodes, warnings=() if includes_pods else (USAGE_UNKNOWN_WARNING,))


async def get_visible_cluster_state(caller: Session) -> tuple[ClusterState, bool]:
    """Return the cluster as `caller` may see it, and whether that includes pods.

    Free capacity, and therefore any plan, reveals other tenants' pods. A caller who may not list them sees
    empty nodes.
    """
    await caller.authorize(ResourceAttributes("list", NODE_RESOURCE))
    include_pods = await caller.is_allowed(ResourceAttributes("list", POD_RESOURCE))
    return await caller.get_cluster_state(include_pods=include_pods), include_pods


def _convert_to_cores(amounts: Amounts) -> dict[str, float]:
    return {resource: amount / 1000 if resource == "cpu" else amount for resource, amount in amounts.items()}
