from pathlib import Path

import pytest
import yaml

from rackline.planner import TopologySettings
from tests.unit.planner.clusters import (
    ZONE_LABEL,
    build_inventory,
    build_job,
    build_node,
    build_rack,
    count_workers_by_rack,
    expect_plan,
    expect_unschedulable,
)

GKE_LABEL_PREFIX = "cloud.google.com/gce-topology-"
EKS_LABEL_PREFIX = "topology.k8s.aws/network-node-layer-"
OCI_LABEL_PREFIX = "oci.oraclecloud.com/rdma."
COREWEAVE_LABEL_PREFIX = "backend.coreweave.cloud/"
NVIDIA_LABEL_PREFIX = "network.topology.nvidia.com/"


def get_domains_by_node(inventory):
    return {view.name: view.domains for view in inventory.describe_nodes()}


@pytest.mark.parametrize(
    "keys",
    [
        {
            "block": GKE_LABEL_PREFIX + "block",
            "rack": GKE_LABEL_PREFIX + "subblock",
            "host": GKE_LABEL_PREFIX + "host",
        },
        {
            "superblock": EKS_LABEL_PREFIX + "1",
            "block": EKS_LABEL_PREFIX + "2",
            "rack": EKS_LABEL_PREFIX + "3",
        },
        {
            "fabric": EKS_LABEL_PREFIX + "1",
            "superblock": EKS_LABEL_PREFIX + "2",
            "block": EKS_LABEL_PREFIX + "3",
            "rack": EKS_LABEL_PREFIX + "4",
        },
        {"block": "agentpool", "rack": "ib/torset"},
        {
            "superblock": OCI_LABEL_PREFIX + "hpc_island_id",
            "block": OCI_LABEL_PREFIX + "network_block_id",
            "rack": OCI_LABEL_PREFIX + "local_block_id",
        },
        {
            "superblock": COREWEAVE_LABEL_PREFIX + "fabric",
            "block": COREWEAVE_LABEL_PREFIX + "superpod",
            "rack": COREWEAVE_LABEL_PREFIX + "leafgroup",
        },
        {
            "block": NVIDIA_LABEL_PREFIX + "spine",
            "rack": NVIDIA_LABEL_PREFIX + "leaf",
            "accelerator": NVIDIA_LABEL_PREFIX + "accelerator",
        },
        {"block": "fabric.topograph.run/tier-1", "rack": "fabric.topograph.run/tier-0"},
        {"region": "topology.kubernetes.io/region", "zone": ZONE_LABEL, "rack": "rackline.dev/rack"},
    ],
)
def test_provider_labels_map_to_levels(keys):
    inventory = build_inventory(build_node("n", labels={key: f"my-{level}" for level, key in keys.items()}))
    assert inventory.topology.levels == ("node", *reversed(keys))
    assert get_domains_by_node(inventory)["n"] == {"node": "n"} | {level: f"my-{level}" for level in keys}


def test_provider_rack_takes_precedence_and_agent_pool_alone_is_ignored():
    inventory = build_inventory(
        build_node("a", "ours", labels={GKE_LABEL_PREFIX + "subblock": "theirs"}),
        build_node("b", "ours", labels={"agentpool": "p"}),
    )
    assert get_domains_by_node(inventory) == {
        "a": {"node": "a", "rack": "theirs"},
        "b": {"node": "b", "rack": "ours"},
    }


def test_racks_with_same_name_in_different_zones_are_distinct():
    inventory = build_inventory(
        [build_node(f"{zone}-{i}", "r1", labels={ZONE_LABEL: zone}) for zone in "xy" for i in range(2)]
    )
    assert "the best, x/r1, fits 2" in expect_unschedulable(build_job(3, within="rack"), inventory).message
    assert count_workers_by_rack(expect_plan(build_job(4), inventory)) == {"x/r1": 2, "y/r1": 2}


@pytest.mark.parametrize(
    "labels", [{}, {OCI_LABEL_PREFIX + "local_block_id": "no-imds-data"}, {"rackline.dev/rack": ""}]
)
def test_nodes_with_unknown_rack_are_usable_and_share_no_rack(labels):
    inventory = build_inventory(
        build_rack("a", [1]), build_node("u1", labels=labels), build_node("u2", labels=labels)
    )
    assert count_workers_by_rack(expect_plan(build_job(3), inventory)) == {"(u1)": 1, "(u2)": 1, "a": 1}
    expect_unschedulable(build_job(2, within="rack"), inventory)


def test_plan_lists_only_spanned_wide_levels():
    inventory = build_inventory(
        build_rack("a", [1, 1], labels={ZONE_LABEL: "x"}), build_rack("b", [1], labels={ZONE_LABEL: "y"})
    )
    assert [level.name for level in expect_plan(build_job(2), inventory).levels] == ["node", "rack"]
    assert [level.name for level in expect_plan(build_job(3), inventory).levels] == ["node", "rack", "zone"]


@pytest.mark.parametrize("within", ["rack", "subblock", GKE_LABEL_PREFIX + "subblock"])
def test_within_accepts_level_name_or_label_key(within):
    inventory = build_inventory(
        [build_node(f"n{i}", labels={GKE_LABEL_PREFIX + "subblock": f"s{i // 2}"}) for i in range(4)]
    )
    expect_plan(build_job(2, within=within), inventory)
    assert "in one rack" in expect_unschedulable(build_job(3, within=within), inventory).message


def test_unknown_level_is_reported_with_known_levels():
    message = expect_unschedulable(
        build_job(2, within="row"), build_inventory(build_rack("a", [1, 1]))
    ).message
    assert message == "needs 2 workers in one row, but no node is labeled with one; the levels are node, rack"


def test_settings_define_levels_and_node_labels_override_bandwidths():
    settings = TopologySettings.model_validate(
        {
            "levels": [{"name": "hall", "label": "dc/hall"}, {"name": "rack", "label": "dc/tor"}],
            "bandwidths": [
                {"level": "node", "bandwidth": "100G", "nodeSelector": {"pool": "fast"}},
                {"level": "node", "bandwidth": "10G"},
                {"level": "hall", "bandwidth": "1G"},
            ],
        }
    )
    location_labels = {"dc/hall": "h", "dc/tor": "t"}
    nodes = [
        build_node("a", labels=location_labels | {"pool": "fast"}),
        build_node("b", labels=location_labels),
        build_node("c", nic="25G", labels=location_labels),
    ]
    views = build_inventory(nodes, settings=settings).describe_nodes()
    assert views[0].domains == {"node": "a", "rack": "t", "hall": "h"}
    assert [view.bandwidths for view in views] == [
        {"node": bandwidth, "hall": 1e9} for bandwidth in (100e9, 10e9, 25e9)
    ]


@pytest.mark.parametrize("value", ["fast", "25Gbps", "100m", "0", ""])
def test_invalid_bandwidth_label_is_reported_and_ignored(value):
    plan = expect_plan(build_job(2), build_inventory(build_rack("a", [1, 1], nic=value)))
    assert plan.levels[0].bandwidths == {}
    assert plan.route.codecs == ("none", "none")
    assert any(f"unreadable label rackline.dev/nic-bandwidth={value!r}" in reason for reason in plan.reasons)


def test_misspelled_label_is_reported():
    [view] = build_inventory(build_node("a", labels={"rackline.dev/nic-bandwith": "1G"})).describe_nodes()
    assert "did you mean rackline.dev/nic-bandwidth?" in view.warnings[0]


def test_conflicting_uplink_labels_use_lowest_bandwidth():
    inventory = build_inventory(build_node("a", "r", uplink="10G"), build_node("b", "r", uplink="1G"))
    assert [view.bandwidths["rack"] for view in inventory.describe_nodes()] == [1e9, 1e9]


@pytest.mark.parametrize("prefix", ["karpenter.k8s.aws", "eks.amazonaws.com"])
def test_cloud_bandwidth_label_applies_unless_overridden(prefix):
    key = f"{prefix}/instance-network-bandwidth"
    settings = TopologySettings(
        bandwidths=[{"level": "node", "bandwidth": "5G", "nodeSelector": {"pool": "p"}}]
    )
    nodes = [
        build_node("a", labels={key: "12500"}),
        build_node("b", nic="2G", labels={key: "12500"}),
        build_node("c", labels={key: "12500", "pool": "p"}),
        build_node("d", labels={key: ""}),
    ]
    views = build_inventory(nodes, settings=settings).describe_nodes()
    assert [view.bandwidths.get("node") for view in views] == [12.5e9, 2e9, 5e9, None]


def test_get_level_label_returns_detected_or_configured_key():
    inventory = build_inventory(build_node("a", labels={GKE_LABEL_PREFIX + "subblock": "s"}))
    labels = [inventory.get_level_label(name) for name in ("node", "rack", "subblock", "row")]
    assert labels == [
        "kubernetes.io/hostname",
        GKE_LABEL_PREFIX + "subblock",
        GKE_LABEL_PREFIX + "subblock",
        None,
    ]
    settings = TopologySettings(levels=[{"name": "hall", "label": "dc/hall"}])
    assert build_inventory(settings=settings).get_level_label("hall") == "dc/hall"


def test_documented_chart_values_are_valid():
    page = (Path(__file__).parents[3] / "docs/node-labels.md").read_text()
    settings = TopologySettings.model_validate(
        yaml.safe_load(page.split("```yaml")[1].split("```")[0])["topology"]
    )
    [view] = build_inventory(
        build_node("a", labels={"example.com/top-of-rack": "t"}), settings=settings
    ).describe_nodes()
    assert view.bandwidths == {"node": 10e9, "rack": 40e9}
