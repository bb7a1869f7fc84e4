"""Selection between the fused and the eager quantizer."""

import logging
from functools import cache
from typing import TYPE_CHECKING

import torch

from rackline.codecs.base import FeedbackState
from rackline.codecs.eager import EagerQuantizer
from rackline.codecs.layout import Layout, Parameter
from rackline.codecs.segments import PayloadFormat

if TYPE_CHECKING:
    from rackline.codecs.fused import FusedQuantizer

MAX_FUSED_NUMEL = 2**30
"""The largest chunk for the fused kernels, which use 32-bit indices."""
MAX_MISMATCH_FRACTION = 0.05
"""The fraction of values in which the paths may differ. Their summation orders round a few scales
differently."""

_logger = logging.getLogger(__name__)


def create_fused_quantizer(payload_format: PayloadFormat, device: torch.device) -> "FusedQuantizer | None":
    """Return the fused quantizer for `payload_format`, or None if the eager one must be used."""
    if device.type != "cuda" or not payload_format.payload_bytes:
        return None
    if payload_format.layout.numel > MAX_FUSED_NUMEL or not can_use_fused_kernels(device):
        return None
    from rackline.codecs.fused import FusedQuantizer

    return FusedQuantizer(payload_format, device)


@cache
def can_use_fused_kernels(device: torch.device) -> bool:
    """Return whether the kernels run on `device` and match the eager path. If not, log the reason once."""
    try:
        verify_fused_kernels(device)
    except Exception as error:  # A missing Triton or C compiler, or an unsupported GPU, raises many types.
        _logger.warning("rackline: compressing on %s without fused kernels: %r", device, error)
        return False
    return True


def verify_fused_kernels(device: torch.device) -> None:
    """Run both paths on a small chunk with every kind of segment. Raises RuntimeError if they differ."""
    from rackline.codecs.fused import FusedQuantizer

    shapes = [(41, 150), (70,), (33, 130), (3, 300), (36, 128)]
    layout = Layout.from_parameters(map(Parameter, range(len(shapes)), shapes)).slice(7, 16000)
    payload_format = PayloadFormat(layout, dict(enumerate([9, 9, 3, 255, 39])))
    eager, fused = EagerQuantizer(payload_format, device), FusedQuantizer(payload_format, device)
    generator = torch.Generator().manual_seed(0)
    values, residual = torch.randn(2, layout.numel, generator=generator, dtype=torch.float32, device="cpu")
    values, residual = values.to(device), residual.mul_(0.1).to(device)

    payloads = values.new_empty((2, payload_format.payload_bytes), dtype=torch.uint8)
    eager_state, fused_state = (FeedbackState(residual.clone(), should_measure_error=True) for _ in range(2))
    eager.compress(values, payloads[0], 0.5, eager_state)
    fused.compress(values, payloads[1], 0.5, fused_state)
    eager_total, fused_total, eager_sent, fused_sent = values.repeat(4, 1)
    eager.decompress_sum(payloads[:1], eager_sent, accumulate=False)
    eager.decompress_sum(payloads[1:], fused_sent, accumulate=False)
    eager.decompress_sum(payloads, eager_total, accumulate=True)
    fused.decompress_reduce(payloads, fused_total, accumulate=True)

    if not torch.equal(eager_total, fused_total):
        raise RuntimeError("the fused and eager paths decompress the same payloads to different values")
    matches = (eager_sent == fused_sent) & torch.isclose(
        eager_state.residual, fused_state.residual, atol=1e-5
    )
    if (mismatch_fraction := 1 - matches.float().mean().item()) > MAX_MISMATCH_FRACTION:
        raise RuntimeError(
            f"the fused and eager paths compress {mismatch_fraction:.0%} of values differently"
        )
