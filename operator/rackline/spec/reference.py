"""Generates docs/trainingjob.md. Run it as `python -m rackline.spec.reference`."""

import json
from collections.abc import Iterator

from rackline.spec.base import API_VERSION, KIND, Object
from rackline.spec.crd import build_job_schema
from rackline.spec.documents import MAX_MANIFEST_BYTES
from rackline.spec.job import MAX_NAME_LENGTH
from rackline.spec.loading import MAX_VALUE_COUNT

_INTRODUCTION_MARKDOWN = f"""\
# {KIND} reference

<!-- Generated from the models by `python -m rackline.spec.reference`. -->

```yaml
apiVersion: {API_VERSION}
kind: {KIND}
metadata: {{name: char-lm}}
spec:
  workers: 4
  template:
    spec:
      containers:
        - {{name: train, image: my/image, command: [python, train.py]}}
```

The short name is `tj`, and `kubectl explain tj.spec` shows the descriptions below. A name has at most
{MAX_NAME_LENGTH} characters.

`rackline` and its API read YAML or JSON of up to {MAX_MANIFEST_BYTES // 2**20} MiB,
in UTF-8 or in UTF-16 with a byte-order mark. A job has at most {MAX_VALUE_COUNT} fields and list entries.
They refuse duplicate keys and unknown fields, in the pod template too. The API server stores
the template unchecked, so that fields of any Kubernetes release survive `kubectl apply`.

A key with no value, as Helm templates often leave, equals an absent key. From Kubernetes 1.33 the chart
enforces the rules about suspension with a ValidatingAdmissionPolicy that ignores such keys.
On older clusters,
switching a running job between client-side and server-side apply is rejected if its manifest has one. If the
key is inside a container, the first server-side apply after a client-side one needs `--force-conflicts`.
"""


def _describe_type(field: Object) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if field.get("x-kubernetes-int-or-string"):
        return "quantity"
    if field["type"] == "array":
        return f"list of {_describe_type(field['items'])}"
    if "additionalProperties" in field:
        return f"map of {_describe_type(field['additionalProperties'])}"
    if "minimum" in field:
        bounded = field.get("maximum", 2**31) < 2**31 - 1
        return f"{field['minimum']} to {field['maximum']}" if bounded else f"{field['minimum']} or more"
    return "time" if field.get("format") == "date-time" else str(field["type"])


def _describe_default(field: Object, required: bool) -> str:
    if required:
        return "required"
    return (
        "" if field.get("default", {}) in ({}, []) else f"`{json.dumps(field['default'])}`".replace('"', "")
    )


def _render_sections(path: str, schema: Object) -> Iterator[str]:
    rows = [
        f"| `{name}` | {_describe_type(field)} "
        f"| {_describe_default(field, name in schema.get('required', ()))} | {field.get('description', '')} |"
        for name, field in schema["properties"].items()
    ]
    yield f"## {path}\n"
    yield "\n".join(["| Field | Values | Default | Meaning |", "|---|---|---|---|", *rows]) + "\n"
    if rules := schema.get("x-kubernetes-validations"):
        yield "Checked when the job is applied:\n"
        yield "".join(f"- {rule['message']}\n" for rule in rules)
    for name, field in schema["properties"].items():
        inner = field.get("items", field)
        if "properties" in inner and name != "template":
            yield from _render_sections(f"{path}.{name}{'[]' if 'items' in field else ''}", inner)


def render_reference() -> str:
    """Return the Markdown of docs/trainingjob.md."""
    parts = build_job_schema()["properties"]
    return "\n".join(
        [
            _INTRODUCTION_MARKDOWN,
            *_render_sections("spec", parts["spec"]),
            *_render_sections("status", parts["status"]),
        ]
    )


if __name__ == "__main__":
    print(render_reference(), end="")
