"""The runtime ends a step, and communicates, exactly where DDP reduces gradients."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from rackline.adapters import ddp_model, steps
from rackline.adapters.ddp_hook import CommHookState
from rackline.adapters.gradient_order import get_gradient_order_registry
from rackline.plan import RouteRequest
from rackline.sync.route_policy import RoutePolicy, StepTimes
from rackline.worker.recorder import get_recorder
from tests.integration.adapters.ddp_scripts import (
    STEP_COUNT,
    FunctionModule,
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

NATIVE_PLAN, COMPRESSED_PLAN = build_placed_plan((1, 1)), build_plan(("none", "int8"), racks=(1, 1))
ROUTE_CYCLES = {
    "native": [NATIVE_PLAN.route],
    "compressed": [COMPRESSED_PLAN.route],
    "changing": [NATIVE_PLAN.route, COMPRESSED_PLAN.route],
}


def train_with_loss(model, compute_loss):
    return train_model(model, lambda step: compute_loss(model, generate_batch(step), step).backward())


def is_exceptional_rank(step):
    return dist.get_rank() == step % 2


def train_with_loss_from_parameters(**options):
    def compute_loss(model, inputs, step):
        output = model(inputs)
        if is_exceptional_rank(step) and step:
            return sum(parameter.sum() for parameter in model.parameters()).mul(0)
        return output.square().mean()

    return train_with_loss(DDP(build_mlp(), **options), compute_loss)


def train_static_graph_with_loss_from_parameters():
    return train_with_loss_from_parameters(static_graph=True)


def train_finding_unused_with_loss_from_parameters():
    return train_with_loss_from_parameters(find_unused_parameters=True)


def train_with_unequal_sequence_lengths():
    def compute_loss(model, hidden, step):
        for _ in range(dist.get_rank() + 2):
            hidden = model(hidden)
        return hidden.square().mean()

    return train_with_loss(DDP(build_mlp()), compute_loss)


def train_with_in_place_mask():
    def compute_loss(model, inputs, step):
        logits = model(inputs.view(2, 4, -1))
        if is_exceptional_rank(step):
            logits[logits > 0.1] = 0
        return logits.square().mean()

    return train_with_loss(DDP(build_mlp()), compute_loss)


def train_with_saliency_on_one_rank():
    def compute_loss(model, inputs, step):
        output = model(inputs.requires_grad_())
        if is_exceptional_rank(step):
            torch.autograd.grad(output.sum(), [inputs, *model.parameters()], retain_graph=True)
        return output.square().mean()

    return train_with_loss(DDP(build_mlp()), compute_loss)


def train_with_gradient_penalty():
    def compute_loss(model, inputs, step):
        output = model(inputs.requires_grad_())
        (gradient,) = torch.autograd.grad(output.sum(), inputs, create_graph=True)
        return output.square().mean() + gradient.square().mean()

    return train_with_loss(DDP(build_mlp()), compute_loss)


def train_with_opaque_output_and_reentrant_checkpoints():
    def run_forward(inputs, *parts):
        for part in parts:
            inputs = checkpoint(part, inputs.requires_grad_(), use_reentrant=True)
        return torch.distributions.Normal(inputs, 1.0)

    model = DDP(FunctionModule(run_forward, build_mlp(), build_mlp(), build_mlp()), bucket_cap_mb=0.01)
    return train_with_loss(model, lambda model, inputs, step: -model(inputs).log_prob(inputs).mean())


def train_with_backward_pass_for_each_head():
    module = FunctionModule(lambda inputs, *heads: [head(inputs) for head in heads], build_mlp(), build_mlp())
    model = DDP(module, bucket_cap_mb=0.01)

    def run_backward(step):
        for output in model(generate_batch(step)):
            output.square().mean().backward()

    return train_model(model, run_backward)


def train_with_forward_on_one_rank_between_steps():
    def compute_loss(model, inputs, step):
        if step >= 2 and dist.get_rank() == 0:  # DDP itself communicates in the second forward pass.
            model(inputs)
        dist.barrier()
        return model(inputs).square().mean()

    return train_with_loss(DDP(build_mlp()), compute_loss)


def train_with_explicitly_prepared_reducer():
    """Train with an explicit call to prepare the reducer, as Lightning's manual optimization does."""

    def compute_loss(model, inputs, step):
        with model.no_sync():
            output = model(inputs)
        model.reducer._rebuild_buckets()
        model.reducer.prepare_for_backward([])
        return output.square().mean()

    return train_with_loss(DDP(build_mlp()), compute_loss)


def train_with_backward_on_another_thread():
    model = DDP(build_mlp())
    with ThreadPoolExecutor(1) as executor:
        return train_model(
            model, lambda step: executor.submit(model(generate_batch(step)).square().mean().backward).result()
        )


def train_with_manual_finalization():
    model = DDP(build_mlp())
    model.require_manual_backward_finalization = True

    def run_backward(step):
        model(generate_batch(step)).square().mean().backward()
        model.finalize_backward()

    return train_model(model, run_backward)


def train_after_uneven_join():
    """Train two steps on all ranks inside `join()`, two on one rank, and two on all ranks after it."""
    model = DDP(build_mlp())
    initial_weights = get_weights(model)
    with model.join():
        train_model(model, step_count=(4, 2)[dist.get_rank()])
    train_model(model, step_count=2)
    return get_weights(model) - initial_weights


SCRIPTS = [
    train_with_loss_from_parameters,
    train_static_graph_with_loss_from_parameters,
    train_finding_unused_with_loss_from_parameters,
    train_with_unequal_sequence_lengths,
    train_with_in_place_mask,
    train_with_saliency_on_one_rank,
    train_with_gradient_penalty,
    train_with_opaque_output_and_reentrant_checkpoints,
    train_with_backward_pass_for_each_head,
    train_with_forward_on_one_rank_between_steps,
    train_with_explicitly_prepared_reducer,
    train_with_backward_on_another_thread,
    train_after_uneven_join,
]
if hasattr(DDP, "finalize_backward"):
    SCRIPTS.append(train_with_manual_finalization)


def run_scripts(rank):
    """Run the scripts with a tuner.

    The tuner all-reduces its times after every step, so a step that one rank miscounts fails the run.
    """
    results, tuned_times = {}, []

    def rotate_route(policy, times, step_count):
        tuned_times.append(times)
        policy.route = routes[len(tuned_times) % len(routes)]
        return policy.route

    RoutePolicy.update_route = rotate_route
    use_single_step_windows()
    for name, routes in {"stock": None, **ROUTE_CYCLES}.items():
        if routes:
            install_plan(replace(NATIVE_PLAN.with_route(routes[0]), tuning=RouteRequest()))
        for script in SCRIPTS:
            torch.manual_seed(0)
            tuned_times.clear()
            results[name, script.__name__] = script(), len(tuned_times)
    return results


@pytest.fixture(scope="module")
def results():
    return run_ranks(2, run_scripts)


@pytest.mark.parametrize("script", [script.__name__ for script in SCRIPTS])
@pytest.mark.parametrize("route", ROUTE_CYCLES)
def test_each_reduction_is_one_step_on_every_rank(results, script, route):
    expected, _ = results[0]["stock", script]
    updates, step_counts = zip(*(result[route, script] for result in results), strict=True)
    assert step_counts == (STEP_COUNT,) * 2
    assert all(torch.equal(update, updates[0]) for update in updates)
    assert (updates[0] - expected).norm() < 0.03 * expected.norm()


def measure_step_times(rank, script):
    """Return step times on a fake clock, which advances by 1 s only where DDP waits for gradients."""
    install_plan(COMPRESSED_PLAN)
    clock, step_times = SimpleNamespace(seconds=0.0), []
    steps.time = SimpleNamespace(perf_counter=lambda: clock.seconds)
    run_hook, record_step = CommHookState._run_hook, steps.StepTimer.record_step

    def advance_clock():
        clock.seconds += 1

    def run_timed_hook(hook, bucket):
        if bucket.is_last():  # DDP queues its wait right after this call.
            torch.autograd.Variable._execution_engine.queue_callback(advance_clock)
        return run_hook(hook, bucket)

    def record_step_times(timer, *timestamps):
        record_step(timer, *timestamps)
        step_times.append(timer.latest)

    CommHookState._run_hook, steps.StepTimer.record_step = run_timed_hook, record_step_times
    script()
    return step_times, get_recorder().get_progress().step


@pytest.mark.parametrize(
    "script",
    [
        train_with_unequal_sequence_lengths,
        train_with_gradient_penalty,
        train_with_opaque_output_and_reentrant_checkpoints,
    ],
)
def test_wait_for_the_reduction_is_measured_in_every_step(script):
    expected_times = [StepTimes(step=1, wait=1, backward=0)] * STEP_COUNT
    assert run_ranks(2, measure_step_times, script) == [(expected_times, STEP_COUNT)] * 2


def count_tuned_steps_around_graph_capture(rank):
    tuned_times = []
    RoutePolicy.update_route = lambda policy, times, step_count: tuned_times.append(times) or policy.route
    use_single_step_windows()
    install_plan(replace(COMPRESSED_PLAN, tuning=RouteRequest()))
    captures = iter([False, False, True, False])
    ddp_model.is_capturing = lambda device: next(captures)
    train_model(DDP(build_mlp()))
    return len(tuned_times)


def test_route_is_fixed_once_a_step_is_captured_in_a_cuda_graph():
    assert run_ranks(2, count_tuned_steps_around_graph_capture) == [2, 2]


def resume_with_forward_on_one_rank(rank, is_constructed_first):
    install_plan(replace(build_plan(), fidelity="exact"))
    registry, bucket_sizes, orders = get_gradient_order_registry(), [], {}
    for _ in range(2):
        if not is_constructed_first:
            registry.load_state_dict(orders)
        model = DDP(build_mlp())
        if is_constructed_first:
            registry.load_state_dict(orders)
        if rank == 0:
            model(generate_batch(0))
        dist.barrier()
        train_model(model, step_count=1 if orders else 2)
        buckets = model.reducer._get_zeros_like_grad_buckets()
        bucket_sizes.append([[tensor.numel() for tensor in bucket.parameters()] for bucket in buckets])
        orders = registry.state_dict()
    return bucket_sizes


@pytest.mark.parametrize("is_constructed_first", [False, True])
def test_resumed_model_restores_buckets_before_first_forward_pass(is_constructed_first):
    for original, resumed in run_ranks(3, resume_with_forward_on_one_rank, is_constructed_first):
        assert resumed == original
