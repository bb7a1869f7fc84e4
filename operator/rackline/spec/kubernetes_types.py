"""The fields of the Kubernetes types that manifests and node files are validated against.

They are generated from the official client, whose models take longer to import than the rest of a command
takes to run. Run this module to print the content of `kubernetes_types.json`.
"""

import functools
import json
import re
from pathlib import Path
from typing import TypedDict

lazy from kubernetes.client import models

_ROOT_KINDS = ("V1Node", "V1Pod", "V1PodTemplateSpec")


class KubernetesType(TypedDict):
    fields: dict[str, str]
    """The type of each field, such as `str` or `List[V1Container]`, by its JSON name."""
    required: list[str]


@functools.cache
def load_kubernetes_types() -> dict[str, KubernetesType]:
    """Return the stored types by name, such as `V1PodSpec`."""
    types: dict[str, KubernetesType] = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return types


def generate_kubernetes_types() -> dict[str, KubernetesType]:
    """Return the installed client's types for nodes, pods and pod templates, and all that they contain."""
    types: dict[str, KubernetesType] = {}
    pending_kinds = set(_ROOT_KINDS)
    while pending_kinds:
        model = getattr(models, kind := pending_kinds.pop())
        fields = {model.attribute_map[name]: field_kind for name, field_kind in model.openapi_types.items()}
        required = [
            field.serialization_alias or name
            for name, field in model.model_fields.items()
            if field.is_required()
        ]
        types[kind] = KubernetesType(fields=fields, required=required)
        pending_kinds |= set(re.findall(r"\w*V1\w+", " ".join(fields.values()))) - types.keys()
    return dict(sorted(types.items()))


if __name__ == "__main__":
    lines = [
        f"{json.dumps(kind)}: {json.dumps(entry)}" for kind, entry in generate_kubernetes_types().items()
    ]
    print("{", ",\n".join(lines), "}", sep="\n")
