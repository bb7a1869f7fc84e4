"""Validation rules that span fields.

Each rule is written once, from the predicates here. A predicate yields both the CEL that the API server
evaluates and the check that the models run on files.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import GetJsonSchemaHandler, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema

from rackline.spec.base import Model, Object

IMMUTABILITY_MESSAGE = "can change only while the job is suspended; set suspend: true first"


@dataclass(frozen=True)
class Predicate:
    """A condition on a model, as CEL and as a function. Combine predicates with `&`, `|`, `^` and `~`."""

    cel: str
    evaluate: Callable[[Any], bool]

    def __and__(self, other: Predicate) -> Predicate:
        return Predicate(
            f"({self.cel} && {other.cel})", lambda model: self.evaluate(model) and other.evaluate(model)
        )

    def __or__(self, other: Predicate) -> Predicate:
        return Predicate(
            f"({self.cel} || {other.cel})", lambda model: self.evaluate(model) or other.evaluate(model)
        )

    def __xor__(self, other: Predicate) -> Predicate:
        return (self & ~other) | (~self & other)

    def __invert__(self) -> Predicate:
        return Predicate(f"!({self.cel})", lambda model: not self.evaluate(model))


def is_set(field: str) -> Predicate:
    """Return the predicate that the optional `field` is present."""
    return Predicate(f"has(self.{to_camel(field)})", lambda model: getattr(model, field) is not None)


def is_empty(field: str) -> Predicate:
    """Return the predicate that the map or list `field` is absent or has no entries."""
    path = f"self.{to_camel(field)}"
    return Predicate(f"(!has({path}) || size({path}) == 0)", lambda model: not getattr(model, field))


def is_one_of(field: str, *values: str | int) -> Predicate:
    """Return the predicate that `field`, which must have a default, equals one of `values`."""
    return Predicate(
        f"self.{to_camel(field)} in {list(values)}", lambda model: getattr(model, field) in values
    )


def is_at_most(field: str, limit_field: str) -> Predicate:
    """Return the predicate that the optional `field` is absent or does not exceed `limit_field`."""
    return ~is_set(field) | Predicate(
        f"self.{to_camel(field)} <= self.{to_camel(limit_field)}",
        lambda model: getattr(model, field) <= getattr(model, limit_field),
    )


def is_outside_range(list_path: tuple[str, str], start_field: str, length: int) -> Predicate:
    """Return the predicate that no item at `list_path` is among the `length` integers from `start_field`."""
    parent, field = list_path
    start = f"self.{to_camel(start_field)}"
    return Predicate(
        f"self.{to_camel(parent)}.{to_camel(field)}.all(item, item < {start} || item >= {start} + {length})",
        lambda model: (
            not any(
                0 <= item - getattr(model, start_field) < length
                for item in getattr(getattr(model, parent), field)
            )
        ),
    )


@dataclass(frozen=True)
class Rule:
    """A predicate that must hold, and the error message if it does not."""

    message: str
    predicate: Predicate


class ValidatedModel(Model):
    """A model whose `rules` are checked on validation and published in its schema."""

    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.predicate.evaluate(self):
                raise ValueError(rule.message)
        return self

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: CoreSchema, handler: GetJsonSchemaHandler) -> Object:
        result = handler(schema)
        validations = [{"rule": rule.predicate.cel, "message": rule.message} for rule in cls.rules]
        handler.resolve_ref_schema(result)["x-kubernetes-validations"] = validations
        return result


def build_immutability_rule(field: str) -> Rule:
    """Return the transition rule that the spec's camelCase `field` changes only during a suspension."""
    is_unchanged = (
        f"has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} : !has(oldSelf.{field})"
    )
    return Rule(
        f"{field} {IMMUTABILITY_MESSAGE}",
        # A file has no previous version, so only the API server can evaluate this.
        Predicate(f"self.suspend || oldSelf.suspend || ({is_unchanged})", lambda _: True),
    )
