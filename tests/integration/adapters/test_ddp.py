"""Unchanged DDP scripts under the runtime, compared with the same scripts without it."""

import gc
import inspect
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from rackline.adapters import ddp_model, get_adapters
from rackline.codecs.precision import get_error_bound, get_initial_precision
from rackline.plan import RouteRequest
from rackline.sync.route_policy import RoutePolicy
from rackline.worker.recorder import get_recorder
from tests.integration.adapters import ddp_scripts
from tests.integration.adapters.ddp_scripts import (
    SCRIPTS,
    STEP_COUNT,
    FunctionModule,
    build_mlp,
    build_plan,
    count_sent_bytes,
    generate_batch,
    get_weights,
    run_scripts_on_each_route,
    train_model,
)
from tests.plans import build_placed_plan, build_routed_plan
from tests.ranks import install_plan, run_ranks

pytestmark = pytest.mark.slow


def get_hook(model):
    return get_adapters().ddp.models[model].hook


def run_scripts(rank):
    return run_scripts_on_each_route(SCRIPTS, build_plan(), build_plan(("bf16", "int8")))


@pytest.fixture(scope="module")
def results():
    return run_ranks(3, run_scripts)


@pytest.mark.parametrize("script", [script.__name__ for script in SCRIPTS])
@pytest.mark.parametrize(("route", "bound"), [("exact", 1e-4), ("lossy", 0.03)])
def test_training_matches_ddp(results, script, route, bound):
    expected, _ = results[0]["stock", script]
    updates, sent_bytes = zip(*(result[route, script] for result in results), strict=True)
    assert sum(sent_bytes) > 0
    assert all(torch.equal(update, updates[0]) for update in updates)
    assert (updates[0] - expected).norm() < expected.norm() * (0.1 if "mixed_dtypes" in script else bound)


def test_lossy_route_sends_fewer_bytes(results):
    (_, exact), (_, lossy) = (results[0][route, "train_with_rebuilt_buckets"] for route in ("exact", "lossy"))
    assert lossy < exact / 2


def train_with_user_hook():
    model = DDP(build_mlp())
    model.register_comm_hook(None, allreduce_hook)
    train_model(model)


def train_on_single_rank_groups():
    groups = [dist.new_group([rank]) for rank in range(3)]
    train_model(DDP(build_mlp(), process_group=groups[dist.get_rank()]))


def train_without_ddp():
    train_model(build_mlp())


def train_plain_ddp():
    train_model(DDP(build_mlp()))


def get_progress(rank, plan, script):
    install_plan(plan)
    script()
    return get_recorder().get_progress()


@pytest.mark.parametrize(
    ("plan", "script", "reason"),
    [
        (build_plan(), train_with_user_hook, "hook of its own, allreduce_hook"),
        (build_plan(), train_on_single_rank_groups, "only one rank in its DDP group"),
        (build_plan(), train_without_ddp, "without DistributedDataParallel"),
        (build_plan(racks=(2, 2)), train_plain_ddp, "it has 3 ranks, and the job was planned for 4"),
        (build_placed_plan((2, 1)), train_plain_ddp, "DDP's own all-reduce"),
    ],
)
def test_unattached_script_reports_steps_and_reason(plan, script, reason):
    for progress in run_ranks(3, get_progress, plan, script):
        assert (progress.attached, progress.step, progress.traffic) == (False, STEP_COUNT, ())
        assert reason in progress.reason


def train_with_missing_private_name(rank, name):
    install_plan(build_plan())
    torch.manual_seed(0)
    for owner in (dist, DDP):
        if hasattr(owner, name):
            delattr(owner, name)
    return train_model(DDP(build_mlp())), get_recorder().get_progress()


@pytest.mark.parametrize("name", ["_register_comm_hook", "_get_ddp_logging_data"])
def test_script_runs_unattached_when_private_torch_attribute_is_missing(name):
    updates, reports = zip(*run_ranks(3, train_with_missing_private_name, name), strict=True)
    assert updates[0].any() and all(torch.equal(update, updates[0]) for update in updates)
    assert not reports[0].attached
    assert "runs untouched" in reports[0].reason and name in reports[0].reason


def train_on_subgroups(rank):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    updates = []
    for plan in (None, build_plan(("none", "int8"), racks=(2, 2))):
        if plan:
            install_plan(plan)
        torch.manual_seed(0)
        updates.append(train_model(DDP(build_mlp(), process_group=groups[rank % 2])))
    return *updates, get_recorder().get_progress().traffic[1]


def test_ddp_on_subgroups_is_compressed_and_matches_stock():
    results = run_ranks(4, train_on_subgroups)
    for rank, (expected, update, rack_traffic) in enumerate(results):
        assert torch.equal(update, results[rank % 2][1])
        assert (update - expected).norm() < 0.03 * expected.norm()
        assert 0 < rack_traffic.sent_bytes < rack_traffic.raw_bytes / 2


def train_with_unequal_forward_counts():
    model = DDP(build_mlp())

    def run_backward(step):
        sum(model(generate_batch(step)).square().mean() for _ in range(dist.get_rank() + 2)).backward()

    return train_model(model, run_backward)


@pytest.mark.parametrize(
    "script",
    [ddp_scripts.train_with_accumulation, ddp_scripts.train_two_models, train_with_unequal_forward_counts],
)
def test_progress_reports_the_route_and_counts_each_step_once(script):
    request = RouteRequest(fidelity="exact", strategy="hierarchical")
    progress = run_ranks(3, get_progress, build_routed_plan((2, 1), 1e9, 1e6, request), script)[0]
    assert (progress.attached, progress.step, progress.route.strategy) == (True, STEP_COUNT, "hierarchical")
    assert progress.gradient_bytes == 4 * get_weights(build_mlp()).numel()
    assert 0 < progress.network_wait <= 1


def register_hook_after_forward(rank):
    install_plan(build_plan())
    model, calls = DDP(build_mlp()), []
    loss = model(generate_batch(0)).sum()
    model.register_comm_hook(calls, lambda state, bucket: state.append(1) or allreduce_hook(None, bucket))
    loss.backward()
    return calls, count_sent_bytes()


def test_hook_registered_after_the_first_forward_pass_replaces_the_route():
    assert run_ranks(3, register_hook_after_forward) == [([1], 0)] * 3


def select_different_routes(rank):
    install_plan(build_plan())
    if rank == 1:
        ddp_model.select_route_for_size = lambda *_: build_plan(("none", "int8"))
    train_plain_ddp()
    return get_recorder().get_progress().route


def test_ranks_agree_on_one_route_when_local_selections_differ():
    assert len(set(run_ranks(3, select_different_routes))) == 1


def train_with_frozen_bfloat16_backbone(rank):
    install_plan(build_plan(("none", "bf16")))
    backbone = nn.Sequential(build_mlp(), build_mlp()).bfloat16().requires_grad_(False)
    train_model(DDP(FunctionModule(lambda x, a, b: b(a(x.bfloat16()).float()), backbone, build_mlp())))
    return get_recorder().get_progress().route.codecs


def test_frozen_parameters_do_not_affect_the_codec():
    assert run_ranks(3, train_with_frozen_bfloat16_backbone)[0] == ("none", "bf16")


def count_buckets(rank):
    install_plan(build_plan())
    counts = []
    for options in ({}, {"find_unused_parameters": True}, {"bucket_cap_mb": 100}):
        model = DDP(nn.Sequential(*(build_mlp(2500) for _ in range(8))), **options)
        train_model(model, step_count=2)
        counts.append(len(model.reducer._get_zeros_like_grad_buckets()))
    return counts


def test_small_model_uses_multiple_buckets_unless_bucket_size_is_set():
    default_count, find_unused_count, explicit_count = run_ranks(3, count_buckets)[0]
    assert min(default_count, find_unused_count) >= 4
    assert explicit_count <= 2


def train_with_grad_scaler(rank):
    install_plan(build_plan(("bf16", "int4")))
    model = DDP(build_mlp())
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", 1024.0)
    for step in range(STEP_COUNT):
        loss = model(generate_batch(step)).square().mean()
        scaler.scale(loss * (torch.inf if (rank, step) == (2, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return scaler.get_scale(), get_weights(model)


def test_grad_scaler_skips_the_same_single_step_on_every_rank():
    scales, weights_by_rank = zip(*run_ranks(3, train_with_grad_scaler), strict=True)
    assert scales == (512,) * 3
    assert all(
        weights.isfinite().all() and torch.equal(weights, weights_by_rank[0]) for weights in weights_by_rank
    )


def overflow_with_skipped_buckets(rank):
    """Return whether residuals remain after each step, when one overflows and the last bucket is skipped.

    Buckets are in reverse order of the parameters, so the unused first branch has the last one.
    """
    install_plan(build_plan(("none", "int8")))
    options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True, "bucket_cap_mb": 0.1}
    model, has_residuals = DDP(ddp_scripts.BranchedModule(), **options), []
    for step in range(3):
        if step == 2:
            model.module.branches[3][0].bias.register_hook(lambda gradient: gradient * torch.inf)
        model.zero_grad()
        model(generate_batch(step), 3)["out"].square().mean().backward()
        feedbacks = get_hook(model).communicator.list_feedbacks()
        has_residuals.append(any(f.residual is not None and bool(f.residual.any()) for f in feedbacks))
    return has_residuals


@pytest.mark.skipif(
    "skip_all_reduce_unused_params" not in inspect.signature(DDP).parameters, reason="old torch"
)
def test_overflow_resets_residuals_under_skip_all_reduce_unused_params():
    assert run_ranks(3, overflow_with_skipped_buckets) == [[True, True, False]] * 3


def train_with_lazy_buckets(rank):
    install_plan(build_plan(("none", "int8")))
    model, bucket_values = DDP(build_mlp(), lazy_bucket_allocation=True), []
    train_model(model)
    communicator = get_hook(model).communicator
    all_reduce = communicator.all_reduce

    def record_bucket(bucket, weight):
        bucket_values.append(torch.multiprocessing.reductions.StorageWeakRef(bucket.values.untyped_storage()))
        return all_reduce(bucket, weight)

    communicator.all_reduce = record_bucket
    train_model(model)
    deadline = time.monotonic() + 30
    while not all(storage.expired() for storage in bucket_values) and time.monotonic() < deadline:
        time.sleep(0.01)
    return [storage.expired() for storage in bucket_values]


@pytest.mark.skipif("lazy_bucket_allocation" not in inspect.signature(DDP).parameters, reason="old torch")
def test_lazy_buckets_are_freed_after_backward():
    assert run_ranks(3, train_with_lazy_buckets) == [[True] * STEP_COUNT] * 3


def train_with_optimizer(rank, optimizer_name):
    install_plan(build_plan(("none", "adaptive"), racks=(1, 1)))
    model = DDP(build_mlp(512))
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), lr=1e-3)
    for step in range(9):
        optimizer.zero_grad()
        model(generate_batch(step)).square().mean().backward()
        optimizer.step()
    hook = get_hook(model)
    return min(hook.communicator.precisions.values()), hook.precision_controller.relative_error


@pytest.mark.parametrize("optimizer_name", ["AdamW", "Adagrad"])
def test_precision_is_selected_from_optimizer_error_bound(optimizer_name):
    first, second = run_ranks(2, train_with_optimizer, optimizer_name)
    bound = get_error_bound([optimizer_name])
    assert first == second
    assert 0 < first[1] <= bound
    assert first[0] >= get_initial_precision(bound, rounding_count=1)
    assert (first[0] < get_initial_precision(get_error_bound([]), 1)) == (optimizer_name == "AdamW")


def train_and_get_measurements(rank):
    ddp_model.SUMMARY_INTERVAL_SECONDS = 0
    install_plan(replace(build_routed_plan((1, 1), uplink=1e6), tuning=None))
    train_model(DDP(build_mlp(512)))
    return get_recorder().get_progress().measurements


def test_progress_reports_bits_error_and_the_predicted_native_step():
    measurements = run_ranks(2, train_and_get_measurements)[0]
    assert 3 < measurements.bits_per_value < 8
    assert 0 < measurements.relative_error < 0.3
    assert measurements.native_step_seconds > 32 * get_weights(build_mlp(512)).numel() / 1e6
    assert not measurements.native_step_measured


def train_through_route_changes(rank, scripts):
    """Run `scripts` with a policy that changes the route after every step."""
    routes = [build_plan(("none", "int8")).route, build_placed_plan((2, 1)).route, build_plan().route]

    def rotate_route(policy, times, step_count):
        policy.route = routes[(routes.index(policy.route) + 1) % len(routes)]
        return policy.route

    RoutePolicy.update_route = rotate_route
    ddp_scripts.use_single_step_windows()
    install_plan(replace(build_placed_plan((2, 1)), tuning=RouteRequest()))
    updates = {}
    for script in scripts:
        torch.manual_seed(0)
        updates[script.__name__] = script()
    return updates, count_sent_bytes()


def test_training_matches_ddp_while_the_route_changes(results):
    by_rank = run_ranks(3, train_through_route_changes, SCRIPTS)
    assert by_rank[0][1] > 0
    for name, update in by_rank[0][0].items():
        expected, _ = results[0]["stock", name]
        assert all(torch.equal(updates[name], update) for updates, _ in by_rank), name
        assert (update - expected).norm() < expected.norm() * (0.1 if "mixed_dtypes" in name else 0.03), name


def train_with_tuning(rank, is_deterministic):
    torch.use_deterministic_algorithms(is_deterministic)
    install_plan(build_routed_plan((2, 1)))
    model = DDP(build_mlp())
    train_model(model, step_count=6)
    tuner = get_adapters().ddp.models[model].tuner
    return tuner and tuner.policy.measurement.bandwidths


def test_ranks_measure_the_same_bandwidths_without_labels():
    first, *others = run_ranks(3, train_with_tuning, False)
    assert others == [first] * 2
    assert list(first) == ["node", "rack"] and min(first.values()) > 1e6


def test_deterministic_script_is_not_tuned():
    assert run_ranks(3, train_with_tuning, True) == [None] * 3


def train_until_peer_dies(rank, fatal_step):
    install_plan(build_plan())
    model = DDP(build_mlp())

    def run_backward(step):
        loss = model(generate_batch(step)).sum()
        dist.barrier()
        if (rank, step) == (2, fatal_step):
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()

    with pytest.raises(RuntimeError) as raised:
        train_model(model, run_backward)
    return str(raised.value)


@pytest.mark.parametrize("fatal_step", [0, 2])
def test_dead_peer_raises_in_the_script(fatal_step):
    *messages, _ = run_ranks(3, train_until_peer_dies, fatal_step, may_die={2})
    assert all(message and "cast" not in message for message in messages)


def get_communicator_timeout(rank):
    install_plan(build_plan())
    model = DDP(build_mlp(), process_group=dist.new_group(timeout=timedelta(seconds=234)))
    train_model(model)
    return get_hook(model).communicator.context.timeout.total_seconds()


def test_communicator_uses_the_timeout_of_the_scripts_group():
    assert run_ranks(3, get_communicator_timeout) == [234] * 3


def count_resources_after_discarding_models(rank):
    install_plan(build_plan(("none", "int8")))

    def train_and_count():
        train_plain_ddp()
        gc.collect()
        dist.barrier()
        return threading.active_count(), len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    return [train_and_count() for _ in range(4)]


def test_discarded_model_releases_its_threads_and_sockets():
    for first, *_, last in run_ranks(3, count_resources_after_discarding_models):
        assert last[0] == 1
        assert last[1] <= first[1]


def close_hook_without_garbage_collection(rank):
    install_plan(build_plan(("none", "int8")))
    gc.disable()
    train_model(model := DDP(build_mlp()))
    communicator = get_hook(model).communicator
    references = [weakref.ref(communicator), weakref.ref(communicator.connect())]
    del communicator
    dist.barrier()
    get_hook(model).close()
    return all(reference() is None for reference in references)


def test_closed_communicator_is_freed_without_garbage_collection():
    assert run_ranks(3, close_hook_without_garbage_collection) == [True] * 3


def fork_with_uncollected_model(rank):
    install_plan(build_plan())
    gc.disable()
    cycle = [DDP(build_mlp())]
    cycle.append(cycle)
    train_model(cycle[0])
    del cycle
    if not (child := os.fork()):
        signal.alarm(20)
        gc.collect()
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    dist.barrier()
    return status


def test_forked_child_does_not_collect_a_discarded_model():
    assert run_ranks(3, fork_with_uncollected_model) == [0] * 3


EXIT_SCRIPT = """
import os, sys
from tests.integration.adapters.ddp_scripts import DDP, build_mlp, build_plan, dist, train_model
from tests.ranks import install_plan
child = os.fork()
install_plan(build_plan(("none", "int8"), racks=(1, 1)))
dist.init_process_group("gloo", init_method=sys.argv[1], rank=1 if child else 0, world_size=2)
train_model(model := DDP(build_mlp()))
if child:
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
dist.destroy_process_group()
"""


def test_interpreter_exits_cleanly(tmp_path):
    command = [sys.executable, "-c", EXIT_SCRIPT, (tmp_path / "store").as_uri()]
    # An empty PYTHONPATH excludes tests/startup, which would skip the garbage collections at exit.
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": ""}
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr
