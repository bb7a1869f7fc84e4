"""Pydantic's JSON Schema, rewritten as the structural schema that a CRD must have."""

import functools

from rackline.spec.base import Model, Object

_SUPPORTED_KEYWORDS = {
    *("type", "enum", "pattern", "format", "required", "default"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "maxProperties"),
}


@functools.cache
def build_structural_schema(model: type[Model]) -> Object:
    """Return the structural schema of `model`. The result is cached, so do not modify it."""
    schema = model.model_json_schema()
    return _convert_schema(schema, schema.get("$defs", {}))


def _convert_schema(schema: Object, definitions: Object) -> Object:
    options = [option for option in schema.get("anyOf", ()) if option != {"type": "null"}]
    if len(options) == 1:
        return _convert_schema(options[0] | _remove_key(schema, "anyOf"), definitions)
    if "$ref" in schema:
        target = definitions[schema["$ref"].rpartition("/")[2]]
        return _convert_schema(target | _remove_key(schema, "$ref"), definitions)

    result = {"description": " ".join(schema["description"].split())} if "description" in schema else {}
    result |= {
        k: v
        for k, v in schema.items()
        if (k in _SUPPORTED_KEYWORDS or k.startswith("x-")) and v not in (None, [])
    }
    return result | _convert_subschemas(schema, options, definitions)


def _convert_subschemas(schema: Object, options: list[Object], definitions: Object) -> Object:
    parts: Object = {}
    if options:
        parts["x-kubernetes-int-or-string"] = True
        parts["anyOf"] = [{"type": "integer"}, {"type": "string"}]
        for option in options:
            parts |= _remove_key(option, "type")
    if "const" in schema:
        parts["enum"] = [schema["const"]]
    if schema.get("default") == []:
        parts["default"] = []
    if "properties" in schema:
        parts["properties"] = {
            name: _convert_schema(field, definitions) for name, field in schema["properties"].items()
        }
        if schema.get("default") is not None:
            fields = parts["properties"].items()
            parts["default"] = {name: field["default"] for name, field in fields if "default" in field}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            parts[key] = _convert_schema(schema[key], definitions)
    if schema.get("additionalProperties") is True:
        parts["x-kubernetes-preserve-unknown-fields"] = True
    return parts


def remove_defaults(schema: Object) -> Object:
    """Return a copy of `schema` without defaults at any depth."""
    stripped = _remove_key(schema, "default")
    if "properties" in schema:
        stripped["properties"] = {
            name: remove_defaults(field) for name, field in schema["properties"].items()
        }
    if "items" in schema:
        stripped["items"] = remove_defaults(schema["items"])
    return stripped


def _remove_key(schema: Object, key: str) -> Object:
    return {name: value for name, value in schema.items() if name != key}
