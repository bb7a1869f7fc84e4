"""Serializes dataclasses to and from camelCase JSON, for images without Pydantic."""

import dataclasses
import functools
import json
import re
import types
import typing
from typing import Any, TypeVar

_DocumentType = TypeVar("_DocumentType", bound="Document")


class DocumentError(ValueError):
    """The JSON does not match the document type. The message names the field."""


@dataclasses.dataclass(frozen=True)
class Document:
    """A JSON document. Readers skip unknown keys, because pods outlive upgrades of the operator."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their camelCase keys."""
        return {
            key: _dump_value(getattr(self, name))
            for name, key, _ in _list_fields(typing.cast(Any, type(self)))
        }

    def to_json(self, *, exclude_defaults: bool = False) -> str:
        """Return compact JSON. Raises ValueError if a number is not finite.

        `exclude_defaults` omits the fields that a reader supplies. Every field must then have a default.
        """
        fields = self.to_dict()
        if exclude_defaults:
            defaults = type(self)().to_dict()
            fields = {key: value for key, value in fields.items() if value != defaults[key]}
        return json.dumps(fields, separators=(",", ":"), allow_nan=False)

    @classmethod
    def from_dict(cls: type[_DocumentType], data: Any) -> _DocumentType:
        """Build the document from parsed JSON. Raises DocumentError if `data` does not match."""
        return typing.cast(_DocumentType, _load_value(cls, data, cls.__name__))

    @classmethod
    def from_json(cls: type[_DocumentType], text: str | bytes) -> _DocumentType:
        """Parse the document. Raises DocumentError if `text` is not JSON or does not match."""
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DocumentError(f"not JSON: {error}") from error
        return cls.from_dict(data)


@functools.cache
def _list_fields(cls: Any) -> list[tuple[str, str, Any]]:
    hints = typing.get_type_hints(cls)
    return [
        (field.name, re.sub("_(.)", lambda match: match[1].upper(), field.name), hints[field.name])
        for field in dataclasses.fields(cls)
    ]


def _dump_value(value: Any) -> Any:
    if isinstance(value, Document):
        return value.to_dict()
    if isinstance(value, tuple):
        return [_dump_value(item) for item in value]
    return dict(value) if isinstance(value, dict) else value


def _load_value(annotation: Any, value: Any, path: str) -> Any:
    if type(value) in (int, float) and not abs(value) < 2**63:
        raise DocumentError(f"{path}: the number is out of range")
    if type(value) is annotation or (annotation is float and type(value) is int):
        return value
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _load_value(arguments[0], value, path)
    if origin is typing.Literal and value in arguments:
        return value
    if origin is tuple and isinstance(value, list):
        return tuple(_load_value(arguments[0], item, f"{path}[{index}]") for index, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _load_value(arguments[1], item, f"{path}.{key}") for key, item in value.items()}
    if hasattr(annotation, "__dataclass_fields__") and isinstance(value, dict):
        values = {
            name: _load_value(hint, value[key], f"{path}.{key}")
            for name, key, hint in _list_fields(annotation)
            if key in value
        }
        try:
            return annotation(**values)
        except (TypeError, ValueError) as error:
            raise DocumentError(f"{path}: {error}") from error
    expected = " or ".join(map(repr, arguments)) if origin is typing.Literal else annotation.__name__
    raise DocumentError(f"{path}: expected {expected}, found {value!r:.60}")
