"""BCube and torus fabrics, as node labels describe them."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice, product
from typing import Literal

from rackline.plan import Fabric, Plan
from rackline.planner.context import SchedulingContext
from rackline.planner.topology import Domain
from rackline.spec import TrainingJob, labels

MAX_GRID_CANDIDATES = 2000
SECONDARY_NETWORKS_ANNOTATION = "k8s.v1.cni.cncf.io/networks"

type _FabricKind = Literal["bcube", "torus"]
type _Coordinate = tuple[int, ...]
type _Grid = tuple[Sequence[int], ...]
"""The digits that are used in each dimension."""
_FABRIC_KINDS: tuple[_FabricKind, ...] = ("bcube", "torus")


@dataclass(frozen=True)
class _FabricLayout:
    kind: _FabricKind
    interfaces: tuple[str, ...]
    hosts: dict[_Coordinate, Domain]

    @property
    def digits(self) -> list[list[int]]:
        """The digits that occur in each dimension."""
        return [sorted(set(column)) for column in zip(*self.hosts, strict=True)]


def plan_fabric(context: SchedulingContext, preferred: Sequence[Domain], can_move: bool) -> Plan | str:
    """Return a plan with one worker on each host of a complete grid, or the reason why there is none.

    The grid is on the nodes in `preferred` or, if `can_move`, on any nodes with capacity.
    """
    leaves_by_fabric: dict[str, list[Domain]] = {}
    for leaf in context.topology.root.get_descendants(0):
        if name := context.snapshot.nodes[leaf.name].node.labels.get(labels.FABRIC):
            leaves_by_fabric.setdefault(name, []).append(leaf)
    results = {name: _parse_layout(context, name, leaves) for name, leaves in leaves_by_fabric.items()}
    layouts = {name: layout for name, layout in results.items() if isinstance(layout, _FabricLayout)}

    if layouts and not _can_access_interfaces(context.job):
        return "the pods cannot see its interfaces without hostNetwork or a secondary network"
    leaf_sets = [set(preferred)]
    if can_move:
        leaf_sets.append({leaf for leaf, count in context.workers.capacity.slots.items() if count})
    for usable, (name, layout) in product(leaf_sets, layouts.items()):
        for grid in islice(_enumerate_grids(layout, context.worker_count), MAX_GRID_CANDIDATES):
            if not all(layout.hosts.get(coordinate) in usable for coordinate in product(*grid)):
                continue
            allocation = {layout.hosts[coordinate]: 1 for coordinate in product(*grid)}
            is_in_scope = len({leaf.get_ancestor(context.scope_level) for leaf in allocation}) == 1
            if is_in_scope and (not can_move or context.workers.is_valid(allocation)):
                return _build_plan(context, name, layout, grid)
    errors = [result for result in results.values() if isinstance(result, str)]
    return errors[0] if errors else f"no whole grid of {context.worker_count} hosts fits one worker on each"


def _can_access_interfaces(job: TrainingJob) -> bool:
    annotations = (job.spec.template.get("metadata") or {}).get("annotations") or {}
    return bool(job.spec.template["spec"].get("hostNetwork")) or SECONDARY_NETWORKS_ANNOTATION in annotations


def _parse_layout(context: SchedulingContext, name: str, leaves: list[Domain]) -> _FabricLayout | str:
    """Return the fabric's hosts by coordinate, or a description of the error in their labels."""
    kind = next((kind for kind in _FABRIC_KINDS if name.partition(".")[0] == kind), None)
    if not kind:
        return f"{labels.FABRIC}={name} on node {leaves[0].name} is neither bcube nor torus"
    labels_by_leaf = {leaf: context.snapshot.nodes[leaf.name].node.labels for leaf in leaves}
    [(interfaces, _)] = Counter(
        node_labels.get(labels.FABRIC_INTERFACES, "") for node_labels in labels_by_leaf.values()
    ).most_common(1)
    dimension_count = interfaces.count("_") + 1
    hosts: dict[_Coordinate, Domain] = {}
    for leaf, node_labels in labels_by_leaf.items():
        if not interfaces or node_labels.get(labels.FABRIC_INTERFACES) != interfaces:
            return f"node {leaf.name} needs the same {labels.FABRIC_INTERFACES} as the rest, like eth1_eth2"
        text = node_labels.get(labels.FABRIC_COORDINATE, "")
        if not re.fullmatch(r"\.".join([r"[0-9]{1,4}"] * dimension_count), text):
            example = ".".join("0" * dimension_count)
            return f"node {leaf.name} needs a {labels.FABRIC_COORDINATE} like {example}"
        if (other := hosts.setdefault(tuple(map(int, text.split("."))), leaf)) is not leaf:
            return f"nodes {other.name} and {leaf.name} have the same coordinate, {text}"
    layout = _FabricLayout(kind, tuple(interfaces.split("_")), hosts)
    if kind == "torus":
        coordinates = product(*(range(digits[-1] + 1) for digits in layout.digits))
        for coordinate in islice(coordinates, len(hosts) + 1):
            if coordinate not in hosts:
                return f"no node has the coordinate {'.'.join(map(str, coordinate))}, so a ring is broken"
    return layout


def _enumerate_grids(layout: _FabricLayout, host_count: int) -> Iterator[_Grid]:
    """Yield grids of `host_count` hosts, those with the most dimensions first. A torus uses whole rings."""
    all_digits = layout.digits
    widths = [
        [
            width
            for width in range(1, len(digits) + 1)
            if host_count % width == 0 and (layout.kind == "bcube" or width in (1, len(digits)))
        ]
        for digits in all_digits
    ]
    shapes = [
        shape
        for shape in islice(product(*widths), MAX_GRID_CANDIDATES * 50)
        if math.prod(shape) == host_count
    ]
    for shape in sorted(shapes, key=lambda shape: (shape.count(1), max(shape))):
        choices = (
            islice(combinations(digits, width), MAX_GRID_CANDIDATES)
            for digits, width in zip(all_digits, shape, strict=True)
        )
        yield from product(*choices)


def _build_plan(context: SchedulingContext, name: str, layout: _FabricLayout, grid: _Grid) -> Plan:
    coordinates = sorted(product(*grid), key=lambda coordinate: layout.hosts[coordinate].order)
    dimensions = [dimension for dimension, digits in enumerate(grid) if len(digits) > 1]
    fabric = Fabric(
        kind=layout.kind,
        shape=tuple(len(grid[dimension]) for dimension in dimensions),
        coordinates=tuple(
            tuple(grid[dimension].index(coordinate[dimension]) for dimension in dimensions)
            for coordinate in coordinates
        ),
        interfaces=tuple(layout.interfaces[dimension] for dimension in dimensions),
    )
    shape = "x".join(map(str, fabric.shape))
    reason = f"The workers form a {shape} grid of the {name} fabric, on {', '.join(fabric.interfaces)}."
    plan = context.build_plan([layout.hosts[coordinate] for coordinate in coordinates])
    return replace(plan, fabric=fabric, reasons=(reason,))
