"""Each route's arithmetic, on buckets that are passed directly to a Communicator."""

import re
import time
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rackline.codecs import Layout
from rackline.codecs.precision import QUANTIZERS
from rackline.plan.network import Network
from rackline.plan.strategy_registry import get_strategy_spec
from rackline.sync import Bucket, Parameter
from rackline.sync.offload.switch import RESIDUAL_DECAY
from rackline.sync.offload.tree import AggregatorTree, create_compressors
from tests.integration.offload.jobs import (
    build_engine_plan,
    build_server_plan,
    build_switch_plan,
    create_communicator,
    run_job,
    start_roles,
)
from tests.ranks import create_context, run_ranks

pytestmark = pytest.mark.slow

BUCKET_PARAMETERS = (Parameter(0, (7,)), Parameter(1, (601, 500)), Parameter(2, (33, 41)))
BUCKET_NUMEL = 7 + 601 * 500 + 33 * 41
SMALL_MEMORY = 2**18
CANCELED_ROWS = slice(1007, 2007)


def generate_gradients(rank, step=0, numel=BUCKET_NUMEL):
    return torch.randn(numel, generator=torch.Generator().manual_seed(1000 * step + rank))


def compute_mean(world_size, step=0, numel=BUCKET_NUMEL):
    return sum(generate_gradients(rank, step, numel).double() for rank in range(world_size)) / world_size


def reduce_bucket(communicator, values, parameters=BUCKET_PARAMETERS):
    return communicator.all_reduce(Bucket(values, parameters)).wait()


def get_identical_result(results):
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0, equal_nan=True)
    return results[0]


BUCKET_NUMELS = (1, 3, 255, 4097, BUCKET_NUMEL)


def reduce_each_numel(rank, plan):
    communicator = create_communicator(plan, create_context())
    return [
        reduce_bucket(communicator, generate_gradients(rank, 0, numel), (Parameter(numel, (numel,)),))
        for numel in BUCKET_NUMELS
    ]


@pytest.mark.parametrize(
    "plan",
    [
        build_server_plan(racks=(3, 2), server_count=4),
        build_server_plan(racks=(1, 1), server_count=1, processes_per_worker=2),
        build_switch_plan(racks=(2, 1, 2), parents=[1, None, 0], memory=SMALL_MEMORY),
        build_switch_plan(racks=(1, 1), processes_per_worker=2),
        build_engine_plan(racks=(1, 3, 1)),
        build_engine_plan(racks=(1, 1), processes_per_worker=3),
        build_engine_plan(racks=(1,), processes_per_worker=2),
    ],
    ids=["servers", "servers-pods", "switch-chain", "switch-pods", "nic", "nic-pods", "nic-one-pod"],
)
def test_uncompressed_route_returns_mean_on_every_rank(plan):
    for numel, result in zip(
        BUCKET_NUMELS, get_identical_result(run_job(plan, reduce_each_numel)), strict=True
    ):
        torch.testing.assert_close(
            result.double(), compute_mean(plan.world_size, 0, numel), rtol=0, atol=1e-6
        )


def reduce_constant_gradient(rank, plan, step_count):
    communicator = create_communicator(plan, create_context())
    results = [reduce_bucket(communicator, generate_gradients(rank)) for _ in range(step_count)]
    return results[0], sum(results) / step_count


@pytest.mark.parametrize(
    "plan", [build_server_plan("int8"), build_engine_plan("int8")], ids=["servers", "nic"]
)
def test_error_feedback_delivers_compression_error_in_later_steps(plan):
    first, mean_over_steps = get_identical_result(run_job(plan, reduce_constant_gradient, 40))
    expected = compute_mean(plan.world_size)
    assert (first - expected).norm() > 0.005 * expected.norm()
    assert (mean_over_steps - expected).norm() < 0.2 * (first - expected).norm()


def reduce_quantized(rank, plan):
    communicator = create_communicator(plan, create_context())
    return reduce_bucket(communicator, generate_gradients(rank)), communicator.get_traffic()[0].sent_bytes


@pytest.mark.parametrize(
    "plan",
    [build_switch_plan("int4", (3,)), build_switch_plan("int4", (2, 1, 1), SMALL_MEMORY, [None, 0, 1])],
    ids=["one-rack", "chain"],
)
def test_switch_uploads_levels_once_and_error_scales_with_rounding_count(plan):
    results, sent_bytes = zip(*run_job(plan, reduce_quantized), strict=True)
    expected = compute_mean(plan.world_size)
    rounding_count = get_strategy_spec(plan.route).count_roundings(Network(plan), plan.route.codecs)
    error = (get_identical_result(results) - expected).norm() / expected.norm()
    assert 0.05 < error < 1.05 * QUANTIZERS[15].nominal_error * rounding_count**0.5
    assert max(sent_bytes) < 4 * BUCKET_NUMEL / 7


def run_top_k_steps(rank, plan):
    communicator = create_communicator(plan, create_context())
    # Like real gradients, the magnitudes vary from one range to the next.
    scales = 2.0 ** (torch.arange(BUCKET_NUMEL) // 512 % 4)
    values = generate_gradients(rank) * scales
    # The largest entries of each rank cancel, and must not be sent.
    values[CANCELED_ROWS] = 20.0 * (rank - 1)
    first, second = (
        reduce_bucket(communicator, step) for step in (values.clone(), torch.zeros(BUCKET_NUMEL))
    )
    reduce_bucket(communicator, values * 1e6)
    after_outlier = reduce_bucket(communicator, values.clone())
    dist.all_reduce(values)
    return first, second, after_outlier, values / plan.world_size


def select_from_exact_sum(plan, total):
    """Return the replies to `total` if the uploads had no rounding error."""
    layout, replies = Layout.from_parameters(BUCKET_PARAMETERS), []
    for start, stop in pairwise(
        (0, *AggregatorTree(plan).get_chunk_boundaries("topk", layout), layout.numel)
    ):
        _, compressor = create_compressors("topk", layout.slice(start, stop))
        replies.append(compressor.decompress(compressor.compress(total[start:stop])))
    return torch.cat(replies)


@pytest.mark.parametrize(
    "plan",
    [
        build_switch_plan("topk", racks=(3,), memory=2**23),
        build_switch_plan("topk", racks=(3,), memory=SMALL_MEMORY),
        build_switch_plan("topk", racks=(2, 1), memory=2**23),
    ],
    ids=["one-rack", "small-memory", "tree"],
)
def test_top_k_selects_from_sum_and_keeps_residual(plan):
    first, second, after_outlier, mean = get_identical_result(run_job(plan, run_top_k_steps))
    torch.testing.assert_close(first[:7], mean[:7])
    assert first[CANCELED_ROWS].abs().max() < 0.2
    residual = RESIDUAL_DECAY * (mean - first)
    residual[:7] = 0
    for result, total in ((first, mean), (second, residual)):
        expected = select_from_exact_sum(plan, total)
        k, is_common = expected.count_nonzero(), (result != 0) & (expected != 0)
        assert k > 0.08 * BUCKET_NUMEL and 0.99 * k <= result.count_nonzero() <= 1.01 * k
        assert is_common.sum() >= 0.97 * k
        assert (result - expected)[is_common].norm() < 0.03 * expected.norm()
    assert torch.equal(after_outlier, first)


def reduce_non_finite_values(rank, plan):
    communicator = create_communicator(plan, create_context())
    results = []
    for non_finite in (torch.inf, -torch.inf, torch.nan):
        values = generate_gradients(rank) * 1e20
        if rank == 2:
            values[BUCKET_NUMEL // 3] = non_finite
        results.append(bool(reduce_bucket(communicator, values).isfinite().all()))
        results.append(float(reduce_bucket(communicator, torch.zeros(BUCKET_NUMEL)).abs().max()))
    return results


@pytest.mark.parametrize(
    "plan",
    [
        build_server_plan("int4"),
        build_switch_plan(),
        build_switch_plan("int4"),
        build_switch_plan("topk"),
        build_engine_plan("int4"),
    ],
    ids=["servers", "switch", "switch-int4", "switch-topk", "nic"],
)
def test_overflow_propagates_to_all_ranks_and_resets_residuals(plan):
    assert run_job(plan, reduce_non_finite_values) == [[False, 0.0] * 3] * 3


def count_sent_bytes(rank, plan):
    communicator = create_communicator(plan, create_context())
    reduce_bucket(communicator, generate_gradients(rank))
    node, rack = communicator.get_traffic()
    return node.sent_bytes, rack.sent_bytes


def test_largest_tensor_is_sharded_equally_across_servers():
    for total_bytes, cross_rack_bytes in run_job(build_server_plan(), count_sent_bytes):
        assert total_bytes == 4 * BUCKET_NUMEL
        assert cross_rack_bytes == pytest.approx(2 * BUCKET_NUMEL, rel=1e-3)


def get_peak_memory(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def reduce_growing_models(rank, plan, pids):
    peaks = []
    for numel in (2**21, 2**24):
        values = generate_gradients(rank, numel=2**16).repeat(numel // 2**16)
        reduce_bucket(create_communicator(plan, create_context()), values, (Parameter(0, (numel,)),))
        dist.barrier()
        peaks.append([get_peak_memory(pid) for pid in pids])
    dist.barrier()
    return peaks


@pytest.mark.parametrize("codec", ["int8", "topk"])
def test_aggregator_memory_is_independent_of_model_size(codec):
    with start_roles(build_switch_plan(codec, racks=(1, 1))) as (plan, roles):
        small, large = run_ranks(2, reduce_growing_models, plan, [role.pid for role in roles])[0]
    # The gradients grew by 56 MiB.
    assert max(after - before for before, after in zip(small, large, strict=True)) < 12 * 2**20


def reduce_on_gpu(rank, plan):
    device = torch.device("cuda", 0)
    communicator = create_communicator(plan, create_context(device=device))
    return [reduce_bucket(communicator, generate_gradients(rank, step).to(device)).cpu() for step in range(3)]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    "plan", [build_server_plan(), build_server_plan(staleness=1), build_switch_plan(), build_engine_plan()]
)
def test_gpu_gradients_are_reduced_through_pinned_memory(plan):
    for step, result in enumerate(get_identical_result(run_job(plan, reduce_on_gpu))[plan.staleness :]):
        torch.testing.assert_close(result.double(), compute_mean(3, step), rtol=0, atol=1e-6)


STALENESS, STEP_COUNT = 2, 6


def reduce_with_straggler(rank, plan):
    """Return each step's result, with rank 1 delayed until rank 0 reaches the staleness bound."""
    communicator, store = create_communicator(plan, create_context()), create_context("straggler").store
    if rank == 1:
        store.wait([f"finished/{STALENESS - 1}"])
        time.sleep(0.2)
        assert not store.check([f"finished/{STALENESS}"])
    results = []
    for step in range(STEP_COUNT):
        values = generate_gradients(rank, step)
        if step == 0:
            futures = [communicator.all_reduce(Bucket(values, BUCKET_PARAMETERS))]
        else:
            futures = [
                communicator.all_reduce(Bucket(values[7:], BUCKET_PARAMETERS[1:], 0, is_last=False)),
                communicator.all_reduce(Bucket(values[:7], BUCKET_PARAMETERS[:1], 1)),
            ]
        torch.futures.wait_all(futures)
        results.append(values)
        if rank == 0:
            store.set(f"finished/{step}", "")
    dist.barrier()
    return results


def test_stale_ranks_apply_identical_sums_without_waiting_for_straggler():
    results = get_identical_result(run_job(build_server_plan(staleness=STALENESS), reduce_with_straggler))
    for step, result in enumerate(results):
        expected = (
            compute_mean(3, step - STALENESS) if step >= STALENESS else torch.zeros(BUCKET_NUMEL).double()
        )
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=1e-6)
