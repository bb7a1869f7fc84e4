"""Formats link estimates as a table or as kubectl commands, and applies them as node labels."""

import shlex
from collections.abc import Sequence

from rackline.cli.probe.inference import MIN_AGREEMENT_RATIO, LinkEstimate
from rackline.kube.client import MERGE_PATCH_CONTENT_TYPE, NODE_RESOURCE, KubernetesClient
from rackline.plan.reasons import format_bandwidth
from rackline.planner.topology import Topology
from rackline.spec import labels

type LabelsByNode = dict[str, dict[str, str]]

_QUANTITY_SUFFIXES = ((1e9, "G"), (1e6, "M"))


def format_quantity(bandwidth: float) -> str:
    """Return bit/s as a Kubernetes quantity with three significant digits, such as `24.1G` or `957M`."""
    rounded = float(f"{bandwidth:.3g}")
    scale, suffix = next(
        ((scale, suffix) for scale, suffix in _QUANTITY_SUFFIXES if rounded >= scale), (1e3, "k")
    )
    return f"{rounded / scale:g}{suffix}"


def build_labels(topology: Topology, estimates: Sequence[LinkEstimate]) -> LabelsByNode:
    """Return the bandwidth labels of the measured links, by node name.

    An uplink's label is set on every node in its domain, because the planner uses their minimum.
    """
    labels_by_node: LabelsByNode = {}
    for estimate in estimates:
        if estimate.is_measured:
            key = labels.get_bandwidth_label(topology.levels[estimate.link.level])
            for leaf in estimate.link.get_descendants(0):
                labels_by_node.setdefault(leaf.name, {})[key] = format_quantity(estimate.bandwidth)
    return labels_by_node


def format_table(topology: Topology, estimates: Sequence[LinkEstimate]) -> list[str]:
    """Return the lines of a table with one row for each estimate."""
    rows = [("LEVEL", "LINK", "BANDWIDTH", "LABELED", "")]
    for estimate in estimates:
        link, note, bandwidth = estimate.link, estimate.note, format_bandwidth(estimate.bandwidth)
        if not estimate.is_measured:
            is_label_too_low = link.bandwidth and link.bandwidth < MIN_AGREEMENT_RATIO * estimate.bandwidth
            note = f"{'its label is too low: remove it' if is_label_too_low else 'no label'}; {note}"
            bandwidth = f"at least {bandwidth}"
        labeled = format_bandwidth(link.bandwidth) if link.bandwidth else "-"
        rows.append((topology.levels[link.level], link.name, bandwidth, labeled, note))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def format_commands(labels_by_node: LabelsByNode, kubectl_flags: Sequence[str]) -> list[str]:
    """Return one `kubectl label` command line for each node."""
    return [
        shlex.join(
            [
                "kubectl",
                *kubectl_flags,
                "label",
                "--overwrite",
                "node",
                node,
                *map("=".join, node_labels.items()),
            ]
        )
        for node, node_labels in labels_by_node.items()
    ]


async def apply_labels(
    kube: KubernetesClient, labels_by_node: LabelsByNode, *, dry_run: bool = False
) -> None:
    """Patch each node with its labels. Raise KubernetesError if a patch is rejected."""
    for node, node_labels in labels_by_node.items():
        await kube.request(
            "PATCH",
            NODE_RESOURCE.build_path(None, node),
            params={"dryRun": "All"} if dry_run else None,
            body={"metadata": {"labels": node_labels}},
            content_type=MERGE_PATCH_CONTENT_TYPE,
        )
