"""Parses Kubernetes quantities without the official client, whose import would double start-up time."""

import functools
import math
import re
from fractions import Fraction
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

_SCALES_BY_SUFFIX = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{prefix}i": Fraction(1024) ** power for power, prefix in enumerate("KMGTPE", 1)},
}
QUANTITY_PATTERN = (
    r"^\+?([0-9]{1,24}(\.[0-9]{0,24})?|\.[0-9]{1,24})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$"
)


@functools.lru_cache(maxsize=4096)
def parse_quantity(value: str | int | float) -> Fraction:
    """Return the exact value of `500m`, `25G` or `400Mi`. Raises ValueError if invalid or negative."""
    match = re.fullmatch(QUANTITY_PATTERN, str(value))
    if not match:
        raise ValueError(f"{value!r:.40} is not a quantity; write it like 500m, 25G or 400Mi")
    suffix = match[3] or ""
    return (
        Fraction(match[1]) * _SCALES_BY_SUFFIX[suffix] if suffix in _SCALES_BY_SUFFIX else Fraction(match[0])
    )


def parse_integer_quantity(value: str | int | float) -> int:
    """Return the quantity `value` rounded up, as Kubernetes does for bytes and devices."""
    return math.ceil(parse_quantity(value))


def _validate_quantity(value: str) -> str:
    parse_quantity(value)
    return value


Quantity = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value),
    AfterValidator(_validate_quantity),
    WithJsonSchema(
        {"anyOf": [{"type": "integer", "minimum": 0}, {"type": "string", "pattern": QUANTITY_PATTERN}]}
    ),
]
