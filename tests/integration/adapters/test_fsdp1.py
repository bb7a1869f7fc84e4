"""Unchanged FullyShardedDataParallel scripts, with and without the runtime."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from rackline.plan.progress import sum_traffic
from rackline.worker.recorder import get_recorder
from tests.integration.adapters.ddp_scripts import FunctionModule, build_mlp, build_plan, train_model
from tests.ranks import install_plan, run_ranks

pytestmark = pytest.mark.slow


def train_on_each_route(rank):
    updates = {}
    for codec in (None, "none", "int8"):
        if codec:
            install_plan(build_plan(("none", codec)))
        for use_orig_params in (False, True):
            torch.manual_seed(0)
            model = FullyShardedDataParallel(
                FunctionModule(lambda x, first, second: second(first(x)), build_mlp(97), build_mlp()),
                auto_wrap_policy=ModuleWrapPolicy([nn.Sequential]),
                device_id=torch.device("cpu"),
                use_orig_params=use_orig_params,
            )
            updates[codec, use_orig_params] = train_model(model)
    return updates, get_recorder().get_progress()


def test_training_matches_stock_fsdp1():
    results = run_ranks(3, train_on_each_route)
    rack_traffic = sum_traffic(counter for _, progress in results for counter in progress.traffic)[1]
    assert 0 < rack_traffic.sent_bytes < rack_traffic.raw_bytes
    for updates, progress in results:
        for use_orig_params in (False, True):
            expected, exact, lossy = (updates[codec, use_orig_params] for codec in (None, "none", "int8"))
            assert (exact - expected).norm() < 1e-4 * expected.norm()
            assert (lossy - expected).norm() < 0.03 * expected.norm()
        assert (progress.attached, progress.route.codecs) == (True, ("none", "int8"))
        assert 0 < progress.network_wait <= 1
