"""Layouts and inputs that the codec tests share."""

import random

import torch

from rackline.codecs import ErrorFeedback, Layout, create_compressor

PARAMETER_SHAPES = [
    (),
    (1,),
    (0, 4),
    (7,),
    (300,),
    (20000,),
    (5, 3),
    (130, 129),
    (40, 25, 3, 3),
    (3, 5000),
    (3000, 4),
]
MODEL_SHAPES = [(128, 192), (576, 192), (576,), (192,), (192, 768), (192,)]


def build_layout(*shapes):
    return Layout.from_parameters(enumerate(shapes))


def create_feedback(name, layout, device="cpu"):
    return ErrorFeedback(create_compressor(name, layout, device))


def generate_normal(*shape, seed=0, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def generate_layouts(bucket_count=12):
    """Yield random buckets with mixed precisions, a random slice of each, and a few flat layouts."""
    generator = random.Random(0)
    for _ in range(bucket_count):
        bucket = build_layout(*generator.choices(PARAMETER_SHAPES, k=generator.randint(1, 6)))
        bucket = bucket.with_precisions({key: generator.choice([3, 5, 9, 15, 39, 255]) for key in range(6)})
        yield bucket
        yield bucket.slice(*sorted(generator.randint(0, bucket.numel) for _ in range(2)))
    yield from map(Layout.flat, (0, 1, 2, 5, 129))


def run_round_trip(feedback, values, weight=1.0):
    return feedback.compressor.decompress(feedback.compress(values, weight=weight))


def flush_residual(feedback):
    residual = torch.zeros(feedback.compressor.layout.numel, device=feedback.compressor.device)
    feedback.flush_residual(residual)
    return residual
