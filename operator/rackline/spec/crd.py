"""The CustomResourceDefinition of TrainingJob."""

import json

import yaml

from rackline.spec.base import GROUP, KIND, PLURAL, VERSION, Model, Object
from rackline.spec.job import MAX_NAME_LENGTH, Spec, TrainingJob
from rackline.spec.schema import build_structural_schema, remove_defaults
from rackline.spec.status import PRINTER_COLUMNS

_ADDITIONAL_PRINTER_COLUMNS = [
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
    {"name": "Workers", "type": "integer", "jsonPath": ".spec.workers"},
    {"name": "Restarts", "type": "integer", "jsonPath": ".status.restarts"},
    *PRINTER_COLUMNS,
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
]


def build_job_schema() -> Object:
    """Return the OpenAPI v3 schema of TrainingJob."""
    generated = build_structural_schema(TrainingJob)
    return {
        "type": "object",
        "description": generated["description"],
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {
                "type": "object",
                "properties": {"name": {"type": "string", "maxLength": MAX_NAME_LENGTH}},
            },
            "spec": _allow_optional_nulls(generated["properties"]["spec"], Spec),
            "status": remove_defaults(generated["properties"]["status"]),
        },
    }


def _allow_optional_nulls(schema: Object, model: type[Model]) -> Object:
    """Mark the fields that default to None as nullable. Server-side apply does not prune their nulls."""
    properties = dict(schema["properties"])
    for field in model.model_fields.values():
        assert field.alias
        if field.default is None:
            properties[field.alias] = properties[field.alias] | {"nullable": True}
        elif isinstance(field.default, Model):
            properties[field.alias] = _allow_optional_nulls(properties[field.alias], type(field.default))
    return schema | {"properties": properties}


def build_crd() -> Object:
    """Return the CustomResourceDefinition as a new object."""
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {"specReplicasPath": ".spec.workers", "statusReplicasPath": ".status.workers"},
        },
        "additionalPrinterColumns": _ADDITIONAL_PRINTER_COLUMNS,
        "schema": {"openAPIV3Schema": build_job_schema()},
    }
    names = {
        "kind": KIND,
        "listKind": f"{KIND}List",
        "plural": PLURAL,
        "singular": KIND.lower(),
        "shortNames": ["tj"],
    }
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }
    # A copy with no shared parts: callers may change it, and YAML would print those as aliases.
    return dict(json.loads(json.dumps(definition)))


def dump_crd_yaml() -> str:
    """Return the CustomResourceDefinition as YAML."""
    return yaml.safe_dump(build_crd(), sort_keys=False, width=110)
