"""Validates JSON data against the Kubernetes types that the official client describes."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rackline.spec.kubernetes_types import load_kubernetes_types
from rackline.spec.quantity import parse_quantity

SchemaViolation = tuple[str, str]
"""A field's path, and the error message."""

_SCALAR_TYPES = {"str": (str, "a string"), "int": (int, "an integer"), "bool": (bool, "true or false")}
# The client's types call these strings, but a bare number is a quantity too.
_QUANTITY_PATH_PATTERN = re.compile(
    r"\.(resources\.(requests|limits)\..+|(overhead|allocatable|capacity)\..+|sizeLimit|divisor)$"
)


def describe_unknown_field(name: str, known: Iterable[str]) -> str:
    """Return the error message for the field `name`, with the closest match among `known`."""
    spellings = {field.lower(): field for field in known}
    if close_matches := difflib.get_close_matches(name[:100].lower(), spellings, n=1):
        return f"unknown field; did you mean {spellings[close_matches[0]]}?"
    if len(spellings) <= 20:
        return f"unknown field; the fields here are {', '.join(spellings.values())}"
    return "unknown field; check its indentation, or remove it"


def validate_against_schema(value: Any, kind: str, path: str) -> Iterator[SchemaViolation]:
    """Yield the violations of `value` against the type `kind`, such as `V1PodTemplateSpec` or `List[str]`."""
    if value is None or kind in ("object", "datetime"):
        return
    if kind in _SCALAR_TYPES:
        yield from _validate_scalar(value, kind, path)
    elif kind.startswith("List["):
        if not isinstance(value, list):
            yield path, f"expected a list, found {value!r:.40}; write it as [a, b]"
            return
        for index, item in enumerate(value):
            yield from _validate_entry(item, kind[len("List[") : -1], f"{path}[{index}]")
    elif not isinstance(value, dict):
        yield path, f"expected a mapping of names to values, found {value!r:.40}"
    elif kind.startswith("Dict["):
        for key, item in value.items():
            yield from _validate_entry(item, kind[len("Dict[str, ") : -1], f"{path}.{key}")
    else:
        yield from _validate_object(value, kind, path)


def _validate_entry(value: Any, kind: str, path: str) -> Iterable[SchemaViolation]:
    return (
        [(path, "is empty; give it a value, or remove it")]
        if value is None
        else validate_against_schema(value, kind, path)
    )


def _validate_scalar(value: Any, kind: str, path: str) -> Iterator[SchemaViolation]:
    expected, description = _SCALAR_TYPES[kind]
    if _QUANTITY_PATH_PATTERN.search(path):
        try:
            parse_quantity(str(value))
        except ValueError as error:
            yield path, str(error)
    elif type(value) is not expected:
        fix = "; put it in quotes" if expected is str and not isinstance(value, dict | list) else ""
        yield path, f"expected {description}, found {value!r:.40}{fix}"


def _validate_object(value: dict[str, Any], kind: str, path: str) -> Iterator[SchemaViolation]:
    schema = load_kubernetes_types()[kind]
    kinds, required = schema["fields"], schema["required"]
    for key, item in value.items():
        if key in kinds:
            yield from validate_against_schema(item, kinds[key], f"{path}.{key}")
        else:
            yield f"{path}.{key}", describe_unknown_field(key, kinds)
    yield from ((f"{path}.{key}", "is required; add it") for key in required if value.get(key) is None)


def find_misspelled_fields(
    value: Any, kind: str, path: str = "", depth: int = 2
) -> Iterator[SchemaViolation]:
    """Yield likely misspellings in the outer `depth` levels. Other unknown fields may be newer ones."""
    if depth and kind.startswith("V1") and isinstance(value, dict):
        kinds = load_kubernetes_types()[kind]["fields"]
        for key, item in value.items():
            if key in kinds:
                yield from find_misspelled_fields(item, kinds[key], f"{path}{key}.", depth - 1)
            elif difflib.get_close_matches(key[:100].lower(), map(str.lower, kinds), n=1, cutoff=0.8):
                yield f"{path}{key}", describe_unknown_field(key, kinds)
