"""The data and the workers of the parallel loop benchmarks, which need root for their network namespaces."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks.network import create_rack_network
from benchmarks.training import run_ranks
from workloads.examples import factorise

PASS_COUNT, FACTOR_COUNT = 20, 100


def run_workers(
    count: int, function: Callable[..., Any], *arguments: Any, link_bandwidth: float | None = None
) -> list[Any]:
    with create_rack_network([count], link_bandwidth) as network:
        return run_ranks(network, function, *arguments)


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def load_split_ratings() -> list[Any]:
    table = factorise.load_movielens()
    return factorise.split_ratings(*(table[column].to_numpy() for column in ("user", "item", "rating")))


def generate_ratings(shape: tuple[int, int], count: int) -> Any:
    """Return `count` ratings in random order, with log-normal user and item popularity."""
    rng = np.random.default_rng(0)
    popularities = [rng.lognormal(0, sigma, length) for length, sigma in zip(shape, (1.1, 1.6), strict=True)]
    positions = [
        np.repeat(
            np.arange(len(popularity), dtype=np.int32), rng.multinomial(count, popularity / popularity.sum())
        )
        for popularity in popularities
    ]
    for indices in positions:
        rng.shuffle(indices)
    return scipy.sparse.coo_array((rng.standard_normal(count, np.float32), tuple(positions)), shape)
