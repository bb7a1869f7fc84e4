"""Topology settings from the chart, which replace or supplement node labels."""

from typing import Self

from pydantic import Field, field_validator, model_validator

from rackline.spec import Model
from rackline.spec.quantity import Quantity, parse_quantity

NODE_LEVEL_NAME = "node"
RACK_LEVEL_NAME = "rack"


class LevelSetting(Model):
    name: str = Field(pattern=r"^[a-z][a-z0-9-]{0,39}$")
    label: str = Field(min_length=1)


class BandwidthSetting(Model):
    level: str
    bandwidth: Quantity
    """Bit/s out of each domain of the level."""
    node_selector: dict[str, str] = Field(default_factory=dict)

    @field_validator("bandwidth")
    @classmethod
    def _validate_bandwidth(cls, bandwidth: str) -> str:
        if parse_quantity(bandwidth) < 1000:
            raise ValueError(f"{bandwidth} is under 1 kbit/s; write it like 25G or 100M")
        return bandwidth


class TopologySettings(Model):
    levels: tuple[LevelSetting, ...] = ()
    """The levels, widest first, without `node`. If empty, they are detected from the providers' labels."""
    bandwidths: tuple[BandwidthSetting, ...] = ()
    """The first entry that matches a node applies. A `rackline.dev` label on the node takes precedence."""

    @model_validator(mode="after")
    def _validate_level_names(self) -> Self:
        names = [NODE_LEVEL_NAME, *(level.name for level in self.levels)]
        if len(set(names)) < len(names):
            raise ValueError(
                f"level names must be distinct, and {NODE_LEVEL_NAME} is implicit; found {names[1:]}"
            )
        return self
