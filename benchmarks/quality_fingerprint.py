"""A numerical summary of a codec's behavior, which ties stored training results to the code."""

import math
import random
from functools import cache

import torch

from rackline.codecs import ErrorFeedback, Layout, create_compressor
from rackline.codecs.precision import PRECISIONS, get_error_bound, get_initial_precision, select_precisions

PARAMETER_SHAPES = [(128, 128), (128,), (10, 200), (20000,), (300, 64)]
STEP_SCALES = (1, 1, 8, 1, 1)
"""The outlier exercises the bound on the residual."""
RELATIVE_TOLERANCE = 0.005
"""Processors sum in different orders, so a few scales round differently. A hash would not be portable."""


@cache
def compute_fingerprint(codec: str) -> list[float]:
    """Return payload sizes, errors and residual norms on a fixed input, and for `adaptive` its policy."""
    layout = Layout.from_parameters(enumerate(PARAMETER_SHAPES))
    if codec != "adaptive":
        return _measure_compressor(codec, layout)
    fingerprint: list[float] = []
    for precision in PRECISIONS:
        precisions = dict.fromkeys(range(len(PARAMETER_SHAPES)), precision)
        fingerprint += _measure_compressor(codec, layout.with_precisions(precisions))
    for optimizer_name in ("AdamW", "SGD", "Muon"):
        bound = get_error_bound([optimizer_name])
        fingerprint += [bound, get_initial_precision(bound, 1), get_initial_precision(bound, 2)]
        statistics = {key: (0.7**key, 1) for key in range(20)}
        fingerprint.append(
            sum(select_precisions(dict.fromkeys(statistics, 39), statistics, bound, 2).values())
        )
    return fingerprint


def is_current_fingerprint(codec: str, fingerprint: list[float]) -> bool:
    """Return whether `fingerprint` describes `codec` as it is now implemented."""
    current = compute_fingerprint(codec)
    return len(current) == len(fingerprint) and all(
        math.isclose(*pair, rel_tol=RELATIVE_TOLERANCE) for pair in zip(current, fingerprint, strict=True)
    )


def _measure_compressor(codec: str, layout: Layout) -> list[float]:
    feedback = ErrorFeedback(create_compressor(codec, layout))
    samples, errors = _generate_samples(layout.numel), []
    for step, scale in enumerate(STEP_SCALES):
        values = scale * samples.roll(1009 * step)
        errors.append(feedback.compressor.decompress(feedback.compress(values)) - values)
    residual = torch.zeros(layout.numel)
    feedback.flush_residual(residual)
    norms = [tensor.norm().item() for tensor in (errors[0], errors[1], errors[-1], residual)]
    return [feedback.compressor.payload_bytes, *(float(f"{norm:.5g}") for norm in norms)]


@cache
def _generate_samples(numel: int) -> torch.Tensor:
    """Return `numel` Laplace samples.

    Unlike torch's, `random.random`'s sequence is stable across releases.
    """
    generator = random.Random(0)
    return torch.tensor([math.log(generator.random() / generator.random()) for _ in range(numel)])
