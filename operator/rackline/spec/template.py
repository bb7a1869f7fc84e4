"""The pod template, stored as plain JSON so that fields of any Kubernetes release are preserved."""

from typing import Annotated

from pydantic import AfterValidator, WithJsonSchema

from rackline.spec.base import Object

_OPEN_OBJECT_SCHEMA = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_TEMPLATE_SCHEMA = {
    "type": "object",
    "required": ["spec"],
    "properties": {
        "metadata": {**_OPEN_OBJECT_SCHEMA, "description": "Labels and annotations of every pod."},
        "spec": {
            **_OPEN_OBJECT_SCHEMA,
            "description": "As in `kubectl explain pod.spec`.",
            "required": ["containers"],
            "properties": {
                "containers": {
                    "type": "array",
                    "description": "The first one trains.",
                    "minItems": 1,
                    "items": {
                        **_OPEN_OBJECT_SCHEMA,
                        "required": ["name"],
                        "properties": {"name": {"type": "string"}},
                    },
                }
            },
        },
    },
}


def _validate_template(template: Object) -> Object:
    match template:
        case {"spec": {"containers": [{"name": str()}, *_]}}:
            return template
    raise ValueError("needs spec.containers, and the first container needs a name")


PodTemplate = Annotated[Object, AfterValidator(_validate_template), WithJsonSchema(_TEMPLATE_SCHEMA)]
