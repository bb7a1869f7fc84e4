"""Unchanged DeepSpeed and ZeroRedundancyOptimizer scripts, with and without the runtime."""

import gc
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from rackline.sync import Communicator
from rackline.worker.recorder import get_recorder
from tests.integration.adapters.ddp_scripts import (
    build_mlp,
    build_plan,
    count_sent_bytes,
    generate_batch,
    get_weights,
)
from tests.ranks import install_plan, run_ranks

pytestmark = pytest.mark.slow

STEP_COUNT = 5
PLANS_BY_NAME = {"stock": None, "exact": build_plan(), "lossy": build_plan(("none", "int8"))}
STAGE_3 = {"stage": 3, "stage3_param_persistence_threshold": 100}
DEEPSPEED_CONFIGS = {
    "stage 1": {"zero_optimization": {"stage": 1}},
    "stage 2": {"zero_optimization": {"stage": 2}, "gradient_clipping": 0.05},
    "stage 2, small buckets": {
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 9000},
        "gradient_accumulation_steps": 2,
    },
    "stage 2, bf16": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}},
    "stage 3": {"zero_optimization": STAGE_3, "gradient_accumulation_steps": 2},
    "stage 3, all-reduce": {"zero_optimization": STAGE_3 | {"reduce_scatter": False}},
    "stage 3, bf16": {
        "zero_optimization": STAGE_3 | {"stage3_max_reuse_distance": 0},
        "bf16": {"enabled": True},
    },
    "stage 3, bf16 autocast": {
        "zero_optimization": STAGE_3,
        "torch_autocast": {"enabled": True, "dtype": "bfloat16"},
    },
}


def create_engine(config):
    import deepspeed

    # It would compile an extension that only inference uses.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    gc.freeze()  # Each engine runs several full collections, which would scan all imported modules.
    torch.manual_seed(0)
    model = nn.Sequential(build_mlp(97), build_mlp(128))
    groups = [{"params": list(block.parameters())} for block in model]
    config = config | {"train_micro_batch_size_per_gpu": 8, "zero_allow_untested_optimizer": True}
    return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(groups, lr=0.5), config=config)[0]


def get_master_weights(engine):
    from deepspeed.utils import safe_get_full_fp32_param

    return torch.cat([safe_get_full_fp32_param(tensor).flatten() for tensor in engine.module.parameters()])


def train_engine(engine, step_count=STEP_COUNT):
    for index in range(step_count * engine.gradient_accumulation_steps()):
        output = engine(generate_batch(index, next(engine.parameters()).dtype))
        engine.backward(output.float().sub(0.5).square().mean())
        engine.step()


def compare_checkpoint(engine):
    """Return whether the working weights equal the master weights, before a save and after a reload."""
    train_engine(engine)
    master, reference = get_master_weights(engine), nn.Sequential(build_mlp(97), build_mlp(128))
    nn.utils.vector_to_parameters(master, reference.parameters())

    def is_output_exact():
        with torch.no_grad():
            return torch.equal(engine(generate_batch(0)), reference(generate_batch(0)))

    results = [is_output_exact()]
    with tempfile.TemporaryDirectory() as directory:
        dist.broadcast_object_list(paths := [directory])
        engine.save_checkpoint(paths[0], "saved")
        if engine.zero_optimization_stage() == 2:
            saved = torch.load(Path(paths[0], "saved/mp_rank_00_model_states.pt"), weights_only=False)
            assert torch.equal(nn.utils.parameters_to_vector(saved["module"].values()), master)
        train_engine(engine, step_count=1)
        engine.load_checkpoint(paths[0], "saved")
        dist.barrier()
    return [*results, is_output_exact()]


def list_reduction_keys(engine):
    """Return the keys, which have their own residuals, of the reduce-scatters of an accumulating engine."""
    with mock.patch.object(
        Communicator, "reduce_scatter", autospec=True, side_effect=Communicator.reduce_scatter
    ) as reduce_scatter:
        train_engine(engine, step_count=1)
    return [call.kwargs["key"] for call in reduce_scatter.call_args_list]


def run_forward_on_one_rank(engine):
    """Return whether the first rank's output is finite. Scripts generate text in this way."""
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(engine.parameters())), torch.no_grad():
        is_finite = dist.get_rank() > 0 or bool(engine.module(generate_batch(0)).isfinite().all())
        dist.barrier()
    return is_finite


def run_engines(rank):
    os.environ.update(LOCAL_RANK="0", DS_ACCELERATOR="cpu")
    results = {}
    for route, plan in PLANS_BY_NAME.items():
        if plan:
            install_plan(plan)
        for name, config in DEEPSPEED_CONFIGS.items():
            engine, initial = create_engine(config), get_recorder().get_progress()
            initial_weights, initial_bytes = get_master_weights(engine), count_sent_bytes()
            train_engine(engine)
            master_weights = get_master_weights(engine)
            results[route, name] = {
                "update": master_weights - initial_weights,
                "sent_bytes": count_sent_bytes() - initial_bytes,
                "step_count": get_recorder().get_progress().step - initial.step,
                "working_weights": get_weights(engine.module),
                "master_weights": master_weights,
                "state_dict": engine.module.state_dict(),
            }
    results["progress"] = get_recorder().get_progress()
    for stage in ("stage 2", "stage 3"):
        engine = create_engine(DEEPSPEED_CONFIGS[stage])
        results["checkpoint", stage] = compare_checkpoint(engine)
    results["reduction_keys"] = list_reduction_keys(engine)
    results["is_output_finite"] = run_forward_on_one_rank(engine)
    return results


@pytest.fixture(scope="module")
def results():
    return run_ranks(3, run_engines)


@pytest.mark.parametrize("name", DEEPSPEED_CONFIGS)
@pytest.mark.parametrize(("route", "bound"), [("exact", 1e-5), ("lossy", 0.015)])
def test_training_matches_stock_deepspeed(results, name, route, bound):
    expected, runs = results[0]["stock", name]["update"], [result[route, name] for result in results]
    assert (runs[0]["update"] - expected).norm() < expected.norm() * (0.015 if "bf16" in name else bound)
    for run in runs:
        assert run["sent_bytes"] > 0 and run["step_count"] == STEP_COUNT
        assert torch.equal(run["working_weights"], runs[0]["working_weights"])


@pytest.mark.parametrize(("stage", "is_exact_in_training"), [("stage 2", True), ("stage 3", False)])
def test_checkpoint_is_exact_on_a_compressed_route(results, stage, is_exact_in_training):
    assert [result["checkpoint", stage] for result in results] == [[is_exact_in_training, True]] * 3


@pytest.mark.parametrize("name", [name for name in DEEPSPEED_CONFIGS if "stage 3" not in name])
def test_state_dict_equals_the_master_weights_on_a_compressed_route(results, name):
    for run in (result["lossy", name] for result in results):
        weights = nn.utils.parameters_to_vector(run["state_dict"].values())
        assert torch.equal(weights, run["master_weights"].to(weights.dtype))


def test_micro_batches_share_their_residuals(results):
    assert results[0]["reduction_keys"] == ["0", "0"]


def test_single_rank_runs_forward_pass_on_gathered_parameters(results):
    assert all(result["is_output_finite"] for result in results)


def test_progress_reports_route_and_network_wait(results):
    progress = results[0]["progress"]
    assert (progress.attached, progress.route) == (True, PLANS_BY_NAME["lossy"].route)
    assert 0 < progress.network_wait <= 1


def train_with_zero_redundancy(rank):
    results = []
    for plan, is_sharded in [(None, True), (PLANS_BY_NAME["exact"], False), (PLANS_BY_NAME["exact"], True)]:
        if plan:
            install_plan(plan)
        torch.manual_seed(0)
        model, initial_bytes = DDP(nn.Sequential(build_mlp(97), build_mlp(128))), count_sent_bytes()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        if is_sharded:
            optimizer = ZeroRedundancyOptimizer(
                [{"params": []}, {"params": list(model.parameters())}], torch.optim.SGD, lr=0.2
            )
        for step in range(STEP_COUNT):
            model(generate_batch(step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append((get_weights(model), count_sent_bytes() - initial_bytes))
    return results


def test_zero_redundancy_optimizer_gathers_exact_weights_through_the_hierarchy():
    stock, unsharded, sharded = zip(*run_ranks(3, train_with_zero_redundancy), strict=True)
    weights, _ = sharded[0]
    assert torch.allclose(weights, stock[0][0], atol=1e-6)
    assert all(torch.equal(other, weights) for other, _ in sharded)
    weight_bytes = sum(count for _, count in sharded) - sum(count for _, count in unsharded)
    # Each weight leaves its node twice, to reach two other nodes, and one of those trips is between racks.
    assert weight_bytes == 3 * STEP_COUNT * 4 * len(weights)
