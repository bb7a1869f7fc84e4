"""The decentralized strategy and `BalancedSampler` under DDP, against one process with the global batch."""

import copy
import time
from itertools import chain, islice

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from rackline.adapters import get_adapters
from rackline.plan import RouteRequest
from rackline.sync.decentralized.trees import build_stars
from rackline.worker import BalancedSampler
from tests.plans import build_routed_plan
from tests.ranks import install_plan, run_ranks

pytestmark = pytest.mark.slow

SAMPLE_COUNT = 371


def build_model_and_reference(racks, codec="none"):
    install_plan(build_routed_plan(racks, request=RouteRequest(strategy="decentralized", codec=codec)))
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Linear(70, 300), torch.nn.Tanh(), torch.nn.Linear(300, 1))
    return DistributedDataParallel(copy.deepcopy(reference)), reference


def compute_gradients(model, inputs):
    model.zero_grad()
    model(inputs).square().mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def train_with_changing_trees(rank, codec):
    model, reference = build_model_and_reference((3, 2), codec)
    chains = [(0, 0, 1, 2, 3), (1, 1, 1, 4, 2), (2, 0, 2, 2, 3), (4, 3, 0, 3, 3), (1, 2, 3, 4, 4)]
    results = []
    for step in range(5):
        inputs = torch.randn(5, 4, 70)
        expected = compute_gradients(reference, inputs.flatten(0, 1))
        results.append((compute_gradients(model, inputs[rank]), expected))
        strategy = get_adapters().ddp.models[model].hook.communicator.connect()
        strategy.set_trees(build_stars(5) if step % 2 else chains)
    return results


@pytest.mark.parametrize(("codec", "tolerance"), [("none", 1e-5), ("int8", 0.05), ("adaptive", 0.25)])
def test_all_ranks_get_identical_mean_on_any_trees(codec, tolerance):
    first, *others = run_ranks(5, train_with_changing_trees, codec)
    for step, (actual, expected) in enumerate(first):
        assert (actual - expected).norm() <= tolerance * expected.norm()
        assert all(torch.equal(other[step][0], actual) for other in others)


def train_with_slow_rank(rank):
    """Return, for each way of iterating, each step's sample indexes by rank and its gradient error."""
    model, reference = build_model_and_reference((3,))
    inputs = torch.randn(SAMPLE_COUNT, 70)
    dataset = TensorDataset(torch.arange(len(inputs)), inputs)
    sampler = BalancedSampler(dataset, batch_size=8)
    workers = {"num_workers": 1, "multiprocessing_context": "fork"} if rank == 1 else {}
    loader = DataLoader(dataset, batch_sampler=sampler, **workers)

    def run_steps(batches, slow_sample_seconds=0.02):
        steps = []
        for indexes, batch in batches:
            time.sleep(len(batch) * (slow_sample_seconds if rank == 0 else 0.001))
            actual = compute_gradients(model, batch)
            indexes_by_rank = [None] * 3
            dist.all_gather_object(indexes_by_rank, indexes.tolist())
            expected = compute_gradients(reference, inputs[[*chain(*indexes_by_rank)]])
            steps.append((indexes_by_rank, float((actual - expected).abs().max())))
        return steps

    results = {"first_epoch": run_steps(loader)}
    sampler.set_epoch(1)
    results["second_epoch"] = run_steps(loader)
    results["before_break"] = run_steps(islice(loader, 2))
    other_indexes = torch.arange(5 * rank, 5 * rank + 5)
    results["after_break"] = run_steps([(other_indexes, inputs[other_indexes])] * 2, 0)
    results["cached"] = run_steps(list(loader)[::-3] * 2, 0)
    results["resumed"] = run_steps(islice(loader, 12, None), 0)
    return results


@pytest.fixture(scope="module")
def balanced_steps():
    return run_ranks(3, train_with_slow_rank)[0]


def test_sampler_shrinks_batch_of_slow_rank_and_covers_each_epoch(balanced_steps):
    epochs = [[indexes for indexes, _ in balanced_steps[name]] for name in ("first_epoch", "second_epoch")]
    for steps in epochs:
        assert sorted(index for step in steps for indexes in step for index in indexes) == [
            *range(SAMPLE_COUNT)
        ]
        assert {sum(map(len, step)) for step in steps[:-1]} == {24}
    assert epochs[0] != epochs[1]
    assert min(len(step[0]) for step in epochs[1][:-1]) < 6


@pytest.mark.parametrize(
    "iteration", ["first_epoch", "second_epoch", "before_break", "after_break", "cached", "resumed"]
)
def test_weighted_gradient_equals_global_batch_gradient(balanced_steps, iteration):
    assert max(error for _, error in balanced_steps[iteration]) < 1e-5


def test_cached_batches_have_uneven_sizes(balanced_steps):
    assert any(len(indexes[0]) < len(indexes[2]) - 1 for indexes, _ in balanced_steps["cached"])
