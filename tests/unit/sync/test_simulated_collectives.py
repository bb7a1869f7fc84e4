"""The Communicator's collectives and state, with all ranks in one process."""

import gc
import weakref
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rackline.codecs.precision import get_error_bound
from rackline.plan import Route, patterns
from rackline.plan.schedule import build_all_reduce_schedule
from rackline.plan.tiers import build_tier_sequences
from rackline.sync import Bucket, Parameter
from rackline.sync.simulator import SimulatedJob
from tests.plans import build_placed_plan, with_codecs

BUCKET_PARAMETERS = (Parameter(0, (96, 128)), Parameter(1, (160, 64)))
BUCKET_NUMEL = 96 * 128 + 160 * 64


def generate_gradients(world_size, numel=BUCKET_NUMEL, seed=0):
    return list(torch.randn(world_size, numel, generator=torch.Generator().manual_seed(seed)))


def get_relative_error(values, expected):
    return ((values - expected).norm() / expected.norm()).item()


@st.composite
def generate_sharded_cases(draw):
    """Draw a Plan and shard sizes: a subgroup of uneven racks in any rank order, with uneven and empty
    shards.
    """
    racks = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    plan = build_placed_plan(racks, processes_per_worker=draw(st.integers(1, 2)))
    ranks = draw(st.lists(st.sampled_from(range(plan.world_size)), min_size=1, unique=True))
    numels = draw(st.lists(st.integers(0, 300), min_size=len(ranks), max_size=len(ranks)))
    return plan.select_ranks(ranks), numels


@given(generate_sharded_cases(), st.sampled_from([("none", "none"), ("bf16", "int8")]))
def test_reduce_scatter_returns_each_ranks_shard_of_the_mean(case, codecs):
    plan, numels = case
    inputs = generate_gradients(plan.world_size, sum(numels))
    originals = [tensor.clone() for tensor in inputs]
    outputs = SimulatedJob(with_codecs(plan, codecs)).run_collective(
        lambda rank, communicator: communicator.reduce_scatter(
            torch.empty(numels[rank]), inputs[rank], shards=numels
        )
    )
    tolerance = 1e-6 if codecs[1] == "none" else 0.05
    torch.testing.assert_close(torch.cat(outputs), torch.stack(inputs).mean(0), rtol=0, atol=tolerance)
    assert all(map(torch.equal, inputs, originals))


@given(generate_sharded_cases(), st.booleans())
def test_all_gather_returns_identical_concatenation_on_every_rank(case, compress):
    plan, numels = case
    (expected,), offsets = generate_gradients(1, sum(numels)), list(accumulate(numels, initial=0))
    outputs = SimulatedJob(with_codecs(plan, ("none", "int8"))).run_collective(
        lambda rank, communicator: communicator.all_gather(
            torch.empty_like(expected),
            expected[offsets[rank] : offsets[rank + 1]],
            shards=numels,
            compress=compress,
        )
    )
    assert all(torch.equal(output, outputs[0]) for output in outputs)
    torch.testing.assert_close(outputs[0], expected, rtol=0, atol=0.05 if compress else 0)


def test_sharded_collective_rejects_tensors_that_do_not_match_the_shards():
    communicator = SimulatedJob(build_placed_plan((1, 1))).communicators[0]
    with pytest.raises(ValueError, match=r"shard sizes \[3, 4\].*\(8,\) and \(3,\)"):
        communicator.reduce_scatter(torch.empty(3), torch.empty(8), shards=[3, 4])


def sum_repeated_steps(job, step_count):
    return sum(job.all_reduce(generate_gradients(2), BUCKET_PARAMETERS) for _ in range(step_count))


@pytest.mark.parametrize("transfer", ["configure", "state_dict"])
def test_residuals_are_applied_after_route_change(transfer):
    job = SimulatedJob(with_codecs(build_placed_plan((1, 1)), ("none", "int4")))
    total, expected = sum_repeated_steps(job, 1), torch.stack(generate_gradients(2)).mean(0)
    assert get_relative_error(total, expected) > 0.05
    if transfer == "configure":
        for communicator in job.communicators:
            communicator.configure(Route.exact("hierarchical", 2))
    else:
        states = [communicator.state_dict() for communicator in job.communicators]
        job = SimulatedJob(with_codecs(build_placed_plan((1, 1)), ("none", "none")))
        for communicator, state in zip(job.communicators, states, strict=True):
            communicator.load_state_dict(state)
    assert get_relative_error(total + sum_repeated_steps(job, 2), 3 * expected) < 1e-6


def test_end_step_resets_residuals_after_overflow_without_a_last_bucket():
    job = SimulatedJob(with_codecs(build_placed_plan((1, 1)), ("none", "int8")))
    for index, scale in enumerate((1e20, torch.inf)):
        gradients = [scale * gradient for gradient in generate_gradients(2, 96 * 128)]
        parameters = (Parameter(index, (96, 128)),)
        buckets = [Bucket(gradient, parameters, index, is_last=False) for gradient in gradients]
        job.run_collective(lambda rank, communicator, buckets=buckets: communicator.all_reduce(buckets[rank]))
    for communicator in job.communicators:
        assert any(feedback.residual.any() for feedback in communicator.list_feedbacks())
        communicator.end_step()
        assert not any(feedback.residual.any() for feedback in communicator.list_feedbacks())


def test_communicator_keeps_no_reference_to_a_reduced_bucket():
    job = SimulatedJob(with_codecs(build_placed_plan((1, 1)), ("none", "int8")))
    gc.disable()
    try:
        result = weakref.ref(
            job.all_reduce([tensor.clone() for tensor in generate_gradients(2)], BUCKET_PARAMETERS)
        )
        assert result() is None
    finally:
        gc.enable()


def test_bucket_rebuild_frees_the_old_chunks_without_garbage_collection():
    job = SimulatedJob(with_codecs(build_placed_plan((1, 1)), ("none", "int8")))
    gc.disable()
    try:
        job.all_reduce(generate_gradients(2), BUCKET_PARAMETERS)
        feedback = weakref.ref(job.communicators[0].list_feedbacks()[0])
        job.all_reduce(generate_gradients(2), BUCKET_PARAMETERS[::-1])
        assert feedback() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("racks", [(1, 1), (1,) * 4])
@pytest.mark.parametrize("error_bound", [get_error_bound(["AdamW"]), get_error_bound(["Muon"])])
def test_adaptive_codec_keeps_the_measured_error_under_the_bound(racks, error_bound):
    job = SimulatedJob(with_codecs(build_placed_plan(racks), ("none", "adaptive")), error_bound=error_bound)
    for step in range(17):
        gradients = [tensor**3 for tensor in generate_gradients(len(racks), seed=step)]  # Heavy-tailed.
        expected = torch.stack(gradients).mean(0)
        result = job.all_reduce(gradients, BUCKET_PARAMETERS)
    assert all(torch.equal(gradient, result) for gradient in gradients)
    assert error_bound / 4 < job.controllers[0].relative_error <= error_bound
    assert get_relative_error(result, expected) < 1.2 * error_bound


def count_work_per_rank(plan):
    """Return the messages of the busiest rank and the shards that it decompresses, as means over chunks."""
    tier_sequence, rotations = build_tier_sequences(plan)[0], range(plan.world_size // 32)
    counts = []
    for rank in (0, plan.world_size // 2 + 1, plan.world_size - 1):
        schedules = [
            build_all_reduce_schedule(tier_sequence, rank, share_decompression=True, rotation=rotation)
            for rotation in rotations
        ]
        rounds = [
            round_
            for schedule in schedules
            for round_ in (*schedule.reduce_rounds, *schedule.gather_rounds, *schedule.copy_rounds)
        ]
        message_count = sum(len(round_.sends) + len(round_.receives) for round_ in rounds)
        counts.append((message_count / len(rotations), max(len(schedule.results) for schedule in schedules)))
    return max(counts)


@pytest.mark.parametrize(("rack_size", "process_count"), [(4, 4), (1, 1)])
def test_work_per_rank_grows_at_most_logarithmically(rack_size, process_count):
    small, large = (
        count_work_per_rank(
            with_codecs(
                build_placed_plan(
                    (rack_size,) * (world_size // rack_size // process_count),
                    processes_per_worker=process_count,
                ),
                ("bf16", "int8"),
            )
        )
        for world_size in (256, 1024)
    )
    assert large[0] <= small[0] * 10 / 8
    assert large[1] == small[1] == patterns.MAX_SHARD_COUNT


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [256, 1024])
def test_all_reduce_returns_the_mean_on_hundreds_of_ranks(world_size):
    plan = build_placed_plan((4,) * (world_size // 16), processes_per_worker=4)
    gradients = generate_gradients(world_size, 4096)
    expected = torch.stack(gradients).mean(0)
    result = SimulatedJob(with_codecs(plan, ("none", "bf16"))).all_reduce(gradients, (Parameter(0, (4096,)),))
    assert get_relative_error(result, expected) < 0.005
    assert all(torch.equal(gradient, result) for gradient in gradients)
