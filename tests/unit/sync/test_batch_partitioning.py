"""The split of global batches among ranks, and its detection from input shapes."""

import itertools
from dataclasses import replace

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from rackline.sync.decentralized.batch_sizes import InputRecorder, SamplerRegistry, find_sample_counts
from rackline.sync.decentralized.partitioner import BatchPartitioner, apportion_samples
from rackline.worker import BalancedSampler
from rackline.worker.runtime_directory import RUNTIME_DIRECTORY_VARIABLE, RuntimeDirectory
from tests.plans import build_placed_plan


def create_partitioner():
    return BatchPartitioner(22, 8, 6, 2, drop_last=False)


def detect_sample_counts(samplers, passes_by_rank):
    rows = []
    for rank, passes in enumerate(passes_by_rank):
        recorder = InputRecorder(samplers, rank)
        for dimensions in passes:
            recorder.record_pass(dimensions)
        rows.append(recorder.pop_row())
    return find_sample_counts(rows, samplers.drawn_sizes)


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=6), st.integers(2, 40))
def test_apportioned_sizes_sum_to_global_batch_within_limits(speeds, batch_size):
    sizes = apportion_samples(batch_size * len(speeds), speeds, 2, batch_size * 3 // 2)
    assert sum(sizes) == batch_size * len(speeds)
    assert 2 <= min(sizes) <= max(sizes) <= batch_size * 3 // 2


@given(
    st.integers(3, 400), st.integers(1, 9), st.lists(st.integers(0, 5), min_size=3, max_size=3), st.randoms()
)
def test_each_sample_is_drawn_once_and_weighted_by_its_batch(sample_count, batch_size, prefetches, random):
    partitioners = [
        BatchPartitioner(sample_count, 3 * batch_size, batch_size * 3 // 2, 3, False) for _ in range(3)
    ]
    samplers = SamplerRegistry()
    for _epoch in range(2):
        drawn_indexes, queues = [], []
        for partitioner, prefetch_count in zip(partitioners, prefetches, strict=True):
            partitioner.begin_epoch()
            queues.append([partitioner.draw_batch() for _ in range(prefetch_count)])
        for _ in range(partitioners[0].batch_count):
            for partitioner, queue in zip(partitioners, queues, strict=True):
                queue.append(partitioner.draw_batch())
            (batch,) = {queue.pop(0) for queue in queues}
            samplers.record_draw(partitioners[0], batch.sizes)
            ranges = [batch.get_range(rank) for rank in range(3)]
            assert all(ranges)
            assert (
                detect_sample_counts(samplers, [[(len(indexes), 1000)] for indexes in ranges]) == batch.sizes
            )
            drawn_indexes += [index for indexes in ranges for index in indexes]
            speeds = [random.uniform(1, 9) for _ in partitioners]
            first_undrawn_batch = max(partitioner.request_count for partitioner in partitioners)
            for partitioner in partitioners:
                partitioner.rebalance_sizes(speeds, first_undrawn_batch)
        assert drawn_indexes == list(range(sample_count))


@pytest.mark.parametrize(
    ("speeds", "sizes"), [([3, 3, 3, 1], (36, 36, 36, 12)), ([1, 1, 1, 0.95], (30,) * 4)]
)
def test_rebalance_changes_sizes_only_above_minimum_speedup(speeds, sizes):
    partitioner = BatchPartitioner(10_000, 120, 45, 4, drop_last=False)
    for _ in range(3):
        partitioner.rebalance_sizes(speeds, 0)
    assert partitioner.sizes == sizes


@pytest.mark.parametrize(
    ("passes_by_rank", "expected"),
    [
        ([[(2, 9)], [(6, 9)]], (2, 6)),
        ([[(4, 2)], [(4, 6)]], (2, 6)),
        ([[(2, 9)] * 3, [(6, 9)] * 3], (6, 18)),
        ([[(50, 9), (2, 9)], [(6, 9)]], (2, 6)),
        ([[(4, 9)], [(4, 9)]], (4, 4)),
        ([[(6, 9)], [(6, 9)]], None),
        ([[(3, 9)], [(5, 9)]], None),
        ([[(2, 9)], []], None),
    ],
    ids=[
        "uneven",
        "sequence-first",
        "accumulated",
        "extra-pass",
        "even",
        "other-data",
        "other-sizes",
        "joined",
    ],
)
def test_sample_counts_are_detected_only_for_drawn_batches(passes_by_rank, expected):
    samplers = SamplerRegistry()
    for sizes in ((4, 4), (2, 6)):
        samplers.record_draw(create_partitioner(), sizes)
    assert detect_sample_counts(samplers, passes_by_rank) == expected


def test_partitioner_is_acquired_once_per_draw_by_one_owner_per_epoch():
    samplers, partitioner = SamplerRegistry(), create_partitioner()
    samplers.record_draw(partitioner, (4, 4))
    assert samplers.acquire_partitioner("first", 2) is partitioner
    assert samplers.acquire_partitioner("first", 2) is None
    samplers.record_draw(partitioner, (4, 4))
    assert samplers.acquire_partitioner("second", 2) is None
    partitioner.begin_epoch()
    assert samplers.acquire_partitioner("second", 2) is partitioner


@pytest.mark.parametrize("world_size", [2, 3, 4, 6])
def test_sampler_keeps_global_batches_after_resize(monkeypatch, tmp_path, world_size):
    plan = replace(build_placed_plan((world_size,)), base_worker_count=4)
    RuntimeDirectory(tmp_path).reset_generation(plan)
    monkeypatch.setenv(RUNTIME_DIRECTORY_VARIABLE, str(tmp_path))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: world_size)
    batches_by_rank = []
    for rank in range(world_size):
        monkeypatch.setattr(dist, "get_rank", lambda rank=rank: rank)
        batches_by_rank.append(list(BalancedSampler(range(64), batch_size=8, shuffle=False)))
    global_batches = [list(itertools.chain(*batches)) for batches in zip(*batches_by_rank, strict=True)]
    assert global_batches == [list(range(32)), list(range(32, 64))]
