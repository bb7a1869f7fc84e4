"""DDP and the Communicator on GPUs: over NCCL, or over gloo through pinned memory."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rackline.adapters import get_adapters, memory
from rackline.plan.cost import is_native
from rackline.sync import CommContext, Communicator
from rackline.worker.recorder import get_recorder
from tests.gpu.nccl import create_nccl_group
from tests.plans import build_placed_plan, build_routed_plan, with_codecs
from tests.ranks import install_plan, run_ranks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

ERROR_BOUNDS = {("none", "none"): 1e-3, ("bf16", "int8"): 0.03, ("none", "adaptive"): 0.3}


def create_group(backend):
    group, device = create_nccl_group()
    return (group if backend == "nccl" else dist.group.WORLD), device


def train_model(group, device, step_count=6, should_forbid_sync=False):
    """Return the model and its update.

    With `should_forbid_sync`, the last backward must not block the host.
    """
    torch.manual_seed(0)
    layers = [part for _ in range(4) for part in (nn.Linear(2048, 2048), nn.SyncBatchNorm(2048), nn.Tanh())]
    model = DistributedDataParallel(nn.Sequential(*layers).to(device), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    initial_weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.manual_seed(dist.get_rank())
    for step in range(1, step_count + 1):
        loss = model(torch.randn(32, 2048, device=device)).sub(0.5).square().mean()
        torch.cuda.set_sync_debug_mode("error" if should_forbid_sync and step == step_count else "default")
        loss.backward()
        torch.cuda.set_sync_debug_mode("default")
        optimizer.step()
        optimizer.zero_grad()
    return model, (nn.utils.parameters_to_vector(model.parameters()).detach() - initial_weights).cpu()


def train_on_each_route(rank, backend, plan):
    group, device = create_group(backend)
    _, expected = train_model(group, device)
    updates = {}
    for codecs in ERROR_BOUNDS:
        install_plan(with_codecs(plan, codecs))
        _, updates[codecs] = train_model(group, device, should_forbid_sync=backend == "nccl")
    return expected, updates


@pytest.mark.parametrize(
    ("backend", "racks", "process_count"), [("gloo", (2, 1), 1), ("nccl", (1, 1), 2), ("nccl", (1, 1, 1), 1)]
)
def test_training_with_sync_batch_norm_matches_ddp(backend, racks, process_count):
    plan = build_placed_plan(racks, processes_per_worker=process_count, accelerated=True)
    (expected, first), *others = run_ranks(plan.world_size, train_on_each_route, backend, plan)
    for codecs, bound in ERROR_BOUNDS.items():
        assert all(torch.equal(updates[codecs], first[codecs]) for _, updates in others), codecs
        assert (first[codecs] - expected).norm() < bound * expected.norm(), codecs


def run_sharded_collectives(rank, backend):
    group, device = create_group(backend)
    dist.all_reduce(torch.zeros(1, device=device), group=group)
    plan, numels = with_codecs(build_placed_plan((2, 1)), ("none", "int8")), [5_000_000, 0, 3_000_001]
    communicator = Communicator(plan, CommContext.from_process_group(group, device))
    torch.manual_seed(rank)
    full = torch.randn(sum(numels), device=device)
    shard = communicator.reduce_scatter(full.new_empty(numels[rank]), full, shards=numels, weight=1).wait()
    gathered = communicator.all_gather(torch.empty_like(full), shard, shards=numels).wait()
    dist.all_reduce(full, group=group)
    return ((gathered - full).norm() / full.norm()).item()


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_reduce_scatter_then_all_gather_matches_all_reduce(backend):
    errors = run_ranks(3, run_sharded_collectives, backend)
    assert errors[0] < 0.02
    assert errors == pytest.approx([errors[0]] * 3)


def train_with_tuning(rank, has_headroom):
    group, device = create_nccl_group()
    if not has_headroom and rank == 1:
        torch.cuda.mem_get_info = lambda device: (-(2**50), 0)
    install_plan(build_routed_plan((1, 1), accelerated=True))
    model, update = train_model(group, device, step_count=40)
    state = get_adapters().ddp.models[model]
    return update, state.plan.route, state.tuner.policy.measurement.bandwidths, get_recorder().get_progress()


@pytest.mark.parametrize("has_headroom", [True, False])
def test_ranks_tune_route_over_nccl_within_memory_budget(has_headroom):
    (update, route, bandwidths, progress), other = run_ranks(2, train_with_tuning, has_headroom)
    assert torch.equal(update, other[0])
    assert (route, bandwidths) == other[1:3]
    assert bandwidths["rack"] > 1e8
    assert progress.attached == (not is_native(route))
    assert 0 < progress.network_wait <= 1
    assert has_headroom or not memory.needs_residuals(route)


def observe_waiting_for_late_peer(rank):
    """Return the heartbeat's `waiting` before and after rank 1 joins a step."""
    group, device = create_nccl_group()
    install_plan(build_placed_plan((1, 1), accelerated=True))
    model = DistributedDataParallel(nn.Linear(8, 8).to(device), process_group=group)

    def run_step():
        model(torch.ones(8, device=device)).sum().backward()

    for _ in range(3):
        run_step()
    torch.cuda.synchronize()
    if rank == 0:
        run_step()
    was_waiting = get_recorder().build_heartbeat()["waiting"]
    dist.barrier()
    if rank == 1:
        run_step()
    torch.cuda.synchronize()
    return was_waiting, get_recorder().build_heartbeat()["waiting"]


def test_rank_counts_as_waiting_until_its_device_completes_the_exchange():
    assert run_ranks(2, observe_waiting_for_late_peer) == [(True, False), (False, False)]
