"""Reads the planner's inputs from files: a dump of the cluster, and the topology settings."""

import difflib
from collections.abc import Iterator
from pathlib import Path

from rackline.planner.amounts import compute_pod_requests
from rackline.planner.inventory import Inventory
from rackline.planner.objects import OBJECT_KINDS
from rackline.planner.settings import TopologySettings
from rackline.planner.usage import get_host_ports
from rackline.spec import Object
from rackline.spec.documents import InputError, get_source_name, read_documents
from rackline.spec.loading import validate_model
from rackline.spec.validation import SchemaViolation, find_misspelled_fields, validate_against_schema

MAX_NODE_FILE_BYTES = 512 * 2**20
_USAGE_HINT = "`kubectl get nodes,pods -A -o yaml` prints such a file"
_PARSERS_BY_KIND = {kind.name: kind.parse for kind in OBJECT_KINDS}


def read_settings(path: str | Path | None) -> TopologySettings:
    """Read topology settings, or return the defaults if `path` is None. Raise InputError if invalid."""
    documents = read_documents(path) if path else []
    if path and len(documents) > 1:
        raise InputError(f"{get_source_name(path)}: holds {len(documents)} documents; keep one")
    return validate_model(TopologySettings, documents[0] if documents else {}, get_source_name(path or ""))


def read_inventory(path: str | Path, settings: TopologySettings | None = None) -> Inventory:
    """Read a dump of Nodes, Pods and other objects that affect scheduling.

    Raise InputError for a malformed object: unlike a live cluster, a file can be corrected.
    """
    source, manifests = get_source_name(path), read_documents(path, MAX_NODE_FILE_BYTES)
    identities = set()
    for number, manifest in enumerate(manifests, 1):
        match manifest:
            case {"kind": "Node" | "Pod" as kind, "metadata": {"name": str(name)} as metadata} if name:
                if (identity := (kind, str(metadata.get("namespace")), name)) in identities:
                    raise InputError(f"{source}: {kind} {name} is listed twice; remove one")
                identities.add(identity)
                _raise_first_violation(
                    find_misspelled_fields(manifest, f"V1{kind}"), f"{source}: {kind} {name}"
                )
                if kind == "Pod" and not _is_valid_pod(manifest):
                    violations = validate_against_schema(manifest.get("spec") or {}, "V1PodSpec", "spec")
                    _raise_first_violation(violations, f"{source}: Pod {name}")
            case {"kind": "Node" | "Pod"}:
                raise InputError(f"{source}: object {number}: metadata.name: is required, as text")
            case {"kind": str(kind)} if kind in _PARSERS_BY_KIND:
                _validate_object(manifest, f"{source}: object {number}")
            case _ if not _is_unrelated_kind(kind := manifest.get("kind")):
                problem = f"should be List, Node or Pod, found {kind!r:.40}"
                raise InputError(f"{source}: object {number}: kind: {problem}; {_USAGE_HINT}")
    inventory = Inventory.from_objects(manifests, settings)
    if not inventory.nodes:
        raise InputError(f"{source}: no object has `kind: Node`; {_USAGE_HINT}")
    for manifest in manifests:
        if (
            manifest["kind"] == "Node"
            and not inventory.nodes[name := manifest["metadata"]["name"]].allocatable
        ):
            _raise_first_violation(_find_node_violations(manifest), f"{source}: Node {name}")
    return inventory


def _is_unrelated_kind(kind: object) -> bool:
    """Return whether `kind` can be skipped: true for Service, but false for a misspelling of Node."""
    if not (isinstance(kind, str) and kind.isascii() and kind.isalnum()):
        return False
    return not difflib.get_close_matches(kind[:40].lower(), ("list", "node", "pod"), cutoff=0.7)


def _is_valid_pod(manifest: Object) -> bool:
    try:
        compute_pod_requests(manifest["spec"])
        get_host_ports(manifest["spec"])
    except AttributeError, KeyError, TypeError, ValueError:
        return False
    return True


def _validate_object(manifest: Object, location: str) -> None:
    try:
        if not isinstance(manifest["metadata"]["name"], str):
            raise TypeError("metadata.name must be text")
        _PARSERS_BY_KIND[manifest["kind"]](manifest)
    except KeyError as error:
        raise InputError(f"{location}: the {manifest['kind']} lacks the field {error}") from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{location}: the {manifest['kind']} is malformed: {error}") from error


def _find_node_violations(manifest: Object) -> Iterator[SchemaViolation]:
    """Yield the node's schema violations. A newly registered node without allocatable resources is valid."""
    for field, schema in (("metadata", "V1ObjectMeta"), ("spec", "V1NodeSpec"), ("status", "V1NodeStatus")):
        yield from validate_against_schema(manifest.get(field), schema, field)
    if not manifest.get("status"):
        yield "status.allocatable", 'is required; add it, like {cpu: "8", memory: 32Gi}'


def _raise_first_violation(violations: Iterator[SchemaViolation], location: str) -> None:
    for path, problem in violations:
        raise InputError(f"{location}: {path}: {problem}")
