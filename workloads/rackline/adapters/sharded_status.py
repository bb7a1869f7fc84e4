"""Describes the routes of a sharded model's process groups, for the log and the job's status."""

from collections.abc import Sequence
from typing import NamedTuple

from rackline.adapters.context import AdapterContext
from rackline.adapters.weight_cache import select_weight_route
from rackline.plan import Plan
from rackline.plan.codec_registry import CODECS, get_lowest_ratio_codec
from rackline.plan.cost import is_native
from rackline.plan.reasons import describe_route, format_bytes


class GroupStatus(NamedTuple):
    """The route in use on one process group, and its memory."""

    framework: str
    is_sharded: bool
    """False for the replicas of HSDP."""
    plan: Plan
    cache_level: int | None
    buffer_bytes: float
    budget_bytes: float | None
    """None until the ranks have measured their headroom."""
    is_memory_limited: bool
    """Whether a faster route needs more than `budget_bytes`."""


def report_model_status(context: AdapterContext, statuses: Sequence[GroupStatus]) -> None:
    """Report the `statuses` of all of a model's groups, with the route of the lowest ratio."""

    def get_sort_key(plan: Plan) -> tuple[bool, float]:
        return is_native(plan.route), CODECS[get_lowest_ratio_codec(plan.route.codecs)].ratio

    plans = [status.plan for status in statuses]
    route = min(plans, key=get_sort_key).route
    model_bytes = max(plan.gradient_bytes or 0 for plan in plans)
    context.report_status(not is_native(route), " ".join(map(_describe_group, statuses)), route, model_bytes)


def _describe_group(status: GroupStatus) -> str:
    plan, verb = status.plan, "shards" if status.is_sharded else "replicates"
    subject = f"{status.framework} {verb} {format_bytes(plan.gradient_bytes or 0)} of weights"
    if is_native(plan.route):
        return f"{subject} with its own collectives, exact."
    sentences = [f"{subject}; the ranks reduce gradients by {describe_route(plan)}."]
    if status.cache_level is not None:
        codec = select_weight_route(plan.route).codecs[0]
        form = "exact" if codec == "none" else f"as {codec} differences"
        sentences.append(f"Weights cross {plan.levels[status.cache_level].name}s once a step, {form}.")
    if status.buffer_bytes:
        sentences.append(f"Buffers take at most {format_bytes(status.buffer_bytes)} on each rank.")
    if status.is_memory_limited and status.budget_bytes is None:
        sentences.append("A faster route waits until the memory headroom is measured.")
    elif status.is_memory_limited:
        budget = format_bytes(status.budget_bytes or 0)
        sentences.append(f"A faster route needs more than a rank's memory budget of {budget}.")
    return " ".join(sentences)
