"""Operations on each block of a flat tensor, in a bounded number of torch calls."""

import torch
from torch import Tensor

from rackline.codecs.layout import Layout

MAX_SEPARATE_REDUCTIONS = 64
"""The block count above which `segment_reduce`, one call that is not vectorized, is faster."""


def get_block_norms(layout: Layout, values: Tensor) -> Tensor:
    """Return the float32 L2 norm of each block of `values`. `layout` must not be empty."""
    values = values.float()
    if len(layout.blocks) <= MAX_SEPARATE_REDUCTIONS:
        blocks = values.split_with_sizes([block.length for block in layout.blocks])
        return torch.stack(torch._foreach_norm(blocks))
    lengths = _get_block_lengths(layout, values.device)
    return torch.segment_reduce(values.square(), "sum", lengths=lengths, unsafe=True).sqrt_()


def expand_blocks(layout: Layout, block_values: Tensor) -> Tensor:
    """Return a flat tensor that repeats `block_values[index]` over the whole of block `index`."""
    lengths = _get_block_lengths(layout, block_values.device)
    return block_values.repeat_interleave(lengths, output_size=layout.numel)


def add_bounded_residual(layout: Layout, residual: Tensor, values: Tensor) -> None:
    """Add `residual` to `values`, scaled down in each block where its norm exceeds that of `values`.

    It is for a residual that is kept outside `ErrorFeedback`, such as an aggregator's. Unbounded, the
    rounding error of one outlier would dominate the following steps. `residual` is not modified.
    """
    if not layout.numel:
        return
    factors = get_block_norms(layout, values).div_(get_block_norms(layout, residual))
    factors.nan_to_num_(nan=1.0).clamp_max_(1)
    if factors.is_cpu and factors.min() == 1:
        values.add_(residual)
    else:
        values.addcmul_(residual, expand_blocks(layout, factors))


def _get_block_lengths(layout: Layout, device: torch.device) -> Tensor:
    lengths = torch.tensor([block.length for block in layout.blocks], device="cpu")
    return lengths.to(device, non_blocking=True)
