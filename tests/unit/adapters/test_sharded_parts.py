"""The parts of the sharded adapters that need no process group."""

import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rackline.adapters import memory
from rackline.adapters.deepspeed_stage3 import _zero_padding
from rackline.adapters.sharded_memory import estimate_cache_bytes
from rackline.adapters.sharded_parameter import FINGERPRINT_ROW_BYTES, ShardedParameter, compute_fingerprint
from rackline.adapters.weight_cache import list_cache_groups, list_domains
from rackline.plan import RouteRequest
from rackline.plan.cost import is_native
from rackline.plan.network import Network
from rackline.plan.sharded_cost import list_cache_levels
from rackline.plan.sharded_routes import select_sharded_route
from rackline.sync.hierarchical import get_chunk_numel
from tests.plans import build_placed_plan, build_routed_plan, with_codecs

MODEL_BYTES = 100 * 2**20


@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.integers(1, 2))
def test_cache_groups_partition_ranks_and_span_all_domains(racks, process_count):
    plan = build_placed_plan(racks, processes_per_worker=process_count)
    cache_groups = list_cache_groups(plan, level=1)
    assert sorted(rank for cache_group in cache_groups for rank in cache_group) == list(
        range(plan.world_size)
    )
    assert all(
        domain[index] in cache_group
        for domain in list_domains(plan, 1)
        for index, cache_group in enumerate(cache_groups)
    )


@given(st.data(), st.integers(2, 9000), st.sampled_from([torch.float64, torch.float32, torch.bfloat16]))
def test_fingerprint_changes_when_values_are_swapped_or_negated(data, numel, dtype):
    values = torch.randn(numel, generator=torch.Generator().manual_seed(numel)).to(dtype)
    indexes = data.draw(st.lists(st.integers(0, numel - 1), min_size=2, max_size=2, unique=True))
    swapped, negated = values.clone(), values.clone()
    swapped[indexes], negated[indexes] = values[indexes[::-1]], -values[indexes]
    for changed in (values.clone(), swapped, negated, -values):
        assert torch.equal(compute_fingerprint(changed), compute_fingerprint(values)) == torch.equal(
            changed, values
        )


def test_fingerprint_changes_when_sign_flips_pair_up_in_rows_and_columns():
    values = torch.ones(2, FINGERPRINT_ROW_BYTES // torch.float64.itemsize, dtype=torch.float64)
    negated = values.clone()
    negated[:, :2] *= -1
    assert not torch.equal(compute_fingerprint(negated.flatten()), compute_fingerprint(values.flatten()))


@given(st.integers(1, 40), st.integers(2, 7))
def test_zero_padding_clears_only_the_padding(numel, world_size):
    shards = torch.ones(world_size, math.ceil(numel / world_size))
    _zero_padding(shards, numel)
    assert shards.flatten().tolist() == [1] * numel + [0] * (shards.numel() - numel)


def test_cache_size_decreases_with_domain_size():
    def estimate_fraction(rack_size):
        units = [[ShardedParameter(key, (1024,), 512 // rack_size, torch.float32, True)] for key in range(32)]
        return estimate_cache_bytes(build_placed_plan((rack_size, rack_size)), 1, units) / (32 * 4096)

    assert [estimate_fraction(size) < 1.2 / size + 1 / 32 for size in (1, 2, 4, 8)] == [True] * 4


@pytest.mark.parametrize(("limit", "expected"), [("10000", 3000), ("max", None)])
def test_host_headroom_divides_free_cgroup_memory_among_processes(tmp_path, monkeypatch, limit, expected):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 5000\nshmem 1000\nanon_thp 7\n")
    monkeypatch.setattr(memory, "CGROUP_DIRECTORY", tmp_path)
    headroom = memory.get_host_memory_headroom(process_count=2)
    assert headroom <= expected if expected else headroom > 2**20


@pytest.mark.parametrize(
    ("nic", "uplink", "codecs", "expected"),
    [
        (2e9, 1e8, ("none", "none"), [1]),
        (1e8, 2e9, ("none", "none"), [0, 1]),
        (None, None, ("none", "none"), [1]),
        (None, None, ("int8", "adaptive"), [1]),
        (None, None, ("int8", "int8"), [0, 1]),
    ],
)
def test_cache_levels_start_at_lowest_bandwidth_level(nic, uplink, codecs, expected):
    plan = with_codecs(build_placed_plan((2, 2), nic, uplink), codecs)
    assert list_cache_levels(Network(plan), plan.route) == expected


def test_chunk_size_of_a_subgroup_ignores_links_that_it_does_not_cross():
    backend = SimpleNamespace(device=torch.device("cpu"))
    rack_plans = [build_placed_plan((2, 2), 2e9, uplink).select_ranks([0, 1]) for uplink in (1e8, 1e10)]
    assert get_chunk_numel(rack_plans[0], backend) == get_chunk_numel(rack_plans[1], backend)


def test_exact_sharded_model_replaces_native_collectives_where_ddp_does_not():
    plan = build_routed_plan((4,), nic=1e9, request=RouteRequest(fidelity="exact"))
    assert is_native(select_sharded_route(plan, MODEL_BYTES, 4, gather_count=0).route)
    assert select_sharded_route(plan, MODEL_BYTES, 4, gather_count=2).strategy == "hierarchical"


def test_sharded_model_uses_native_collectives_without_bandwidths():
    assert is_native(select_sharded_route(build_routed_plan(), MODEL_BYTES, 4, gather_count=2).route)


def test_plan_reasons_include_native_fsdp_estimate():
    assert any("for FSDP's own" in reason for reason in build_routed_plan(nic=2e9, uplink=1e8).reasons)


@pytest.mark.slow
def test_adapters_import_neither_fsdp_nor_deepspeed():
    script = (
        "import sys; from rackline.adapters import get_adapters; get_adapters();"
        "print({'torch.distributed.fsdp', 'torch.distributed.optim', 'deepspeed'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
