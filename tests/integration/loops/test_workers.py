"""Loops on multiple worker processes. Process startup dominates, so each group runs several checks."""

import contextlib
import os
import signal
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import scipy.sparse

from rackline import loops
from rackline.loops import (
    Accumulator,
    DependenceError,
    DistArray,
    LoopError,
    UnsupportedError,
    WriteBuffer,
    parallel_for,
)
from tests.integration.loops.ranks import run_workers
from tests.loop_bodies import generate_case

pytestmark = pytest.mark.slow

BODY_COUNT = int(os.environ.get("LOOP_BODIES", 160))


def shard_array(array):
    return DistArray.from_rows(array.shape, lambda start, stop: array[start:stop], array.dtype)


def get_replay_order(loop):
    return [iteration for clock in loop.tiles() for tile in clock for iteration in tile]


def run_generated_loops(directory):
    directory = directory / str(loops.workers().rank)
    directory.mkdir()
    coverage = Counter()
    for seed in range(BODY_COUNT):
        case = generate_case(seed, directory)
        for convert in (np.copy, shard_array):
            a, b, order = case.make_arguments()
            a = convert(a)
            b = a if case.is_aliased else convert(b)
            loop = case.build_loop()
            with contextlib.suppress(
                DependenceError, *([UnsupportedError] if convert is shard_array else [])
            ):
                loop(a, b, order)
                expected = case.run_serially(
                    case.get_serial_order() if case.ordered else get_replay_order(loop)
                )
                result = [array.gather() if convert is shard_array else array for array in (a, b)]
                assert np.array_equal(result, expected), f"{seed} {convert.__name__}\n{case.text}"
                coverage.update(
                    (loop.schedule.kind, placement.kind, convert is shard_array)
                    for placement in loop.schedule.placements.values()
                )
    return coverage


def test_generated_loops_match_serial_order_or_schedule_replay(tmp_path):
    coverage = run_workers(3, run_generated_loops, tmp_path)[0]
    for is_sharded, fallback_placement in ((False, "exchanged"), (True, "prefetched")):
        expected = [
            ("1d", "local"),
            ("2d", "rotating"),
            ("wavefront", "rotating"),
            ("wavefront", fallback_placement),
            ("skewed", fallback_placement),
        ]
        assert all(coverage[(*combination, is_sharded)] for combination in expected), coverage


def generate_ratings(users=60, items=40, count=900):
    rng = np.random.default_rng(0)
    positions = rng.integers(users, size=count), (items * rng.random(count) ** 3).astype(int)
    return scipy.sparse.coo_array((rng.uniform(1, 5, count), positions), (users, items))


def generate_factors(matrix):
    return [np.random.default_rng(length).normal(0, 0.3, (length, 4)) for length in matrix.shape]


def apply_sgd_step(i, j, value, users, items):
    error = value - (users[i, 0] * items[j, 0] + users[i, 1] * items[j, 1])
    previous_row = users[i].copy()
    users[i] += 0.05 * error * items[j]
    items[j] += 0.05 * error * previous_row


def count_entries(i, j, value, counts, total, largest):
    counts[j % 7] += 1
    total.add(value)
    largest.add(value)


def scatter_add(i, indices, table):
    table[indices[i]] += i


def check_sharded_entries_match_serial_result():
    matrix, requested_parts = generate_ratings(), []

    def read_part(part):
        requested_parts.append(part)
        return [array[part : part + 300] for array in (matrix.row, matrix.col, matrix.data)]

    data = DistArray.sparse(matrix.shape, [0, 300, 600], read_part)
    assert sorted(part for parts in loops.workers().all_gather_json(requested_parts) for part in parts) == [
        0,
        300,
        600,
    ]
    expected, users, items = generate_factors(matrix), *map(shard_array, generate_factors(matrix))
    loop = parallel_for(over=data, ordered=True)(apply_sgd_step)
    for _ in range(2):
        loop(users, items)
        for entry in sorted(
            zip(matrix.row, matrix.col, matrix.data, strict=True), key=lambda entry: entry[:2]
        ):
            apply_sgd_step(*entry, *expected)
    assert np.array_equal(users.gather(), expected[0]) and np.array_equal(items.gather(), expected[1])
    assert np.array_equal(
        users.take([[3, -1], [3, loops.workers().rank]]), expected[0][[[3, -1], [3, loops.workers().rank]]]
    )


def check_buffers_and_accumulators_merge_all_updates():
    matrix = generate_ratings()
    counts, total, largest = np.zeros(7, np.uint16), Accumulator(), Accumulator("max")
    parallel_for(over=matrix)(count_entries)(WriteBuffer(counts, merges=3), total, largest)
    assert np.array_equal(counts, np.bincount(matrix.col % 7))
    assert (total.value, largest.value) == (pytest.approx(matrix.data.sum()), matrix.data.max())

    indices, loop = matrix.col - 20, parallel_for(over=matrix.nnz)(scatter_add)
    sums = np.bincount(indices % 50, np.arange(matrix.nnz), minlength=50)
    for combine, divisor in (("sum", 1), ("mean", loops.workers().count)):
        table = DistArray(50)
        loop(indices, WriteBuffer(table, merges=2, combine=combine))
        assert np.allclose(table.gather(), sums / divisor)


def check_write_buffer_preserves_infinities():
    table = np.array([0, -np.inf])
    parallel_for(over=8)(scatter_add)(np.zeros(8, int), WriteBuffer(table))
    assert table.tolist() == [28, -np.inf]


def check_balanced_rows_are_not_resharded():
    matrix = scipy.sparse.random(400, 400, density=0.04, random_state=0)
    arrays = list(map(shard_array, generate_factors(matrix)))
    blocks = [array.local for array in arrays]
    parallel_for(over=matrix)(apply_sgd_step)(*arrays)
    assert all(array.local is block for array, block in zip(arrays, blocks, strict=True))


def check_error_propagates_to_all_workers():
    indices = np.arange(40)
    indices[-1] = 99
    is_last_rank = loops.workers().rank == loops.workers().count - 1
    for table in (np.zeros(50), DistArray(50)):
        with pytest.raises(IndexError if is_last_rank else LoopError, match="out of bounds"):
            parallel_for(over=40)(scatter_add)(indices, WriteBuffer(table))


def check_mismatched_inputs_raise_and_written_arrays_are_broadcast():
    rank, matrix = loops.workers().rank, generate_ratings()
    with pytest.raises(LoopError, match="`indices` differs between workers 0 and 1"):
        parallel_for(over=40)(scatter_add)(np.roll(np.arange(5000), rank), WriteBuffer(np.zeros(5000)))
    with pytest.raises(LoopError, match="`over` differs"):
        parallel_for(over=matrix * (rank + 1))(apply_sgd_step)(*generate_factors(matrix))
    loop, seeded = parallel_for(over=matrix)(apply_sgd_step), generate_factors(matrix)
    unseeded = [array + rank for array in generate_factors(matrix)]
    loop(*seeded)
    loop(*unseeded)
    assert all(map(np.array_equal, seeded, unseeded, strict=True))


def check_noncontiguous_arrays_are_updated_in_place():
    matrix = generate_ratings()
    loop, expected = parallel_for(over=matrix)(apply_sgd_step), generate_factors(matrix)
    backing_array = np.zeros((60, 8))
    users, items = backing_array[:, ::2], np.asfortranarray(expected[1])
    users[...] = expected[0]
    loop(users, items)
    loop(*expected)
    assert (
        np.array_equal(users, expected[0])
        and np.array_equal(items, expected[1])
        and not backing_array[:, 1::2].any()
    )


def check_more_workers_than_rows_matches_replay():
    matrix = generate_ratings(2, 3, 5)
    loop, expected, arrays = (
        parallel_for(over=matrix)(apply_sgd_step),
        generate_factors(matrix),
        list(map(shard_array, generate_factors(matrix))),
    )
    loop(*arrays)
    for entry in get_replay_order(loop):
        apply_sgd_step(*entry, *expected)
    assert all(np.array_equal(array.gather(), other) for array, other in zip(arrays, expected, strict=True))


def check_mismatched_collective_calls_are_reported():
    matrix = generate_ratings()
    loop, array = parallel_for(over=matrix)(apply_sgd_step), DistArray(10)
    calls = {"save": lambda: loops.save("unused"), "load": lambda: loops.load("unused")}
    for name, call in (calls | {"gather": array.gather, "take": lambda: array.take([0])}).items():
        with pytest.raises(LoopError, match=rf"worker 0 called {name}\(\) and worker 1 called a loop"):
            loop(*generate_factors(matrix)) if loops.workers().rank else call()


def run_checks(checks):
    for check in checks:
        check()


def test_interpreted_loops_pass_distributed_checks_on_four_workers():
    checks = [
        check_sharded_entries_match_serial_result,
        check_buffers_and_accumulators_merge_all_updates,
        check_write_buffer_preserves_infinities,
        check_balanced_rows_are_not_resharded,
        check_error_propagates_to_all_workers,
        check_mismatched_inputs_raise_and_written_arrays_are_broadcast,
        check_noncontiguous_arrays_are_updated_in_place,
        check_more_workers_than_rows_matches_replay,
        check_mismatched_collective_calls_are_reported,
    ]
    run_workers(4, run_checks, checks)


def test_compiled_loops_pass_distributed_checks_on_two_workers():
    checks = [
        check_sharded_entries_match_serial_result,
        check_error_propagates_to_all_workers,
    ]
    run_workers(2, run_checks, checks, jit_enabled=True)


def update_factors(i, j, value, users, items):
    users[i, 0] += items[j, 0]
    items[j, 1] += users[i, 1]


def save_and_measure_memory(directory):
    loop = parallel_for(over=generate_ratings(2000, 2000))(update_factors)
    loop(DistArray((2000, 2)), DistArray((2000, 2)))
    tracemalloc.start()
    users, items = (DistArray.normal((2000, 1000), seed=seed) for seed in (0, 1))
    loop(users, items)
    peak = tracemalloc.get_traced_memory()[1]
    loops.save(directory / "shared", items=items, bias=np.arange(5), done=7)
    with pytest.raises(LoopError, match="storage that all workers share"):
        loops.save(directory / f"own{loops.workers().rank}", items=DistArray(10))
    loops.workers().all_gather_json(None)  # Wait for rank 0 to clean up.
    assert not list(directory.glob("own*/arrays-*"))
    return peak, float(items.gather().sum())


def load_and_sample(directory):
    saved = loops.load(directory / "shared")
    assert saved["done"] == 7 and saved["bias"].tolist() == [0, 1, 2, 3, 4]
    assert len(saved["items"].local) <= 667
    return float(saved["items"].gather().sum()), DistArray.normal((999, 300), seed=3).gather()


def test_memory_is_sharded_and_checkpoint_loads_with_different_worker_count(tmp_path):
    peaks, sums = zip(*run_workers(6, save_and_measure_memory, tmp_path), strict=True)
    # The columns are sorted by popularity, the worst case: a worker holds up to twice its share of rows.
    assert max(peaks) < 2.6 * (2 * 2000 * 1000 * 8) / 6
    for total, samples in run_workers(3, load_and_sample, tmp_path):
        assert total == sums[0]
        assert np.array_equal(samples, DistArray.normal((999, 300), seed=3).local)
    assert loops.load(tmp_path / "shared")["items"].local.sum() == sums[0]


def kill_worker_during_loop():
    matrix = generate_ratings()
    loop, arrays = parallel_for(over=matrix)(apply_sgd_step), generate_factors(matrix)
    loop(*arrays)
    if loops.workers().rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        loop(*arrays)
    return "raised"


def test_killed_worker_raises_on_surviving_worker():
    assert run_workers(2, kill_worker_during_loop, may_die=[1]) == ["raised", None]
