"""Describes a parameter of which each rank holds an equal shard, independently of the framework."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rackline.codecs import Layout, Parameter

FINGERPRINT_ROW_BYTES = 8192


@dataclass(frozen=True)
class ShardedParameter:
    """A flattened parameter of which rank r holds `shard_numel` values from offset `r * shard_numel`."""

    key: int
    shape: tuple[int, ...]
    shard_numel: int
    """The shard size including padding, so it is identical on all ranks."""
    dtype: torch.dtype
    """The dtype in which it is gathered."""
    is_trainable: bool
    get_shard: Callable[[], Tensor] | None = None
    """Returns this rank's flat shard, which may lack the padding. None if it cannot be cached."""


def build_shard_layouts(parameters: Sequence[ShardedParameter], ranks: Sequence[int]) -> list[Layout]:
    """Return, for each of `ranks`, the layout of its concatenated shards of `parameters`."""
    numels = {parameter.key: parameter.shard_numel for parameter in parameters}
    full_layout = Layout.from_parameters(
        Parameter(parameter.key, parameter.shape) for parameter in parameters
    )
    return [
        Layout(
            tuple(
                replace(block, start=rank * numels[block.key], length=numels[block.key])
                for block in full_layout.blocks
            )
        )
        for rank in ranks
    ]


def compute_fingerprint(values: Tensor) -> Tensor:
    """Return the row and column checksums of the bits of the flat `values`, as bytes on their device.

    Version counters cannot replace it: writes through `.data` and fused optimizers do not advance them.
    """
    row_count = values.nbytes // FINGERPRINT_ROW_BYTES
    rows, remainder = values.view(torch.uint8).tensor_split([row_count * FINGERPRINT_ROW_BYTES])
    words = rows.view(row_count, FINGERPRINT_ROW_BYTES).view(torch.int64)
    # Without this, two flipped top bits would cancel in a sum.
    words = (words >> 32).add_(words)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), remainder])
