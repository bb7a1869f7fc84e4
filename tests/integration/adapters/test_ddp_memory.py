"""The memory of a DDP model's residuals. The tests of GPU memory run on a CPU, with fake CUDA statistics."""

from dataclasses import replace

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

from rackline.adapters import ddp_memory, ddp_model, get_adapters, memory, sharded_memory
from rackline.plan import RouteRequest
from rackline.sync.route_policy import RoutePolicy
from rackline.worker.recorder import get_recorder
from tests.integration.adapters.ddp_scripts import (
    build_mlp,
    build_plan,
    generate_batch,
    get_weights,
    train_model,
    use_single_step_windows,
)
from tests.plans import build_placed_plan
from tests.ranks import install_plan, run_ranks

pytestmark = pytest.mark.slow

PLAN = build_plan(("none", "int8"), racks=(1, 1))
RESIDUAL_BYTES = int(memory.MAX_MEMORY_FACTOR * 4 * get_weights(build_mlp()).numel())


class FakeGpu:
    """Makes this process treat the CPU as a GPU of `capacity_bytes`, whose peak the test sets."""

    def __init__(self, capacity_bytes):
        self.peak_bytes = 0
        for module in (memory, ddp_model, sharded_memory):
            module.is_gpu = lambda device: True
        torch.cuda.mem_get_info = lambda device: (capacity_bytes, capacity_bytes)
        torch.cuda.memory_reserved = lambda device: 0
        torch.cuda.memory_stats_as_nested_dict = lambda device: {
            "allocated_bytes": {"all": {"peak": self.peak_bytes}}
        }


def get_state(model):
    return get_adapters().ddp.models[model]


def get_rack_codec(model):
    return get_state(model).plan.route.codecs[-1]


def train_with_skipped_optimizer_steps(rank, optimizer_bytes, is_tuned):
    """Train with the first optimizer steps skipped, as under a GradScaler. Each step resets the peak."""
    gpu, codecs = FakeGpu(2 * RESIDUAL_BYTES), []

    def select_affordable_route(policy, times, step_count):
        return PLAN.route if get_state(model)._has_memory_for_route(PLAN.route) else policy.route

    RoutePolicy.update_route = select_affordable_route
    use_single_step_windows()
    install_plan(replace(PLAN, tuning=RouteRequest() if is_tuned else None))
    model = DDP(build_mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(10):
        gpu.peak_bytes = 0
        model(generate_batch(step)).square().mean().backward()
        codecs.append(get_rack_codec(model))
        if step >= 6:
            gpu.peak_bytes = optimizer_bytes if rank == 1 else 0
            optimizer.step()
    return codecs, get_recorder().get_progress().reason


@pytest.mark.parametrize(("is_tuned", "bf16_step_count"), [(False, 8), (True, 9)])
def test_residuals_are_allocated_only_after_two_optimizer_steps(is_tuned, bf16_step_count):
    for codecs, _ in run_ranks(2, train_with_skipped_optimizer_steps, RESIDUAL_BYTES // 2, is_tuned):
        assert codecs == ["bf16"] * bf16_step_count + ["int8"] * (10 - bf16_step_count)


def test_route_keeps_no_residuals_if_one_ranks_optimizer_needs_the_memory():
    for codecs, reason in run_ranks(2, train_with_skipped_optimizer_steps, RESIDUAL_BYTES + 1, False):
        assert codecs == ["bf16"] * 10
        assert "of GPU memory, which exceeds a rank's headroom" in reason


def train_without_optimizer(rank):
    FakeGpu(2 * RESIDUAL_BYTES)
    ddp_memory.MAX_WAIT_STEP_COUNT = 3
    install_plan(PLAN)
    model, codecs = DDP(build_mlp()), []
    for step in range(3):
        model(generate_batch(step)).square().mean().backward()
        codecs.append(get_rack_codec(model))
    return codecs


def test_script_without_optimizer_gets_residuals_after_the_maximum_wait():
    assert run_ranks(2, train_without_optimizer) == [["bf16", "bf16", "int8"]] * 2


def train_three_models(rank):
    FakeGpu(2.5 * RESIDUAL_BYTES)
    install_plan(PLAN)
    train_model(models := torch.nn.Sequential(*(DDP(build_mlp()) for _ in range(3))))
    return [get_rack_codec(model) for model in models]


def test_models_of_a_process_share_one_headroom():
    assert run_ranks(2, train_three_models) == [["int8", "int8", "bf16"]] * 2


def measure_sharded_budgets(rank):
    install_plan(PLAN)
    gpu, context = FakeGpu(1000), get_adapters().context
    first, second = (context.memory.create_reservation(torch.device("cpu")) for _ in range(2))
    gpu.peak_bytes = 200
    optimizer = torch.optim.SGD(build_mlp().parameters())
    optimizer.step()
    assert sharded_memory.agree_on_memory_budget(context, first, None) is None
    gpu.peak_bytes, first.size_bytes = 0, 300
    optimizer.step()
    budgets = [sharded_memory.agree_on_memory_budget(context, own, None) for own in (first, second)]
    del first
    return [*budgets, sharded_memory.agree_on_memory_budget(context, second, None)]


def test_sharded_budget_excludes_the_reset_peak_and_other_groups_reservations():
    assert run_ranks(1, measure_sharded_budgets) == [[400, 100, 400]]


def switch_to_native_route(rank):
    """Return the errors of the sum of two equal steps, and of the first alone, and the residuals left."""
    install_plan(build_plan(("none", "int4"), racks=(1, 1)))
    model = DDP(build_mlp(512))
    hook_gradients = []
    for route in (None, build_placed_plan((1, 1)).route, None):
        if route:
            get_state(model).hook.configure(route)
        model.zero_grad()
        model(generate_batch(0)).square().mean().backward()
        hook_gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    compressed, flushed, exact = hook_gradients
    residuals = get_state(model).hook.communicator.state_dict()["residuals"]
    return (compressed + flushed - 2 * exact).norm(), (compressed - exact).norm(), any(residuals.values())


def test_native_route_delivers_and_releases_the_residuals():
    for total_error, compression_error, has_residuals in run_ranks(2, switch_to_native_route):
        assert total_error < 1e-3 * compression_error
        assert not has_residuals
