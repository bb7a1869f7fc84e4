from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackline.plan import Aggregator, Fabric, Plan, RouteRequest
from rackline.plan.codec_registry import CODECS
from rackline.plan.cost import estimate_sync_seconds, is_native
from rackline.plan.route_candidates import NoFeasibleRouteError
from rackline.plan.routes import is_route_permitted, list_candidate_routes, select_route_for_size
from tests.plans import build_member, build_routed_plan, with_codecs

MIB = 2**20
racks = st.lists(st.integers(1, 5), min_size=1, max_size=4)
rates = st.sampled_from([None, 5e7, 1e9, 2.5e10, 4e11])
sizes = st.integers(1, 2**34)


def build_exact_request(strategy="auto"):
    return RouteRequest(strategy=strategy, fidelity="exact")


@given(racks, rates, rates, st.sampled_from(["exact", "high"]), sizes)
def test_selected_codec_is_within_the_fidelity_for_any_size(racks, nic, uplink, fidelity, size):
    plan = select_route_for_size(build_routed_plan(racks, nic, uplink, RouteRequest(fidelity=fidelity)), size)
    assert {CODECS[level.codec].fidelity for level in plan.levels} <= {"exact", fidelity}


@given(racks, rates, rates, sizes)
def test_auto_route_estimate_never_exceeds_native_all_reduce(racks, nic, uplink, size):
    native_plan = build_routed_plan(racks, nic, uplink, build_exact_request("allreduce"))
    assert estimate_sync_seconds(
        select_route_for_size(build_routed_plan(racks, nic, uplink), size)
    ) <= estimate_sync_seconds(native_plan, size)


@given(racks, rates, rates, sizes)
def test_stored_plan_selects_the_same_route(racks, nic, uplink, size):
    plan = build_routed_plan(racks, nic, uplink)
    assert select_route_for_size(Plan.from_json(plan.to_json()), size) == select_route_for_size(plan, size)


@given(racks, sizes)
def test_unknown_bandwidths_select_native_all_reduce(racks, size):
    plan = build_routed_plan(racks, request=RouteRequest(fidelity="aggressive"))
    assert is_native(select_route_for_size(plan, size).route)


@given(racks, rates, rates, st.sampled_from(["auto", "allreduce", "decentralized"]), sizes)
def test_high_fidelity_uses_codec_below_8_bits_on_at_most_one_level(racks, nic, uplink, strategy, size):
    plan = select_route_for_size(build_routed_plan(racks, nic, uplink, RouteRequest(strategy)), size)
    low_precision_levels = [
        level for level in plan.levels if CODECS[level.codec].ratio < 0.25 and level.stage != "skip"
    ]
    assert len(low_precision_levels) <= (strategy == "auto")


@pytest.mark.parametrize("rack_count", [2, 4])
def test_high_fidelity_selects_adaptive_codec_on_slow_uplinks(rack_count):
    assert build_routed_plan((2,) * rack_count, 2e9, 1e8).levels[1].codec == "adaptive"


@pytest.mark.parametrize(
    ("request_", "is_tuned"),
    [
        (RouteRequest(), True),
        (RouteRequest(strategy="hierarchical", fidelity="aggressive"), True),
        (RouteRequest(fidelity="exact"), False),
        (RouteRequest(codec="int8"), False),
        (RouteRequest(strategy="allreduce"), False),
    ],
)
def test_ranks_tune_only_unspecified_route_fields(request_, is_tuned):
    plan = build_routed_plan(request=request_)
    assert Plan.from_json(plan.to_json()).tuning == (request_ if is_tuned else None)


def test_tuned_plan_permits_only_codecs_within_its_fidelity():
    plan = build_routed_plan()
    routes = [with_codecs(plan, ("none", codec)).route for codec in ("adaptive", "topk", "unknown")]
    assert [is_route_permitted(plan, route) for route in routes] == [True, False, False]


def test_plan_with_explicit_codec_permits_residual_free_fallback():
    plan = build_routed_plan(request=RouteRequest(strategy="hierarchical", codec="int8"))
    routes = [replace(plan.route, codecs=(plan.route.codecs[0], codec)) for codec in ("bf16", "int4")]
    assert [is_route_permitted(plan, route) for route in routes] == [True, False]


@pytest.mark.parametrize(("uplink", "first"), [(1e10, "skip"), (1e8, "mesh"), (None, "mesh")])
def test_node_stage_is_skipped_only_below_fast_labeled_uplinks(uplink, first):
    assert build_routed_plan((3, 2), 2e8, uplink).route.stages == (first, "mesh")


def test_skipped_stage_estimate_equals_single_rack_estimate():
    assert estimate_sync_seconds(build_routed_plan((3, 1, 2), 2e8, 1e11)) == pytest.approx(
        estimate_sync_seconds(build_routed_plan((6,), 2e8))
    )


def test_requested_stage_sets_the_cost_and_limits_the_codec():
    def build_staged_plan(stage, fidelity):
        return build_routed_plan(
            (1,) * 4, uplink=1e8, request=RouteRequest("hierarchical", fidelity, stages=(("rack", stage),))
        )

    assert estimate_sync_seconds(build_staged_plan("server", "exact")) / estimate_sync_seconds(
        build_staged_plan("mesh", "exact")
    ) == pytest.approx(2, rel=0.02)
    assert [build_staged_plan(stage, "high").levels[1].codec for stage in ("mesh", "ring")] == [
        "adaptive",
        "int8",
    ]


def test_large_world_size_selects_uplink_compression():
    plan, ring = (
        build_routed_plan((16,) * 32, 25e9, 2e9, request)
        for request in (RouteRequest(), build_exact_request("allreduce"))
    )
    assert plan.route.codecs == ("none", "adaptive")
    assert estimate_sync_seconds(ring) > 2 * estimate_sync_seconds(plan)


def test_link_with_unknown_bandwidth_is_uncompressed():
    plan = build_routed_plan(uplink=1e8)
    assert plan.levels[0].codec == "none"
    assert plan.levels[1].codec != "none"
    assert "100 Mbit/s" in " ".join(plan.reasons)


def test_fast_links_select_native_all_reduce():
    assert is_native(build_routed_plan(nic=1e11, uplink=1e11).route)


def test_route_depends_on_actual_gradient_size():
    plan = build_routed_plan(nic=2e9, uplink=1e9)
    assert set(select_route_for_size(plan, 1024).route.codecs) == {"none"}
    assert "none" not in select_route_for_size(plan, 100 * MIB).route.codecs


def test_cpu_limit_disables_codec_with_small_speedup():
    codecs = [build_routed_plan((4,), 4e9, cpu_share=share).levels[0].codec for share in (1, 0.1)]
    assert codecs[0] != codecs[1] == "none"


def test_explicit_codec_is_used_with_unknown_bandwidths():
    plan = select_route_for_size(build_routed_plan(request=RouteRequest(codec="int8")), 1024)
    assert [level.codec for level in plan.levels] == ["none", "int8"]


def test_ring_to_hierarchical_uplink_load_ratio_matches_theory():
    ring = build_routed_plan((4, 4), uplink=2e8, request=build_exact_request("allreduce"))
    hierarchy = build_routed_plan((4, 4), uplink=2e8, request=build_exact_request("hierarchical"))
    assert estimate_sync_seconds(ring, 2**30) / estimate_sync_seconds(hierarchy, 2**30) == pytest.approx(
        2 * 7 / 8, rel=0.05
    )


def test_one_server_per_worker_is_50_percent_faster_than_a_ring():
    servers = tuple(build_member(0, f"s{index}", index) for index in range(4))
    times = {
        route.strategy: seconds
        for route, seconds in list_candidate_routes(
            build_routed_plan((4,), 1e8, request=build_exact_request(), servers=servers)
        )
    }
    assert times["allreduce"] / times["parameter-server"] == pytest.approx(1.5, rel=0.05)


def test_hierarchical_route_uses_every_fabric_port():
    fabric = Fabric("bcube", (3, 3), tuple(divmod(i, 3) for i in range(9)), ("eth0", "eth1"))
    hierarchy, ring = (
        build_routed_plan((9,), 1e8, request=build_exact_request(strategy), fabric=fabric)
        for strategy in ("auto", "allreduce")
    )
    assert estimate_sync_seconds(ring) / estimate_sync_seconds(hierarchy) == pytest.approx(2, rel=0.08)


def test_offload_is_selected_only_if_faster_than_hosts():
    tree = tuple(
        Aggregator(f"a{rack}", rack, domains=(f"a{rack}", f"r{rack}"), workers=workers, parent=parent)
        for rack, workers, parent in ((0, (0, 1), None), (1, (2, 3), 0))
    )
    assert (
        build_routed_plan((2, 2), 1e10, 1e8, RouteRequest(codec="int4"), aggregators=tree).offload == "none"
    )
    assert build_routed_plan(nic=1e10, uplink=1e8, engine_cores=1).offload == "nic"


@pytest.mark.parametrize(
    "request_",
    [
        RouteRequest(fidelity="exact", codec="int8"),
        RouteRequest(strategy="decentralized", offload="switch"),
        RouteRequest(strategy="parameter-server"),
        RouteRequest(offload="switch", fidelity="exact"),
    ],
)
def test_infeasible_request_raises_no_feasible_route_error(request_):
    with pytest.raises(NoFeasibleRouteError):
        build_routed_plan(request=request_)


@given(racks, rates, rates, sizes)
def test_bf16_codec_is_dropped_for_half_precision_gradients(racks, nic, uplink, size):
    plan = build_routed_plan(racks, nic, uplink)
    route = select_route_for_size(plan, size, value_bytes=2).route
    assert "bf16" not in route.codecs
    assert is_route_permitted(plan, route)
