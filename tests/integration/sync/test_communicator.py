"""The Communicator on real gloo ranks, without DDP."""

import os
import random
import signal
import time
from itertools import product

import pytest
import torch
import torch.distributed as dist

from rackline.plan import Fabric, Level, Member, Plan, patterns
from rackline.sync import Bucket, CommContext, Communicator, Parameter
from tests.plans import build_placed_plan, with_codecs
from tests.ranks import create_context, run_ranks

pytestmark = pytest.mark.slow

BUCKET_SIZES = (1, 3, 50, 4099, 70001)
CODEC_CHOICES = [("none", "none"), ("none", "int8"), ("bf16", "int4"), ("int8", "none"), ("int8", "int8")]


def generate_gradient(rank, size, dtype=torch.float32):
    return torch.randn(size, generator=torch.Generator().manual_seed(rank * 7919 + size)).to(dtype)


def compute_mean(world_size, size, dtype=torch.float32):
    return sum(generate_gradient(rank, size, dtype).double() for rank in range(world_size)) / world_size


def build_bucket(values, index=0, is_last=True):
    return Bucket(values, (Parameter(index, (values.numel(),)),), index, is_last)


def get_relative_error(values, expected):
    return ((values.double() - expected).norm() / expected.norm()).item()


def create_communicator(plan, name="", **fields):
    communicator = Communicator(plan, create_context(name, **fields))
    communicator.connect().chunk_numel = 8192
    return communicator


def all_reduce_all_sizes(rank, plans, dtype, is_batched):
    results = []
    for name, plan in enumerate(plans):
        communicator = create_communicator(plan, name, device_group=dist.group.WORLD if is_batched else None)
        futures = [
            communicator.all_reduce(
                build_bucket(generate_gradient(rank, size, dtype), index, size == BUCKET_SIZES[-1])
            )
            for index, size in enumerate(BUCKET_SIZES)
        ]
        results.append([future.wait() for future in futures])
        communicator.close()
    return results


def assert_all_ranks_get_the_mean(plans, dtype=torch.float32, is_batched=False, run=all_reduce_all_sizes):
    world_size = plans[0].world_size
    results_by_rank = run_ranks(world_size, run, plans, dtype, is_batched)
    expected = [compute_mean(world_size, size, dtype) for size in BUCKET_SIZES]
    bounds = {"none": 4 * torch.finfo(dtype).eps, "bf16": 0.01, "int8": 0.04, "int4": 0.4}
    for index, plan in enumerate(plans):
        bound = max(bounds[codec] for codec in ("none", *plan.route.codecs))
        first = results_by_rank[0][index]
        for results in results_by_rank[1:]:
            assert all(map(torch.equal, first, results[index])), plan.route
        assert get_relative_error(torch.cat(first), torch.cat(expected)) < bound, plan.route
        for values, mean in zip(first, expected, strict=True):
            assert (values - mean).abs().max() < 4 * bound, (plan.route, len(mean))


@pytest.mark.parametrize(
    ("racks", "process_count"), [((2, 2), 1), ((3, 2), 1), ((1, 3, 2), 1), ((2, 1), 2), ((3,), 1), ((1,), 1)]
)
def test_all_reduce_returns_identical_mean_on_all_ranks(racks, process_count):
    plan = build_placed_plan(racks, processes_per_worker=process_count)
    stages = [("mesh", "mesh"), ("ring", "ring"), ("server", "ring"), ("mesh", "server"), ("skip", "mesh")]
    plans = [with_codecs(plan, *choice) for choice in product(CODEC_CHOICES[:3], stages)]
    plans += [with_codecs(plan, codecs) for codecs in CODEC_CHOICES[3:]]
    assert_all_ranks_get_the_mean([*plans, with_codecs(plan, ("none", "int8"), strategy="allreduce")])


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("nodes", ["aabb", "aaabbc", "abb"])
def test_all_reduce_with_decompression_shared_within_nodes(nodes, is_batched):
    workers = tuple(Member(node, domains=(node, f"r{node == 'a'}")) for node in nodes)
    plan = Plan(workers=workers, levels=(Level("node"), Level("rack")), accelerated=True)
    plans = [with_codecs(plan, codecs) for codecs in CODEC_CHOICES[:3]]
    assert_all_ranks_get_the_mean(plans, is_batched=is_batched)


def all_reduce_with_two_owners(rank, plans, dtype, is_batched):
    patterns.MAX_SHARD_COUNT = 2
    return all_reduce_all_sizes(rank, plans, dtype, is_batched)


@pytest.mark.parametrize(("racks", "process_count"), [((3, 2), 1), ((1, 3, 2), 1), ((2, 1), 2)])
def test_all_reduce_with_rotating_shard_owners(racks, process_count):
    plan = build_placed_plan(racks, processes_per_worker=process_count)
    stages = [("mesh", "mesh"), ("ring", "ring"), ("server", "mesh"), ("mesh", "server")]
    plans = [with_codecs(plan, *choice) for choice in product(CODEC_CHOICES[:3], stages)]
    assert_all_ranks_get_the_mean(plans, run=all_reduce_with_two_owners)


def test_all_reduce_over_three_levels():
    paths = [("a", "z0"), ("a", "z0"), ("b", "z0"), ("c", "z1"), ("c", "z1"), ("d", "z2")]
    plan = Plan(
        workers=tuple(Member(f"n{index}", domains=(f"n{index}", *path)) for index, path in enumerate(paths)),
        levels=(Level("node"), Level("rack"), Level("zone")),
    )
    assert_all_ranks_get_the_mean(
        [
            with_codecs(plan, ("none",) * 3),
            with_codecs(plan, ("bf16", "int8", "int4"), ("ring", "mesh", "ring")),
        ]
    )


def test_all_reduce_on_full_and_partial_fabrics():
    grid = tuple(product(range(2), range(3)))
    plans = [
        with_codecs(
            build_placed_plan((6,), fabric=Fabric(kind, (2, 3), coordinates, ("lo", "lo"))),
            (codec, "none"),
            (stage,) * 2,
        )
        for kind, stage in (("bcube", "mesh"), ("torus", "ring"))
        for codec in ("none", "int8")
        for coordinates in (grid, grid[1:] + grid[:1], (*grid[:5], (2, 2)))
    ]
    assert_all_ranks_get_the_mean(plans)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_all_reduce_supports_other_dtypes(dtype):
    choices = product([(2, 2), (1, 1, 2)], [("none", "none"), ("bf16", "int4"), ("none", "int8")])
    assert_all_ranks_get_the_mean(
        [with_codecs(build_placed_plan(racks), codecs) for racks, codecs in choices], dtype
    )


def test_batched_p2p_executor_returns_identical_mean_on_all_ranks():
    choices = product(CODEC_CHOICES[:3], [("mesh", "mesh"), ("ring", "server")])
    plans = [with_codecs(build_placed_plan((3, 2)), *choice) for choice in choices]
    assert_all_ranks_get_the_mean(plans, is_batched=True)


def compare_sharded_collectives_with_torch(rank, plan):
    """Compare the sharded collectives with torch's, on a random subgroup and shard sizes for each seed.

    Torch takes equal shards, so its inputs are padded.
    """
    compared_count = 0
    for seed in range(12):
        rng = random.Random(seed)
        ranks = sorted(rng.sample(range(plan.world_size), rng.randint(2, plan.world_size)))
        numels = [rng.choice((0, 1, 17, 5000, 300_000)) for _ in ranks] if seed % 3 else [4099] * len(ranks)
        group = dist.new_group(ranks)
        if rank not in ranks:
            continue
        context = CommContext.from_process_group(group, torch.device("cpu"))
        if seed % 2:
            context = CommContext(**vars(context) | {"device_group": group})
        communicator, own_numel = Communicator(plan.select_ranks(ranks), context), numels[context.rank]
        full = generate_gradient(rank, sum(numels))
        padded = [
            torch.nn.functional.pad(shard, (0, max(numels) + 1 - len(shard))) for shard in full.split(numels)
        ]
        expected_shard, expected_shards = torch.empty_like(padded[0]), list(map(torch.empty_like, padded))
        if torch.__version__ >= "2.8":
            dist.reduce_scatter(expected_shard, padded, group=group)
        else:  # Gloo has no reduce-scatter there.
            dist.all_reduce(total := torch.stack(padded), group=group)
            expected_shard = total[context.rank]
        dist.all_gather(expected_shards, expected_shard, group=group)

        shard = communicator.reduce_scatter(torch.empty(own_numel), full, shards=numels, weight=1)
        gathered = communicator.all_gather(torch.empty_like(full), expected_shard[:own_numel], shards=numels)
        torch.testing.assert_close(shard.wait(), expected_shard[:own_numel])
        unpadded = [tensor[:numel] for tensor, numel in zip(expected_shards, numels, strict=True)]
        assert torch.equal(gathered.wait(), torch.cat(unpadded))
        dist.barrier(group)
        communicator.close()
        compared_count += 1
    return compared_count


def test_reduce_scatter_and_all_gather_match_torch_on_subgroups_and_uneven_shards():
    plan = build_placed_plan((3, 1, 2), uplink=1e8)
    assert min(run_ranks(plan.world_size, compare_sharded_collectives_with_torch, plan)) > 3


def all_reduce_with_weights(rank):
    communicator = create_communicator(with_codecs(build_placed_plan((2, 1)), ("none", "none")))
    bucket = build_bucket(torch.full((100,), 4.0 * (rank + 1)))
    return communicator.all_reduce(bucket, weight=(0.5, 0.25, 0.25)[rank]).wait()


def test_all_reduce_applies_each_ranks_weight():
    assert all(values.eq(7).all() for values in run_ranks(3, all_reduce_with_weights))


def count_traffic(rank, size):
    communicator = create_communicator(with_codecs(build_placed_plan((2, 2)), ("none", "int8")))
    communicator.all_reduce(build_bucket(generate_gradient(rank, size))).wait()
    return {traffic.level: traffic for traffic in communicator.get_traffic()}


def test_each_value_is_sent_once_per_rack_uplink():
    size = 2**16
    traffic_by_rank = run_ranks(4, count_traffic, size)
    assert sum(traffic["rack"].raw_bytes for traffic in traffic_by_rank) == 2 * 4 * size
    assert 2 * size <= sum(traffic["rack"].sent_bytes for traffic in traffic_by_rank) < 2.1 * size
    assert all(traffic["node"].sent_bytes > traffic["rack"].sent_bytes for traffic in traffic_by_rank)


PARAMETER_SHAPES = [(90, 100), (50, 300), (7000, 3)]


def all_reduce_with_regrouping(rank, groupings):
    """Return each parameter's error, with the same gradient in every step.

    The last step is exact, so it delivers all remaining residuals.
    """
    plan = build_placed_plan((2, 1))
    communicator = create_communicator(with_codecs(plan, ("int8", "int4")))
    parameters = [Parameter(key, shape) for key, shape in enumerate(PARAMETER_SHAPES)]
    sizes = [rows * columns for rows, columns in PARAMETER_SHAPES]
    totals = [torch.zeros(size) for size in sizes]
    for step, grouping in enumerate(groupings, 1):
        if step == len(groupings):
            communicator.configure(with_codecs(plan, ("none", "none")).route)
        for index, keys in enumerate(grouping):
            values = torch.cat([generate_gradient(rank, sizes[key]) for key in keys])
            bucket = Bucket(values, tuple(parameters[key] for key in keys), index, index == len(grouping) - 1)
            communicator.all_reduce(bucket).wait()
            for key, part in bucket.split_by_parameter():
                totals[key] += part
    return [get_relative_error(total / len(groupings), compute_mean(3, total.numel())) for total in totals]


def test_residuals_are_preserved_across_bucket_rebuild():
    groupings = [[(0, 1, 2)], [(2,), (1, 0)], [(2,), (0, 1)], [(1,), (2,), (0,)], *[[(2, 1, 0)]] * 3]
    assert max(run_ranks(3, all_reduce_with_regrouping, groupings)[0]) < 1e-5


def all_reduce_after_overflow(rank, codec_choices):
    outcomes = []
    for name, (codecs, bad_value) in enumerate(product(codec_choices, (torch.inf, torch.nan))):
        communicator = create_communicator(with_codecs(build_placed_plan((2, 2)), codecs), name)
        values = generate_gradient(rank, 40000) * 1e30
        if rank == 3:
            values[123] = bad_value
        has_overflowed = not communicator.all_reduce(build_bucket(values)).wait().isfinite().all()
        next_result = communicator.all_reduce(build_bucket(generate_gradient(rank, 40000))).wait()
        outcomes.append((has_overflowed, get_relative_error(next_result, compute_mean(4, 40000)) < 0.4))
    return outcomes


def test_overflow_propagates_to_all_ranks_and_resets_residuals():
    for outcomes in run_ranks(4, all_reduce_after_overflow, CODEC_CHOICES):
        assert set(outcomes) == {(True, True)}


def all_reduce_with_failed_peer(rank, failure):
    communicator = Communicator(with_codecs(build_placed_plan((2, 2)), ("none", "none")), create_context())
    communicator.all_reduce(build_bucket(generate_gradient(rank, 1000))).wait()
    dist.barrier()
    size = communicator.connect().chunk_numel = 2**24 if failure == "killed mid-message" else 1000
    store = create_context("failed").store
    if rank == 3:
        if failure == "aborted":
            communicator.abort()
            return store.wait(["0", "1", "2"])
        if failure == "killed mid-message":
            communicator.all_reduce(build_bucket(torch.ones(size), 1))
            while not communicator.get_traffic()[0].sent_bytes > size:
                time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="gradient exchange failed"):
            communicator.all_reduce(build_bucket(torch.ones(size), 1)).wait()
    # No rank exits until all have failed: the error must not depend on the others exiting.
    store.set(str(rank), "")
    store.wait(["0", "1", "2"])
    return True


@pytest.mark.parametrize("failure", ["killed", "killed mid-message", "aborted"])
def test_failed_peer_raises_on_every_rank(failure):
    assert run_ranks(4, all_reduce_with_failed_peer, failure, may_die={3}) == [True, True, True, None]


def close_during_all_reduce(rank):
    communicator = create_communicator(with_codecs(build_placed_plan((1, 1)), ("none", "none")))
    store = create_context("done").store
    if rank == 0:
        future = communicator.all_reduce(build_bucket(torch.ones(10)))
        communicator.close()
        with pytest.raises(RuntimeError, match="shut down"):
            future.wait()
        store.set("closed", "")
    store.wait(["closed"])


def test_close_does_not_wait_for_an_unresponsive_peer():
    run_ranks(2, close_during_all_reduce)


def load_residuals_from_device(rank):
    class DeviceTensor(torch.Tensor):
        """A fake CUDA tensor, which only a copy to the CPU converts to a plain tensor."""

        def to(self, device, copy=False):
            return self.as_subclass(torch.Tensor).clone() if device == "cpu" else self

    communicator = create_communicator(with_codecs(build_placed_plan((1,)), ("none", "int8")))
    saved = torch.ones(8).as_subclass(DeviceTensor)
    communicator.load_state_dict({"precisions": {}, "residuals": {"all_reduce": [(0, 0, saved)]}})
    saved.zero_()
    ((_, _, loaded),) = communicator.state_dict()["residuals"]["all_reduce"]
    return type(loaded) is torch.Tensor, loaded.tolist()


def test_loaded_residuals_are_copied_to_the_host():
    """Without a copy, the caller's CUDA stream could reuse their memory before the side stream reads it."""
    assert run_ranks(1, load_residuals_from_device) == [(True, [1] * 8)]
