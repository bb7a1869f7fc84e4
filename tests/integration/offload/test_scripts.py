"""Unchanged DDP scripts through each kind of role, compared with the same scripts without the runtime.

All scripts run in one set of processes, so the roles also serve many models in succession.
"""

import functools
import time

import pytest
import torch

from rackline.sync.offload.engine import Engine
from tests.integration.adapters import ddp_scripts as scripts
from tests.integration.offload.jobs import (
    build_engine_plan,
    build_server_plan,
    build_switch_plan,
    run_job,
    run_role,
    start_roles,
)
from tests.ranks import install_plan, run_ranks

pytestmark = pytest.mark.slow

SCRIPTS = [script for script in scripts.SCRIPTS if script is not scripts.train_compiled_model]
ROUTES_BY_NAME = {
    "servers": (build_server_plan(), 1e-4),
    "servers-stale": (build_server_plan("int8", staleness=1), 1),
    "switch": (build_switch_plan(racks=(3,)), 1e-4),
    "switch-tree-int8": (build_switch_plan("int8"), 0.03),
    "switch-tree-topk": (build_switch_plan("topk"), 1),
    "nic": (build_engine_plan(), 1e-4),
}


def run_scripts(rank, plan=None):
    if plan:
        install_plan(plan)
    results = {}
    for script in SCRIPTS:
        torch.manual_seed(0)
        initial_bytes = scripts.count_sent_bytes()
        results[script.__name__] = (script(), scripts.count_sent_bytes() - initial_bytes)
    return results


@pytest.fixture(scope="module")
def ddp_results():
    return run_ranks(3, run_scripts)[0]


@pytest.mark.parametrize("route", ROUTES_BY_NAME)
def test_training_matches_ddp(ddp_results, route):
    plan, tolerance = ROUTES_BY_NAME[route]
    results = run_job(plan, run_scripts)
    if plan.staleness:
        # DDP would drop the stale gradients of parameters that a step does not use, so these run without.
        difference = (
            results[0]["train_with_alternating_freeze"][0] - ddp_results["train_with_alternating_freeze"][0]
        )
        assert difference.norm() < 0.03 * ddp_results["train_with_alternating_freeze"][0].norm()
    for script, (expected, _) in ddp_results.items():
        updates, traffic = zip(*(rank_results[script] for rank_results in results), strict=True)
        assert sum(traffic) > 0, script
        assert all(map(functools.partial(torch.equal, updates[0]), updates)), script
        error = (updates[0] - expected).norm() / expected.norm()
        assert error < (max(tolerance, 0.1) if script == "train_with_mixed_dtypes" else tolerance), script


def run_engine_with_delayed_model(plan, role, index):
    run_barrier = Engine._run_barrier

    def run_barrier_and_sleep(engine, model_id):
        run_barrier(engine, model_id)
        if model_id == index:
            time.sleep(0.5)

    Engine._run_barrier = run_barrier_and_sleep
    run_role(plan, role, index)


def train_two_models(rank, plan):
    install_plan(plan)
    models = [scripts.DDP(torch.nn.Linear(4, 4)) for _ in range(2)]
    sum(model(torch.full((4,), 1.0 + 2 * rank)).sum() for model in models).backward()
    return [model.module.weight.grad.mean().item() for model in models]


def test_engines_connect_two_models_in_either_order():
    with start_roles(build_engine_plan(racks=(1, 1)), run_engine_with_delayed_model) as (plan, _):
        assert run_ranks(2, train_two_models, plan) == [[2, 2]] * 2
