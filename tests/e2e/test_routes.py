"""Every strategy and offload, between real pods."""

import subprocess
import sys

import pytest

from rackline.planner import plan_job
from rackline.planner.files import read_inventory
from rackline.spec.loading import load_job
from tests.cluster.training import (
    AppliedJob,
    build_pod_template,
    build_training_job,
    parse_final_loss,
)
from tests.e2e.workloads import CHAR_LM_SCRIPT, SHORT_RUN_ARGS, train_without_rackline

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plain_ddp_loss(cluster):
    return train_without_rackline(cluster, SHORT_RUN_ARGS)


@pytest.mark.parametrize("strategy", ["allreduce", "hierarchical", "parameter-server", "decentralized"])
def test_exact_strategy_matches_plain_ddp_loss(submit_job, plain_ddp_loss, strategy):
    job = submit_job(["python", *SHORT_RUN_ARGS], workers=3, sync={"strategy": strategy, "fidelity": "exact"})
    status = job.wait_for_success()
    assert (status["attempt"], status["plan"]["strategy"]) == (0, strategy)
    assert sorted(level["domains"] for level in status["plan"]["levels"]) == [2, 3]
    assert status["progress"]["attached"] or strategy == "allreduce"
    assert parse_final_loss(job.read_log()) == pytest.approx(plain_ddp_loss, abs=1e-4)


SLOW_LINK_LABELS = {"nic-bandwidth": "100M", "uplink-bandwidth": "100M"}
AGGREGATOR_LABELS = {"nic-bandwidth": "100G", "aggregator-memory": "64Mi"}


@pytest.fixture
def relabel_nodes(cluster):
    """A function that replaces the nodes' Rackline labels, except the rack, until teardown."""
    original_labels = {name: cluster.get("Node", name)["metadata"]["labels"] for name in cluster.nodes}

    def set_labels(name, labels):
        cleared = dict.fromkeys(cluster.get("Node", name)["metadata"]["labels"])
        cluster.patch("Node", name, {"metadata": {"labels": cleared | labels}})

    def relabel_nodes(get_node_labels):
        for name, labels in original_labels.items():
            retained_labels = {key: value for key, value in labels.items() if not key.endswith("-bandwidth")}
            set_labels(
                name,
                retained_labels
                | {f"rackline.dev/{key}": value for key, value in get_node_labels(name).items()},
            )

    yield relabel_nodes
    for name, labels in original_labels.items():
        set_labels(name, labels)


@pytest.fixture
def manifest(cluster):
    """A job that ends before the ranks measure their links, so that the labels alone select its route."""
    template = build_pod_template(cluster, ["python", CHAR_LM_SCRIPT, "--steps=4", "--context=16"])
    return build_training_job(template, workers=2, sync={"gradientSize": "5600k"})


def wait_for_route(job):
    """Wait for `job` to succeed; return its offload, whether any level is compressed, and its reasons."""
    status = job.wait_for_success()
    plan = status["plan"]
    is_compressed = any(level["codec"] != "none" for level in plan["levels"])
    assert status["progress"]["attached"] or plan["strategy"] == "allreduce"
    assert status["attempt"] == 0
    return plan["offload"], is_compressed, " ".join(plan["reasons"])


def test_first_route_is_exact_without_bandwidth_labels(cluster, namespace, relabel_nodes, manifest):
    relabel_nodes(lambda node: {})
    offload, is_compressed, reasons = wait_for_route(AppliedJob(cluster, namespace, manifest))
    assert (offload, is_compressed) == ("none", False)
    assert "bandwidth" in reasons


def test_ranks_measure_unlabeled_links_and_compress(cluster, namespace, relabel_nodes):
    relabel_nodes(lambda node: {})
    template = build_pod_template(cluster, ["python", CHAR_LM_SCRIPT, "--steps=30", "--context=16"])
    job = AppliedJob(cluster, namespace, build_training_job(template))
    assert wait_for_route(job)[:2] == ("none", True)
    progress = job.status["progress"]
    bandwidths = {link["level"]: link["bitsPerSecond"] for link in progress["bandwidths"]}
    assert 2e7 < bandwidths["rack"] < 1.5e8
    assert progress["speedupMeasured"]
    command = [sys.executable, "-m", "rackline.cli", "diagnose", "job", "--namespace", namespace]
    output = subprocess.check_output([*command, "--kubeconfig", cluster.env["KUBECONFIG"]], text=True)
    assert "Between racks:" in output


def test_route_is_compressed_on_slow_links(cluster, namespace, relabel_nodes, manifest):
    relabel_nodes(lambda node: SLOW_LINK_LABELS)
    offload, is_compressed, reasons = wait_for_route(AppliedJob(cluster, namespace, manifest))
    assert (offload, is_compressed) == ("none", True)
    assert "100 Mbit/s" in reasons


def test_route_uses_nic_engines_with_offload_cores(cluster, namespace, relabel_nodes, manifest):
    relabel_nodes(lambda node: SLOW_LINK_LABELS | {"nic-offload-cores": "1"})
    offload, is_compressed, reasons = wait_for_route(AppliedJob(cluster, namespace, manifest))
    assert (offload, is_compressed) == ("nic", True)
    assert "NIC engine" in reasons


def test_route_uses_switch_with_aggregator_nodes(cluster, namespace, relabel_nodes, manifest, tmp_path):
    manifest["spec"]["workers"] = 4

    def is_switch_selected_at(gigabits):
        links = {"nic-bandwidth": f"{gigabits}G", "uplink-bandwidth": "100G"}
        relabel_nodes(lambda node: links | (AGGREGATOR_LABELS if node.endswith("n0") else {}))
        (tmp_path / "nodes.json").write_text(cluster.kubectl("get", "nodes", "-o", "json").stdout)
        return (
            plan_job(
                load_job(manifest, "job"), read_inventory(tmp_path / "nodes.json").take_snapshot()
            ).offload
            == "switch"
        )

    # On slower links a codec beats a dense switch, and on faster ones nothing beats plain all-reduce.
    assert any(is_switch_selected_at(gigabits) for gigabits in range(1, 40))
    job = AppliedJob(cluster, namespace, manifest)
    offload, _, reasons = wait_for_route(job)
    assert offload == "switch"
    assert "a tree of 2 aggregators" in reasons
    assert job.status["pods"] == 6
