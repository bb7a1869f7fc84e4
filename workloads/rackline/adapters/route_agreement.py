"""Makes the ranks of a group start on the same route, without a collective."""

import zlib
from collections.abc import Callable

from rackline.plan import Plan, Route
from rackline.sync.context import get_runtime_store


def agree_on_route(plan: Plan, ranks: list[int], select: Callable[..., Plan], *arguments: float) -> Plan:
    """Return `select(plan, *arguments)`, with the route that the first of `ranks` to call this selected.

    Routes of nearly equal cost could otherwise be ordered differently on another machine.
    """
    selected = select(plan, *arguments)
    digest = zlib.crc32(repr((ranks, plan.route, plan.alternatives)).encode())
    agreed = get_runtime_store("route").compare_set(f"{arguments}/{digest}", "", selected.route.to_json())
    return selected.with_route(Route.from_json(agreed))
