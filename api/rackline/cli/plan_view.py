"""Renders a Plan in the terminal: its placement as a tree, the candidate routes, and the reasons."""

from itertools import groupby
from typing import NamedTuple

import typer
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from rackline.cli.job_view import sanitize_text
from rackline.plan import Level, Plan
from rackline.plan.cost import ASSUMED_GRADIENT_BYTES
from rackline.plan.reasons import describe_route, format_bandwidth, format_bytes, format_seconds
from rackline.plan.routes import list_candidate_routes
from rackline.planner import Inventory
from rackline.planner.outcomes import pluralize

MAX_NODES_DRAWN = 64
"""The node count above which the placement tree shows only racks."""
MAX_BRANCHES = 64
MAX_WARNINGS = 5


class _Pod(NamedTuple):
    domains: tuple[str, ...]
    role: str
    role_index: int


def render_plan(plan: Plan) -> RenderableType:
    """Return `plan` as a Rich renderable."""
    reasons = Table.grid(padding=(0, 1))
    for reason in plan.reasons:
        reasons.add_row(" -", _create_text(reason))
    parts = [_render_placement(plan), *_render_routes(plan), Text("\nWhy", "bold"), reasons]
    if plan.env:
        parts += [
            Text("\nEnvironment", "bold"),
            *(_create_text(f" {name}={value}") for name, value in plan.env.items()),
        ]
    return Group(*parts)


def report_warnings(inventory: Inventory) -> None:
    """Print the first warnings about node labels to standard error."""
    warnings = [warning for node in inventory.nodes.values() for warning in node.warnings]
    for warning in warnings[:MAX_WARNINGS]:
        typer.echo(f"warning: {sanitize_text(warning)}", err=True)
    if len(warnings) > MAX_WARNINGS:
        typer.echo(f"warning: and {len(warnings) - MAX_WARNINGS} more", err=True)


def _render_placement(plan: Plan) -> Tree:
    title = f"{plan.job or 'The job'}: {pluralize(len(plan.workers), 'worker')}"
    if plan.has_gradient_route:
        title += f", {describe_route(plan)}"
    tree = Tree(_create_text(title, "bold"), guide_style="dim")
    roles = {"worker": plan.workers, "server": plan.servers, "aggregator": plan.aggregators}
    pods = [
        _Pod(member.domains, role, index)
        for role, members in roles.items()
        for index, member in enumerate(members)
    ]
    is_large = len({member.node for member in plan.members}) > MAX_NODES_DRAWN
    leaf_depth = 1 if is_large and len(plan.levels) > 1 else 0
    if plan.levels:
        _add_branches(tree, plan, pods, len(plan.levels) - 1, leaf_depth)
    return tree


def _add_branches(tree: Tree, plan: Plan, pods: list[_Pod], depth: int, leaf_depth: int) -> None:
    level = plan.levels[depth]
    domains: dict[str, list[_Pod]] = {}
    for pod in pods:
        domains.setdefault(pod.domains[depth], []).append(pod)
    for name, domain_pods in list(domains.items())[:MAX_BRANCHES]:
        label = _create_text(f"{level.name} {name}" if depth else name)
        if link := _describe_link(level, name, depth):
            label.append(f"  {link}", "cyan")
        if depth == leaf_depth:
            tree.add(label.append(f"  {_describe_pods(plan, domain_pods)}", "green"))
        else:
            _add_branches(tree.add(label), plan, domain_pods, depth - 1, leaf_depth)
    if len(domains) > MAX_BRANCHES:
        tree.add(Text(f"and {len(domains) - MAX_BRANCHES} more", "dim"))


def _describe_link(level: Level, domain: str, depth: int) -> str:
    parts = [] if level.codec == "none" else [level.codec]
    if bandwidth := level.bandwidths.get(domain):
        parts.insert(0, f"{'uplink' if depth else 'NIC'} {format_bandwidth(bandwidth)}")
    return ", ".join(parts)


def _describe_pods(plan: Plan, pods: list[_Pod]) -> str:
    parts = []
    for role, group in groupby(pods, key=lambda pod: pod.role):
        indices = [pod.role_index for pod in group]
        noun, process_count = ("rank", plan.processes_per_worker) if role == "worker" else (role, 1)
        first, last = indices[0] * process_count, (indices[-1] + 1) * process_count - 1
        parts.append(f"{noun} {first}" if first == last else f"{noun}s {first}-{last}")
        if role == "worker" and plan.engine_cores:
            parts.append(f"engine on {pluralize(plan.engine_cores, 'core')}")
    return ", ".join(parts)


def _render_routes(plan: Plan) -> list[RenderableType]:
    """Return the table of candidate routes.

    It is omitted if there is no route, or if no bandwidth is known, since the predictions would then assume
    infinite bandwidth.
    """
    if not plan.has_gradient_route or not any(level.bandwidths for level in plan.levels):
        return []
    table = Table.grid(padding=(0, 1))
    table.add_column()
    table.add_column(justify="right")
    for route, seconds in list_candidate_routes(plan):
        is_selected = route == plan.route
        text = Text(f" {describe_route(plan.with_route(route))}")
        table.add_row(
            " *" if is_selected else "", format_seconds(seconds), text, style="bold" if is_selected else None
        )
    size = format_bytes(plan.gradient_bytes or ASSUMED_GRADIENT_BYTES)
    assumed = "" if plan.gradient_bytes else " (assumed; set sync.gradientSize)"
    return [Text(f"\nPredicted time to average {size}{assumed}", "bold"), table]


def _create_text(text: str, style: str = "") -> Text:
    """Return `text` as a literal Text, so that it is not interpreted as markup or terminal escapes."""
    return Text(sanitize_text(text), style)
