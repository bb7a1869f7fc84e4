"""Evaluates the CEL selectors of Dynamic Resource Allocation (DRA) against a device's properties."""

import functools
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

lazy import cel
lazy import cel.stdlib

from rackline.spec import Object
from rackline.spec.quantity import parse_quantity

_STRING_LITERAL_PATTERN = re.compile(r"""["']([\w./-]+)["']""")
_QUANTITY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantity": lambda text: float(parse_quantity(text)),
    "compareTo": lambda left, right: 0 if left == right else -1 if left < right else 1,
    "isGreaterThan": lambda left, right: left > right,
    "isLessThan": lambda left, right: left < right,
}


class DeviceProperty(NamedTuple):
    """The value of `device.<section>["<domain>"].<name>` in a selector."""

    section: Literal["attributes", "capacity"]
    domain: str
    name: str
    value: str | float


def parse_properties(driver: str, device: Object) -> tuple[DeviceProperty, ...]:
    """Return the attributes and capacities of one device of a ResourceSlice.

    Attributes of other types, such as versions, are omitted, so that a selector that reads one is unmodeled.
    """
    attributes = [
        _create_property("attributes", driver, name, attribute[value_type])
        for name, attribute in (device.get("attributes") or {}).items()
        for value_type in ("string", "int", "bool")
        if value_type in attribute
    ]
    capacities = [
        _create_property("capacity", driver, name, float(parse_quantity(capacity["value"])))
        for name, capacity in (device.get("capacity") or {}).items()
    ]
    return (*attributes, *capacities)


def evaluate_selector(expression: str, driver: str, properties: tuple[DeviceProperty, ...]) -> bool | None:
    """Return whether a device matches `expression`, or None if the expression cannot be evaluated here."""
    # Without the properties that the expression does not name, such as a UUID, devices share a cache entry.
    referenced = tuple([entry for entry in properties if entry.name in expression])
    return _evaluate_selector_cached(expression, driver, referenced)


@functools.lru_cache(maxsize=4096, typed=True)
def _create_property(
    section: Literal["attributes", "capacity"], driver: str, qualified_name: str, value: str | float
) -> DeviceProperty:
    """Return a DeviceProperty. It is cached, so that identical devices share their properties in memory."""
    domain, _, name = qualified_name.rpartition("/")
    return DeviceProperty(section, domain or driver, name, value)


@functools.lru_cache(maxsize=4096)
def _evaluate_selector_cached(
    expression: str, driver: str, properties: tuple[DeviceProperty, ...]
) -> bool | None:
    # In Kubernetes an unknown domain is an empty map.
    domains = _STRING_LITERAL_PATTERN.findall(expression)
    device: Object = {section: {domain: {} for domain in domains} for section in ("attributes", "capacity")}
    for section, domain, name, value in properties:
        device[section].setdefault(domain, {})[name] = value
    functions = cel.stdlib.STDLIB_FUNCTIONS | _QUANTITY_FUNCTIONS
    try:
        result = cel.evaluate(expression, cel.Context({"device": device | {"driver": driver}}, functions))
    except ArithmeticError, LookupError, RuntimeError, TypeError, ValueError:
        return None
    return result if isinstance(result, bool) else None
