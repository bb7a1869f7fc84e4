"""Unchanged FSDP2 scripts under the runtime, compared with the same scripts without it."""

import functools
import gc
import itertools
import os
import signal
import sys
import threading
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from rackline.adapters import get_adapters, sharded_group, sharded_memory
from rackline.plan import RouteRequest
from rackline.sync.route_policy import RoutePolicy
from rackline.worker.recorder import get_recorder
from tests.integration.adapters import fsdp_scripts
from tests.integration.adapters.ddp_scripts import (
    MODEL_WIDTH,
    build_plan,
    count_sent_bytes,
    generate_batch,
    run_scripts_on_each_route,
)
from tests.integration.adapters.fsdp_scripts import (
    SCRIPTS,
    STEP_COUNT,
    build_model,
    compute_loss,
    get_hsdp_mesh,
    get_local_weights,
    get_mesh,
    shard_model,
    train_baseline_model,
    train_model,
)
from tests.plans import build_placed_plan
from tests.ranks import install_plan, run_ranks

pytestmark = pytest.mark.slow

EXACT_PLAN, LOSSY_PLAN = build_plan(racks=(2, 2)), build_plan(("none", "int8"), racks=(2, 2))
ADAPTIVE_PLAN = build_plan(("none", "adaptive"), racks=(2, 2))
SCRIPT_BATCH_SIZE = 6


def get_groups(model):
    return get_adapters().fsdp.models[model._get_fsdp_state()._state_ctx].groups


def count_uplink_bytes():
    """Return the bytes that all ranks have sent between racks."""
    traffic = get_recorder().get_progress().traffic
    total = torch.tensor(sum(counter.sent_bytes for counter in traffic if counter.level == "rack"))
    dist.all_reduce(total)
    return total.item()


def run_scripts(rank, scripts):
    return run_scripts_on_each_route(scripts, EXACT_PLAN, LOSSY_PLAN)


@functools.cache
def run_script_batch(scripts):
    return run_ranks(4, run_scripts, scripts)


def get_results(script_name):
    """Return each rank's results of the batch that has this script. A batch shares its processes."""
    batches = itertools.batched(SCRIPTS, SCRIPT_BATCH_SIZE, strict=False)
    return run_script_batch(next(batch for batch in batches if getattr(fsdp_scripts, script_name) in batch))


@pytest.mark.parametrize(("route", "bound"), [("exact", 1e-5), ("lossy", 0.015)])
@pytest.mark.parametrize("script", [script.__name__ for script in SCRIPTS])
def test_training_matches_stock_fsdp(script, route, bound):
    results = get_results(script)
    expected, _ = results[0]["stock", script]
    updates, sent_bytes = zip(*(result[route, script] for result in results), strict=True)
    assert min(sent_bytes) > 0
    assert all(torch.equal(update, updates[0]) for update in updates)
    assert (updates[0] - expected).norm() < expected.norm() * (
        0.015 if "mixed_precision" in script else bound
    )


def train_on_irregular_racks(rank, plans):
    updates = []
    for plan in plans:
        install_plan(plan)
        torch.manual_seed(0)
        model = shard_model()
        updates.append((train_model(model), get_groups(model)[0].cache.level))
    return updates


def test_cache_matches_stock_on_unequal_racks_and_without_racks():
    plans = [build_plan(racks=(3, 1)), build_plan(racks=(1, 2, 1)), build_plan(racks=(4,))]
    expected, _ = get_results("train_baseline_model")[0]["stock", "train_baseline_model"]
    updates, levels = zip(*run_ranks(4, train_on_irregular_racks, plans)[0], strict=True)
    assert levels == (1, 1, 0)
    assert all((update - expected).norm() < 1e-5 * expected.norm() for update in updates)


def train_on_five_ranks(rank):
    updates = []
    for plan in (None, build_plan(racks=(3, 2))):
        if plan:
            install_plan(plan)
        torch.manual_seed(0)
        updates.append(train_baseline_model())
    return updates


def test_cache_matches_stock_when_a_rack_has_more_ranks_than_cache_groups():
    expected, update = run_ranks(5, train_on_five_ranks)[0]
    assert (update - expected).norm() < 1e-5 * expected.norm()


def measure_uplink_bytes(rank):
    """Return the bytes of a step of one and of three micro-batches, for each trainable byte."""
    ratios = {}
    for name, plan, build in [
        ("exact", EXACT_PLAN, lambda: build_model(1024)),
        ("adaptive", ADAPTIVE_PLAN, lambda: build_model(1024)),
        ("lora", EXACT_PLAN, fsdp_scripts.build_lora_model),
    ]:
        install_plan(plan)
        model = shard_model(build(), reshard_after_forward=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        train_model(model, step_count=4, optimizer=optimizer)
        for batch_count in (1, 3):
            initial_bytes = count_uplink_bytes()
            for step in range(batch_count):
                compute_loss(model, step).backward()
            optimizer.step()
            trainable_bytes = sum(4 * tensor.numel() for tensor in model.parameters() if tensor.requires_grad)
            ratios[name, batch_count] = (count_uplink_bytes() - initial_bytes) / trainable_bytes
    return ratios


def test_trainable_weights_cross_the_uplinks_once_for_each_optimizer_step():
    ratios = run_ranks(4, measure_uplink_bytes)[0]
    assert [ratios[name, count] for name in ("exact", "lora") for count in (1, 3)] == [2, 4, 2, 4]
    assert ratios["adaptive", 1] < 2 / 6


def load_state_dict(model, assign=False):
    model.load_state_dict({name: -tensor for name, tensor in model.state_dict().items()}, assign=assign)


def swap_in_average(model):
    for parameter in model.parameters():
        parameter.data.copy_(parameter.data * 0.999)


def write_local_shard_on_one_rank(model):
    if dist.get_rank() == 2:
        model.parts[2][0].weight._local_tensor.detach().numpy()[0, 0] += 1e-3


def load_state_dict_before_step(model):
    load_state_dict(model)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def get_outputs_after_changes(rank):
    install_plan(ADAPTIVE_PLAN)
    torch.manual_seed(0)
    model, reference = shard_model(reshard_after_forward=True), build_model()

    def is_output_exact(run=lambda module: module(generate_batch(0))):
        reference.load_state_dict({name: tensor.full_tensor() for name, tensor in model.state_dict().items()})
        with torch.no_grad():
            return torch.equal(run(model), run(reference))

    def run_in_inference_mode(module):
        with torch.inference_mode():
            return module.eval()(generate_batch(0))

    train_model(model, step_count=4)
    results = {"optimizer step": is_output_exact()}
    results["evaluation"] = is_output_exact(run_in_inference_mode)
    model.train()
    write_local_shard_on_one_rank(model)
    results["one rank"] = is_output_exact()
    train_model(model, step_count=1)
    results["submodule"] = is_output_exact(lambda module: module.parts[1](generate_batch(0)))
    for change in (load_state_dict, swap_in_average, load_state_dict_before_step):
        train_model(model, step_count=1)
        change(model)
        results[change.__name__] = is_output_exact()
    train_model(model, step_count=1)
    load_state_dict(model, assign=True)
    results["assign"] = is_output_exact()
    return results


def test_weights_are_exact_after_changes_outside_optimizer_step():
    for is_exact in run_ranks(4, get_outputs_after_changes):
        assert not is_exact.pop("optimizer step")
        assert is_exact == dict.fromkeys(is_exact, True)


def train_through_overflow(rank):
    install_plan(ADAPTIVE_PLAN)
    model = shard_model()
    train_model(model, step_count=4)
    handle = model.parts[1].register_forward_hook(
        lambda module, inputs, output: output * (torch.inf if rank == 2 else 1)
    )
    compute_loss(model, 0).backward()
    handle.remove()
    has_overflowed = not all(tensor.grad.full_tensor().isfinite().all() for tensor in model.parameters())
    model.zero_grad()
    return has_overflowed, bool(train_model(model, step_count=2).isfinite().all())


def test_overflow_propagates_to_script_and_resets_residuals():
    assert run_ranks(4, train_through_overflow) == [(True, True)] * 4


def train_with_low_headroom_on_one_rank(rank):
    torch.manual_seed(0)
    expected = train_baseline_model()
    if rank == 1:
        sharded_memory.get_host_memory_headroom = lambda process_count: 2048
    install_plan(LOSSY_PLAN)
    torch.manual_seed(0)
    update = train_model(model := shard_model())
    (group,) = get_groups(model)
    has_residuals = any(feedback.residual is not None for feedback in group.communicator.list_feedbacks())
    return expected, update, group.cache is not None, has_residuals, get_recorder().get_progress()


def test_route_allocates_no_buffers_without_headroom():
    for result in run_ranks(4, train_with_low_headroom_on_one_rank):
        expected, update, has_cache, has_residuals, progress = result
        assert (update - expected).norm() < 0.015 * expected.norm()
        assert (has_cache, has_residuals, progress.route.codecs) == (False, False, ("none", "bf16"))
        assert "needs more than a rank's memory budget of 1 KiB" in progress.reason


def block_rank_in_backward(rank):
    """Train with rank 1 blocked in backward, so that rank 0's reduction of the last block stays in flight."""
    install_plan(EXACT_PLAN)
    model, store = shard_model(reshard_after_forward=False), dist.distributed_c10d._get_default_store()
    train_model(model, step_count=3)

    def watch_backward(module, inputs, output):
        if (rank, module) == (0, model.parts[1][0]):
            output.register_hook(lambda _: store.set("reached the first block", ""))
        if (rank, module) == (1, model.parts[2][0]):
            output.register_hook(lambda _: store.wait(["reached the first block"]))

    for block in model.parts[1:]:
        block[0].register_forward_hook(watch_backward)
    return bool(train_model(model, step_count=1).any())


def test_backward_continues_while_a_reduction_is_in_flight():
    assert run_ranks(4, block_rank_in_backward) == [True] * 4


def get_progress(rank, plan, script):
    install_plan(plan)
    script()
    return get_recorder().get_progress()


def test_progress_reports_route_steps_network_wait_and_bytes():
    progress = run_ranks(4, get_progress, LOSSY_PLAN, fsdp_scripts.train_with_accumulation)[0]
    assert (progress.attached, progress.step, progress.route) == (True, STEP_COUNT, LOSSY_PLAN.route)
    assert progress.gradient_bytes == 4 * sum(tensor.numel() for tensor in build_model().parameters())
    assert 0 < progress.network_wait <= 1
    assert 0 < progress.traffic[1].sent_bytes < progress.traffic[1].raw_bytes
    assert "Weights cross racks once a step, as int8 differences. Buffers take at most" in progress.reason


def evaluate_on_one_replica(rank):
    """Return the progress after an HSDP run in which the first replica evaluates alone before each step."""
    install_plan(LOSSY_PLAN)
    model = shard_model(mesh=get_hsdp_mesh())

    def run_backward(step):
        if rank < 2:
            with torch.set_grad_enabled(step % 2 == 1):
                model(generate_batch(step))
            model.reshard()
        dist.barrier()
        compute_loss(model, step).backward()

    train_model(model, run_backward)
    return get_recorder().get_progress()


@pytest.fixture(scope="module")
def hsdp_progresses():
    return run_ranks(4, evaluate_on_one_replica)


def test_hsdp_replica_runs_forward_passes_alone(hsdp_progresses):
    assert [progress.step for progress in hsdp_progresses] == [STEP_COUNT] * 4


def test_hsdp_status_reports_both_groups_and_compressed_route(hsdp_progresses):
    for progress in hsdp_progresses:
        assert (progress.attached, progress.route) == (True, LOSSY_PLAN.route)
        assert progress.gradient_bytes == 4 * sum(tensor.numel() for tensor in build_model().parameters())
        assert "FSDP shards" in progress.reason and "FSDP replicates" in progress.reason


def list_budget_attempts(rank):
    """Return the forward passes, of a model with no optimizer, in which the ranks measure their headroom."""
    install_plan(build_plan(racks=(1, 1)))
    sharded_group.MAX_CONSECUTIVE_BUDGET_ATTEMPTS = 3
    model, attempts = fully_shard(nn.Linear(MODEL_WIDTH, MODEL_WIDTH), mesh=get_mesh(2)), []
    agree_on_memory_budget = sharded_group.agree_on_memory_budget

    def record_attempt(*arguments):
        attempts.append(forward_count)
        return agree_on_memory_budget(*arguments)

    sharded_group.agree_on_memory_budget = record_attempt
    for forward_count in range(1, 20):
        with torch.no_grad():
            model(generate_batch(forward_count))
    return attempts


def test_headroom_measurement_backs_off_without_optimizer_steps():
    assert run_ranks(2, list_budget_attempts) == [[1, 2, 3, 4, 8, 16]] * 2


def train_with_compiled_optimizer():
    model = fully_shard(nn.Linear(MODEL_WIDTH, MODEL_WIDTH, bias=False), mesh=get_mesh(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train_model(model, optimizer=optimizer)


def test_steps_of_a_compiled_optimizer_are_observed():
    progress = run_ranks(2, get_progress, build_plan(racks=(1, 1)), train_with_compiled_optimizer)[0]
    assert progress.step == STEP_COUNT and "once a step" in progress.reason


def train_with_custom_collective():
    model = shard_model()
    default = model._get_fsdp_state()._fsdp_param_group._all_gather_comm
    model.set_custom_all_gather(type("LoggedAllGather", (type(default),), {})())
    train_model(model)


@pytest.mark.parametrize(
    ("plan", "script", "reason"),
    [
        (build_placed_plan((1, 1)), train_baseline_model, "with its own collectives"),
        (build_plan(racks=(1, 1)), train_with_custom_collective, "a collective of its own, LoggedAllGather"),
        (EXACT_PLAN, train_baseline_model, "it has 2 ranks, and the job was planned for 4"),
    ],
)
def test_unattached_script_reports_steps_network_wait_and_reason(plan, script, reason):
    for progress in run_ranks(2, get_progress, plan, script):
        assert (progress.attached, progress.step, progress.traffic) == (False, STEP_COUNT, ())
        assert reason in progress.reason
        assert 0 < progress.network_wait <= 1


def observe_waiting_rank(rank):
    install_plan(build_placed_plan((1, 1)))
    model, store = shard_model(), dist.distributed_c10d._get_default_store()
    train_model(model, step_count=2)
    initial = get_recorder().build_heartbeat()

    def release_peer_when_waiting():
        while not get_recorder().build_heartbeat()["waiting"]:
            time.sleep(0.01)
        store.set("is waiting", "")

    if rank == 0:
        threading.Thread(target=release_peer_when_waiting, daemon=True).start()
    else:
        store.wait(["is waiting"])
    with torch.no_grad():
        model(generate_batch(0))
    return initial, get_recorder().build_heartbeat()


def test_rank_blocked_in_forward_is_waiting_and_evaluation_counts_as_progress():
    for initial, final in run_ranks(2, observe_waiting_rank):
        assert (initial["waiting"], final["waiting"], final["step"]) == (False, False, initial["step"])
        assert final["stepped_at"] > initial["stepped_at"]


def train_through_route_changes(rank, is_hybrid):
    """Train with a policy that changes the route after every step."""
    routes = [build_placed_plan().route, LOSSY_PLAN.route, EXACT_PLAN.route]
    routes += [build_plan(("int8", "none"), racks=(2, 2)).route]

    tuned_routes = []

    def rotate_route(policy, times, step_count):
        policy.route = routes[(routes.index(policy.route) + 1) % len(routes)]
        tuned_routes.append(policy.route)
        return policy.route

    RoutePolicy.update_route = rotate_route
    vars(sys.modules["rackline.sync.tuner"]).update(
        WARM_UP_STEP_COUNT=0, MIN_WINDOW_STEP_COUNT=1, MIN_WINDOW_SECONDS=0
    )
    updates = []
    for plan in (None, replace(build_placed_plan(), tuning=RouteRequest())):
        if plan:
            install_plan(plan)
        torch.manual_seed(0)
        model = shard_model(mesh=get_hsdp_mesh() if is_hybrid else None)
        updates.append(train_model(model, step_count=9))
    return *updates, count_sent_bytes(), tuned_routes


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_training_matches_stock_while_one_tuner_changes_the_route(is_hybrid):
    expected, update, sent_bytes, tuned_routes = run_ranks(4, train_through_route_changes, is_hybrid)[0]
    assert sent_bytes > 0
    assert len(tuned_routes) == 6  # Once in each step after the third, in which the headroom is measured.
    assert (update - expected).norm() < 0.015 * expected.norm()


def train_until_peer_dies(rank):
    install_plan(build_plan(("none", "int8")))
    model = shard_model()

    def run_backward(step):
        loss = compute_loss(model, step)
        dist.barrier()
        if (rank, step) == (2, 4):
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()

    with pytest.raises(RuntimeError) as raised:
        train_model(model, run_backward)
    return str(raised.value)


def test_dead_peer_raises_in_the_script():
    assert all(run_ranks(3, train_until_peer_dies, may_die={2})[:2])


def count_threads_after_discarding_model(rank):
    install_plan(build_plan(("none", "int8")))
    train_model(model := shard_model())
    assert get_local_weights(model).isfinite().all() and threading.active_count() > 1
    del model
    gc.collect()
    dist.barrier()
    return threading.active_count()


def test_discarded_model_releases_its_threads():
    assert run_ranks(3, count_threads_after_discarding_model) == [1] * 3
