"""The unit of an all-reduce: the flattened gradients of some parameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from rackline.codecs import Parameter


@dataclass(frozen=True)
class Bucket:
    """A flat tensor, and the parameters that it belongs to."""

    values: Tensor
    """The concatenated gradients of `parameters`, in any floating-point dtype."""
    parameters: tuple[Parameter, ...]
    index: int = 0
    is_last: bool = True
    """Whether this is the last bucket of the step."""

    def split_by_parameter(self) -> Iterator[tuple[int, Tensor]]:
        """Return each parameter's key with its view of `values`."""
        views = self.values.split([math.prod(parameter.shape) for parameter in self.parameters])
        return zip((parameter.key for parameter in self.parameters), views, strict=True)
