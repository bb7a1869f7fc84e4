"""The API identifiers of TrainingJob, and the base class of its models."""

from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

GROUP = "rackline.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "TrainingJob"
PLURAL = "trainingjobs"

Object = dict[str, Any]
"""A Kubernetes object, or a part of one, as plain JSON."""


class Model(BaseModel):
    """An immutable model, snake_case in Python and camelCase in JSON.

    Field docstrings become the descriptions that `kubectl explain` shows.
    """

    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        validate_by_name=True,
    )

    def to_object(self) -> Object:
        """Return the model as JSON-compatible data with camelCase keys, omitting None values."""
        return self.model_dump(mode="json", exclude_none=True)
