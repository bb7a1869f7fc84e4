import itertools

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from rackline.loops import parallel_for
from rackline.loops.schedule import Schedule
from rackline.loops.space import make_iteration_space
from rackline.loops.tiling import Tiling, TilingConfig, compute_balanced_boundaries
from rackline.loops.transfers import plan_block_moves


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=60), st.integers(1, 12))
def test_balanced_parts_exceed_mean_by_at_most_max_weight(weights, part_count):
    boundaries = compute_balanced_boundaries(np.array(weights), part_count)
    assert boundaries == sorted(boundaries) and (boundaries[0], boundaries[-1], len(boundaries)) == (
        0,
        len(weights),
        part_count + 1,
    )
    assert max(sum(weights[a:b]) for a, b in itertools.pairwise(boundaries)) <= sum(
        weights
    ) / part_count + max(weights)


def test_tiles_are_balanced_for_skewed_data():
    positions = (5000 * np.random.default_rng(0).random((2, 40_000)) ** 3).astype(int)

    @parallel_for(over=scipy.sparse.coo_array((np.ones(40_000), tuple(positions)), (5000, 5000)))
    def sum_entries(i, j, value, rows, columns):
        rows[i] += value
        columns[j] += value

    critical_path_length = sum(max(map(len, clock)) for clock in sum_entries.tiles(4))
    assert critical_path_length < 1.15 * 40_000 / 4


@pytest.mark.parametrize("worker_count", [2, 3, 8])
def test_rotation_sends_blocks_to_previous_rank_one_clock_early(worker_count):
    tiling = Tiling.from_space(
        make_iteration_space((100, 100)), TilingConfig(Schedule("2d", 0, 1), 1, frozenset()), worker_count
    )
    rotation = plan_block_moves(tiling, starts_at_owner=True)
    assert len(rotation) == 2 * worker_count * worker_count
    assert all(move.target == (move.source - 1) % worker_count for move in rotation)
    assert all(
        move.arrival_clock - move.send_clock == 2
        for move in rotation
        if move.arrival_clock < tiling.clock_count
    )
