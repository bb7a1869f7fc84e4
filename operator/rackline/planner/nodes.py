"""The fields of a Node that the planner uses."""

import difflib
import functools
import sys
from dataclasses import dataclass
from typing import NamedTuple

from rackline.planner.amounts import Amounts, parse_amounts
from rackline.spec import Object, labels
from rackline.spec.quantity import parse_quantity

DEFAULT_POD_SLOTS = 110
"""The kubelet's default `maxPods`, for node files that omit it."""

OFFLOAD_RESOURCES = (labels.AGGREGATOR_MEMORY, labels.NIC_OFFLOAD_CORES)
"""Labels whose values are allocated to jobs like any other resource."""

# The minimum value and expected format of each numeric label. The minimum bandwidth rejects `100m`, which
# Kubernetes parses as 0.1.
_BANDWIDTH_FORMAT = (1000, "bit/s, like 25G or 100M")
_OFFLOAD_FORMATS = {
    labels.AGGREGATOR_MEMORY: (2**20, "1Mi or more, like 64Mi"),
    labels.NIC_OFFLOAD_CORES: (1, "a number of cores, like 2"),
}


class Taint(NamedTuple):
    key: str
    value: str
    effect: str


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    labels: dict[str, str]
    allocatable: Amounts
    bandwidths: dict[str, float]
    """Bit/s by label key."""
    taints: tuple[Taint, ...] = ()
    """The taints whose effect is NoSchedule or NoExecute."""
    is_ready: bool = True
    is_cordoned: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def is_schedulable(self) -> bool:
        return self.is_ready and not self.is_cordoned


def parse_node(manifest: Object) -> Node:
    """Parse a Node manifest. A malformed one gives a node that is not ready and has a warning."""
    name = str(manifest["metadata"]["name"])
    try:
        return _parse_valid_node(name, manifest)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        return Node(name, {}, {}, {}, is_ready=False, warnings=(f"Node {name} is unreadable: {error}.",))


def format_label_value(value: object) -> str:
    """Return `value` as a string. In a YAML file, `true` and `3` are not always quoted."""
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _parse_valid_node(name: str, manifest: Object) -> Node:
    spec, status = manifest.get("spec") or {}, manifest.get("status") or {}
    node_labels = {
        sys.intern(key): sys.intern(format_label_value(value))
        for key, value in (manifest["metadata"].get("labels") or {}).items()
    }
    quantities, warnings = _parse_numeric_labels(name, node_labels)
    allocatable = parse_amounts(status.get("allocatable") or status.get("capacity"))
    if allocatable:
        allocatable.setdefault("pods", DEFAULT_POD_SLOTS)
    allocatable |= {key: int(quantities.pop(key)) for key in OFFLOAD_RESOURCES if key in quantities}
    taints = tuple(
        Taint(taint["key"], format_label_value(taint.get("value")), taint["effect"])
        for taint in spec.get("taints") or ()
        if taint["effect"] in ("NoSchedule", "NoExecute")
    )
    is_ready = all(
        str(condition["status"]) == "True"
        for condition in status.get("conditions") or ()
        if condition["type"] == "Ready"
    )
    is_cordoned = bool(spec.get("unschedulable"))
    return Node(name, node_labels, allocatable, quantities, taints, is_ready, is_cordoned, warnings)


def _parse_numeric_labels(name: str, node_labels: dict[str, str]) -> tuple[dict[str, float], tuple[str, ...]]:
    """Return the values of Rackline's numeric labels, and warnings about invalid or misspelled labels."""
    quantities, warnings = {}, []
    for key, value in node_labels.items():
        if key in _OFFLOAD_FORMATS or (key.startswith("rackline.dev/") and key.endswith("-bandwidth")):
            minimum, expected_format = _OFFLOAD_FORMATS.get(key, _BANDWIDTH_FORMAT)
            try:
                amount = float(parse_quantity(value))
            except ValueError:
                amount = -1
            if amount >= minimum:
                quantities[key] = amount
            elif amount or key not in _OFFLOAD_FORMATS:
                warnings.append(
                    f"Node {name} has an unreadable label {key}={value!r:.70}, which is treated as unknown; "
                    f"write it as {expected_format}."
                )
        elif key.startswith("rackline.dev/") and (suggestion := _suggest_label(key)):
            warnings.append(f"Node {name} has the unknown label {key}; did you mean {suggestion}?")
    return quantities, tuple(warnings)


@functools.lru_cache(maxsize=256)
def _suggest_label(key: str) -> str | None:
    labels_by_name = {label.partition("/")[2]: label for label in labels.NODE_LABELS}
    matches = difflib.get_close_matches(key.partition("/")[2], labels_by_name, n=1, cutoff=0.75)
    return labels_by_name[matches[0]] if matches and key not in labels.NODE_LABELS else None
