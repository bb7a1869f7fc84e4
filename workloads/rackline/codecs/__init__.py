"""Gradient compression: a chunk of values to a payload of known size, and back.

layout = Layout.from_parameters(Parameter(key, tuple(p.shape)) for key, p in enumerate(parameters))
compressor = create_compressor("int8", layout.slice(start, stop), device)  # stateless
feedback = ErrorFeedback(compressor)                                       # one for each stream
payload = feedback.compress(gradients[start:stop], weight=1 / world_size)
compressor.decompress_reduce(received_payloads, total)
reset_residuals_on_overflow(feedbacks, reduced_buckets)                    # once a step
"""

from pkgutil import resolve_name

import torch

from rackline.codecs.base import Compressor
from rackline.codecs.blockwise import add_bounded_residual
from rackline.codecs.feedback import ErrorFeedback, reset_residuals_on_overflow
from rackline.codecs.layout import Block, Layout, Parameter
from rackline.plan.codec_registry import CODECS

__all__ = [
    "Block",
    "Compressor",
    "ErrorFeedback",
    "Layout",
    "Parameter",
    "add_bounded_residual",
    "create_compressor",
    "reset_residuals_on_overflow",
]


def create_compressor(name: str, layout: Layout, device: torch.device | str = "cpu") -> Compressor:
    """Return the compressor of codec `name` for `layout`. Raises ValueError if `name` is not registered."""
    if name not in CODECS:
        raise ValueError(f"unknown codec {name!r}: choose one of {', '.join(CODECS)}")
    implementation: type[Compressor] = resolve_name(CODECS[name].implementation)
    return implementation(layout, torch.device(device))
