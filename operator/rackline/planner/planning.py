"""Plans a job against a snapshot, returning a Plan or the reason that the job is unschedulable."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from rackline.plan import Member, Plan
from rackline.plan.cost import estimate_sync_seconds
from rackline.plan.route_candidates import NoFeasibleRouteError
from rackline.plan.routes import get_route_penalty
from rackline.planner.context import SchedulingContext
from rackline.planner.explanation import add_explanation
from rackline.planner.fabrics import plan_fabric
from rackline.planner.offloads import plan_aggregators, plan_engines
from rackline.planner.outcomes import Hints, UnpinnedPlan, Unschedulable, pluralize
from rackline.planner.packing import Allocation, expand_in_rank_order
from rackline.planner.pods import JobPods
from rackline.planner.search import place_workers
from rackline.planner.selectors import NODE_NAME
from rackline.planner.servers import plan_optional_servers, plan_required_servers
from rackline.planner.sizing import SizePredicate, find_largest_size, with_worker_count
from rackline.planner.snapshot import Snapshot
from rackline.spec import TrainingJob, labels
from rackline.spec.validation import validate_against_schema

NO_HINTS = Hints()
MIN_OPTIONAL_SERVER_SPEEDUP = 1.1
"""The minimum predicted speedup for adding servers to a job that did not request them."""

_NO_GAIN_REASON = "the job is predicted to be as fast without it"
_PLANNER_AND_LABEL_BY_OFFLOAD = {
    "switch": (plan_aggregators, labels.AGGREGATOR_MEMORY),
    "nic": (plan_engines, labels.NIC_OFFLOAD_CORES),
}
_MALFORMED_TEMPLATE_ERRORS = (AttributeError, KeyError, TypeError, ValueError)


def plan_job(job: TrainingJob, snapshot: Snapshot, hints: Hints = NO_HINTS) -> Plan | Unschedulable:
    """Return the best Plan for the largest size of `job` that fits on `snapshot`.

    The job's own pods and reservation count as free.
    """
    context = create_context(job, snapshot.without_jobs([job.key]), hints)
    if isinstance(context, Unschedulable):
        return context
    return plan_largest_size(with_worker_count(context, job.min_worker_count), job.spec.workers)


def plan_largest_size(
    context: SchedulingContext, max_count: int, is_allowed: SizePredicate = lambda _: True
) -> Plan | Unschedulable:
    """Plan the largest allowed size, from that of `context` up to `max_count` workers."""
    if (worker_count := find_largest_size(context, max_count, is_allowed)) > context.worker_count:
        result = plan_in_context(with_worker_count(context, worker_count))
        if isinstance(result, Plan):
            return result
    return plan_in_context(context)


def plan_in_context(context: SchedulingContext) -> Plan | Unschedulable:
    """Return the best Plan for `context`, whose snapshot must not contain the job, or `Unschedulable`."""
    try:
        if context.hints.avoid:
            result = _plan_gang(replace(context, excluded_nodes=context.hints.avoid))
            if isinstance(result, Plan):
                return result
        return _plan_gang(context)
    except NoFeasibleRouteError as error:
        return Unschedulable(str(error), permanent=True)


def plan_bound_pods(
    job: TrainingJob,
    snapshot: Snapshot,
    workers: Mapping[int, str],
    servers: Mapping[int, str] | None = None,
    hints: Hints = NO_HINTS,
) -> Plan | Unschedulable:
    """Plan for pods that another scheduler placed. `workers` and `servers` map pod indices to node names."""
    leaves, servers = snapshot.topology.leaves, servers or {}
    node_names = {*workers.values(), *servers.values()}
    if unknown_nodes := node_names - leaves.keys():
        return Unschedulable(f"waiting to see node {min(unknown_nodes)}")
    job = job.with_worker_range(len(workers), len(workers))
    context = create_context(job, snapshot.without_jobs([job.key]), hints)
    if isinstance(context, Unschedulable):
        return context
    scopes = {leaves[name].get_ancestor(context.scope_level) for name in node_names}
    if len(scopes) > 1:
        return Unschedulable(f"needs one {context.within}, but its pods were bound in {len(scopes)}")

    def sort_indices(nodes: Mapping[int, str]) -> list[int]:
        return sorted(nodes, key=lambda index: (leaves[nodes[index]].order, index))

    def assign_indices(members: tuple[Member, ...], nodes: Mapping[int, str]) -> tuple[Member, ...]:
        return tuple(
            replace(member, index=index) for member, index in zip(members, sort_indices(nodes), strict=True)
        )

    worker_leaves = [leaves[workers[index]] for index in sort_indices(workers)]
    plan = context.build_plan(worker_leaves, [leaves[servers[index]] for index in sort_indices(servers)])
    notes = []
    if job.spec.sync.offload in _PLANNER_AND_LABEL_BY_OFFLOAD:
        notes.append(f"No {job.spec.sync.offload} offload: the pods were placed by another scheduler.")
    if _may_use_fabric(context):
        fabric_result = plan_fabric(context, worker_leaves, can_move=False)
        if isinstance(fabric_result, Plan):
            plan = fabric_result
        else:
            notes.append(f"No fabric: {fabric_result}.")
    plan = replace(
        plan, workers=assign_indices(plan.workers, workers), servers=assign_indices(plan.servers, servers)
    )
    try:
        return add_explanation(context, context.add_route(plan), notes, is_bound=True)
    except NoFeasibleRouteError as error:
        return Unschedulable(str(error), permanent=True)


def create_context(job: TrainingJob, snapshot: Snapshot, hints: Hints) -> SchedulingContext | Unschedulable:
    """Return the context for `job`, or a permanent failure if the job is invalid.

    The API server stores any pod template, so a malformed one is first detected here.
    """
    if job.validation_error:
        return Unschedulable(job.validation_error, permanent=True)
    context = SchedulingContext(JobPods(job, snapshot.objects, hints.pod_spec), snapshot, hints)
    try:
        hash((context.workers.requirements, context.pods.cpu_share, context.find_bypass_network(())))
    except _MALFORMED_TEMPLATE_ERRORS as error:
        violations = validate_against_schema(job.spec.template, "V1PodTemplateSpec", "spec.template")
        path, problem = next(violations, ("spec.template", f"invalid value: {error}"))
        return Unschedulable(f"{path}: {problem}", permanent=True)
    return context


def _plan_gang(context: SchedulingContext) -> Plan | Unschedulable:
    if not context.workers.can_fit():
        return Unschedulable(context.describe_shortage())
    if not context.job.spec.sync.requires_servers:
        plan, notes = _select_plan(context)
    elif server_plan := plan_required_servers(context):
        plan, notes = server_plan, []
    else:
        workers, servers = (
            pluralize(context.worker_count, "worker"),
            pluralize(context.servers.pod_count, "server"),
        )
        return Unschedulable(f"needs {workers} and {servers}; the workers fit, but not both")
    if unmodeled := _list_unpinned_reasons(context, plan):
        notes.append(
            f"kube-scheduler chooses the nodes, perhaps other ones, because of {' and '.join(unmodeled)}."
        )
        plan = UnpinnedPlan(**vars(plan))
    return add_explanation(context, plan, notes)


def _list_unpinned_reasons(context: SchedulingContext, plan: Plan) -> list[str]:
    """Return the constraints that require kube-scheduler to select the nodes of `plan`."""
    roles = [(context.workers.constraints, plan.workers)]
    if plan.servers and context.job.spec.sync.requires_servers:
        roles.append((context.servers.constraints, plan.servers))
    reasons = list(dict.fromkeys([*constraints.unmodeled for constraints, _ in roles]))
    if not all(constraints.is_pinnable(context.get_allocation(members)) for constraints, members in roles):
        return reasons or ["a topology spread constraint with minDomains"]
    # kube-scheduler still checks the unmodeled constraints of pinned pods, but it does not enforce these.
    needs_pinning = context.within or NODE_NAME in context.workers.constraints.colocation_keys
    return [] if needs_pinning else reasons


def _select_plan(context: SchedulingContext) -> tuple[Plan, list[str]]:
    """Return the best plan of a job that fits and requires no servers, with notes on the rejected options."""
    sync = context.job.spec.sync
    workers = place_workers(context, context.workers)
    assert workers
    notes: list[str] = []
    # Ties are broken by list order: a fabric, the switched network, then plans with more pods.
    plans = [
        *_list_fabric_plans(context, workers, notes),
        context.add_route(context.build_plan(expand_in_rank_order(workers))),
    ]
    offload_plans = list(_list_offload_plans(context, workers, notes))
    if offload_plans and sync.offload != "auto":
        return offload_plans[0], []
    if sync.strategy == "auto" and (server_plan := plan_optional_servers(context, workers)):
        plans.append(server_plan)
    plans += offload_plans
    best = min(plans, key=_compute_cost) if len(plans) > 1 else plans[0]
    notes += [f"No {plan.offload} offload: {_NO_GAIN_REASON}." for plan in offload_plans if plan is not best]
    return best, notes


def _compute_cost(plan: Plan) -> float:
    server_penalty = MIN_OPTIONAL_SERVER_SPEEDUP if plan.servers else 1
    return round(estimate_sync_seconds(plan) * get_route_penalty(plan.route) * server_penalty, 9)


def _may_use_fabric(context: SchedulingContext) -> bool:
    return (
        labels.FABRIC in context.topology.feature_labels
        and context.worker_count > 1
        and context.route_request.strategy in ("auto", "hierarchical")
    )


def _list_fabric_plans(context: SchedulingContext, workers: Allocation, notes: list[str]) -> Iterator[Plan]:
    if _may_use_fabric(context) and len(workers) > 1:
        result = plan_fabric(context, list(workers), can_move=True)
        if isinstance(result, Plan):
            yield context.add_route(result)
        else:
            notes.append(f"No fabric: {result}.")


def _list_offload_plans(context: SchedulingContext, workers: Allocation, notes: list[str]) -> Iterator[Plan]:
    """Yield a plan for each requested or available offload, or add to `notes` why it is infeasible."""
    sync = context.job.spec.sync
    if sync.fidelity == "exact" or sync.strategy not in ("auto", "hierarchical"):
        return
    for name, (plan_offload, label) in _PLANNER_AND_LABEL_BY_OFFLOAD.items():
        is_automatic = sync.offload == "auto" and label in context.topology.feature_labels
        if is_automatic and (network := context.find_bypass_network(workers)):
            notes.append(f"No {name} offload: it would use the pod network instead of {network}.")
        elif is_automatic or sync.offload == name:
            result = context.no_helpers_reason or _add_offload_route(context, name, plan_offload(context))
            if isinstance(result, Plan):
                yield result
            else:
                notes.append(f"No {name} offload: {result}.")


def _add_offload_route(context: SchedulingContext, name: str, placement: Plan | str) -> Plan | str:
    if isinstance(placement, str):
        return placement
    try:
        plan = context.add_route(placement, context.job.spec.sync.offload)
    except NoFeasibleRouteError as error:
        return str(error)
    return plan if plan.offload == name else _NO_GAIN_REASON
