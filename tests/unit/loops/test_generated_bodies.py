import itertools
import os
from collections import Counter

import numpy as np
import pytest

from rackline.loops import DependenceError
from tests.loop_bodies import generate_case, trace_accesses

BODY_COUNT = int(os.environ.get("LOOP_BODIES", 400))


@pytest.fixture(scope="module")
def schedulable_cases(tmp_path_factory):
    directory, cases = tmp_path_factory.mktemp("bodies"), []
    for seed in range(BODY_COUNT):
        case = generate_case(seed, directory)
        loop = case.build_loop()
        try:
            loop.explain(*case.make_arguments())
        except DependenceError:
            continue
        cases.append((case, loop))
    return cases


def test_generated_bodies_cover_every_schedule_kind_and_rejection(schedulable_cases):
    kinds = Counter((loop.schedule.kind, case.ordered) for case, loop in schedulable_cases)
    expected = [*itertools.product(["1d", "wavefront", "skewed"], [False, True]), ("2d", False)]
    assert all(kinds[key] >= 3 for key in expected), kinds
    assert BODY_COUNT / 2 < len(schedulable_cases) < BODY_COUNT * 0.9


def test_concurrent_tiles_have_no_conflicting_accesses(schedulable_cases):
    for case, loop in schedulable_cases:
        accesses = trace_accesses(case)
        for workers in (2, 3, 5):
            for clock in loop.tiles(workers):
                reads, writes = (
                    [set().union(*(accesses[iteration][mode] for iteration in tile)) for tile in clock]
                    for mode in (0, 1)
                )
                for writer, other in itertools.permutations(range(workers), 2):
                    assert not writes[writer] & (reads[other] | writes[other]), case.text


def test_tiles_cover_each_iteration_once_and_preserve_ordered_results(schedulable_cases):
    for case, loop in schedulable_cases:
        serial = case.get_serial_order()
        for workers in (2, 5):
            replay = [iteration for clock in loop.tiles(workers) for tile in clock for iteration in tile]
            assert sorted(replay) == sorted(serial), case.text
            if case.ordered:
                assert np.array_equal(case.run_serially(replay), case.run_serially(serial)), case.text


def check_single_worker_result(case, loop):
    arguments = case.make_arguments()
    loop(*arguments)
    [[replay]] = loop.tiles()
    assert np.array_equal(arguments[:2], case.run_serially(replay)), case.text


def test_interpreted_kernel_matches_serial_replay(schedulable_cases):
    for case, loop in schedulable_cases:
        check_single_worker_result(case, loop)


def test_compiled_kernel_matches_serial_replay(schedulable_cases, jit_enabled):
    short_cases = [
        (case, loop)
        for case, loop in schedulable_cases
        if case.text.count("\n") < 4 and "np." not in case.text
    ]
    for case, loop in {loop.schedule.kind: (case, loop) for case, loop in short_cases}.values():
        check_single_worker_result(case, loop)
