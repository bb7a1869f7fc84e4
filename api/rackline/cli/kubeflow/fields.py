"""Partial models of Kubeflow objects. Only mapped fields are declared, so the others can be reported."""

from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict, Field

from rackline.spec.base import Model, Object
from rackline.spec.job import SERVER_MANAGED_FIELDS

_LAST_APPLIED_ANNOTATION = "kubectl.kubernetes.io/last-applied-configuration"
_CONTAINER_LIST_FIELDS = ("containers", "initContainers")
_MERGE_KEYS = {
    **dict.fromkeys(
        (*_CONTAINER_LIST_FIELDS, "env", "volumes", "imagePullSecrets", "schedulingGates"), "name"
    ),
    "volumeMounts": "mountPath",
}


class PartialModel(Model):
    model_config = ConfigDict(extra="allow")


class Metadata(PartialModel):
    name: str | None = None
    generate_name: str | None = None
    namespace: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None

    def to_object_meta(self) -> Object:
        annotations = {
            key: value for key, value in (self.annotations or {}).items() if key != _LAST_APPLIED_ANNOTATION
        }
        names = {"name": self.name, "generateName": self.generate_name, "namespace": self.namespace}
        maps = {"labels": self.labels, "annotations": annotations}
        return {key: value for key, value in {**names, **maps}.items() if value}


class Resource(PartialModel):
    api_version: str = ""
    kind: str = ""
    metadata: Metadata = Field(default_factory=Metadata)


def find_unmapped_fields(value: Any, path: str = "") -> Iterator[str]:
    """Yield the paths of the fields that are set in `value` and that no model declares."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from find_unmapped_fields(item, f"{path}[{index}]")
    elif isinstance(value, PartialModel):
        prefix = f"{path}." if path else ""
        for name, field in type(value).model_fields.items():
            yield from find_unmapped_fields(getattr(value, name), f"{prefix}{field.alias}")
        for name, extra in (value.model_extra or {}).items():
            if name not in {*SERVER_MANAGED_FIELDS, "status"} and extra not in (None, {}, []):
                yield f"{prefix}{name}"


def merge_patch(base: Any, patch: Any, field: str = "") -> Any:
    """Return `base` with `patch` applied, by the subset of strategic merge that Kubeflow's overrides use."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: merge_patch(base.get(key), value, key) for key, value in patch.items()}
    if field in _MERGE_KEYS and isinstance(base, list) and isinstance(patch, list):
        entries: Object = {}
        for item in base + patch:
            key = str(item.get(_MERGE_KEYS[field]) if isinstance(item, dict) else item)
            # A variable or a volume has one source, so a later one replaces it entirely.
            entries[key] = merge_patch(entries.get(key), item) if field in _CONTAINER_LIST_FIELDS else item
        return list(entries.values())
    return base if patch is None else patch


def find_differences(left: Any, right: Any, path: str) -> Iterator[str]:
    """Yield the paths, under `path`, at which `left` and `right` differ."""
    if isinstance(left, dict) and isinstance(right, dict):
        for key in left | right:
            yield from find_differences(left.get(key), right.get(key), f"{path}.{key}")
    elif path.endswith(_CONTAINER_LIST_FIELDS) and left and right and len(left) == len(right):
        for index, pair in enumerate(zip(left, right, strict=True)):
            yield from find_differences(pair[0], pair[1], f"{path}[{index}]")
    elif left != right:
        yield path
